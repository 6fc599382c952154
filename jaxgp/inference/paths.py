"""Pathwise conditioning: f*(x) = f(x) + E[f(x) | y - f(X) - ε], for a prior draw f and noise ε."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels import Kernel
from jaxgp.linalg.primitives import map_rows, matmul
from jaxgp.solvers.base import Problem, Solver, State

FEATURES = 2048
# Paths share their features in groups, so that the error of any one set averages out.
_GROUP, _MOST_GROUPS = 64, 16


def _prior(kernel: Kernel, key: Array, X: Array, num: int) -> Array:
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


def _targets(problem: Problem, state: State, key: Array, num: int) -> Array:
    """y - f(X) - ε, with a column for each path of each output."""
    X, residual = problem.X, jnp.tile(problem.residual, num)
    variance = problem.noise + problem.kernel.white(X) + state.jitter
    deviation = jnp.sqrt(variance + jnp.finfo(X.dtype).tiny)[:, None]
    noise = deviation * jax.random.normal(jax.random.fold_in(key, 1), residual.shape, X.dtype)
    return problem.masked(
        (residual - _prior(problem.kernel, key, X, residual.shape[1]) - noise).T
    ).T


def updates(solver: Solver, problem: Problem, state: State, key: Array, num: int) -> State:
    """The state whose means carry each prior draw onto the data."""
    return solver.with_residual(problem, state, _targets(problem, state, key, num))


def evaluate(problem: Problem, updates: State, key: Array, num: int, X: Array) -> Array:
    """The paths at X, of shape `(num, m, p)`."""
    columns = num * problem.residual.shape[1]
    values = _prior(problem.kernel, key, X, columns) + updates.mean(problem, X)
    return values.reshape(len(X), num, -1).transpose(1, 0, 2)
