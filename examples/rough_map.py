"""A map from 20,000 scattered soundings of a rough sea floor, with a stretch never surveyed."""

import jax
import numpy as np

import jaxgp
from jaxgp import kernels, plot, solvers

rng = np.random.default_rng(0)
X = rng.uniform(0, [120, 80], (22_000, 2))  # kilometres east and north
sea_floor = kernels.Matern12(lengthscale=[30, 15], variance=400)
prior = jaxgp.GP(sea_floor, mean=-200, solver=solvers.Vecchia())
depth = np.asarray(prior.sample(jax.random.key(0), X)[0])
is_surveyed = np.linalg.norm(X - [80, 40], axis=1) > 16
soundings = depth[is_surveyed] + 2 * rng.normal(size=is_surveyed.sum())

gp = jaxgp.GP(kernels.Matern12(), solver=solvers.Vecchia())
fit = jaxgp.optimize_hyperparams(gp, X[is_surveyed], soundings)
print(fit)

mean, variance = fit.posterior.predict(X[~is_surveyed])
coverage = np.mean(np.abs(mean - depth[~is_surveyed]) < 1.96 * np.sqrt(variance))
print(f"95% intervals cover {coverage:.0%} of the stretch that was not surveyed")
plot.maps(fit, resolution=150)[0].figure.savefig("rough_map.png")
