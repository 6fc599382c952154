"""A series cut into chunks that run side by side, and what a filter holds for each.

The observed value f = hx is carried as one more state beside x. Data can fix a sum to many more
digits than any of its terms, and its variance could not then be recovered from theirs. So the
transition is [[1, hD], [0, I + D]], and an observation reads f alone.
"""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.linalg.platforms import Plan, per_platform, steered
from jaxgp.linalg.streaming import chunks
from jaxgp.solvers.state_space.batched import (
    change,
    eye,
    flip,
    product,
    stored,
)


class Dynamics(eqx.Module):
    """A stationary linear state-space model."""

    @abc.abstractmethod
    def __call__(self, lag: Array) -> StateSpaceModel:
        """The model over a batch of steps."""


class Series(NamedTuple):
    """Observations in time order: the time since the last, `(n, p)` values, noise, and a mask.

    A lag may be followed by that row's inputs, and then the last row's.
    """

    lag: Array
    y: Array
    noise: Array
    mask: Array

    def lags_backward(self) -> Array:
        """Each row's step from the next."""
        lag = jnp.roll(self.lag, -1, axis=0)
        if lag.ndim == 1:
            return lag
        reached, _ = jnp.split(self.lag[:, 1:], 2, axis=1)
        return jnp.c_[lag[:, :1], reached, jnp.roll(reached, -1, axis=0)]


class Track(NamedTuple):
    """A series in chunks, with its transitions less the identity, D, and its observation row, h."""

    h: Array
    damped: Array
    D: Array
    y: Array
    noise: Array
    mask: Array

    @property
    def g(self) -> Array:
        """hD, which gives the change in f over one step."""
        return stored(flip(change(flip(self.D), flip(self.h))))

    def scan(self, body: Callable, start: Any, extra: Any = None, *, reverse: bool = False) -> Any:
        """Calls `body(carry, step, extra)` for each step of the chunks, all at once."""

        def step(carry: Any, item: tuple) -> Any:
            # On a CPU, XLA does not vectorise arithmetic that it has fused with the step's slice.
            (D, *rows), extra = jax.tree.map(partial(steered, lax.optimization_barrier), item)
            return body(carry, Track(self.h, self.damped, stored(D), *rows), extra)

        return lax.scan(step, start, (self[2:], extra), reverse=reverse)


class Vectors(NamedTuple):
    """Columns over f and x, of shapes `(1, columns, batch)` and `(states, columns, batch)`."""

    f: Array
    x: Array

    def dot(self, other: "Vectors") -> Array:
        """The inner product of each column with each of the other's."""
        return flip(self.f) * other.f + product(flip(self.x), other.x)


class Blocks(NamedTuple):
    """A symmetric matrix over f and x, by blocks."""

    ff: Array
    xf: Array
    xx: Array

    def times(self, v: Vectors) -> Vectors:
        return Vectors(Vectors(self.ff, self.xf).dot(v), self.xf * v.f + product(self.xx, v.x))


class Belief(NamedTuple):
    """A Gaussian over f and x."""

    mean: Vectors
    covariance: Blocks


class Innovation(NamedTuple):
    """What an observation brings. One that is missing has an infinite deviation.

    Attributes:
        cross: Its covariance with the state, over its deviation.
        surprise: Its difference from its predicted mean, over its deviation.
        deviation: Its predicted standard deviation.
        retained: The noise's share of its variance. That is 1 - gain for f, without cancellation.
    """

    cross: Vectors
    surprise: Array
    deviation: Array
    retained: Array


class JoinBasis:
    """The states in which chunks are joined: x, with f / hₚ in place of the xₚ whose hₚ is largest.

    Having no state to spare, they keep rounding errors from driving f and hx apart along a series.
    """

    def __init__(self, h: Array) -> None:
        self.h = h
        self.chosen = (jnp.arange(h.size) == jnp.argmax(jnp.abs(h)))[:, None, None]
        largest = self._row(flip(h))
        self.largest = jnp.where(largest == 0, 1, largest)

    def _row(self, M: Array) -> Array:
        return jnp.sum(M, axis=0, where=self.chosen, keepdims=True)

    def prior(self) -> Array:
        """The stationary covariance."""
        states = self.reduce(Vectors(self.h, jnp.asarray(eye(self.h.size, self.h.dtype))))
        return product(states, flip(states))

    def reduce(self, v: Vectors) -> Array:
        """From f and x to this basis."""
        return jnp.where(self.chosen, v.f / self.largest, v.x)

    def expand(self, M: Array) -> Vectors:
        """From this basis to f and x."""
        others = product(jnp.where(flip(self.chosen), 0, self.h / self.largest), M)
        return Vectors(self._row(M) * self.largest, M - self.chosen * others)

    def pull_back(self, M: Array) -> Vectors:
        """The transpose of `reduce`, which takes a gradient in this basis to one by f and x."""
        return Vectors(self._row(M) / self.largest, jnp.where(self.chosen, 0, M))

    def reduce_belief(self, belief: Belief) -> tuple[Array, Array]:
        """The mean and covariance in this basis."""
        ff, xf, xx = belief.covariance
        columns = self.reduce(Vectors(ff, xf)), self.reduce(Vectors(flip(xf), xx))
        return self.reduce(belief.mean), self.reduce(Vectors(*map(flip, columns)))


def on_both_sides(convert: Callable[[Array], Vectors], M: Array) -> Blocks:
    """T M Tᵀ, for a symmetric M and the linear map T of `convert`."""
    half = convert(M)
    return Blocks(*convert(flip(half.f)), convert(flip(half.x)).x)


def _into_chunks(array: Array, batch: int) -> Array:
    """From `(n, ...)` to `(steps, ..., batch)`, padded with zeros."""
    steps = -(-len(array) // batch)
    padded = chunks(array, steps * batch, "constant").reshape(batch, steps, *array.shape[1:])
    return jnp.moveaxis(padded, 0, -1)


def out_of_chunks(array: Array, n: int) -> Array:
    """From `(steps, ..., batch)` back to `(n, ...)`."""
    return jnp.moveaxis(array, -1, 0).reshape(-1, *array.shape[1:-1])[:n]


def lay_out(dynamics: Dynamics, series: Series, batch: int) -> Track:
    """The series as a batch of chunks."""
    lag, *rows = (_into_chunks(array, batch) for array in series)
    D = lax.map(jax.checkpoint(lambda lag: dynamics(lag).D, prevent_cse=False), lag)
    _, H, damped = dynamics(lag[0, ..., :1])
    return Track(H.reshape(1, -1, 1), damped, D, *rows)


def in_chunks(function: Callable[[int], Any], dynamics: Dynamics, series: Series) -> Any:
    """`function(batch)`: enough chunks to fill the vector units, but not the cache."""
    states = jax.eval_shape(lambda d, lag: d(lag.T).H, dynamics, series.lag[:1]).size
    n, outputs = series.y.shape

    def count(plan: Plan) -> int:
        fit = plan.filtered / (states * (states + outputs))
        most = int(min(fit, plan.chunks_per_root * math.sqrt(n), n / 4))
        # An odd number of cache lines keeps the rows of a matrix out of each other's cache sets.
        return max(most, 1) if most < 16 else 16 * (most // 16) - 8

    return per_platform(function, count)


def first_chunk(track: Track) -> Array:
    """Which chunk is the first."""
    return jnp.arange(track.y.shape[-1]) == 0
