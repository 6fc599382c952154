"""Neighbours for a traced program, through a callback to the host.

A model therefore holds no lists of rows, and suits any data. The host remembers its last few
searches, so that repeated evaluations do not repeat them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.kernels.maps import EARTH_RADIUS, on_globe
from jaxgp.linalg.internals import on_host
from jaxgp.solvers.vecchia.trees import Neighbourhoods


class Pattern(NamedTuple):
    """Which rows each is conditioned on. Masked rows, and neighbours that are lacking, are -1.

    Attributes:
        order: The rows, of shape `(n,)`.
        neighbours: For each of those, some earlier ones, of shape `(n, m)`.
    """

    order: Array
    neighbours: Array


def _bits(values: Array) -> Array:
    """A callback would round float64 unless x64 were on in its own thread."""
    return lax.bitcast_convert_type(lax.stop_gradient(values), jnp.uint32)


def _on_host(function: Callable, shapes: Any, *args: Any) -> Any:
    return on_host(lambda *arrays: function(*(a.tobytes() for a in arrays)), shapes, *args)


@functools.lru_cache(2)
def _neighbourhoods(dtype: Any, X: bytes, observed: bytes, lengthscale: bytes) -> Neighbourhoods:
    mask = np.frombuffer(observed, bool)
    points = np.frombuffer(X, dtype).reshape(len(mask), -1)
    return Neighbourhoods(points, mask, np.frombuffer(lengthscale, dtype))


@functools.lru_cache(2)
def _pattern(rows: Neighbourhoods, n: int, count: int, budget: int) -> list[np.ndarray]:
    places = np.arange(len(rows.order))
    if budget < len(places):
        rest = np.random.default_rng(0).choice(places[budget // 4 :], budget - budget // 4, False)
        places = np.r_[places[: budget // 4], np.sort(rest)]
    order, neighbours = np.full(n, -1, np.int32), np.full((n, count), -1, np.int32)
    order[: len(places)], neighbours[: len(places)] = (
        rows.order[places],
        rows.earlier(places, count),
    )
    return [order, neighbours]


class Search(NamedTuple):
    """The rows among which neighbours are sought, the lengthscales of distance, and any globes."""

    X: Array
    observed: Array
    lengthscale: Array
    globes: tuple = ()

    def _unrolled(self, X: Array) -> Array:
        """With each longitude and latitude also as a point in space, in degrees of arc."""
        space = (on_globe(X[:, a], X[:, b]) * (180 / np.pi / EARTH_RADIUS) for a, b in self.globes)
        return jnp.hstack([X, *space])

    def _lengthscale(self) -> Array:
        """Distance in space takes the place of that in longitude and latitude."""
        own = self.lengthscale.at[np.array(self.globes, int).ravel()].set(np.inf)
        return jnp.hstack([own, *(jnp.full(3, self.lengthscale[b]) for _, b in self.globes)])

    def _call(self, function: Callable, shapes: list, *more: Array) -> list[Array]:
        dtype = self.X.dtype

        def run(*args: bytes) -> Any:
            return function(_neighbourhoods(dtype, *args[:3]), *args[3:])

        own = _bits(self._unrolled(self.X)), self.observed, _bits(self._lengthscale().astype(dtype))
        return _on_host(run, shapes, *own, *more)

    def pattern(self, count: int, budget: Array | None = None) -> Pattern:
        """The nearest earlier rows of each, in an order from coarse to fine.

        With a budget it has only that many rows, which `weights` makes stand for all.
        """
        n = len(self.X)
        count = max(min(count, n - 1), 1)

        def find(rows: Neighbourhoods, budget: bytes) -> list[np.ndarray]:
            return _pattern(rows, n, count, min(np.frombuffer(budget, np.int32).item(), n))

        most = jnp.asarray(n if budget is None else budget, jnp.int32)
        return Pattern(*self._call(find, [(n,), (n, count)], most))

    def weights(self, budget: Array) -> Array:
        """Those of a pattern's rows. The first quarter tell of the long range, and are all kept."""
        rows, first = self.observed.sum(), budget // 4
        share = jnp.maximum((rows - first) / (budget - first), 1)
        return jnp.where(jnp.arange(len(self.X)) < first, 1, share).astype(self.X.dtype)

    def around(self, points: Array, near: int, far: int) -> Array:
        """`Neighbourhoods.around`, for no more rows than there are."""
        points = self._unrolled(points)
        n, d, dtype = len(self.X), points.shape[1], self.X.dtype
        near, far = (n, 0) if near + far >= n else (near, far)

        def find(rows: Neighbourhoods, points: bytes) -> list[np.ndarray]:
            return [rows.around(np.frombuffer(points, dtype).reshape(-1, d), near, far)]

        if not len(points):
            return jnp.zeros((0, near + far), jnp.int32)
        return self._call(find, [(len(points), near + far)], _bits(points))[0]
