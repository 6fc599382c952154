"""Kalman filtering, parallel in time.

The series is cut into chunks that run side by side, as a batch. A first pass sums up each
chunk as a function of the unknown state before it. A scan over those summaries, in log(chunks)
steps, gives each chunk the exact belief at its start and the information in all later data. The
ordinary filter and smoother then run within every chunk at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.gaussian import LOG_2PI
from jaxgp.solvers.state_space.batched import (
    change,
    congruent_change,
    eye,
    flip,
    product,
    root,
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
    first_chunk,
    in_chunks,
    lay_out,
    on_both_sides,
    out_of_chunks,
)
from jaxgp.solvers.state_space.joins import Summary, empty, entry


def excess(step: Track, covariance: Blocks) -> tuple[Array, Array]:
    """The part of a covariance that the transition acts on, as its blocks xf and xx.

    That is all but the stationary covariance, which is the identity for x. A rotation leaves the
    identity as it is, and there subtracting it would only add rounding error.
    """
    _, xf, xx = covariance
    damped = step.damped[:, None, None]
    return xf - flip(step.h) * damped, xx - eye(len(xx), xx.dtype) * damped


def _drift(step: Track, v: Vectors) -> Vectors:
    """What the transition adds to the columns."""
    return Vectors(product(step.g, v.x), change(step.D, v.x))


def _updated(v: Vectors, drift: Vectors, cross: Vectors, surprise: Array) -> Vectors:
    """v + drift + cross · surprise.

    The small terms are added first. Alone, a steady drift would round the same way at every step.
    """
    return Vectors(v.f + (drift.f + cross.f * surprise), v.x + (drift.x + cross.x * surprise))


def _predict(step: Track, covariance: Blocks) -> Blocks:
    """The covariance after the transition."""
    (ff, xf, xx), (excess_xf, excess_xx) = covariance, excess(step, covariance)
    damped, g = step.damped[:, None, None], flip(step.g)
    shift = stored(product(xx, g))
    # D + Dᵀ is far smaller than D, so the process noise is formed apart from the covariance.
    decay = change(step.D + flip(step.D), flip(step.h) * damped)
    return Blocks(
        jnp.maximum(ff + product(step.g, 2 * excess_xf + (shift - g * damped)), 0),
        xf + (shift + change(step.D, xf + shift - g * damped) - decay),
        xx + congruent_change(step.D, excess_xx),
    )


def _filter_step(step: Track, before: Belief) -> tuple[Belief, Innovation]:
    """The belief after a transition and an observation."""
    drift, (ff, xf, xx) = _drift(step, before.mean), _predict(step, before.covariance)
    variance = jnp.where(step.mask, ff[0, 0] + step.noise, 1)
    deviation = jnp.where(step.mask, jnp.sqrt(variance), jnp.inf)
    retained = jnp.where(step.mask, step.noise, 1) / variance
    # XLA computes a quotient once, where it would compute a product again for every use.
    cross = Vectors(ff / deviation, xf / deviation)
    surprise = (step.y - before.mean.f - drift.f) / deviation
    after = Belief(
        _updated(before.mean, drift, cross, surprise),
        Blocks(ff * retained, xf * retained, xx - cross.x * flip(cross.x)),
    )
    return after, Innovation(cross, surprise, deviation, retained)


def _start(track: Track, mean: Array, covariance: Array) -> Belief:
    """Beliefs from the basis of the joins, with the prior added to the first chunk's."""
    basis = JoinBasis(track.h)
    covariance += basis.prior() * first_chunk(track)
    return Belief(basis.expand(mean), on_both_sides(basis.expand, covariance))


@jax.jit
def summarise(track: Track) -> Summary:
    """Each chunk as a function of the state before it."""

    def absorb(carry: tuple, step: Track, _: None) -> tuple:
        A, belief, J, eta = carry
        drift, (belief, new) = _drift(step, A), _filter_step(step, belief)
        reach = (A.f + drift.f) / new.deviation
        A = _updated(A, drift, new.cross, -reach)
        return (A, belief, J + flip(reach) * reach, eta + flip(reach) * new.surprise), None

    basis, (_, outputs, batch) = JoinBasis(track.h), track.y.shape
    A, b, C, J, eta = empty(track.h.size, outputs, batch, track.h.dtype)
    start = basis.expand(A * ~first_chunk(track)), _start(track, b, C), J, eta
    (moved, belief, J, eta), _ = track.scan(absorb, start)
    return Summary(basis.reduce(moved), *basis.reduce_belief(belief), J, eta)


class Filtered(NamedTuple):
    """What the filter finds.

    Attributes:
        log_density: That of the whole series.
        misfit: The mean square of the surprises, which is at most about 1 if the model is right.
        first: The belief before each chunk, which comes from the joins.
        last: The belief after each chunk.
    """

    log_density: Array
    misfit: Array
    first: Belief
    last: Belief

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


def run_filter(track: Track, summaries: Summary, keep: Callable) -> tuple[Filtered, Any]:
    """The filter's results, and `keep(before, after, innovation)` for each step."""

    def absorb(carry: tuple, step: Track, _: None) -> tuple:
        squares, normaliser, before = carry
        after, new = _filter_step(step, before)
        squares += product(new.surprise, flip(new.surprise))[0, 0]
        normaliser += jnp.where(step.mask, LOG_2PI / 2 + jnp.log(new.deviation), 0)
        return (squares, normaliser, after), keep(before, after, new)

    first, zeros = _start(track, *entry(summaries)), jnp.zeros_like(track.noise[0])
    (squares, normaliser, last), kept = track.scan(absorb, (zeros, zeros, first))
    log_density = -jnp.sum(squares / 2 + track.y.shape[1] * normaliser)
    return Filtered(log_density, squares.sum() / track.y.size, first, last), kept


def simulate(dynamics: Dynamics, lag: Array, key: Array, num: int) -> Array:
    """Draws from the prior, of shape `(n, num)`."""
    series, keys = (
        Series(lag, jnp.zeros((len(lag), num), lag.dtype), *jnp.zeros((2, len(lag)), lag.dtype)),
        jax.random.split(key),
    )

    def run(batch: int) -> Array:
        track = lay_out(dynamics, series, batch)
        start, is_first = empty(track.h.size, num, batch, lag.dtype), first_chunk(track)

        def shocks(key: Array) -> Array:
            return jax.random.normal(key, start.b.shape, lag.dtype)

        def advance(carry: tuple, step: Track, key: Array) -> tuple:
            A, b = (M + change(step.D, M) for M in carry)
            process_noise = -congruent_change(step.D, start.A * step.damped[:, None, None])
            b += product(flip(root(process_noise)), shocks(key))
            return (A, b), (product(step.h, A), product(step.h, b))

        first = start.A * ~is_first, shocks(keys[0]) * is_first
        (A, b), (reach, own) = track.scan(advance, first, jax.random.split(keys[1], len(track.y)))
        before, _ = entry(start._replace(A=A, b=b))
        return out_of_chunks((own + product(reach, before[None]))[:, 0], len(lag))

    return in_chunks(run, dynamics, series)
