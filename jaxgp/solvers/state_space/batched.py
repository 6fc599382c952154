"""Batches of small matrices, and the block-diagonal transitions of a state.

The batch is always the last axis, so each operation is elementwise arithmetic on long vectors.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.platforms import steered
from jaxgp.linalg.primitives import einsum


def product(A: Array, B: Array) -> Array:
    """The matrix product of `(..., i, k, batch)` and `(..., k, j, batch)` arrays."""
    if A.shape[-2] > 12:
        return einsum("...ikl,...kjl->...ijl", A, B)
    terms = (A[..., k : k + 1, :] * B[..., k : k + 1, :, :] for k in range(A.shape[-2]))
    return functools.reduce(operator.add, terms)


def eye(size: int, dtype: np.dtype) -> np.ndarray:
    """The identity, for any batch."""
    return np.eye(size, dtype=dtype)[..., None]


def flip(A: Array) -> Array:
    """The transpose of each."""
    return jnp.swapaxes(A, -2, -3)


def stored(A: Array) -> Array:
    """A, computed once. XLA would otherwise compute a product again inside each of its uses."""
    if A.size == A.shape[-1]:  # One number a matrix is cheaper to compute again.
        return A
    return steered(_stored, A)


def _stored(A: Array) -> Array:
    # Some versions of XLA fuse across a barrier, but none duplicates a quotient. For a small array
    # the division would cost more than it saves.
    return lax.optimization_barrier(A / (1 + 0 * A) if A.size > 1024 else A)


def diagonal(A: Array) -> Array:
    """The diagonal of each, as `(size, batch)`."""
    index = np.arange(len(A))
    return A[index, index]


def pivot(A: Array, negligible: Array, *others: Array) -> tuple[Array, ...]:
    """One step of Cholesky with pivoting, on each of a batch.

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
    """Z with ZᵀZ = A, for each semi-definite A."""
    negligible = jnp.finfo(A.dtype).eps * jnp.abs(diagonal(A)).max(axis=0)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        (row,) = pivot(rest, negligible)
        return rest - flip(row) * row, row[0]

    return lax.scan(eliminate, A, length=len(A))[1]


def change(D: Array, M: Array) -> Array:
    """The block-diagonal D times M, which has shape `(states, columns, batch)`."""
    moved = product(D, M.reshape(*D.shape[:2], *M.shape[1:]))
    return moved.reshape(len(M), *moved.shape[2:])


def congruent_change(D: Array, M: Array) -> Array:
    """A M Aᵀ - M, for A = I + D."""
    half = change(D, M)
    half = stored(half) if len(M) > 2 else half
    # Using M's symmetry here would let the asymmetry of its rounding errors grow without bound.
    return half + flip(change(D, flip(M + half)))
