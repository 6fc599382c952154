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
import numpy as np
from jax import Array, lax

from jaxgp.linalg.gaussian import LOG_2PI, with_gradient
from jaxgp.linalg.modes import Modes, change, congruent_change, flip, loading, product, root
from jaxgp.linalg.platforms import Plan, per_platform
from jaxgp.linalg.primitives import chunks


class Dynamics(eqx.Module):
    """A stationary linear state-space model."""

    @abc.abstractmethod
    def __call__(self, lag: Array) -> list[Modes]:
        """Its modes over one step in each lane."""


class Series(NamedTuple):
    """Observations in time order: the time since the last, `(n, p)` values, noise, and a mask."""

    lag: Array
    y: Array
    noise: Array
    live: Array


class _Summary(NamedTuple):
    """A stretch, given the state x before it.

    Its last state is N(Ax + b, C), and its data has a likelihood in x of exp(ηᵀx - ½ xᵀJx).
    """

    A: Array
    b: Array
    C: Array
    J: Array
    eta: Array


def _observation(dynamics: Dynamics, dtype: np.dtype) -> Array:
    return loading(dynamics(jnp.zeros(1, dtype)))


def _eye(size: int, dtype: np.dtype) -> np.ndarray:
    return np.eye(size, dtype=dtype)[..., None]


def _lane_count(dynamics: Dynamics, series: Series, plan: Plan) -> int:
    """Enough lanes to fill the vector units, and few enough for their matrices to stay in cache."""
    states = jax.eval_shape(lambda d: _observation(d, series.y.dtype), dynamics).size
    n, outputs = series.y.shape
    lanes = min(plan.lanes / (states * (states + outputs)), plan.lanes_per_root * math.sqrt(n), n / 4)
    return 2 ** int(math.log2(max(lanes, 1)))


def _into_lanes(array: Array, lanes: int) -> Array:
    """From `(n, ...)` to `(steps, ..., lanes)`, padded with zeros."""
    steps = -(-len(array) // lanes)
    padded = chunks(array, steps * lanes, "constant").reshape(lanes, steps, *array.shape[1:])
    return jnp.moveaxis(padded, 0, -1)


def _out_of_lanes(array: Array, n: int) -> Array:
    return jnp.moveaxis(array, -1, 0).reshape(-1, *array.shape[1:-1])[:n]


def _predict(modes: list[Modes], mean: Array, covariance: Array) -> tuple[Array, Array]:
    """One step ahead. What differs from the stationary covariance, the identity, decays."""
    excess = covariance - _eye(len(mean), mean.dtype)
    return mean + change(modes, mean), covariance + congruent_change(modes, excess)


def _gain(h: Array, covariance: Array, step: Series) -> tuple[Array, Array]:
    """The state's covariance with the observation, and that observation's precision."""
    cross = flip(product(h, covariance))
    variance = jnp.maximum(product(h, cross)[0, 0], 0) + step.noise
    return cross, jnp.where(step.live, 1 / jnp.where(step.live, variance, 1), 0)


def _summarise(dynamics: Dynamics, series: Series) -> _Summary:
    h, (_, outputs, lanes) = _observation(dynamics, series.y.dtype), series.y.shape

    def absorb(past: _Summary, step: Series) -> tuple[_Summary, None]:
        modes = dynamics(step.lag)
        A, (b, C) = past.A + change(modes, past.A), _predict(modes, past.b, past.C)
        cross, precision = _gain(h, C, step)
        gain, reach, surprise = cross * precision, product(h, A), step.y - product(h, b)
        return _Summary(
            A - gain * reach,
            b + gain * surprise,
            C - cross * flip(cross) * precision,
            past.J + flip(reach) * reach * precision,
            past.eta + flip(reach) * surprise * precision,
        ), None

    return lax.scan(absorb, _empty(h.size, outputs, lanes, h.dtype, anchored=True), series)[0]


def _empty(size: int, outputs: int, lanes: int, dtype: np.dtype, *, anchored: bool) -> _Summary:
    """Stretches of no length. If `anchored`, the first starts from the stationary distribution."""
    eye, first = _eye(size, dtype), (jnp.arange(lanes) == 0) & anchored
    zeros = jnp.zeros((size, outputs, lanes), dtype)
    return _Summary(eye * ~first, zeros, eye * first, 0 * eye * first, zeros)


def _discount(C: Array, J: Array) -> Array:
    """(I + CJ)⁻¹, by rank-one updates whose denominators are at least 1."""

    def update(T: Array, z: Array) -> tuple[Array, None]:
        column = product(T, product(C, z[:, None]))
        return T - column * product(z[None], T) / (1 + product(z[None], column)), None

    return lax.scan(update, _eye(len(C), C.dtype) + 0 * C, root(J))[0]


def _join(first: _Summary, second: _Summary) -> _Summary:
    T = _discount(first.C, second.J)
    ahead, back = product(second.A, T), flip(product(T, first.A))
    C = product(product(ahead, first.C), flip(second.A))
    J = product(back, product(second.J, first.A))
    return _Summary(
        product(ahead, first.A),
        product(ahead, first.b + product(first.C, second.eta)) + second.b,
        (C + flip(C)) / 2 + second.C,
        (J + flip(J)) / 2 + first.J,
        product(back, second.eta - product(second.J, first.b)) + first.eta,
    )


def _shifted(summaries: _Summary, by: Array | int) -> _Summary:
    """Each lane gets the summary `by` lanes before it, or an empty one."""
    size, outputs, lanes = summaries.b.shape
    source = jnp.arange(lanes) - by
    inside = (source >= 0) & (source < lanes)
    empty = _empty(size, outputs, lanes, summaries.b.dtype, anchored=False)
    return jax.tree.map(lambda a, e: jnp.where(inside, jnp.roll(a, by, -1), e), summaries, empty)


def _beyond(summaries: _Summary, *, later: bool) -> _Summary:
    """For each lane, the summary of all earlier stretches, or of all later ones."""
    sign, lanes = -1 if later else 1, summaries.b.shape[-1]

    def double(total: _Summary, reach: Array) -> tuple[_Summary, None]:
        other = _shifted(total, sign * reach)
        return _join(total, other) if later else _join(other, total), None

    reaches = 2 ** np.arange((lanes - 1).bit_length(), dtype=np.int32)
    return _shifted(lax.scan(double, summaries, reaches)[0], sign)


def _entry(summaries: _Summary) -> tuple[Array, Array]:
    """The mean and covariance of the state before each stretch."""
    past = _beyond(summaries, later=False)
    return past.b, past.C + _eye(len(past.C), past.C.dtype) * (jnp.arange(past.C.shape[-1]) == 0)


def _exit(summaries: _Summary, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """The slope, and minus the curvature, of the later data's log density in the final mean."""
    future = _beyond(summaries, later=True)
    T = flip(_discount(covariance, future.J))
    curvature = product(T, future.J)
    return product(T, future.eta - product(future.J, mean)), (curvature + flip(curvature)) / 2


def _filter(dynamics: Dynamics, series: Series, belief: tuple, probe: Array | None = None) -> tuple:
    """Each stretch's log density and final belief, and with a probe, what the smoother needs."""
    h = _observation(dynamics, series.y.dtype)

    def absorb(carry: tuple, step: Series) -> tuple:
        total, belief = carry
        mean, covariance = _predict(dynamics(step.lag), *belief)
        cross, precision = _gain(h, covariance, step)
        surprise = step.y - product(h, mean)
        log_variance = LOG_2PI * step.live.astype(h.dtype) - jnp.log(precision + ~step.live)
        total -= 0.5 * (precision * product(surprise, flip(surprise))[0, 0] + len(step.y) * log_variance)
        kept = None
        if probe is not None:
            kept = cross, precision, surprise, product(probe, mean), product(probe, covariance)
        mean += cross * precision * surprise
        return (total, (mean, covariance - cross * flip(cross) * precision)), kept

    start = (jnp.zeros_like(series.noise[0]), belief)
    (total, belief), kept = lax.scan(jax.checkpoint(absorb, prevent_cse=False), start, series)
    return total.sum(), belief, kept


def _in_lanes(function: Callable, dynamics: Dynamics, series: Series) -> Any:
    """`function(dynamics, series)`, with the series cut into as many lanes as suit the platform."""
    return per_platform(
        lambda lanes: function(dynamics, Series(*(_into_lanes(a, lanes) for a in series))),
        lambda plan: _lane_count(dynamics, series, plan),
    )


def _value(args: tuple[Dynamics, Series]) -> Array:
    return _in_lanes(lambda d, s: _filter(d, s, _entry(_summarise(d, s)))[0], *args)


def _value_and_gradient(args: tuple[Dynamics, Series]) -> tuple[Array, Any]:
    """Only the second pass is differentiated: the summaries give the cotangent at each lane's end."""

    def run(dynamics: Dynamics, series: Series) -> tuple[Array, Any]:
        summaries = _summarise(dynamics, series)
        entry = _entry(summaries)
        (value, belief), back = eqx.filter_vjp(lambda *a: _filter(*a, entry)[:2], dynamics, series)
        slope, curvature = _exit(summaries, *belief)
        by_covariance = 0.5 * (product(slope, flip(slope)) - slope.shape[1] * curvature)
        by_dynamics, by_series = back((jnp.ones_like(value), (slope, by_covariance)))
        return value, (by_dynamics, jax.tree.map(lambda a: _out_of_lanes(a, n), by_series))

    n = len(args[1].y)
    return _in_lanes(run, *args)


def log_density(dynamics: Dynamics, series: Series) -> Array:
    """The log density of the series, summed over its columns, in O(n)."""
    return with_gradient(_value, _value_and_gradient, _value)((dynamics, series))


class Smoothed(NamedTuple):
    """At each time: the probe's posterior, the entry of K⁻¹y, and the diagonal entry of K⁻¹."""

    mean: Array
    variance: Array
    weights: Array
    precision: Array


def smooth(dynamics: Dynamics, series: Series, probe: Array) -> Smoothed:
    """The posterior of `probe · state`, by the Bryson-Frazier recursion, which inverts nothing."""
    h, n = _observation(dynamics, series.y.dtype), len(series.y)

    def step_back(carry: tuple, item: tuple) -> tuple:
        (slope, curvature), (lag, (cross, precision, surprise, mean, probed)) = carry, item
        gain = flip(cross) * precision
        weights, pulled = surprise * precision - product(gain, slope), product(gain, curvature)
        own = precision + product(pulled, flip(gain))
        slope = slope + flip(h) * weights
        curvature = curvature - (flip(h) * pulled + flip(pulled) * h) + flip(h) * h * own
        variance = product(probe - product(probed, curvature), flip(probed))
        found = Smoothed((mean + product(probed, slope))[0], variance[0, 0], weights[0], own[0, 0])
        modes = dynamics(lag)
        slope += change(modes, slope, transpose=True)
        return (slope, curvature + congruent_change(modes, curvature, transpose=True)), found

    def run(dynamics: Dynamics, series: Series) -> Smoothed:
        summaries = _summarise(dynamics, series)
        _, belief, kept = _filter(dynamics, series, _entry(summaries), probe)
        found = lax.scan(step_back, _exit(summaries, *belief), (series.lag, kept), reverse=True)[1]
        return Smoothed(*(_out_of_lanes(a, n) for a in found))

    return _in_lanes(run, dynamics, series)


def simulate(dynamics: Dynamics, lag: Array, key: Array, num: int) -> Array:
    """Draws from the prior, of shape `(n, num)`."""
    h, n = _observation(dynamics, lag.dtype), len(lag)
    keys = jax.random.split(key)

    def run(dynamics: Dynamics, series: Series) -> Array:
        steps, _, lanes = series.y.shape
        empty = _empty(h.size, num, lanes, lag.dtype, anchored=True)

        def advance(carry: tuple, item: tuple) -> tuple:
            modes, shocks = dynamics(item[0]), jax.random.normal(item[1], empty.b.shape, lag.dtype)
            b, spread = _predict(modes, carry[1], empty.J)
            A, b = carry[0] + change(modes, carry[0]), b + product(flip(root(spread)), shocks)
            return (A, b), (product(h, A), product(h, b))

        first = product(empty.C, jax.random.normal(keys[0], empty.b.shape, lag.dtype))
        items = series.lag, jax.random.split(keys[1], steps)
        (A, b), (reach, own) = lax.scan(advance, (empty.A, first), items)
        entry, _ = _entry(empty._replace(A=A, b=b))
        return _out_of_lanes((own + product(reach, entry[None]))[:, 0], n)

    return _in_lanes(run, dynamics, Series(lag, jnp.zeros((n, num), lag.dtype), lag, lag))
