"""The lengthscales in which neighbours are sought, read from any kernel's variogram."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.solvers.problem import Problem

# The variogram is found at lags of these shares of a column's range, from this many points.
_LAGS, _POINTS = 2.0 ** np.arange(-24, 0), 8


def search_lengthscales(problem: Problem, neighbours: int) -> Array:
    """For each column, the lag at which the variogram reaches its level in a neighbourhood.

    For a radial kernel they are in proportion to its own. For a sum they follow whichever term
    varies most between neighbours.
    """
    kernel, X = lax.stop_gradient((problem.kernel, problem.X))
    low, widths, eps = X.min(axis=0), jnp.ptp(X, axis=0), jnp.finfo(X.dtype).eps
    shares = np.random.default_rng(0).random((_POINTS, X.shape[1])).astype(X.dtype)
    middle = low + widths / 2  # Lags go this way, to stay where the kernel is defined.
    points, lags = low + widths * shares, jnp.asarray(_LAGS, X.dtype)

    def variogram(column: Array) -> Array:
        def at(x: Array, lag: Array) -> Array:
            pair = jnp.stack(
                [x, x.at[column].add(jnp.copysign(lag, (middle - x)[column]) * widths[column])]
            )
            K = kernel.cross(pair, pair)
            return jnp.trace(K) / 2 - K[0, 1]

        return jax.vmap(jax.vmap(at, (None, 0)), (0, None))(points, lags).mean(axis=0)

    rises = lax.cummax(jnp.nan_to_num(lax.map(variogram, jnp.arange(X.shape[1]))), axis=1)
    rises = jnp.log(jnp.maximum(rises / jnp.where(rises.max() > 0, rises.max(), 1), eps**2))
    levels = np.linspace(np.log(1e4 * eps), np.log(0.5), 64, dtype=X.dtype)

    def log_reach(rise: Array) -> Array:
        """Past the range, the variogram is taken to grow as a smooth kernel's does."""
        return jnp.interp(levels, rise, jnp.log(lags)) + jnp.maximum(levels - rise[-1], 0) / 2

    reaches = jax.vmap(log_reach)(rises)
    held = problem.observed.sum(dtype=X.dtype) * jnp.minimum(2 * jnp.exp(reaches), 1).prod(axis=0)
    level = jnp.sum(held[:-1] < neighbours)
    return jnp.exp(reaches[:, level]) * jnp.where(widths > 0, widths, 1)
