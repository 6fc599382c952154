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
    if len(M) > 2:  # XLA computes a quotient once, and would compute `half` again for each use.
        half = half / (1 + 0 * D[0, 0, 0])
    # Using M's symmetry here would let the asymmetry of its rounding errors grow without bound.
    return half + flip(change(D, flip(M + half)))
