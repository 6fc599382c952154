"""100,000 rows of three columns, on 100 inducing points that stay where they are first put."""

import numpy as np

import jaxgp
from jaxgp import kernels, solvers

rng = np.random.default_rng(0)
X = rng.uniform(0, [1000, 1, 50], (100_000, 3))
truth = 20 + np.sin(X[:, 0] / 200) * np.cos(3 * X[:, 1])  # The last column does not matter.
y = truth + 0.5 * rng.normal(size=len(X))

gp = jaxgp.GP(kernels.RBF(), solver=solvers.Inducing(jaxgp.fixed(100)))
fit = jaxgp.optimize_hyperparams(gp, X, y)
print(fit)

error = np.std(fit.posterior.mean(X) - truth)
print(f"error {error:.3f}, from noise of 0.5")
