"""Finding hyperparameters: a schedule of stages, and one minimiser that runs each."""
