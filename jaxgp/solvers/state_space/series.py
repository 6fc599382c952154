"""A problem as a series in time order, and the way back to the caller's rows."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.kernels.base import Kernel, terms
from jaxgp.kernels.state_space import StateSpaceModel, merge
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state_space.chunks import Dynamics, Series
from jaxgp.solvers.state_space.loadings import Reflected, is_loaded, time_column


class Stationary(Dynamics):
    kernel: Kernel
    harmonics: int = eqx.field(static=True)

    def __call__(self, lag: Array, term: int | None = None) -> StateSpaceModel:
        """With `term`, only that term of the sum is observed."""
        groups = [
            group._replace(H=group.H * (term in (None, index)))
            for index, part in enumerate(terms(self.kernel))
            for group in part.modes(lag, self.harmonics)
        ]
        # White noise alone has no state, and gets one that nothing observes.
        return merge(
            groups or [StateSpaceModel(0 * lag[None, None, None], jnp.zeros((1, 1), lag.dtype))]
        )

    def probe(self, term: int | None, dtype: np.dtype) -> Array:
        """The observation row of one term of the sum, or of all."""
        return self(jnp.zeros(1, dtype), term).H


def times_of(kernel: Kernel, X: Array) -> Array:
    return X[:, time_column(kernel, X.shape[1])]


def in_time_order(times: Array, *rows: Array) -> tuple[Array, ...]:
    """The order of the times, then they and the rows in it. It is quick if they are in order."""
    still, index = lax.stop_gradient(times), jnp.arange(len(times), dtype=jnp.int32)

    def sort() -> tuple[Array, ...]:
        order = lax.sort((still, index), num_keys=1)[1]
        return order, *(array[order] for array in (times, *rows))

    return lax.cond(jnp.all(still[1:] >= still[:-1]), lambda: (index, times, *rows), sort)


def steps_of(dynamics: Dynamics, times: Array, X: Array, order: Array) -> tuple[Array, Any]:
    """What the dynamics take for rows in this order, and what each observation is divided by."""
    lags = jnp.diff(times, prepend=times[:1])
    if not isinstance(dynamics, Reflected):
        return lags, 1
    X = X[order]
    return jnp.c_[lags, X, jnp.vstack([X[:1], X[:-1]])], dynamics.rows(X)[1]


def as_column(lengths: Any) -> Any:
    return lengths if isinstance(lengths, int) else lengths[:, None]


def restored(values: Array, order: Array) -> Array:
    """Values in time order, put back in the caller's."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def varying_rows(kernel: Kernel, X: Array) -> Array:
    """The rows, or only the first if all have the same prior variance."""
    return X if is_loaded(kernel, X.shape[1]) else X[:1]


def _floor(problem: Problem) -> Array:
    """The least noise that the filter can resolve."""
    prior = problem.kernel.diagonal(varying_rows(problem.kernel, problem.X))
    return 16 * jnp.finfo(problem.X.dtype).eps * prior


def _noise(problem: Problem) -> Array:
    return problem.noise + problem.kernel.white(varying_rows(problem.kernel, problem.X))


def jitter_of(problem: Problem) -> Array:
    """The most that any row's noise is raised by."""
    return problem.masked(jnp.maximum(_floor(problem) - _noise(problem), 0)).max()


def series_of(
    dynamics: Dynamics, problem: Problem, X: Array | None = None
) -> tuple[Series, Array, Any]:
    """The rows in time order, with any test points as unobserved ones; that order; and units."""
    times, observed = times_of(problem.kernel, problem.X), problem.observed
    rows = [problem.residual, jnp.maximum(_noise(problem), _floor(problem)), observed]
    if problem.mask is not None:
        # A masked row may be at any time. Putting it at the last before it keeps the order.
        times = jnp.where(observed, times, lax.cummax(lax.stop_gradient(times)))
    order, times, *rows = in_time_order(times, *rows)
    if X is not None:
        # Two sorted lists merge far faster than one sorts.
        n, (later, points) = len(times), in_time_order(times_of(problem.kernel, X))
        # A point goes after any rows at its time, where the filter has already seen them.
        places = jnp.searchsorted(times, points, side="right") + jnp.arange(len(points))
        is_point = jnp.zeros(n + len(points), bool).at[places].set(True, mode="drop")
        before = jnp.cumsum(is_point, dtype=jnp.int32)
        source = jnp.where(is_point, n + before - 1, jnp.arange(len(before)) - before)
        order, times = jnp.append(order, n + later)[source], jnp.append(times, points)[source]
        rows = [array.at[source].get(mode="fill", fill_value=0) for array in rows]
    everywhere = problem.X if X is None else jnp.vstack([problem.X, X])
    steps, units = steps_of(dynamics, times, everywhere, order)
    return Series(steps, rows[0] / as_column(units), rows[1] / units**2, rows[2]), order, units


def probe_of(dynamics: Any, term: int | None, series: Series) -> Array | None:
    return None if term is None else dynamics.probe(term, series.y.dtype)
