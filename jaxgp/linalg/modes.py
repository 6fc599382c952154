"""Small matrices side by side in vector lanes, and the block-diagonal transitions of a state.

The lane is always the last axis, so each operation is elementwise arithmetic on long vectors.
"""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.primitives import einsum


def product(A: Array, B: Array) -> Array:
    """The matrix product of `(..., i, k, lanes)` and `(..., k, j, lanes)` arrays."""
    if A.shape[-2] > 12:
        return einsum("...ikl,...kjl->...ijl", A, B)
    terms = (A[..., k : k + 1, :] * B[..., k : k + 1, :, :] for k in range(A.shape[-2]))
    return functools.reduce(operator.add, terms)


def flip(A: Array) -> Array:
    """The transpose in each lane."""
    return jnp.swapaxes(A, -2, -3)


def root(A: Array) -> Array:
    """Z with ZᵀZ = A in each lane, by Cholesky with pivoting, for a semi-definite A."""
    index = np.arange(len(A))
    negligible = jnp.finfo(A.dtype).eps * A[index, index].max(axis=0)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        diagonal = rest[index, index]
        chosen = index[:, None] == jnp.argmax(diagonal, axis=0)
        pivot = jnp.sum(diagonal, axis=0, where=chosen)
        scale = jnp.where(pivot > negligible, lax.rsqrt(jnp.where(pivot > negligible, pivot, 1)), 0)
        row = jnp.sum(rest, axis=0, where=chosen[:, None]) * scale
        return rest - row[:, None] * row, row

    return lax.scan(eliminate, A, length=len(A))[1]


class Modes(NamedTuple):
    """Independent blocks of states, of one size, each with unit stationary covariance.

    Attributes:
        change: The transition matrix less the identity, of shape `(blocks, size, size, lanes)`.
            Leaving the identity out keeps very short steps accurate.
        loading: What each state adds to the observed value, of shape `(blocks, size)`.
    """

    change: Array
    loading: Array

    def times(self, other: "Modes") -> "Modes":
        """The modes of the product of two kernels: each pair of blocks' Kronecker product."""
        (p, a), (q, b) = self.loading.shape, other.loading.shape
        left, right = self.change[:, None, :, None, :, None], other.change[:, None, :, None]
        left_eye = np.eye(a, dtype=left.dtype)[:, None, :, None, None]
        right_eye = np.eye(b, dtype=left.dtype)[:, None, :, None]
        change = left * right_eye + (left_eye + left) * right
        loading = self.loading[:, None, :, None] * other.loading[:, None]
        return Modes(change.reshape(p * q, a * b, a * b, -1), loading.reshape(p * q, a * b))


def loading(modes: list[Modes]) -> Array:
    """The observation row, of shape `(1, states, 1)`."""
    return jnp.concatenate([group.loading.ravel() for group in modes])[None, :, None]


def change(modes: list[Modes], M: Array, *, transpose: bool = False) -> Array:
    """(A - I) M, or (A - I)ᵀ M, for the transition A and M of shape `(states, columns, lanes)`."""
    pieces, start = [], 0
    for D, row in modes:
        rows = M[start : start + row.size].reshape(*row.shape, *M.shape[1:])
        moved = product(flip(D) if transpose else D, rows)
        pieces.append(moved.reshape(row.size, *moved.shape[2:]))
        start += row.size
    return jnp.concatenate(pieces)


def congruent_change(modes: list[Modes], M: Array, *, transpose: bool = False) -> Array:
    """A M Aᵀ - M, or Aᵀ M A - M, for a symmetric M."""
    half = change(modes, M, transpose=transpose)
    return half + flip(half) + change(modes, flip(half), transpose=transpose)
