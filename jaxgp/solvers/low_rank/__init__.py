"""`Inducing` and `WeightSpace`, and the regression on basis functions that they share."""
