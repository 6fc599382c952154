"""One gauge fails halfway. Another, in other units and opposed to it, fills the gap."""

import numpy as np

import jaxgp
from jaxgp import kernels

rng, hours = np.random.default_rng(0), np.linspace(0, 48, 60)
weather = np.sin(hours / 4) + 0.5 * np.sin(hours / 1.7)
truth = np.c_[15 + 5 * weather, 70 - 20 * weather]  # temperature and humidity
y = truth + [0.3, 1] * rng.normal(size=truth.shape)
y[hours > 24, 1] = np.nan

gp = jaxgp.GP(kernels.Coregion(2) * kernels.RBF())
fit = jaxgp.optimize_hyperparams(gp, hours, y, mask=np.isfinite(y))
print(fit)

mean, variance = fit.posterior.predict(hours)  # each of shape (60, 2)
error = np.abs(mean - truth)[hours > 24, 1].mean()
print(f"humidity is off by {error:.2f} in the gap, where it varies by {truth[:, 1].std():.0f}")
