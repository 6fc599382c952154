"""Products with a kernel matrix on a whole lattice: by FFT, or by Kronecker factors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.kernels.base import Kernel, terms
from jaxgp.linalg.streaming import map_rows
from jaxgp.solvers.grid.lattice import MOST_SLACK, Lattice


def _fast_length(least: int) -> int:
    """The first length from this whose factors are 2, 3 and 5."""
    odd = (3**i * 5**j for i in range(4) for j in range(3))
    return min(factor << (-(-least // factor) - 1).bit_length() for factor in odd)


class Nodes(NamedTuple):
    """A lattice's coordinates along each axis, and a point of it, which gives the other columns."""

    lattice: Lattice
    axes: list[Array]
    point: Array

    @staticmethod
    def of(lattice: Lattice, X: Array) -> "Nodes":
        """Those of rows that reach each end of each axis."""
        X = lax.stop_gradient(X)

        def axis(x: Array, size: int) -> Array:
            if lattice.is_even:
                return jnp.linspace(x.min(), x.max(), size, dtype=x.dtype)
            return jnp.unique(x, size=size, fill_value=x.max())

        axes = [axis(X[:, c], size) for c, size in zip(lattice.columns, lattice.shape, strict=True)]
        return Nodes(lattice, axes, X[0])

    def locate(self, X: Array, slack: float = 1.01 * MOST_SLACK) -> tuple[Array, Array]:
        """The number of each point's node, and whether it is on it, to `slack` steps."""
        node, is_on = jnp.zeros(len(X), jnp.int32), jnp.ones(len(X), bool)
        for column, axis in zip(self.lattice.columns, self.axes, strict=True):
            x, step = X[:, column], (axis[-1] - axis[0]) / (len(axis) - 1)
            if self.lattice.is_even:
                place = jnp.round((x - axis[0]) / step).clip(0, len(axis) - 1).astype(jnp.int32)
            else:
                place = jnp.searchsorted(axis, x).clip(max=len(axis) - 1).astype(jnp.int32)
            allowed = slack * step + 4 * jnp.finfo(x.dtype).eps * jnp.abs(axis).max()
            is_on &= jnp.abs(axis[place] - x) <= allowed * self.lattice.is_even
            node = node * len(axis) + place
        return node, is_on

    def snapped(self, X: Array, rows: Array) -> Array:
        """Points moved onto their nodes, if they are no farther off than some of the rows are."""
        if not self.lattice.is_even:
            return X
        for column, axis in zip(self.lattice.columns, self.axes, strict=True):
            step = (axis[-1] - axis[0]) / (len(axis) - 1)
            off, worst = (
                axis[0] + step * jnp.round((x[:, column] - axis[0]) / step) - x[:, column]
                for x in lax.stop_gradient((X, rows))
            )
            reach = jnp.minimum(1.01 * jnp.abs(worst).max(), 1.01 * MOST_SLACK * step)
            X = X.at[:, column].add(jnp.where(jnp.abs(off) <= reach, off, 0))
        return X

    def _by_fft(self, kernel: Kernel) -> Callable[[Array], Array]:
        """The matrix is embedded in a circulant one, of twice the length on each axis."""
        shape = self.lattice.shape
        lengths = [_fast_length(2 * size - 1) for size in shape]
        steps = jnp.stack([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in self.axes])

        def covariances(index: Array) -> Array:
            places, sizes = jnp.stack(jnp.unravel_index(index, lengths), 1), np.array(lengths)
            lags = jnp.where(2 * places < sizes, places, places - sizes).astype(steps.dtype) * steps
            points = jnp.zeros((len(index), len(self.point)), steps.dtype)
            points = points.at[:, np.array(self.lattice.columns)].set(lags)
            return kernel.cross(jnp.zeros_like(points[:1]), points)[0]

        first_row = map_rows(covariances, jnp.arange(math.prod(lengths)), 4)
        spectrum = jnp.fft.rfftn(first_row.reshape(lengths)).real

        def apply(fields: Array) -> Array:
            axes = range(1, fields.ndim)
            found = jnp.fft.irfftn(jnp.fft.rfftn(fields, lengths, axes) * spectrum, lengths, axes)
            return found[(slice(None), *map(slice, shape))]

        return apply

    def _by_factors(self, term: Kernel, X: Array) -> Callable[[Array], Array]:
        """Each factor is the kernel along one axis, through a point where it is not 0."""
        point = lax.stop_gradient(X[jnp.argmax(term.diagonal(X))][None])
        variance, factors = term.cross(point, point)[0, 0], []
        for column, axis in zip(self.lattice.columns, self.axes, strict=True):
            line = point.repeat(len(axis), axis=0).at[:, column].set(axis)
            factors.append(term.cross(line, line) / jnp.where(variance > 0, variance, 1))

        def apply(fields: Array) -> Array:
            for factor in factors:
                fields = jnp.tensordot(fields, factor, (1, 0), precision=lax.Precision.HIGHEST)
            return variance * fields

        return apply

    def convolver(self, kernel: Kernel, X: Array) -> Callable[[Array], Array]:
        """From weights on these rows to Σᵢ wᵢ k(·, xᵢ) at each node, for each row of weights.

        It is NaN if they are not on the lattice.
        """
        (node, is_on), shape = self.locate(X), self.lattice.shape
        if self.lattice.is_even and shape:
            parts = [self._by_fft(kernel)]
        else:
            parts = [self._by_factors(term, X) for term in terms(kernel)]
        poison = jnp.where(is_on.all(), 1, jnp.nan).astype(X.dtype)

        def of_chunk(B: Array) -> Array:
            fields = jnp.zeros((len(B), math.prod(shape)), B.dtype).at[:, node].add(B * poison)
            found = jnp.stack([apply(fields.reshape(len(B), *shape)) for apply in parts])
            return found.sum(axis=0).reshape(len(B), -1)

        return lambda B: map_rows(of_chunk, B, math.prod(shape) << len(shape), least=1)
