"""Symmetric matrices given by their blocks, so that none need be held whole."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

Index = Array | slice


class Span(NamedTuple):
    """Some rows: their numbers, the same held within the matrix, and which of them count."""

    number: Array
    inside: Index
    counts: Array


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
        """What rounding errors, and so any jitter, are relative to: one size, or one a row."""

    def limit(self) -> Array | None:
        """The most that ε Σᵢ Aᵢᵢ / Lᵢᵢ², the rounding error of log |A|, may be.

        A factorisation that passes a finite limit, or needs jitter under one, fails.
        """
        return None

    def observed(self) -> Array | None:
        """Which rows count. The others behave as rows of the identity."""
        return None

    def pivots(self, level: Array) -> Array:
        """The diagonal with `level · scale` added, and 1 in rows that do not count."""
        diagonal, observed = self.diagonal() + level * self.scale(), self.observed()
        return diagonal if observed is None else jnp.where(observed, diagonal, 1)

    def span(self, tile: Array | int, side: int, n: int) -> Span:
        """The rows of one tile of a matrix of `n` rows."""
        index = tile * side + jnp.arange(side, dtype=jnp.int32)
        inside, observed = slice(None) if side == n else jnp.minimum(index, n - 1), self.observed()
        return Span(index, inside, (index < n) & (True if observed is None else observed[inside]))

    def off_diagonal(self, rows: Span, columns: Span) -> Array:
        """A block, but 0 on the diagonal and in rows and columns that do not count."""
        keep = (rows.number[:, None] != columns.number) & rows.counts[:, None] & columns.counts
        return jnp.where(keep, self.block(rows.inside, columns.inside), 0)

    def dense(self, level: Array) -> Array:
        """The whole matrix, with jitter."""
        pivots = self.pivots(level)
        whole = self.span(0, len(pivots), len(pivots))
        return jnp.where(jnp.eye(len(pivots), dtype=bool), pivots, self.off_diagonal(whole, whole))

    def explicit(self) -> "Explicit":
        """The same matrix, computed."""
        whole = slice(None)
        entries = self.block(whole, whole)
        return Explicit(entries, self.diagonal(), self.scale(), self.observed(), self.limit())


class Explicit(Symmetric):
    """A matrix that is already in memory."""

    entries: Array
    on_diagonal: Array
    size: Array
    mask: Array | None = None
    most_rounding: Array | None = None

    def block(self, rows: Index, columns: Index) -> Array:
        return self.entries[rows][:, columns]

    def diagonal(self) -> Array:
        return self.on_diagonal

    def scale(self) -> Array:
        return self.size

    def observed(self) -> Array | None:
        return self.mask

    def limit(self) -> Array | None:
        return self.most_rounding
