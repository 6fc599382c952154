"""A rate from counts over unequal spells. Labels and outliers differ only in the likelihood."""

import numpy as np

import jaxgp
from jaxgp import kernels, likelihoods

rng, years = np.random.default_rng(0), np.arange(1960, 2020)
rate, days_watched = 0.05 * np.exp(np.sin(years / 6)), rng.integers(30, 365, len(years))
counts = rng.poisson(rate * days_watched)

gp = jaxgp.GP(kernels.Matern52(), likelihood=likelihoods.Poisson(exposure=days_watched))
fit = jaxgp.optimize_hyperparams(gp, years, counts)
print(fit)

mean, variance = fit.posterior.predict_observation(years, exposure=365)  # a full year's count
error = np.std(np.log(mean / (365 * rate)))
print(f"the rate is off by {100 * error:.0f}%")
