"""Pathwise conditioning: f*(x) = f(x) + E[f(x) | y - f(X) - ε], for a prior draw f and noise ε."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels import Kernel
from jaxgp.linalg.primitives import matmul
from jaxgp.linalg.streaming import map_rows
from jaxgp.solvers.problem import Problem

FEATURES = 2048
# Paths share their features in groups, so that the error of any one set averages out.
_GROUP, _MOST_GROUPS = 64, 16


def prior(kernel: Kernel, key: Array, X: Array, num: int) -> Array:
    """Prior draws, of shape `(m, num)`, which depend on X through their values alone."""
    groups = min(-(-num // _GROUP), _MOST_GROUPS)

    def of_group(key: Array) -> Array:
        keys = jax.random.split(key)
        weights = jax.random.normal(keys[0], (FEATURES, -(-num // groups)), X.dtype)
        return map_rows(
            lambda rows: matmul(kernel.random_features(keys[1], rows, FEATURES), weights),
            X,
            FEATURES,
            least=512,
        )

    draws = lax.map(of_group, jax.random.split(jax.random.fold_in(key, 0), groups))
    return draws.transpose(1, 0, 2).reshape(len(X), -1)[:, :num] / FEATURES**0.5


def perturbed(draws: Array, variance: Array, key: Array) -> Array:
    """Draws of shape `(n, columns)`, with independent noise of a variance for each row."""
    deviation = jnp.sqrt(variance + jnp.finfo(draws.dtype).tiny)[:, None]
    noise = jax.random.normal(jax.random.fold_in(key, 1), draws.shape, draws.dtype)
    return draws + deviation * noise


def misfit(problem: Problem, observations: Array) -> Array:
    """The residual less drawn observations, which have a column for each draw of each output."""
    num = observations.shape[1] // problem.residual.shape[1]
    return problem.masked((jnp.tile(problem.residual, num) - observations).T).T


def random_misfit(problem: Problem, jitter: Array, key: Array, num: int) -> Array:
    """The `misfit` of `num` prior paths."""
    kernel, X = problem.kernel, problem.X
    values = prior(kernel, key, X, num * problem.residual.shape[1])
    return misfit(
        problem, perturbed(values, problem.noise + kernel.white(X) + problem.jitters(jitter), key)
    )


def by_draw(values: Array, num: int) -> Array:
    """Those columns, as `(num, m, p)`."""
    return values.reshape(len(values), num, values.shape[1] // num).transpose(1, 0, 2)
