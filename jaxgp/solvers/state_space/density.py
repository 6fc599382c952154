"""The log density of a series, whose gradient is one pass of the smoother."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.gaussian import with_gradient
from jaxgp.solvers.state_space.batched import (
    change,
    flip,
    product,
    stored,
)
from jaxgp.solvers.state_space.chunks import (
    Belief,
    Dynamics,
    JoinBasis,
    Series,
    Track,
    Vectors,
    first_chunk,
    in_chunks,
    lay_out,
)
from jaxgp.solvers.state_space.filter import Filtered, excess, run_filter, summarise
from jaxgp.solvers.state_space.smoother import Adjoint, final_adjoint, unobserve, unpredict


def _value(args: tuple[Dynamics, Series, Array]) -> Array:
    dynamics, series, tolerance = args

    def run(batch: int) -> Array:
        track = lay_out(dynamics, series, batch)
        return run_filter(track, summarise(track), lambda *_: None)[0].checked(tolerance)

    return in_chunks(run, dynamics, series)


def _transition_gradient(
    step: Track, before: Belief, earlier: Adjoint, later: Adjoint
) -> tuple[Array, Array]:
    """The gradient by D and by h through one transition, from the adjoints on either side of it.

    With E the excess covariance, the gradient by the whole transition matrix A is
    gradient (mean + E Aᵀgradient)ᵀ - curvature A E. Its block xx is D, and its block fx is hD.
    """
    outputs, (blocks, size) = len(step.y), step.D.shape[:2]
    (gradient, curvature), g = later, flip(step.g)
    excess_xf, excess_xx = excess(step, before.covariance)
    state = before.mean.x + excess_xf * earlier.gradient.f + product(excess_xx, earlier.gradient.x)
    state, moved_f = stored(state), stored(excess_xf + product(excess_xx, g))
    moved_x = flip(stored(excess_xx + change(step.D, excess_xx)))

    def outer(left: Array, right: Array) -> Array:
        """The diagonal blocks of left rightᵀ."""
        left, right = (M.reshape(blocks, size, *M.shape[1:]) for M in (left, right))
        return product(left, flip(right))

    bent = moved_f * curvature.ff + product(moved_x, curvature.xf)
    by_g = stored(product(state, flip(gradient.f)) - outputs * bent)
    by_D = outer(gradient.x, state) + outer(flip(step.h), by_g)
    by_D -= outputs * (outer(curvature.xf, moved_f) + outer(curvature.xx, moved_x))

    # h is also the stationary covariance of x with f, which the excess leaves out.
    by_xf = product(gradient.x, flip(gradient.f)) - outputs * curvature.xf
    by_ff = product(gradient.f, flip(gradient.f)) - outputs * curvature.ff
    by_excess = change(flip(step.D), by_xf) + g * by_ff
    return stored(by_D), change(step.D, by_g) - step.damped[:, None, None] * by_excess


def _start_gradient(track: Track, first: Belief, adjoint: Adjoint) -> Array:
    """The gradient by h through each chunk's start.

    There the first chunk takes f from x, and the others take xₚ from f and the rest of x.
    """
    basis, is_first = JoinBasis(track.h), first_chunk(track)
    derived = Vectors(
        is_first[None, None].astype(track.h.dtype), (basis.chosen & ~is_first) / -basis.largest
    )
    smoothed = first.mean.x + first.covariance.times(adjoint.gradient).x
    explained = first.covariance.times(adjoint.curvature.times(derived)).x
    return product(smoothed, adjoint.gradient.dot(derived)) - track.y.shape[1] * explained


def _swept_gradient(track: Track) -> tuple[Filtered, tuple]:
    """The filter's results, and the gradient by the track, from one pass of the smoother."""

    def step_back(carry: tuple, step: Track, kept: tuple) -> tuple:
        (adjoint, by_h), (before, new) = carry, kept
        later, weights, precision = unobserve(new, adjoint)
        earlier = unpredict(step, later)
        by_D, more_by_h = _transition_gradient(step, before, earlier, later)
        by_noise = (product(weights[None], weights[:, None])[0, 0] - len(weights) * precision) / 2
        return (earlier, by_h + more_by_h), (by_D, -weights, by_noise)

    summaries = summarise(track)
    filtered, kept = run_filter(track, summaries, lambda before, _, new: (before, new))
    start = final_adjoint(track, summaries, filtered.last), jnp.zeros_like(kept[1].cross.x[0])
    (adjoint, by_h), (by_D, by_y, by_noise) = track.scan(step_back, start, kept, reverse=True)
    by_h += _start_gradient(track, filtered.first, adjoint)
    return filtered, (flip(by_h.sum(-1, keepdims=True)), None, by_D, by_y, by_noise)


def _value_and_gradient(args: tuple[Dynamics, Series, Array]) -> tuple[Array, Any]:
    dynamics, series, tolerance = args

    def run(batch: int) -> tuple[Array, Any]:
        track, back = eqx.filter_vjp(lambda args: lay_out(args[0], args[1], batch), args)
        filtered, gradient = _swept_gradient(track)
        value, (by_args,) = filtered.checked(tolerance), back(Track(*gradient, None))  # type: ignore[call-arg]
        return value, jax.tree.map(lambda by: jnp.where(jnp.isnan(value), jnp.nan, by), by_args)

    return in_chunks(run, dynamics, series)


def log_density(dynamics: Dynamics, series: Series, tolerance: Array) -> Array:
    """The log density of the series, summed over its columns, in O(n).

    It is NaN if rounding has moved the filter's means by more than `tolerance` of their standard
    deviations, or its variances by more than that share.
    """
    return with_gradient(_value, _value_and_gradient, _value)((dynamics, series, tolerance))
