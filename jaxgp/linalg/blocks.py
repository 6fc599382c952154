"""The inverse Cholesky factor L⁻ᵀ of one tile, in the ways that suit different platforms."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.primitives import matmul, native_cholesky, native_solve


def is_well_conditioned(roots: Array, diagonal: Array) -> Array:
    """Whether a factor's inverse can stand in for solves, from its diagonal and its matrix's."""
    return jnp.all(roots**2 > jnp.finfo(roots.dtype).eps ** 0.3 * diagonal)


def invert_by_solving(U: Array) -> Array:
    """U⁻¹, from one triangular solve."""
    return native_solve(U, jnp.broadcast_to(jnp.eye(U.shape[-1], dtype=U.dtype), U.shape))


def invert_by_halves(U: Array, leaf: int) -> Array:
    """U⁻¹, from one batch of small solves and a few batched products."""
    half = U.shape[-1] // 2
    if U.shape[-1] % 2 or half < leaf:
        return invert_by_solving(U)
    first, second = invert_by_halves(jnp.stack([U[..., :half, :half], U[..., half:, half:]]), leaf)
    corner = -matmul(matmul(first, U[..., :half, half:]), second)
    return jnp.block([[first, corner], [jnp.zeros_like(corner), second]])


def invert_by_elimination(A: Array, leaf: int) -> Array:
    """L⁻ᵀ from matrix products and small Cholesky factorisations alone, by elimination on rows."""
    index = jnp.arange(len(A))
    eye = np.eye(leaf, dtype=A.dtype)
    # The factor of [[B, I], [I, cI]] holds the inverse of B's factor, for any c large enough.
    frame = np.block([[0 * eye, eye], [eye, eye * (np.finfo(A.dtype).max / 4)]])

    def eliminate(M: Array, start: Array) -> tuple[Array, None]:
        rows = lax.dynamic_slice_in_dim(M, start, leaf, allow_negative_indices=False)
        block = lax.dynamic_slice_in_dim(rows, start, leaf, 1, allow_negative_indices=False)
        V = native_cholesky(frame + jnp.pad(block, (0, leaf)))[leaf:, :leaf]
        own = (index >= start) & (index < start + leaf)
        select = (index - start == jnp.arange(leaf)[:, None]).astype(A.dtype)
        rows = matmul(V.T, jnp.where(own, select, rows))
        multipliers = jnp.where(index >= start + leaf, rows, -select).T
        cleared = own[:, None] | (own & (index >= start)[:, None])
        return jnp.where(cleared, 0, M) - matmul(multipliers, rows), None

    return jnp.tril(lax.scan(eliminate, A, jnp.arange(0, len(A), leaf))[0]).T
