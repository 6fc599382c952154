"""200 data sets of different sizes, fitted in one `vmap`."""

import jax
import numpy as np

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)
sizes, speeds = rng.integers(20, 51, 200), rng.uniform(1, 4, 200)
mask = np.arange(50) < sizes[:, None]
X = rng.uniform(0, 5, (200, 50))
y = np.where(mask, np.sin(speeds[:, None] * X) + 0.1 * rng.normal(size=X.shape), np.nan)


def fit(X, y, mask):
    return jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF()), X, y, mask=mask)


fits = jax.jit(jax.vmap(fit))(X, y, mask)
correlation = np.corrcoef(speeds, 1 / fits.gp.kernel.lengthscale)[0, 1]
print(
    f"{fits.converged.sum()} of 200 converged; speed against 1/lengthscale: r = {correlation:.2f}"
)
