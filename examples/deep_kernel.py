"""A network feeding a GP: trained in a loop of your own, and then by `optimize_hyperparams`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)
X, X_test = rng.uniform(-1, 1, (2, 150, 1))
y = np.sign(X[:, 0]) + 0.05 * rng.normal(size=150)  # a step, which no stationary kernel suits


def network(weights, X):
    return jnp.tanh(X @ weights["hidden"] + weights["bias"]) @ weights["out"]


def loss(params):
    return -jaxgp.log_marginal_likelihood(build(params["gp"]), network(params["net"], X), y)


@jax.jit
def step(params, state):
    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


free, build = jaxgp.unconstrain(jaxgp.GP(kernels.RBF(), noise_variance=0.1))
net = {"hidden": rng.normal(size=(1, 8)), "bias": np.zeros(8), "out": rng.normal(size=(8, 2))}
params, optimizer = {"gp": free, "net": net}, optax.adam(0.1)
state = optimizer.init(params)
for _ in range(300):
    params, state = step(params, state)
posterior = jaxgp.posterior(build(params["gp"]), network(params["net"], X), y)
by_hand = posterior.mean(network(params["net"], X_test))

# The same in one call: Warp makes a module's weights hyperparameters.
module = eqx.nn.MLP(1, 2, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.Warp(module, kernels.RBF())), X, y, max_steps=100)

errors = [np.abs(m - np.sign(X_test[:, 0])).mean() for m in (by_hand, fit.posterior.mean(X_test))]
print("mean absolute error: {:.3f} by hand, {:.3f} with Warp".format(*errors))
