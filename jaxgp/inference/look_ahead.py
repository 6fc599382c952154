"""The search for sites where a regression is dear, but gives the whole covariance V at the rows.

Between regressions, the natural-gradient search runs on a model that costs O(n²) a step. Its mean
is exact, since it moves by V times a change of slopes. Its precisions 1 / v are linear in τ, from
dv = -(V ∘ V) dτ. That leaves a few regressions where the plain search may take ten times as many.
The precisions stay within a trust region, which narrows whenever the ELBO turns out to have fallen.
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
_MOST_REGRESSIONS, _MOST_STEPS = 200, 24
# The model errs by less than the length of its own move over this, in `Point.distance`'s units.
_MARGIN = 30
# The widest trust region, as the logarithm of a factor on each precision.
_WIDEST = 4.0
Covariances = Callable[[Array, Array], tuple[Array, Array, Array]]


def _ahead(
    observations: Observations,
    here: Point,
    V: Array,
    radius: Array,
    tolerance: Array,
    rounding: Array,
) -> tuple:
    """Where the model leads from a point, and whether its search there converged."""

    precision, slight = here.sites[1], 1 / (len(here.mean) * here.variance)
    limits = precision * jnp.exp(-radius), precision + jnp.expm1(radius) * (precision + slight)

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
        return answered(observations, sites, moments, 0 * move, weights, limits)

    start = unevaluated(observations, here.sites.at[0].set(0))
    end, _, converged = natural_gradient.search(evaluate, start, tolerance, rounding, _MOST_STEPS)
    sites = end.sites.at[0].set(end.weights + end.sites[1] * end.mean)
    return end._replace(sites=sites, centre=end.mean, step=0 * sites), converged


class _Search(NamedTuple):
    """The last point that was kept, and where the model leads from it."""

    here: Point
    ahead: Point
    is_retry: Array
    radius: Array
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
        old, is_retry = state.here, state.is_retry
        sites = jnp.where(is_retry, old.sites, state.ahead.sites)
        *moments, V = covariances(*as_observations(sites))
        mean, variance = observed_moments(observations, *moments)
        weights, expected = sites[0] - sites[1] * mean, observations.expected(mean, variance)
        here = Point(sites, mean, variance, mean, weights, expected, old.step, old.added)
        is_kept = is_retry | (gain(old._replace(added=state.ahead.added), here) > -rounding)

        radius = jnp.where(is_retry, state.radius, jnp.minimum(1.5 * state.radius, _WIDEST))
        # Far from the optimum, the model is not worth solving well.
        enough = jnp.maximum(tolerance, 1e-6 * jnp.where(is_retry, 0, state.left))
        ahead, has_settled = _ahead(observations, here, V, radius, enough, rounding)
        left = jnp.sum(here.standardised(ahead.sites - sites) ** 2)
        is_near = (left < _MARGIN * tolerance) & (enough <= tolerance)
        is_noise = (left < rounding) & (left > state.left / 4) & ~is_retry
        converged = has_settled & (is_near | is_noise) & (radius > 0.5)
        radius = jnp.where(jnp.isfinite(left), radius, 0)
        new = _Search(here, ahead, jnp.array(False), radius, state.steps + 1, left, converged)
        retry = state._replace(is_retry=jnp.array(True), radius=state.radius / 4, steps=new.steps)
        return jax.tree.map(lambda a, b: jnp.where(is_kept, a, b), new, retry)

    one, no = jnp.ones((), start.sites.dtype), jnp.array(False)
    last = lax.while_loop(
        lambda state: ~state.converged & (state.steps < _MOST_REGRESSIONS) & (state.radius > 1e-4),
        step,
        _Search(start, start, ~no, _WIDEST * one, jnp.int32(0), jnp.inf * one, no),
    )
    return last.ahead, last.steps, last.converged
