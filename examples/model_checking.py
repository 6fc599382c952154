"""Tunes by cross-validation, checks the error bars, and splits the prediction into its terms."""

import numpy as np

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)
X = rng.uniform(0, 20, 150)
y = 100 + 0.3 * X + np.sin(2 * np.pi * X / 3) + 0.2 * rng.normal(size=150)

gp = jaxgp.GP(kernels.Linear() + kernels.Cosine())
fit = jaxgp.optimize_hyperparams(gp, X, y, objective=jaxgp.loo_log_density)

mean, variance = fit.posterior.loo()
coverage = np.mean(np.abs(y - mean) < 1.96 * np.sqrt(variance))
print(f"{coverage:.0%} of left-out points lie in their 95% intervals")

parts = fit.posterior.components(X)
for name, part in parts.items():
    print(f"{name:10} runs from {part.mean.min():.2f} to {part.mean.max():.2f}")
