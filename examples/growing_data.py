"""Rows that arrive one at a time: predict each, then learn it, all inside one `lax.scan`."""

import jax
import numpy as np

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)
X = rng.uniform(0, 10, 300)
y = np.sin(X) + 0.1 * rng.normal(size=300)


def predict_then_learn(posterior, row):
    x, observed = row
    return posterior.update(x, observed), posterior.mean(x)[0] - observed


gp = jaxgp.GP(kernels.Matern52(lengthscale=2.0), noise_variance=0.01)
start = jaxgp.posterior(gp, X[:1], y[:1], capacity=300)
posterior, errors = jax.lax.scan(predict_then_learn, start, (X[1:], y[1:]))
early, late = np.std(errors[:10]), np.std(errors[-100:])
print(f"{posterior.size} rows; the error fell from {early:.2f} to {late:.2f}")

posterior = posterior.update([11.0, 12.0], np.sin([11.0, 12.0]))  # a bare call makes more room
print(f"{posterior.size} rows, with room for {posterior.capacity}")
