"""The search for sites where a regression is dear, but gives the whole covariance V at the rows.

Between regressions, the natural-gradient search runs on a model that costs O(n²) a step. Its mean
is exact, since it moves by V times a change of slopes. Its precisions 1 / v are linear in τ, from
dv = -(V ∘ V) dτ. That leaves a few regressions where the plain search may take ten times as many.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.inference import natural_gradient
from jaxgp.inference.natural_gradient import (
    Point,
    answered,
    as_observations,
    gain,
    observed_moments,
    unevaluated,
)
from jaxgp.inference.sites import Observations

# With fewer rows than this, a regression costs no more than the likelihood's quadrature.
LEAST_ROWS = 256
# The most regressions, and the most steps on the model after each.
_MOST_REGRESSIONS, _MOST_STEPS = 100, 24
# The model errs by less than the length of its own move over this, in `Point.distance`'s units.
_TRUST = 30
Covariances = Callable[[Array, Array], tuple[Array, Array, Array]]


def _ahead(
    observations: Observations, here: Point, V: Array, tolerance: Array, rounding: Array
) -> tuple:
    """Where the model leads from a point, and whether its search there converged."""

    def times(matrices: Array, change: Array) -> Array:
        vectors = change.reshape(-1, len(V)).T.astype(V.dtype)
        return (
            jnp.sum(matrices * vectors[:, None], axis=2)
            .T.reshape(change.shape)
            .astype(change.dtype)
        )

    def evaluate(sites: Array) -> Point:
        slopes, precisions = sites[0], sites[1] - here.sites[1]
        move, fall = times(V, slopes), times(V**2, precisions) / here.variance
        moments = observed_moments(
            observations, here.mean + move, here.variance / jnp.maximum(1 + fall, 0.01)
        )
        weights = here.weights + slopes - here.sites[1] * move
        return answered(observations, sites, moments, 0 * move, weights)

    start = unevaluated(observations, here.sites.at[0].set(0))
    end, _, converged = natural_gradient.search(evaluate, start, tolerance, rounding, _MOST_STEPS)
    sites = end.sites.at[0].set(end.weights + end.sites[1] * end.mean)
    return end._replace(sites=sites, centre=end.mean, step=0 * sites), converged


class _Search(NamedTuple):
    """The last point that was kept, where the model leads from it, and how far to follow."""

    here: Point
    ahead: Point
    length: Array
    steps: Array
    left: Array
    converged: Array


def search(
    covariances: Covariances,
    observations: Observations,
    start: Point,
    tolerance: Array,
    rounding: Array,
) -> tuple[Point, Array, Array]:
    """`natural_gradient.search`, with `Layout.covariances`."""

    def step(state: _Search) -> _Search:
        old, is_first = state.here, state.steps == 0
        sites = old.sites + state.length * (state.ahead.sites - old.sites)
        *moments, V = covariances(*as_observations(sites))
        mean, variance = observed_moments(observations, *moments)
        weights, expected = sites[0] - sites[1] * mean, observations.expected(mean, variance)
        here = Point(sites, mean, variance, mean, weights, expected, old.step, old.added)
        is_better = is_first | (gain(old._replace(added=state.ahead.added), here) > -rounding)

        # Far from the optimum, the model is not worth solving well.
        enough = jnp.maximum(tolerance, 1e-6 * jnp.where(is_first, 0, state.left))
        ahead, has_settled = _ahead(observations, here, V, enough, rounding)
        left = jnp.sum(here.standardised(ahead.sites - sites) ** 2)
        is_noise = (left < rounding) & (left > state.left / 4)
        converged = has_settled & ((left < _TRUST * tolerance) & (enough <= tolerance) | is_noise)
        new = _Search(
            here,
            ahead,
            jnp.where(jnp.isfinite(left), 1, 0 * left),
            state.steps + 1,
            left,
            converged,
        )
        retry = state._replace(length=state.length / 2, steps=state.steps + 1)
        return jax.tree.map(lambda a, b: jnp.where(is_better, a, b), new, retry)

    one = jnp.ones((), start.sites.dtype)
    last = lax.while_loop(
        lambda state: ~state.converged & (state.steps < _MOST_REGRESSIONS) & (state.length > 1e-4),
        step,
        _Search(start, start, one, jnp.int32(0), jnp.inf * one, jnp.array(False)),
    )
    return last.ahead, last.steps, last.converged
