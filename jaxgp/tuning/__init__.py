"""Finding hyperparameters: starting values, the optimiser, and the record of a fit."""
