"""Noise that grows thirtyfold across the data is learned along with the kernel."""

import numpy as np

import jaxgp
from jaxgp import kernels, noise

rng = np.random.default_rng(0)
t = 1.7e9 + rng.uniform(0, 86_400, 300)
deviation = 0.03 * 30 ** ((t - 1.7e9) / 86_400)
y = np.sin(t / 9000) + deviation * rng.normal(size=len(t))

fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF(), noise.Interpolated()), t, y)
print(fit)

learned = np.sqrt(fit.posterior.predict_observation(t).variance)
print(f"predicted over true deviation: {np.percentile(learned / deviation, [0, 50, 100]).round(2)}")
