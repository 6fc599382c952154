"""The search for variational sites: natural-gradient steps, with Anderson acceleration.

A site is exp(λ f - τ f² / 2). With g and -W the expected gradient and curvature of the log
likelihood under the posterior, whose mean is m, a whole step leads to τ = W and λ = g + W m (Khan
and Lin 2017). Sites are held as one array, λ above τ, of shape `(2, n, p)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.inference.sites import Observations
from jaxgp.linalg.primitives import inner, matmul, native_cholesky, native_solve
from jaxgp.solvers.state import Moments

MAX_STEPS = 2000
# How many past steps are combined, and how many may pass without progress at rounding level.
_MEMORY, _PATIENCE = 10, 5
Marginals = Callable[[Array, Array], Moments]


class Point(NamedTuple):
    """Some sites, and what follows from them.

    Attributes:
        sites: λ and τ.
        mean: The posterior's at each row, less the prior's.
        variance: Likewise.
        centre: Where a change of τ alone leaves a site's slope as it is: as a rule, the mean.
        weights: K⁻¹ times the mean.
        expected: Each observation's expected log density.
        step: The whole natural-gradient step.
        added: What was added to W, where that is negative or nearly so.
    """

    sites: Array
    mean: Array
    variance: Array
    centre: Array
    weights: Array
    expected: Array
    step: Array
    added: Array

    def standardised(self, change: Array) -> Array:
        """A change of the sites, as what it would do to each mean and variance, in their units."""
        shift, precision = change[..., 0, :, :], change[..., 1, :, :]
        parts = (
            (shift - precision * self.centre) * jnp.sqrt(self.variance),
            precision * self.variance,
        )
        return jnp.stack(parts, axis=-3)

    def natural(self, change: Array) -> Array:
        """The inverse of `standardised`."""
        precision = change[1] / self.variance
        return jnp.stack(
            [change[0] * lax.rsqrt(self.variance) + precision * self.centre, precision]
        )

    def distance(self) -> Array:
        """Roughly how many nats are left to gain."""
        return jnp.sum(self.standardised(self.step) ** 2)


def sites_for(observations: Observations, f: Array, gradient: Array, curvature: Array) -> Array:
    """The sites that have these derivatives at f, or else the least precision that is safe.

    A site's mean lies g / τ away. That bound holds its square's rounding error to √ε nats.
    """
    least = jnp.finfo(f.dtype).eps ** 0.5 * gradient**2 + observations.least_curvature()
    precision, observed = jnp.maximum(curvature, least), observations.data.observed()
    shift = jnp.where(observed, gradient + precision * f, 0)
    return jnp.stack([shift, jnp.where(observed, precision, 1)])


def first_sites(observations: Observations) -> Array:
    """Sites that match each observation's density near its own peak."""
    f = observations.rough_latents()
    gradient, curvature = observations.derivatives(f)
    safe = observations.apply("safe_curvature", f, observations.noise, curvature)
    return sites_for(observations, f, gradient, jnp.maximum(curvature, safe))


def as_observations(sites: Array) -> Moments:
    """Their means and variances."""
    return sites[0] / sites[1], 1 / sites[1]


def unevaluated(observations: Observations, sites: Array) -> Point:
    """A point of which only the sites mean anything."""
    ones = jnp.ones_like(sites[0])
    return Point(
        sites, ones, ones, ones, ones, jnp.zeros_like(observations.data.y), 0 * sites, ones
    )


def observed_moments(observations: Observations, mean: Array, variance: Array) -> Moments:
    """Moments that are harmless where y is masked, and have no variance of 0."""
    observed, least = observations.data.observed(), jnp.finfo(mean.dtype).tiny ** 0.5
    return jnp.where(observed, mean, 0), jnp.where(observed, variance.clip(least), 1)


def answered(
    observations: Observations,
    sites: Array,
    moments: Moments,
    centre: Array,
    weights: Array,
    limits: tuple = (None, None),
) -> Point:
    """The point of some sites, from the likelihood's answer to the moments that they give.

    Its step leads to a precision within any `limits`.
    """
    expected, gradient, curvature = observations.expected_derivatives(*moments)
    precision = sites_for(observations, moments[0], gradient, curvature)[1].clip(*limits)
    change = precision - sites[1]
    step = jnp.stack([gradient - weights + change * centre, change]) * observations.data.observed()
    return Point(sites, *moments, centre, weights, expected, step, precision - curvature)


def evaluate(marginals: Marginals, observations: Observations, sites: Array) -> Point:
    """One regression on the sites, and the likelihood's answer to it."""
    mean, variance = observed_moments(observations, *marginals(*as_observations(sites)))
    return answered(observations, sites, (mean, variance), mean, sites[0] - sites[1] * mean)


def gain(old: Point, new: Point) -> Array:
    """The rise of the ELBO, less what `added` keeps the sites from following.

    No determinant is needed: along the way, each precision 1 / v is nearly linear in τ.
    """
    weights = old.weights + new.weights
    ratio, before, after = new.variance / old.variance - 1, old.sites[1], new.sites[1]
    between = new.variance * jnp.where(ratio == 0, 1, jnp.log1p(ratio) / ratio)
    terms = after * (new.variance - between) + before * (between - old.variance)
    terms -= (new.mean - old.mean) * weights + old.added * (new.variance - old.variance)
    return jnp.sum(new.expected - old.expected) + jnp.sum(terms) / 2


def _proposal(point: Point, past: Array, length: Array) -> Array:
    """A step of this length, from the mix of recent sites whose own step would be the shortest."""
    changes = point.standardised(past[:, 1]).reshape(len(past), -1)
    gram = inner(changes, changes)
    ridge = jnp.finfo(gram.dtype).eps ** 0.6 * jnp.diagonal(gram)
    U = native_cholesky(gram + jnp.diag(jnp.where(ridge > 0, ridge, 1))).T
    overlaps = inner(point.standardised(point.step).reshape(1, -1), changes)
    mix = jnp.nan_to_num(native_solve(U, native_solve(U, overlaps), transpose=True))
    moved, turned = matmul(mix, past.reshape(len(past), -1)).reshape(past.shape[1:])
    move = length * (point.step - turned) - moved
    # Precisions stay positive, and do not leap to values that would take many steps to undo.
    move /= jnp.maximum(move[1] * point.variance / 10, 1)
    precision = jnp.maximum(move[1], -0.8 * point.sites[1])
    return point.sites + move + (precision - move[1]) * jnp.stack([point.centre, point.centre**0])


class _Search(NamedTuple):
    point: Point
    past: Array
    length: Array
    steps: Array
    nearest: Array
    idle: Array


def search(
    evaluate: Callable[[Array], Point],
    start: Point,
    tolerance: Array,
    rounding: Array,
    most_steps: int | None = None,
) -> tuple[Point, Array, Array]:
    """The sites, how many evaluations they took, and whether they converged.

    A step that lowers the ELBO is taken back, and the next is a plain one of half the length.

    Args:
        evaluate: From sites to their point.
        start: The first sites, `unevaluated`.
        tolerance: The `Point.distance` at which to stop.
        rounding: How many nats the solver's own error may hide.
        most_steps: When to give up, if before `MAX_STEPS`.
    """

    def has_converged(state: _Search) -> Array:
        distance = state.point.distance()
        return (distance < tolerance) | (distance < rounding) & (state.idle >= _PATIENCE)

    def is_open(state: _Search) -> Array:
        is_alive = (state.steps < (most_steps or MAX_STEPS)) & (state.length > 1e-6)
        # A start that has converged still takes one step, so that a fit's errors do not add up.
        return is_alive & ((state.steps < 2) | ~has_converged(state))

    def step(state: _Search) -> _Search:
        old, is_first = state.point, state.steps == 0
        sites = jnp.where(is_first, start.sites, _proposal(old, state.past, state.length))
        new = evaluate(sites)
        is_better = (gain(old, new) > -rounding) & jnp.isfinite(new.distance())
        latest = jnp.stack([new.sites - old.sites, new.step - old.step])
        past = jnp.where(is_better & ~is_first, jnp.concatenate([latest[None], state.past[:-1]]), 0)
        point = jax.tree.map(lambda a, b: jnp.where(is_better | is_first, a, b), new, old)
        length = jnp.where(
            is_better | is_first, jnp.minimum(1.3 * state.length, 1), state.length / 2
        )
        is_nearer = point.distance() < state.nearest
        nearest = jnp.where(is_nearer, point.distance(), state.nearest)
        length = jnp.where(jnp.isfinite(nearest), length, 0)  # The first sites have failed.
        return _Search(point, past, length, state.steps + 1, nearest, (state.idle + 1) * ~is_nearer)

    # The first step only evaluates the start, so that the regression is compiled once.
    one, none = jnp.ones((), start.sites.dtype), jnp.int32(0)
    past = jnp.zeros((_MEMORY, 2, *start.sites.shape), one.dtype)
    last = lax.while_loop(is_open, step, _Search(start, past, one, none, one * jnp.inf, none))
    return last.point, last.steps, has_converged(last)
