"""Predictions from the rows around each point.

A variance is the exact mean squared error of that mean, so it is never under the exact variance.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels.derivatives import along, derivative_variance
from jaxgp.linalg.primitives import einsum
from jaxgp.linalg.products import product
from jaxgp.linalg.small import solve
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import Moments, Query, at_least, least_variance
from jaxgp.solvers.vecchia.blocks import map_blocks
from jaxgp.solvers.vecchia.factor import covariance_block


def _kriged(
    problem: Problem, query: Query, matrix: Covariance, around: Array, values: Array
) -> tuple:
    """Each point's weights on the rows around it, and its mean and variance."""
    kernel, diagonal, column = problem.term(query.term), matrix.diagonal(), query.column

    def at(index: Array) -> tuple[Array, Array, Array]:
        x, rows = query.X[index][None], around[index]

        def cross(x: Array) -> Array:
            return jnp.where(rows >= 0, kernel.cross(problem.X[rows], x).T, 0)

        if column is None:
            k, prior = cross(x), kernel.diagonal(x)[0]
        else:
            k, prior = along(cross, column)(x), derivative_variance(kernel, x, column)[0]
        weights = solve(covariance_block(matrix, diagonal, rows), k)[0]
        variance = at_least(prior - jnp.sum(weights * k), least_variance(prior))
        return weights, einsum("m,mp->p", weights, values[rows]), variance

    return map_blocks(at, jnp.arange(len(around)), around.shape[1] ** 2)


def _covariance(
    problem: Problem, X: Array, matrix: Covariance, around: Array, weights: Array
) -> Array:
    """That of the errors, each of which is a weighted sum of its rows less its own point."""
    points = jnp.concatenate([problem.X[around], X[:, None]], axis=1)
    weights = jnp.pad(weights, ((0, 0), (0, 1)), constant_values=-1)
    own = (matrix.noise + problem.kernel.white(problem.X))[around] * weights[:, :-1]

    def pair(i: Array, j: Array) -> Array:
        shared = jnp.where(around[i][:, None] == around[j], own[i][:, None] * weights[j, :-1], 0)
        K = problem.kernel.cross(points[i], points[j])
        return einsum("a,ab,b->", weights[i], K, weights[j]) + shared.sum()

    @jax.checkpoint
    def row(i: Array) -> Array:
        return map_blocks(lambda j: pair(i, j), jnp.arange(len(X)), weights.shape[1] ** 2)

    found = lax.map(row, jnp.arange(len(X)))
    return (found + found.T) / 2


def _summed(
    problem: Problem, query: Query, matrix: Covariance, around: Array, weights: Array
) -> Array:
    """The variance of each sum's error, which is a weighted sum of its points and their rows."""
    (points, shares), n = query.sets(), len(problem.X)
    by_set = (a.reshape(*shares.shape, -1) for a in (around, weights))

    def of_set(item: tuple) -> Array:
        X, shares, around, weights = item
        used, place = jnp.unique(
            around, return_inverse=True, size=min(around.size, n + 1), fill_value=-1
        )
        own = jnp.zeros(len(used), X.dtype).at[place].add(shares[:, None] * weights)
        w, noise = jnp.append(own, -shares), jnp.append(matrix.noise[used], 0 * shares)
        both = Covariance(problem.kernel, jnp.vstack([problem.X[used], X]), noise, None)
        least = least_variance(
            jnp.sum(jnp.abs(shares) * jnp.sqrt(both.diagonal()[len(used) :])) ** 2
        )
        return jnp.maximum(jnp.sum(w * product(both, w[None], None)[0]), least)

    return lax.map(jax.checkpoint(of_set), (points, shares, *by_set))


def krige(
    problem: Problem, query: Query, matrix: Covariance, around: Array, values: Array
) -> Moments:
    """Answers a query from some rows for each point, where the rows' values are these."""
    if not len(around):
        return values[:0], jnp.zeros((0,) * (1 + query.full_cov), values.dtype)
    weights, mean, variance = _kriged(problem, query, matrix, around, values)
    if query.weights is not None:
        total = einsum("gs,gsp->gp", query.weights, mean.reshape(*query.weights.shape, -1))
        return total, _summed(problem, query, matrix, around, weights)
    if not query.full_cov:
        return mean, variance
    covariance = _covariance(problem, query.X, matrix, around, weights)
    return mean, jnp.where(jnp.eye(len(mean), dtype=bool), variance, covariance)
