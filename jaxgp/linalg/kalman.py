"""Kalman filtering and smoothing, parallel in time.

The series is cut into stretches that run side by side, one in each lane. A first pass sums up each
stretch as a function of the unknown state before it. A scan over those summaries, in log(lanes)
steps, gives each stretch the exact belief at its start and the information in all later data. The
ordinary filter and smoother then run within every stretch at once.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg import stretches
from jaxgp.linalg.gaussian import LOG_2PI, with_gradient
from jaxgp.linalg.modes import Modes, change, congruent_change, eye, flip, product, root
from jaxgp.linalg.platforms import Plan, per_platform
from jaxgp.linalg.streaming import chunks


class Dynamics(eqx.Module):
    """A stationary linear state-space model."""

    @abc.abstractmethod
    def __call__(self, lag: Array) -> Modes:
        """Its modes over one step in each lane."""


class Series(NamedTuple):
    """Observations in time order: the time since the last, `(n, p)` values, noise, and a mask."""

    lag: Array
    y: Array
    noise: Array
    live: Array


class _Track(NamedTuple):
    """A series in lanes, with its transitions less the identity, D, and its observation row, h."""

    h: Array
    damped: Array
    D: Array
    y: Array
    noise: Array
    live: Array

    def scan(self, body: Callable, start: Any, extra: Any = None, *, reverse: bool = False) -> Any:
        """Calls `body(carry, step, extra)` for each step of the stretches, all at once."""

        def step(carry: Any, item: tuple) -> Any:
            return body(carry, _Track(self.h, self.damped, *item[0]), item[1])

        return lax.scan(step, start, (self[2:], extra), reverse=reverse)


class _Innovation(NamedTuple):
    """An observation's covariance with the state, and its surprise, both over its deviation."""

    cross: Array
    surprise: Array
    deviation: Array


def _into_lanes(array: Array, lanes: int) -> Array:
    """From `(n, ...)` to `(steps, ..., lanes)`, padded with zeros."""
    steps = -(-len(array) // lanes)
    padded = chunks(array, steps * lanes, "constant").reshape(lanes, steps, *array.shape[1:])
    return jnp.moveaxis(padded, 0, -1)


def _out_of_lanes(array: Array, n: int) -> Array:
    return jnp.moveaxis(array, -1, 0).reshape(-1, *array.shape[1:-1])[:n]


def _lay_out(dynamics: Dynamics, series: Series, lanes: int) -> _Track:
    lag, *rows = (_into_lanes(array, lanes) for array in series)
    D = lax.map(jax.checkpoint(lambda lag: dynamics(lag).change, prevent_cse=False), lag)
    _, loading, damped = dynamics(lag[0, :1])
    return _Track(loading.reshape(1, -1, 1), damped, D, *rows)


def _per_platform(function: Callable[[int], Any], dynamics: Dynamics, series: Series) -> Any:
    """`function(lanes)`: enough lanes to fill the vector units, and few enough to stay in cache."""
    states = jax.eval_shape(lambda d, lag: d(lag).loading, dynamics, series.lag[:1]).size
    n, outputs = series.y.shape

    def lanes(plan: Plan) -> int:
        fit = plan.lanes / (states * (states + outputs))
        most = int(min(fit, plan.lanes_per_root * math.sqrt(n), n / 4))
        # An odd number of cache lines keeps the rows of a matrix out of each other's cache sets.
        return max(most, 1) if most < 16 else 16 * (most // 16) - 8

    return per_platform(function, lanes)


def _excess(step: _Track, covariance: Array) -> Array:
    """The part of a covariance that the transition acts on: all but the stationary identity.

    A rotation leaves the identity as it is, and there subtracting it would only add rounding error.
    """
    return covariance - eye(len(covariance), covariance.dtype) * step.damped[:, None, None]


def _predict(step: _Track, mean: Array, covariance: Array) -> tuple[Array, Array]:
    moved = congruent_change(step.D, _excess(step, covariance))
    return mean + change(step.D, mean), covariance + moved


def _observe(step: _Track, mean: Array, covariance: Array) -> tuple[tuple, _Innovation]:
    """The belief after an observation. One that is missing has an infinite deviation."""
    cross = flip(product(step.h, covariance))
    variance = jnp.maximum(product(step.h, cross)[0, 0], 0) + step.noise
    deviation = jnp.where(step.live, jnp.sqrt(jnp.where(step.live, variance, 1)), jnp.inf)
    # XLA computes a quotient once, where it would compute a product again for every use.
    cross, surprise = cross / deviation, (step.y - product(step.h, mean)) / deviation
    belief = mean + cross * surprise, covariance - cross * flip(cross)
    return belief, _Innovation(cross, surprise, deviation)


@jax.jit
def _summarise(track: _Track) -> stretches.Summary:
    def absorb(past: stretches.Summary, step: _Track, _: None) -> tuple:
        A = past.A + change(step.D, past.A)
        (b, C), new = _observe(step, *_predict(step, past.b, past.C))
        reach = product(step.h, A) / new.deviation
        J, eta = past.J + flip(reach) * reach, past.eta + flip(reach) * new.surprise
        return stretches.Summary(A - new.cross * reach, b, C, J, eta), None

    _, outputs, lanes = track.y.shape
    start = stretches.empty(track.h.size, outputs, lanes, track.h.dtype, anchored=True)
    return track.scan(absorb, start)[0]


def _filter(track: _Track, summaries: stretches.Summary, keep: Callable) -> tuple:
    """The log density, each stretch's final belief, and `keep(before, predicted, innovation)`."""

    def absorb(carry: tuple, step: _Track, _: None) -> tuple:
        total, before = carry
        predicted = _predict(step, *before)
        belief, new = _observe(step, *predicted)
        normaliser = jnp.where(step.live, LOG_2PI / 2 + jnp.log(new.deviation), 0)
        total -= product(new.surprise, flip(new.surprise))[0, 0] / 2 + len(step.y) * normaliser
        return (total, belief), keep(before, predicted, new)

    start = jnp.zeros_like(track.noise[0]), stretches.entry(summaries)
    (total, belief), kept = track.scan(absorb, start)
    return total.sum(), belief, kept


def _unobserve(h: Array, new: _Innovation, slope: Array, curvature: Array) -> tuple:
    """Takes the slope and minus the curvature of the later data's density back past an observation.

    This is the Bryson-Frazier recursion, which inverts nothing. It also gives the observation's
    entry of K⁻¹y, its diagonal entry of K⁻¹, and the curvature times its gain.
    """
    cross = flip(new.cross)
    weights = (new.surprise - product(cross, slope)) / new.deviation
    pulled = product(cross, curvature) / new.deviation
    precision = (1 / new.deviation + product(pulled, new.cross)) / new.deviation
    curvature = curvature - (flip(h) * pulled + flip(pulled) * h) + flip(h) * h * precision
    return (slope + flip(h) * weights, curvature), weights, precision[0, 0], pulled


def _unpredict(D: Array, slope: Array, curvature: Array) -> tuple[Array, Array]:
    return slope + change(flip(D), slope), curvature + congruent_change(flip(D), curvature)


def _value(args: tuple[Dynamics, Series]) -> Array:
    def run(lanes: int) -> Array:
        track = _lay_out(*args, lanes)
        return _filter(track, _summarise(track), lambda *_: None)[0]

    return _per_platform(run, *args)


def _swept_gradient(track: _Track) -> tuple[Array, tuple]:
    """The log density, and its gradient by the track, from one pass of the smoother."""
    outputs, (blocks, size) = track.y.shape[1], track.D.shape[1:3]

    def step_back(carry: tuple, step: _Track, kept: tuple) -> tuple:
        (later, (mean, covariance), by_h), (before, new) = carry, kept
        (slope, curvature), weights, precision, pulled = _unobserve(step.h, new, *later)
        by_h += product(mean + product(covariance, later[0]), flip(weights))
        by_h -= outputs * (new.cross / new.deviation - product(covariance, flip(pulled)))
        by_noise = (product(weights, flip(weights))[0, 0] - outputs * precision) / 2

        # With E the excess covariance, the gradient by A is
        # slope (mean + E Aᵀslope)ᵀ - curvature A E.
        earlier = _unpredict(step.D, slope, curvature)
        excess = _excess(step, before[1])
        state = before[0] + product(excess, earlier[0])
        left, right, bent, moved = (
            M.reshape(blocks, size, *M.shape[1:])
            for M in (slope, state, curvature, flip(excess + change(step.D, excess)))
        )
        by_D = product(left, flip(right)) - outputs * product(bent, flip(moved))
        return (earlier, before, by_h), (by_D, -weights[0], by_noise)

    summaries = _summarise(track)
    value, belief, kept = _filter(track, summaries, lambda before, _, new: (before, new))
    start = stretches.outlook(summaries, *belief), belief, jnp.zeros_like(belief[0][:, :1])
    (_, _, by_h), (by_D, by_y, by_noise) = track.scan(step_back, start, kept, reverse=True)
    return value, (flip(by_h.sum(-1, keepdims=True)), None, by_D, by_y, by_noise)


def _value_and_gradient(args: tuple[Dynamics, Series]) -> tuple[Array, Any]:
    def run(lanes: int) -> tuple[Array, Any]:
        track, back = eqx.filter_vjp(lambda pair: _lay_out(pair[0], pair[1], lanes), args)
        value, gradient = _swept_gradient(track)
        return value, back(_Track(*gradient, None))[0]  # type: ignore[call-arg]

    return _per_platform(run, *args)


def log_density(dynamics: Dynamics, series: Series) -> Array:
    """The log density of the series, summed over its columns, in O(n)."""
    return with_gradient(_value, _value_and_gradient, _value)((dynamics, series))


class Smoothed(NamedTuple):
    """At each time: the probe's posterior, the entry of K⁻¹y, and the diagonal entry of K⁻¹."""

    mean: Array
    variance: Array
    weights: Array
    precision: Array


@jax.jit
def smooth(dynamics: Dynamics, series: Series, probe: Array) -> Smoothed:
    """The posterior of `probe · state`, keeping one vector and no matrix for each time."""
    probe = probe.reshape(1, -1, 1)

    def keep(_: tuple, predicted: tuple, new: _Innovation) -> tuple:
        return new, product(probe, predicted[0]), product(probe, predicted[1])

    def step_back(later: tuple, step: _Track, kept: tuple) -> tuple:
        new, mean, probed = kept
        (slope, curvature), weights, precision, _ = _unobserve(step.h, new, *later)
        variance = product(probe - product(probed, curvature), flip(probed))[0, 0]
        found = Smoothed((mean + product(probed, slope))[0], variance, weights[0], precision)
        return _unpredict(step.D, slope, curvature), found

    def run(lanes: int) -> Smoothed:
        track = _lay_out(dynamics, series, lanes)
        summaries = _summarise(track)
        _, belief, kept = _filter(track, summaries, keep)
        found = track.scan(step_back, stretches.outlook(summaries, *belief), kept, reverse=True)[1]
        return Smoothed(*(_out_of_lanes(array, len(series.y)) for array in found))

    return _per_platform(run, dynamics, series)


def simulate(dynamics: Dynamics, lag: Array, key: Array, num: int) -> Array:
    """Draws from the prior, of shape `(n, num)`."""
    series, keys = (
        Series(lag, jnp.zeros((len(lag), num), lag.dtype), lag, lag),
        jax.random.split(key),
    )

    def run(lanes: int) -> Array:
        track = _lay_out(dynamics, series, lanes)
        start = stretches.empty(track.h.size, num, lanes, lag.dtype, anchored=True)

        def shocks(key: Array) -> Array:
            return jax.random.normal(key, start.b.shape, lag.dtype)

        def advance(carry: tuple, step: _Track, key: Array) -> tuple:
            b, spread = _predict(step, carry[1], start.J)
            A, b = carry[0] + change(step.D, carry[0]), b + product(flip(root(spread)), shocks(key))
            return (A, b), (product(step.h, A), product(step.h, b))

        first = start.A, product(start.C, shocks(keys[0]))
        (A, b), (reach, own) = track.scan(advance, first, jax.random.split(keys[1], len(track.y)))
        entry, _ = stretches.entry(start._replace(A=A, b=b))
        return _out_of_lanes((own + product(reach, entry[None]))[:, 0], len(lag))

    return _per_platform(run, dynamics, series)
