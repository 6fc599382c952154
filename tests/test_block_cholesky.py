"""Posteriors that are large enough for their factor to be held in several block rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_close, matern52, model, plain_covariance, problem

import jaxgp
from jaxgp import kernels as k
from jaxgp.linalg.matrices import Explicit
from jaxgp.solvers.dense.block_cholesky import BlockCholesky, block_cholesky


def plain_moments(gp, X, y, Z):
    cross = matern52(Z, X, gp.kernel.lengthscale, gp.kernel.variance)
    solved = jnp.linalg.solve(plain_covariance(gp, X), cross.T).T
    return gp.mean + solved @ (y - gp.mean), gp.kernel.variance - jnp.sum(solved * cross, axis=1)


@pytest.mark.parametrize("n", [512, 513, 1153, 2411])
def test_solves_match_scipy(n, rng):
    L = np.tril(rng.normal(size=(n, n))) / n + np.eye(n)
    B = rng.normal(size=(3, n))

    @jax.jit
    def solves(U, B):
        plain = BlockCholesky.of_upper(U)
        return [(f.whiten(B), f.cho_solve(B)) for f in (plain, plain.with_inverted_blocks(10**6))]

    expected = scipy.linalg.solve_triangular(L, B.T, lower=True).T
    assert_close(solves(L.T, B), [(expected, scipy.linalg.cho_solve((L, True), B.T).T)] * 2, 1e-13)


@pytest.mark.parametrize("m", [1, 1200])
def test_predictions_and_their_derivatives_match_plain_autodiff(m):
    (X, y), Z = problem(530), problem(m, seed=1)[0]

    def ours(gp, X, y, Z):
        return jaxgp.posterior(gp, X, y).predict(Z)

    def summary(moments):
        def total(*args):
            mean, variance = moments(*args)
            return jnp.sum(jnp.sin(mean) + jnp.log(variance))

        return jax.jit(jax.value_and_grad(total, range(4)))(model(), X, y, Z)

    assert_close(summary(ours), summary(plain_moments), 1e-9)


@pytest.mark.parametrize("noise", [1e-1, 1e-2, 1e-4, 1e-13])
def test_inverses_are_used_only_where_they_are_as_accurate_as_solves(noise, dtype):
    X, Z = problem(600)[0], problem(50, seed=1)[0]
    K = k.RBF().gram(X.astype(dtype))
    factor, _ = jax.jit(block_cholesky)(Explicit(K, jnp.diagonal(K) + noise, K[0, 0]))
    B = np.asarray(k.RBF().gram(Z, X), dtype)
    (first, second), border = factor.corners, factor.borders[1]
    L = np.block([[first.T, 0 * border.T], [border, second.T]]).astype(np.longdouble)
    exact = B.astype(np.longdouble)
    for i, row in enumerate(L):
        exact[:, i] = (exact[:, i] - exact[:, :i] @ row[:i]) / row[i]
    plain, quick = (
        np.abs(np.sum(np.asarray(f.whiten(B), np.longdouble) ** 2 - exact**2, axis=1)).max()
        for f in (factor, factor.with_inverted_blocks(10**6))
    )
    assert quick < 4 * plain


@pytest.mark.parametrize("capacity", [None, 560], ids=["enlarged", "across two block rows"])
def test_update_equals_conditioning_afresh(capacity):
    X, y = problem(540)
    first = 270 if capacity else 520
    posterior = jaxgp.posterior(model(), X[:first], y[:first], capacity=capacity)
    found = posterior.update(X[first:], y[first:]).predict(X[:9] + 0.1)
    assert_close(found, plain_moments(model(), X, y, X[:9] + 0.1), 1e-10)
