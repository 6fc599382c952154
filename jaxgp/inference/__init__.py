"""From a model and data to the evidence and the posterior."""
