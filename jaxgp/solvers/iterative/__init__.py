"""`Iterative`, its conjugate gradients and its preconditioner."""
