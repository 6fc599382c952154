"""Cholesky factorisation and inversion, in place on the tiles of one triangle.

Sweeping pivot tile k, with A_kk = L Lᵀ, C_i = A_ik L⁻ᵀ and C_k = -L⁻ᵀ, clears row and column k and
then subtracts C_i C_jᵀ from every tile. Doing so for each k turns A into -A⁻¹ in n³ flops, nearly
all in matrix products, with one loop body whatever n is. Updating only the tiles past k is the
Cholesky factorisation, in n³/3. Nothing here is differentiated; `gaussian` has the rules.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.matrices import Symmetric
from jaxgp.linalg.platforms import Tiling
from jaxgp.linalg.primitives import chunks, inner, matmul, native_cholesky, native_solve


class Swept(NamedTuple):
    """The outcome of a sweep of A, with right-hand sides R of shape `(n, p)`.

    Attributes:
        tiles: The lower tiles of -A⁻¹, or of the Cholesky factor, column by column.
        solution: A⁻¹R, in chunks of a tile's side. Only inversion completes it.
        quadratic: tr(RᵀA⁻¹R).
        log_det: log |A|; NaN if no jitter made A positive definite.
        level: The jitter that was added, relative to the matrix's scale.
    """

    tiles: Array
    solution: Array
    quadratic: Array
    log_det: Array
    level: Array


def tile_coordinates(count: int) -> tuple[Array, Array]:
    """The row and the column of each stored tile."""
    columns, rows = np.triu_indices(count)
    return jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32)


def _position(i: Array, j: Array, count: int) -> Array:
    """Where tile (i, j), or its mirror image, is stored."""
    row, column = jnp.maximum(i, j), jnp.minimum(i, j)
    return column * (2 * count - column - 1) // 2 + row


def _put(stack: Array, item: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, item, index, 0, allow_negative_indices=False)


def _get(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _factor_natively(A: Array) -> tuple[Array, Array]:
    """L and L⁻ᵀ."""
    L = native_cholesky(A)
    return L, native_solve(L.T, jnp.eye(len(A), dtype=A.dtype), transpose=False)


def _invert_factor(A: Array, leaf: int) -> Array:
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


def _log_det(roots: Array, diagonal: Array) -> Array:
    """log |L Lᵀ| from L's diagonal, or NaN if a pivot is no more than its row's rounding error."""
    sound = roots**2 > jnp.finfo(roots.dtype).eps * diagonal
    return 2 * jnp.sum(jnp.log(jnp.where(sound, roots, jnp.nan)))


def _sweep_whole(matrix: Symmetric, R: Array, level: Array, invert: bool) -> Swept:
    """The sweep of a matrix that is a single tile."""
    A, diagonal = matrix.dense(level), matrix.pivots(level)
    if invert:
        L, V = _factor_natively(A)
        whitened = matmul(R.T, V)
        tile, R = -inner(V, V), inner(V, whitened)
    else:
        tile = L = native_cholesky(A)
        whitened = native_solve(L.T, R.T, transpose=False)
    log_det = _log_det(jnp.diagonal(L), diagonal)
    return Swept(tile[None], R[None], jnp.sum(whitened**2), log_det, level)


def _sweep_pivot(k: Array, swept: Swept, diagonal: Array, leaf: int, invert: bool) -> Swept:
    """Eliminates pivot tile k."""
    tiles, R = swept.tiles, swept.solution
    count, side = diagonal.shape
    rows, columns = tile_coordinates(count)
    pivot = _get(tiles, _position(k, k, count))

    def mild(roots: Array) -> Array:
        return jnp.all(roots**2 > jnp.finfo(pivot.dtype).eps ** 0.4 * _get(diagonal, k))

    # Multiplying by L⁻ᵀ is faster than solving with L, and as accurate until the pivots get small.
    if leaf < side:
        V = _invert_factor(pivot, leaf)
        benign = mild(1 / jnp.diagonal(V))
        # Of a benign L, inversion reads only the diagonal.
        L = jnp.diag(1 / jnp.diagonal(V)) if invert else jnp.tril(matmul(pivot, V))
        L, V = lax.cond(benign, lambda: (L, V), lambda: _factor_natively(pivot))
    else:
        L, V = _factor_natively(pivot)
        benign = mild(jnp.diagonal(L))

    def divide(B: Array) -> Array:
        return lax.cond(
            benign, lambda: matmul(B, V), lambda: native_solve(L.T, B, transpose=False)
        )

    def fill_panel(step: Array, panel: Array) -> Array:
        i = step + (step >= k)
        tile = _get(tiles, _position(i, k, count))
        if invert:
            tile = lax.cond(i < k, jnp.transpose, lambda tile: tile, tile)
        return _put(panel, divide(tile), i)

    panel = _put(jnp.zeros((count, side, side), L.dtype), -V if invert else L, k)
    panel = lax.fori_loop(0 if invert else k, count - 1, fill_panel, panel)

    def update(t: Array, tiles: Array) -> Array:
        i, j = _get(rows, t), _get(columns, t)
        tile = _get(tiles, t)
        if invert:
            tile = jnp.where((i == k) | (j == k), 0, tile)
        return _put(tiles, tile - inner(_get(panel, i), _get(panel, j)), t)

    def store(i: Array, tiles: Array) -> Array:
        return _put(tiles, _get(panel, i), _position(i, k, count))

    if invert:
        tiles = lax.fori_loop(0, len(tiles), update, tiles)
    else:
        tiles = lax.fori_loop(k, count, store, tiles)
        tiles = lax.fori_loop(_position(k, k, count) + count - k, len(tiles), update, tiles)

    whitened = divide(_get(R, k).T)
    cleared = jnp.where(jnp.arange(count)[:, None, None] == k, 0, R)
    R = cleared - inner(panel.reshape(-1, side), whitened).reshape(R.shape)
    log_det = swept.log_det + _log_det(jnp.diagonal(L), _get(diagonal, k))
    return Swept(tiles, R, swept.quadratic + jnp.sum(whitened**2), log_det, swept.level)


def sweep(matrix: Symmetric, R: Array, tiling: Tiling, *, invert: bool) -> Swept:
    """Factorises or inverts a matrix, with the least jitter that succeeds.

    The first try has none. Later ones add 10, 100, ... times the machine epsilon, relative to the
    matrix's scale, up to its cube root.
    """
    n, side = len(R), tiling.side
    count = -(-n // side)
    rows, columns = tile_coordinates(count)
    index = jnp.arange(count * side, dtype=jnp.int32).reshape(count, side)
    zero, eps = jnp.zeros((), R.dtype), jnp.finfo(R.dtype).eps

    def attempt(last: Swept) -> Swept:
        level = jnp.where(last.level < 0, 0, 10 * jnp.maximum(last.level, eps))
        if count == 1:
            return _sweep_whole(matrix, R, level, invert)
        diagonal = jnp.where(index < n, chunks(matrix.pivots(level), side), 1)

        def fill(t: Array, tiles: Array) -> Array:
            i, j = _get(rows, t), _get(columns, t)
            on_diagonal = (i == j) & jnp.eye(side, dtype=bool)
            tile = jnp.where(on_diagonal, _get(diagonal, i), matrix.off_diagonal(i, j, side, n))
            return _put(tiles, tile, t)

        tiles = lax.fori_loop(0, len(rows), fill, last.tiles)
        return lax.while_loop(
            lambda state: (state[0] < count) & jnp.isfinite(state[1].log_det),
            lambda state: (state[0] + 1, _sweep_pivot(*state, diagonal, tiling.leaf, invert)),
            (jnp.int32(0), Swept(tiles, chunks(R, side, "constant"), zero, zero, level)),
        )[1]

    untried = Swept(
        jnp.zeros((len(rows), side, side), R.dtype),
        chunks(R, side),
        quadratic=zero,
        log_det=zero + jnp.nan,
        level=zero - 1,
    )
    return lax.while_loop(
        lambda last: ~jnp.isfinite(last.log_det) & (10 * last.level < eps ** (1 / 3)),
        attempt,
        untried,
    )


def upper_factor(swept: Swept, n: int) -> Array:
    """Lᵀ as one `(n, n)` array, which is L in LAPACK's order. Its diagonal is NaN on failure."""
    count, side = swept.solution.shape[:2]
    rows, columns = tile_coordinates(count)
    poison = jnp.where(jnp.eye(side, dtype=bool), 0 * swept.log_det, 0)
    if count == 1:
        return swept.tiles[0].T + poison

    def place(U: Array, t: Array) -> tuple[Array, None]:
        # A tile that overhangs is pulled inside. Its padding wraps round, to be overwritten.
        corner = side * jnp.stack([columns[t], rows[t]])
        start = jnp.minimum(corner, n - side)
        tile = jnp.roll(_get(swept.tiles, t).T + poison, corner - start, axis=(0, 1))
        return lax.dynamic_update_slice(U, tile, tuple(start)), None

    empty = jnp.zeros((n, n), poison.dtype)
    return lax.scan(place, empty, jnp.arange(len(rows)), reverse=True)[0]


def inverse_diagonal(swept: Swept, n: int) -> Array:
    """The diagonal of A⁻¹."""
    k = jnp.arange(len(swept.solution))
    return -jnp.diagonal(swept.tiles, axis1=1, axis2=2)[_position(k, k, len(k))].reshape(-1)[:n]


def inverse_form(swept: Swept, J: Array) -> Array:
    """JᵀA⁻¹J, for J of shape `(n, q)`."""
    count, side = swept.solution.shape[:2]
    J = chunks(J, side, "constant")

    def add(total: Array, item: tuple[Array, Array, Array]) -> tuple[Array, None]:
        i, j, tile = item
        return total - jnp.where(i == j, 0.5, 1) * matmul(J[i].T, matmul(tile, J[j])), None

    half = jnp.zeros((J.shape[-1],) * 2, J.dtype)
    half = lax.scan(add, half, (*tile_coordinates(count), swept.tiles))[0]
    return half + half.T
