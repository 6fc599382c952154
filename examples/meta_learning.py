"""Meta-learning: features learned from many small tasks predict a new one from five points."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)


def draw_tasks(count, rows):
    """Waves of one frequency, each with an amplitude and a phase of its own."""
    X = rng.uniform(-2, 2, (count, rows))
    amplitude, phase = rng.uniform([0.5, 0], [2, 2 * np.pi], (count, 1, 2)).transpose(2, 0, 1)
    return X, amplitude * np.sin(2 * X + phase) + 0.05 * rng.normal(size=X.shape)


def few_shot_error(gp, X, y):
    """The error at the other points of each task, given its first five."""
    means = jax.vmap(lambda X, y: jaxgp.posterior(gp, X[:5], y[:5]).mean(X[5:]))(X, y)
    return float(jnp.sqrt(jnp.mean((means - y[:, 5:]) ** 2)))


seen, new = draw_tasks(32, 10), draw_tasks(100, 25)
network = eqx.nn.MLP(1, 2, 16, 1, activation=jnp.tanh, key=jax.random.key(0))

errors = []
for kernel in (kernels.RBF(), kernels.Features(network)):
    # With tasks=True, the rows of X and y are separate data sets that share the hyperparameters.
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernel), *seen, tasks=True)
    errors.append(few_shot_error(fit.gp, *new))
print("RMSE on new tasks: {:.3f} with an RBF, {:.3f} with learned features".format(*errors))
