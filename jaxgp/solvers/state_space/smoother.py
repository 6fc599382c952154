"""Kalman smoothing: a backward pass over the filter's chunks."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.solvers.state_space.batched import (
    change,
    congruent_change,
    flip,
    product,
    stored,
)
from jaxgp.solvers.state_space.chunks import (
    Belief,
    Blocks,
    Dynamics,
    Innovation,
    JoinBasis,
    Series,
    Track,
    Vectors,
    in_chunks,
    lay_out,
    on_both_sides,
    out_of_chunks,
)
from jaxgp.solvers.state_space.filter import run_filter, summarise
from jaxgp.solvers.state_space.joins import Summary, outlook


class Adjoint(NamedTuple):
    """The gradient, and minus the Hessian, of the later data's log density by a belief's mean."""

    gradient: Vectors
    curvature: Blocks


def final_adjoint(track: Track, summaries: Summary, last: Belief) -> Adjoint:
    """The adjoint at the end of each chunk."""
    basis = JoinBasis(track.h)
    gradient, curvature = outlook(summaries, *basis.reduce_belief(last))
    return Adjoint(basis.pull_back(gradient), on_both_sides(basis.pull_back, curvature))


def unobserve(new: Innovation, later: Adjoint) -> tuple[Adjoint, Array, Array]:
    """Takes the adjoint back past an observation.

    This is the Bryson-Frazier recursion, which inverts nothing. It also gives the observation's
    entry of K⁻¹y and its diagonal entry of K⁻¹. The curvature is multiplied by I - gain · h on each
    side. Expanding that product would cancel at the first observation after a gap.
    """
    gradient, (ff, xf, xx) = later
    gain = Vectors(new.cross.f / new.deviation, new.cross.x / new.deviation)
    own = new.surprise / new.deviation - product(flip(gain.x), gradient.x)
    # Rounding leaves xx slightly asymmetric, and xf stands for both of its sides.
    pulled = stored(product(xx + flip(xx), gain.x) / 2)
    mixed = product(flip(gain.x), xf)
    base = (1 / new.deviation) ** 2 + product(flip(gain.x), pulled)
    curvature = Blocks(
        base + new.retained * (new.retained * ff - 2 * mixed), new.retained * xf - pulled, xx
    )
    earlier = Adjoint(Vectors(own + new.retained * gradient.f, gradient.x), curvature)
    weights, precision = own - gain.f * gradient.f, base + gain.f * (gain.f * ff + 2 * mixed)
    return earlier, weights[0], precision[0, 0]


def unpredict(step: Track, later: Adjoint) -> Adjoint:
    """Takes the adjoint back past a transition."""
    gradient, (ff, xf, xx) = later
    D, g = flip(step.D), flip(step.g)
    moved = stored(xf + change(D, xf))
    xf = moved + g * ff
    xx += congruent_change(D, xx) + (g * flip(xf) + moved * flip(g))
    gradient = Vectors(gradient.f, gradient.x + (change(D, gradient.x) + g * gradient.f))
    return Adjoint(gradient, Blocks(ff, xf, xx))


class Smoothed(NamedTuple):
    """What the smoother finds at each time.

    Attributes:
        mean: The probe's posterior mean.
        variance: Its posterior variance.
        filtered_variance: Its variance given the data up to that time.
        weights: The entry of K⁻¹y.
        precision: The diagonal entry of K⁻¹.
    """

    mean: Array
    variance: Array
    filtered_variance: Array
    weights: Array
    precision: Array


@jax.jit
def smooth(dynamics: Dynamics, series: Series, probe: Array | None = None) -> Smoothed:
    """The posterior of `probe · x`, or else of f, keeping vectors and no matrix for each time."""

    def keep(_: Belief, after: Belief, new: Innovation) -> tuple:
        mean, (ff, xf, xx) = after
        if probe is None:
            return new, mean.f, ff, Vectors(ff, xf)
        row = probe.reshape(1, -1, 1)
        cross = Vectors(product(row, xf), flip(product(row, xx)))
        return new, product(row, mean.x), product(row, cross.x), cross

    def step_back(adjoint: Adjoint, step: Track, kept: tuple) -> tuple:
        new, mean, filtered, cross = kept
        # The difference cannot resolve less than the rounding error of its terms.
        least = 2 * jnp.finfo(filtered.dtype).eps * jnp.abs(filtered)
        variance = jnp.maximum(filtered - cross.dot(adjoint.curvature.times(cross)), least)
        mean += cross.dot(adjoint.gradient)
        later, weights, precision = unobserve(new, adjoint)
        found = Smoothed(mean[0], variance[0, 0], filtered[0, 0], weights, precision)
        return unpredict(step, later), found

    def run(batch: int) -> Smoothed:
        track = lay_out(dynamics, series, batch)
        summaries = summarise(track)
        filtered, kept = run_filter(track, summaries, keep)
        start = final_adjoint(track, summaries, filtered.last)
        _, found = track.scan(step_back, start, kept, reverse=True)
        return Smoothed(*(out_of_chunks(array, len(series.y)) for array in found))

    return in_chunks(run, dynamics, series)


def _reversed_if(backward: Array, arrays: Any) -> Any:
    return lax.cond(backward, lambda: jax.tree.map(lambda a: a[::-1], arrays), lambda: arrays)


def smoothed_moments(
    dynamics: Dynamics, series: Series, probe: Array | None, wanted: Array
) -> tuple[Array, Array]:
    """The means and variances of `smooth`, with more care where the mask `wanted` is true.

    The smoother subtracts what the later data explains from the filter's variance. Just before the
    data, or at the end of a gap, almost nothing is left. If that costs a wanted variance half its
    digits, the series is smoothed backward as well, which a stationary kernel allows, and each time
    takes the direction in which the filter knew more.
    """
    limit = math.sqrt(jnp.finfo(series.y.dtype).eps)

    def improve(best: tuple, backward: Array) -> tuple:
        lag = jnp.where(backward, series.lags_backward(), series.lag)
        turned = _reversed_if(backward, series._replace(lag=lag))
        mean, variance, filtered = _reversed_if(backward, smooth(dynamics, turned, probe)[:3])
        keep = backward & (best[2] <= filtered)
        return (
            jnp.where(keep[:, None], best[0], mean),
            jnp.where(keep, best[1], variance),
            filtered,
        )

    def attempt(best: tuple, backward: Array) -> tuple:
        _, variance, filtered = best
        needed = ~backward | jnp.any(wanted & (variance < limit * filtered))
        return lax.cond(needed, improve, lambda best, _: best, best, backward), None

    # In a loop, the two directions share one compiled smoother.
    start = jax.tree.map(jnp.zeros_like, (series.y, series.noise, series.noise))
    (mean, variance, _), _ = lax.scan(attempt, start, jnp.array([False, True]))
    return mean, variance
