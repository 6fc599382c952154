"""Symmetric matrices given by their blocks, so that none need be held whole."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jax import Array

Index = Array | slice


class Symmetric(eqx.Module):
    """A positive semi-definite matrix, differentiable in its leaves."""

    @abc.abstractmethod
    def block(self, rows: Index, columns: Index) -> Array:
        """The entries in some rows and columns. Those on the diagonal are never used."""

    @abc.abstractmethod
    def diagonal(self) -> Array:
        """The diagonal."""

    @abc.abstractmethod
    def scale(self) -> Array:
        """The size of entry that rounding errors, and so any jitter, are relative to."""

    def live(self) -> Array | None:
        """Which rows count. The others behave as rows of the identity."""
        return None

    def pivots(self, level: Array) -> Array:
        """The diagonal with `level · scale` added, and 1 in rows that do not count."""
        diagonal, live = self.diagonal() + level * self.scale(), self.live()
        return diagonal if live is None else jnp.where(live, diagonal, 1)

    def off_diagonal(self, i: Array | int, j: Array | int, side: int, n: int) -> Array:
        """Tile (i, j), but 0 on the diagonal, past row `n`, and in rows that do not count."""

        def span(tile: Array | int) -> tuple[Array, Index, Array]:
            index = tile * side + jnp.arange(side, dtype=jnp.int32)
            inside = slice(None) if side == n else jnp.minimum(index, n - 1)
            return index, inside, (index < n) & (True if live is None else live[inside])

        live = self.live()
        (a, rows, row_counts), (b, columns, column_counts) = span(i), span(j)
        keep = (a[:, None] != b) & row_counts[:, None] & column_counts
        return jnp.where(keep, self.block(rows, columns), 0)

    def dense(self, level: Array) -> Array:
        """The whole matrix, with jitter."""
        pivots = self.pivots(level)
        n = len(pivots)
        return jnp.where(jnp.eye(n, dtype=bool), pivots, self.off_diagonal(0, 0, n, n))

    def explicit(self) -> "Explicit":
        """The same matrix, computed."""
        whole = slice(None)
        return Explicit(self.block(whole, whole), self.diagonal(), self.scale(), self.live())


class Explicit(Symmetric):
    """A matrix that is already in memory."""

    entries: Array
    on_diagonal: Array
    size: Array
    mask: Array | None = None

    def block(self, rows: Index, columns: Index) -> Array:
        return self.entries[rows][:, columns]

    def diagonal(self) -> Array:
        return self.on_diagonal

    def scale(self) -> Array:
        return self.size

    def live(self) -> Array | None:
        return self.mask
