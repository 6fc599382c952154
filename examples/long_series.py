"""An exact GP on 50,000 unevenly spaced, unsorted Unix times."""

import numpy as np

import jaxgp
from jaxgp import kernels, solvers

rng, day = np.random.default_rng(0), 86_400
t = 1.7e9 + rng.uniform(0, 200 * day, 50_000)


def truth(t):
    return 20 + 3 * np.sin(t / (9 * day)) + np.sin(2 * np.pi * t / day)


y = truth(t) + 0.5 * rng.normal(size=len(t))

gp = jaxgp.GP(kernels.Matern32() + kernels.Cosine(), solver=solvers.StateSpace())
fit = jaxgp.optimize_hyperparams(gp, t, y)
print(fit)

grid = np.linspace(t.min(), t.max(), 100_000)
mean, variance = fit.posterior.predict(grid)
error = np.std(mean - truth(grid))
print(f"error {error:.3f}; predicted error {np.sqrt(variance.mean()):.3f}")
