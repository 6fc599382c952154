"""Kalman filtering and smoothing, parallel in time.

The series is cut into chunks that run side by side, one in each lane. A first pass sums up each
chunk as a function of the unknown state before it. A scan over those summaries, in log(lanes)
steps, gives each chunk the exact belief at its start and the information in all later data. The
ordinary filter and smoother then run within every chunk at once.

The observed value f = hx is carried as one more state beside x. Data can fix a sum to many more
digits than any of its terms, and its variance could not then be recovered from theirs. So the
transition is [[1, hD], [0, I + D]], and an observation reads f alone.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.gaussian import LOG_2PI, with_gradient
from jaxgp.linalg.modes import Modes, change, congruent_change, eye, flip, product, root, stored
from jaxgp.linalg.platforms import Plan, per_platform
from jaxgp.linalg.streaming import chunks
from jaxgp.linalg.stretches import Summary, empty, entry, outlook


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

    @property
    def g(self) -> Array:
        """hD, which gives the change in f over one step."""
        return stored(flip(change(flip(self.D), flip(self.h))))

    def scan(self, body: Callable, start: Any, extra: Any = None, *, reverse: bool = False) -> Any:
        """Calls `body(carry, step, extra)` for each step of the chunks, all at once."""

        def step(carry: Any, item: tuple) -> Any:
            # On a CPU, XLA does not vectorise arithmetic that it has fused with the step's slice.
            (D, *rows), extra = lax.optimization_barrier(item)
            return body(carry, _Track(self.h, self.damped, stored(D), *rows), extra)

        return lax.scan(step, start, (self[2:], extra), reverse=reverse)


class _Vectors(NamedTuple):
    """Columns over f and x, of shapes `(1, columns, lanes)` and `(states, columns, lanes)`."""

    f: Array
    x: Array

    def dot(self, other: "_Vectors") -> Array:
        """The inner product of each column with each of the other's."""
        return flip(self.f) * other.f + product(flip(self.x), other.x)


class _Symmetric(NamedTuple):
    """A symmetric matrix over f and x, by blocks."""

    ff: Array
    xf: Array
    xx: Array

    def times(self, v: _Vectors) -> _Vectors:
        return _Vectors(_Vectors(self.ff, self.xf).dot(v), self.xf * v.f + product(self.xx, v.x))


class _Belief(NamedTuple):
    """A Gaussian over f and x."""

    mean: _Vectors
    covariance: _Symmetric


class _Adjoint(NamedTuple):
    """The gradient, and minus the Hessian, of the later data's log density by a belief's mean."""

    gradient: _Vectors
    curvature: _Symmetric


class _Innovation(NamedTuple):
    """What an observation brings. One that is missing has an infinite deviation.

    Attributes:
        cross: Its covariance with the state, over its deviation.
        surprise: Its difference from its predicted mean, over its deviation.
        deviation: Its predicted standard deviation.
        retained: The noise's share of its variance. That is 1 - gain for f, without cancellation.
    """

    cross: _Vectors
    surprise: Array
    deviation: Array
    retained: Array


class _JoinBasis:
    """The states in which chunks are joined: x, with f / hₚ in place of the most loaded, xₚ.

    Having no state to spare, they keep rounding errors from driving f and hx apart along a series.
    """

    def __init__(self, h: Array) -> None:
        self.h = h
        self.chosen = (jnp.arange(h.size) == jnp.argmax(jnp.abs(h)))[:, None, None]
        loading = self._row(flip(h))
        self.loading = jnp.where(loading == 0, 1, loading)

    def _row(self, M: Array) -> Array:
        return jnp.sum(M, axis=0, where=self.chosen, keepdims=True)

    def prior(self) -> Array:
        """The stationary covariance."""
        states = self.reduce(_Vectors(self.h, jnp.asarray(eye(self.h.size, self.h.dtype))))
        return product(states, flip(states))

    def reduce(self, v: _Vectors) -> Array:
        """From f and x to this basis."""
        return jnp.where(self.chosen, v.f / self.loading, v.x)

    def expand(self, M: Array) -> _Vectors:
        """From this basis to f and x."""
        others = product(jnp.where(flip(self.chosen), 0, self.h / self.loading), M)
        return _Vectors(self._row(M) * self.loading, M - self.chosen * others)

    def pull_back(self, M: Array) -> _Vectors:
        """The transpose of `reduce`, which takes a gradient in this basis to one by f and x."""
        return _Vectors(self._row(M) / self.loading, jnp.where(self.chosen, 0, M))

    def reduce_belief(self, belief: _Belief) -> tuple[Array, Array]:
        """The mean and covariance in this basis."""
        ff, xf, xx = belief.covariance
        columns = self.reduce(_Vectors(ff, xf)), self.reduce(_Vectors(flip(xf), xx))
        return self.reduce(belief.mean), self.reduce(_Vectors(*map(flip, columns)))


def _on_both_sides(convert: Callable[[Array], _Vectors], M: Array) -> _Symmetric:
    """T M Tᵀ, for a symmetric M and the linear map T of `convert`."""
    half = convert(M)
    return _Symmetric(*convert(flip(half.f)), convert(flip(half.x)).x)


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


def _excess(step: _Track, covariance: _Symmetric) -> tuple[Array, Array]:
    """The part of a covariance that the transition acts on, as its blocks xf and xx.

    That is all but the stationary covariance, which is the identity for x. A rotation leaves the
    identity as it is, and there subtracting it would only add rounding error.
    """
    _, xf, xx = covariance
    damped = step.damped[:, None, None]
    return xf - flip(step.h) * damped, xx - eye(len(xx), xx.dtype) * damped


def _drift(step: _Track, v: _Vectors) -> _Vectors:
    """What the transition adds to the columns."""
    return _Vectors(product(step.g, v.x), change(step.D, v.x))


def _updated(v: _Vectors, drift: _Vectors, cross: _Vectors, surprise: Array) -> _Vectors:
    """v + drift + cross · surprise.

    The small terms are added first. Alone, a steady drift would round the same way at every step.
    """
    return _Vectors(v.f + (drift.f + cross.f * surprise), v.x + (drift.x + cross.x * surprise))


def _predict(step: _Track, covariance: _Symmetric) -> _Symmetric:
    """The covariance after the transition."""
    (ff, xf, xx), (excess_xf, excess_xx) = covariance, _excess(step, covariance)
    damped, g = step.damped[:, None, None], flip(step.g)
    shift = stored(product(xx, g))
    # D + Dᵀ is far smaller than D, so the process noise is formed apart from the covariance.
    decay = change(step.D + flip(step.D), flip(step.h) * damped)
    return _Symmetric(
        jnp.maximum(ff + product(step.g, 2 * excess_xf + (shift - g * damped)), 0),
        xf + (shift + change(step.D, xf + shift - g * damped) - decay),
        xx + congruent_change(step.D, excess_xx),
    )


def _filter_step(step: _Track, before: _Belief) -> tuple[_Belief, _Innovation]:
    """The belief after a transition and an observation."""
    drift, (ff, xf, xx) = _drift(step, before.mean), _predict(step, before.covariance)
    variance = jnp.where(step.live, ff[0, 0] + step.noise, 1)
    deviation = jnp.where(step.live, jnp.sqrt(variance), jnp.inf)
    retained = jnp.where(step.live, step.noise, 1) / variance
    # XLA computes a quotient once, where it would compute a product again for every use.
    cross = _Vectors(ff / deviation, xf / deviation)
    surprise = (step.y - before.mean.f - drift.f) / deviation
    after = _Belief(
        _updated(before.mean, drift, cross, surprise),
        _Symmetric(ff * retained, xf * retained, xx - cross.x * flip(cross.x)),
    )
    return after, _Innovation(cross, surprise, deviation, retained)


def _is_first(track: _Track) -> Array:
    return jnp.arange(track.y.shape[-1]) == 0


def _start(track: _Track, mean: Array, covariance: Array) -> _Belief:
    """Beliefs from the basis of the joins, with the prior added to the first chunk's."""
    basis = _JoinBasis(track.h)
    covariance += basis.prior() * _is_first(track)
    return _Belief(basis.expand(mean), _on_both_sides(basis.expand, covariance))


@jax.jit
def _summarise(track: _Track) -> Summary:
    def absorb(carry: tuple, step: _Track, _: None) -> tuple:
        A, belief, J, eta = carry
        drift, (belief, new) = _drift(step, A), _filter_step(step, belief)
        reach = (A.f + drift.f) / new.deviation
        A = _updated(A, drift, new.cross, -reach)
        return (A, belief, J + flip(reach) * reach, eta + flip(reach) * new.surprise), None

    basis, (_, outputs, lanes) = _JoinBasis(track.h), track.y.shape
    A, b, C, J, eta = empty(track.h.size, outputs, lanes, track.h.dtype)
    start = basis.expand(A * ~_is_first(track)), _start(track, b, C), J, eta
    (moved, belief, J, eta), _ = track.scan(absorb, start)
    return Summary(basis.reduce(moved), *basis.reduce_belief(belief), J, eta)


class _Filtered(NamedTuple):
    """What the filter finds.

    Attributes:
        log_density: That of the whole series.
        misfit: The mean square of the surprises, which is at most about 1 if the model is right.
        first: The belief before each chunk, which comes from the joins.
        last: The belief after each chunk.
    """

    log_density: Array
    misfit: Array
    first: _Belief
    last: _Belief

    def checked(self, tolerance: Array) -> Array:
        """The log density, or NaN if rounding errors are over that share of the error bars.

        Each chunk should end with the belief that the joins gave to the next. The two are computed
        in different ways, so their difference measures the error.
        """
        _, misfit, first, last = lax.stop_gradient(self)
        variance = last.covariance.ff[..., :-1]
        shift = first.mean.f[..., 1:] - last.mean.f[..., :-1]
        spread = first.covariance.ff[..., 1:] - variance
        # A fit must be able to start from a model whose error bars are far too small for the data.
        is_sound = jnp.all(shift**2 <= tolerance**2 * variance * jnp.maximum(misfit, 1))
        is_sound &= jnp.all(jnp.abs(spread) <= tolerance * variance)
        return self.log_density * jnp.where(is_sound, 1, jnp.nan).astype(variance.dtype)


def _filter(track: _Track, summaries: Summary, keep: Callable) -> tuple[_Filtered, Any]:
    """The filter's results, and `keep(before, after, innovation)` for each step."""

    def absorb(carry: tuple, step: _Track, _: None) -> tuple:
        squares, normaliser, before = carry
        after, new = _filter_step(step, before)
        squares += product(new.surprise, flip(new.surprise))[0, 0]
        normaliser += jnp.where(step.live, LOG_2PI / 2 + jnp.log(new.deviation), 0)
        return (squares, normaliser, after), keep(before, after, new)

    first, zeros = _start(track, *entry(summaries)), jnp.zeros_like(track.noise[0])
    (squares, normaliser, last), kept = track.scan(absorb, (zeros, zeros, first))
    log_density = -jnp.sum(squares / 2 + track.y.shape[1] * normaliser)
    return _Filtered(log_density, squares.sum() / track.y.size, first, last), kept


def _final_adjoint(track: _Track, summaries: Summary, last: _Belief) -> _Adjoint:
    """The adjoint at the end of each chunk."""
    basis = _JoinBasis(track.h)
    gradient, curvature = outlook(summaries, *basis.reduce_belief(last))
    return _Adjoint(basis.pull_back(gradient), _on_both_sides(basis.pull_back, curvature))


def _unobserve(new: _Innovation, later: _Adjoint) -> tuple[_Adjoint, Array, Array]:
    """Takes the adjoint back past an observation.

    This is the Bryson-Frazier recursion, which inverts nothing. It also gives the observation's
    entry of K⁻¹y and its diagonal entry of K⁻¹. The curvature is multiplied by I - gain · h on each
    side. Expanding that product would cancel at the first observation after a gap.
    """
    gradient, (ff, xf, xx) = later
    gain = _Vectors(new.cross.f / new.deviation, new.cross.x / new.deviation)
    own = new.surprise / new.deviation - product(flip(gain.x), gradient.x)
    # Rounding leaves xx slightly asymmetric, and xf stands for both of its sides.
    pulled = stored(product(xx + flip(xx), gain.x) / 2)
    mixed = product(flip(gain.x), xf)
    base = (1 / new.deviation) ** 2 + product(flip(gain.x), pulled)
    curvature = _Symmetric(
        base + new.retained * (new.retained * ff - 2 * mixed), new.retained * xf - pulled, xx
    )
    earlier = _Adjoint(_Vectors(own + new.retained * gradient.f, gradient.x), curvature)
    weights, precision = own - gain.f * gradient.f, base + gain.f * (gain.f * ff + 2 * mixed)
    return earlier, weights[0], precision[0, 0]


def _unpredict(step: _Track, later: _Adjoint) -> _Adjoint:
    """Takes the adjoint back past a transition."""
    gradient, (ff, xf, xx) = later
    D, g = flip(step.D), flip(step.g)
    moved = stored(xf + change(D, xf))
    xf = moved + g * ff
    xx += congruent_change(D, xx) + (g * flip(xf) + moved * flip(g))
    gradient = _Vectors(gradient.f, gradient.x + (change(D, gradient.x) + g * gradient.f))
    return _Adjoint(gradient, _Symmetric(ff, xf, xx))


def _value(args: tuple[Dynamics, Series, Array]) -> Array:
    dynamics, series, tolerance = args

    def run(lanes: int) -> Array:
        track = _lay_out(dynamics, series, lanes)
        return _filter(track, _summarise(track), lambda *_: None)[0].checked(tolerance)

    return _per_platform(run, dynamics, series)


def _transition_gradient(
    step: _Track, before: _Belief, earlier: _Adjoint, later: _Adjoint
) -> tuple[Array, Array]:
    """The gradient by D and by h through one transition, from the adjoints on either side of it.

    With E the excess covariance, the gradient by the whole transition matrix A is
    gradient (mean + E Aᵀgradient)ᵀ - curvature A E. Its block xx is D, and its block fx is hD.
    """
    outputs, (blocks, size) = len(step.y), step.D.shape[:2]
    (gradient, curvature), g = later, flip(step.g)
    excess_xf, excess_xx = _excess(step, before.covariance)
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


def _start_gradient(track: _Track, first: _Belief, adjoint: _Adjoint) -> Array:
    """The gradient by h through each chunk's start.

    There the first chunk takes f from x, and the others take xₚ from f and the rest of x.
    """
    basis, is_first = _JoinBasis(track.h), _is_first(track)
    derived = _Vectors(
        is_first[None, None].astype(track.h.dtype), (basis.chosen & ~is_first) / -basis.loading
    )
    smoothed = first.mean.x + first.covariance.times(adjoint.gradient).x
    explained = first.covariance.times(adjoint.curvature.times(derived)).x
    return product(smoothed, adjoint.gradient.dot(derived)) - track.y.shape[1] * explained


def _swept_gradient(track: _Track) -> tuple[_Filtered, tuple]:
    """The filter's results, and the gradient by the track, from one pass of the smoother."""

    def step_back(carry: tuple, step: _Track, kept: tuple) -> tuple:
        (adjoint, by_h), (before, new) = carry, kept
        later, weights, precision = _unobserve(new, adjoint)
        earlier = _unpredict(step, later)
        by_D, more_by_h = _transition_gradient(step, before, earlier, later)
        by_noise = (product(weights[None], weights[:, None])[0, 0] - len(weights) * precision) / 2
        return (earlier, by_h + more_by_h), (by_D, -weights, by_noise)

    summaries = _summarise(track)
    filtered, kept = _filter(track, summaries, lambda before, _, new: (before, new))
    start = _final_adjoint(track, summaries, filtered.last), jnp.zeros_like(kept[1].cross.x[0])
    (adjoint, by_h), (by_D, by_y, by_noise) = track.scan(step_back, start, kept, reverse=True)
    by_h += _start_gradient(track, filtered.first, adjoint)
    return filtered, (flip(by_h.sum(-1, keepdims=True)), None, by_D, by_y, by_noise)


def _value_and_gradient(args: tuple[Dynamics, Series, Array]) -> tuple[Array, Any]:
    dynamics, series, tolerance = args

    def run(lanes: int) -> tuple[Array, Any]:
        track, back = eqx.filter_vjp(lambda args: _lay_out(args[0], args[1], lanes), args)
        filtered, gradient = _swept_gradient(track)
        value, (by_args,) = filtered.checked(tolerance), back(_Track(*gradient, None))  # type: ignore[call-arg]
        return value, jax.tree.map(lambda by: jnp.where(jnp.isnan(value), jnp.nan, by), by_args)

    return _per_platform(run, dynamics, series)


def log_density(dynamics: Dynamics, series: Series, tolerance: Array) -> Array:
    """The log density of the series, summed over its columns, in O(n).

    It is NaN if rounding has moved the filter's means by more than `tolerance` of their standard
    deviations, or its variances by more than that share.
    """
    return with_gradient(_value, _value_and_gradient, _value)((dynamics, series, tolerance))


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

    def keep(_: _Belief, after: _Belief, new: _Innovation) -> tuple:
        mean, (ff, xf, xx) = after
        if probe is None:
            return new, mean.f, ff, _Vectors(ff, xf)
        row = probe.reshape(1, -1, 1)
        cross = _Vectors(product(row, xf), flip(product(row, xx)))
        return new, product(row, mean.x), product(row, cross.x), cross

    def step_back(adjoint: _Adjoint, step: _Track, kept: tuple) -> tuple:
        new, mean, filtered, cross = kept
        # The difference cannot resolve less than the rounding error of its terms.
        least = 2 * jnp.finfo(filtered.dtype).eps * jnp.abs(filtered)
        variance = jnp.maximum(filtered - cross.dot(adjoint.curvature.times(cross)), least)
        mean += cross.dot(adjoint.gradient)
        later, weights, precision = _unobserve(new, adjoint)
        found = Smoothed(mean[0], variance[0, 0], filtered[0, 0], weights, precision)
        return _unpredict(step, later), found

    def run(lanes: int) -> Smoothed:
        track = _lay_out(dynamics, series, lanes)
        summaries = _summarise(track)
        filtered, kept = _filter(track, summaries, keep)
        start = _final_adjoint(track, summaries, filtered.last)
        _, found = track.scan(step_back, start, kept, reverse=True)
        return Smoothed(*(_out_of_lanes(array, len(series.y)) for array in found))

    return _per_platform(run, dynamics, series)


def _reversed_if(backward: Array, arrays: Any) -> Any:
    return lax.cond(backward, lambda: jax.tree.map(lambda a: a[::-1], arrays), lambda: arrays)


def moments(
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
        lag = jnp.where(backward, jnp.roll(series.lag, -1), series.lag)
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


def simulate(dynamics: Dynamics, lag: Array, key: Array, num: int) -> Array:
    """Draws from the prior, of shape `(n, num)`."""
    series, keys = (
        Series(lag, jnp.zeros((len(lag), num), lag.dtype), lag, lag),
        jax.random.split(key),
    )

    def run(lanes: int) -> Array:
        track = _lay_out(dynamics, series, lanes)
        start, is_first = empty(track.h.size, num, lanes, lag.dtype), _is_first(track)

        def shocks(key: Array) -> Array:
            return jax.random.normal(key, start.b.shape, lag.dtype)

        def advance(carry: tuple, step: _Track, key: Array) -> tuple:
            A, b = (M + change(step.D, M) for M in carry)
            process_noise = -congruent_change(step.D, start.A * step.damped[:, None, None])
            b += product(flip(root(process_noise)), shocks(key))
            return (A, b), (product(step.h, A), product(step.h, b))

        first = start.A * ~is_first, shocks(keys[0]) * is_first
        (A, b), (reach, own) = track.scan(advance, first, jax.random.split(keys[1], len(track.y)))
        before, _ = entry(start._replace(A=A, b=b))
        return _out_of_lanes((own + product(reach, before[None]))[:, 0], len(lag))

    return _per_platform(run, dynamics, series)
