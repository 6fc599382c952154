"""Small matrices side by side in vector lanes, and the block-diagonal transitions of a state.

The lane is always the last axis, so each operation is elementwise arithmetic on long vectors.
"""

import functools
import operator
from typing import Any, NamedTuple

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


def eye(size: int, dtype: np.dtype) -> np.ndarray:
    """The identity in every lane."""
    return np.eye(size, dtype=dtype)[..., None]


def flip(A: Array) -> Array:
    """The transpose in each lane."""
    return jnp.swapaxes(A, -2, -3)


def stored(A: Array) -> Array:
    """A, computed once. XLA would otherwise compute a product again inside each of its uses."""
    if A.size == A.shape[-1]:  # One number a lane is cheaper to compute again.
        return A
    # Some versions of XLA fuse across a barrier, but none duplicates a quotient. For a small array
    # the division would cost more than it saves.
    if A.size > 1024:
        A = A / (1 + 0 * lax.stop_gradient(A))
    return lax.optimization_barrier(A)


def diagonal(A: Array) -> Array:
    """The diagonal in each lane, as `(size, lanes)`."""
    index = np.arange(len(A))
    return A[index, index]


def pivot(A: Array, negligible: Array, *others: Array) -> tuple[Array, ...]:
    """One step of Cholesky with pivoting in each lane.

    Args:
        A: What is left of a semi-definite matrix.
        negligible: The size at or below which each diagonal entry is only rounding error.
        *others: Right-hand sides, with as many rows as A.

    Returns:
        The pivot's row of A and of each of the others, over the pivot's square root. They are zero
        if no pivot is left.
    """
    candidates = jnp.where(diagonal(A) > negligible, diagonal(A), 0)
    chosen = np.arange(len(A))[:, None] == jnp.argmax(candidates, axis=0)
    largest = jnp.sum(candidates, axis=0, where=chosen)
    scale = jnp.where(largest > 0, lax.rsqrt(jnp.where(largest > 0, largest, 1)), 0)
    return tuple(
        jnp.sum(M, axis=0, where=chosen[:, None], keepdims=True) * scale for M in (A, *others)
    )


def root(A: Array) -> Array:
    """Z with ZᵀZ = A in each lane, for a semi-definite A."""
    negligible = jnp.finfo(A.dtype).eps * jnp.abs(diagonal(A)).max(axis=0)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        (row,) = pivot(rest, negligible)
        return rest - flip(row) * row, row[0]

    return lax.scan(eliminate, A, length=len(A))[1]


class Modes(NamedTuple):
    """Independent blocks of states, of one size, each with unit stationary covariance.

    Attributes:
        change: The transition matrix less the identity, of shape `(blocks, size, size, lanes)`.
            Leaving the identity out keeps very short steps accurate.
        loading: What each state adds to the observed value, of shape `(blocks, size)`.
        damped: Whether the states forget: one flag, or after `merge` one for each state.
    """

    change: Array
    loading: Array
    damped: Any = True

    def times(self, other: "Modes") -> "Modes":
        """The modes of the product of two kernels: each pair of blocks' Kronecker product."""
        (p, a), (q, b) = self.loading.shape, other.loading.shape
        left, right = self.change[:, None, :, None, :, None], other.change[:, None, :, None]
        left_eye = np.eye(a, dtype=left.dtype)[:, None, :, None, None]
        right_eye = np.eye(b, dtype=left.dtype)[:, None, :, None]
        change = left * right_eye + (left_eye + left) * right
        loading = self.loading[:, None, :, None] * other.loading[:, None]
        change = change.reshape(p * q, a * b, a * b, -1)
        return Modes(change, loading.reshape(p * q, a * b), self.damped or other.damped)


def merge(groups: list[Modes]) -> Modes:
    """The modes of a sum. Smaller blocks get idle states, since uniform arrays run far faster."""
    size = max(group.loading.shape[1] for group in groups)

    def padded(group: Modes) -> Modes:
        extra = (0, size - group.loading.shape[1])
        change = jnp.pad(group.change, ((0, 0), extra, extra, (0, 0)))
        damped = jnp.full(len(change) * size, group.damped)
        return Modes(change, jnp.pad(group.loading, ((0, 0), extra)), damped)

    return Modes(*map(jnp.concatenate, zip(*map(padded, groups), strict=True)))


def change(D: Array, M: Array) -> Array:
    """The block-diagonal D times M, which has shape `(states, columns, lanes)`."""
    moved = product(D, M.reshape(*D.shape[:2], *M.shape[1:]))
    return moved.reshape(len(M), *moved.shape[2:])


def congruent_change(D: Array, M: Array) -> Array:
    """A M Aᵀ - M, for A = I + D."""
    half = change(D, M)
    half = stored(half) if len(M) > 2 else half
    # Using M's symmetry here would let the asymmetry of its rounding errors grow without bound.
    return half + flip(change(D, flip(M + half)))
