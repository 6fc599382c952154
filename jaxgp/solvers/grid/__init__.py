"""`Grid`: the lattice that rows lie on, and the products that it makes quick."""
