"""Linear algebra: arrays in, arrays out. Nothing here knows about kernels."""
