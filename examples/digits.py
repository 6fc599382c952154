"""A Flax network with a softmax GP on top, trained on the digits by minibatches in our own loop."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgp
from jaxgp import kernels, likelihoods, solvers, svgp

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
rows = len(X)

network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(8)])
weights = network.init(jax.random.key(0), X)

# The GP sees the network's features, and its inducing points lie among those.
features = network.apply(weights, X)
gp = jaxgp.GP(kernels.RBF(), likelihood=likelihoods.Categorical(10), solver=solvers.Inducing(32))
gp = jaxgp.initialize(gp, features, y)
state = svgp.init(gp, features, y)
free, build = jaxgp.unconstrain(gp)
optimizer = optax.adamw(0.01)


def loss(params, state, X, y):
    weights, free = params
    return -svgp.elbo(build(free), state, network.apply(weights, X), y, rows)


@jax.jit
def step(params, moments, state, X, y):
    updates, moments = optimizer.update(jax.grad(loss)(params, state, X, y), moments, params)
    weights, free = params = optax.apply_updates(params, updates)
    return (
        params,
        moments,
        svgp.natural_step(build(free), state, network.apply(weights, X), y, rows),
    )


params, rng = (weights, free), np.random.default_rng(0)
moments = optimizer.init(params)
for _ in range(600):
    batch = rng.choice(rows, 128, replace=False)
    params, moments, state = step(params, moments, state, X[batch], y[batch])

weights, free = params
posterior = svgp.posterior(build(free), state, network.apply(weights, X), y)
features = network.apply(weights, X_test)
accuracy = np.mean(posterior.predict_observation(features).mean.argmax(axis=1) == y_test)
log_loss = -posterior.log_predictive_density(features, y_test).mean()
print(f"On held-out digits: accuracy {accuracy:.3f}, log loss {log_loss:.3f}")
