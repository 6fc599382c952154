"""Minimises the Branin function, whose least value is 0.3979, refitting at each of 30 steps."""

import jax
import numpy as np

import jaxgp
from jaxgp import acquisition, kernels


def branin(X):
    a, b = X.T
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


lower, upper = [-5, 0], [10, 15]
X = np.random.default_rng(0).uniform(lower, upper, (5, 2))
for step in range(30):
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.Matern52()), X, branin(X))
    score = acquisition.log_expected_improvement(fit.posterior)
    X = np.vstack([X, acquisition.maximize(score, lower, upper, jax.random.key(step))])

best = branin(X).min()
print(f"least value {best:.4f}, at {X[branin(X).argmin()].round(3)}")
