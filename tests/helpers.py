"""Test problems, and references that share no code with the package's algebra."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp import kernels


def problem(n, d=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] + 0.1 * rng.normal(size=n)


def model(d=2):
    return jaxgp.GP(kernels.Matern52(np.linspace(0.8, 1.6, d), 1.3), 0.1, 0.2)


def matern52(X, Z, lengthscale, variance):
    """Plain JAX, so that autodiff through it is a reference for our derivative rules."""
    squared = jnp.sum(((X[:, None] - Z) / lengthscale) ** 2, axis=-1)
    r = jnp.sqrt(5 * jnp.where(squared > 0, squared, 1)) * (squared > 0)
    return variance * (1 + r + r**2 / 3) * jnp.exp(-r)


def plain_covariance(gp, X):
    K = matern52(X, X, gp.kernel.lengthscale, gp.kernel.variance)
    return K + gp.noise_variance * jnp.eye(len(X))


def plain_evidence(gp, X, y, y_var=0.0):
    K = plain_covariance(gp, X) + jnp.eye(len(X)) * y_var
    return jax.scipy.stats.multivariate_normal.logpdf(y, gp.mean * jnp.ones(len(y)), K)


def assert_close(actual, expected, tolerance):
    """Each leaf agrees to `tolerance`, relative to the expected leaf's largest entry."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for a, b in zip(actual, expected, strict=True):
        chex.assert_equal(np.shape(a), np.shape(b))
        size = max(np.max(np.abs(b), initial=0), 1e-300)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=False)


def assert_moments(draws, mean, covariance, slack=0.0):
    """The draws have this mean and covariance, to five standard errors."""
    draws, deviation = np.asarray(draws, float), np.sqrt(np.diag(covariance))
    error = 5 / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - mean) <= error * deviation)
    bound = (np.sqrt(2) * error + slack) * np.outer(deviation, deviation)
    assert np.all(np.abs(np.cov(draws.T) - covariance) <= bound)
