"""Cholesky factorisation and inversion, in place on the tiles of one triangle.

Sweeping pivot tile k, with A_kk = L Lᵀ, C_i = A_ik L⁻ᵀ and C_k = -L⁻ᵀ, clears row and column k and
then subtracts C_i C_jᵀ from every tile. Doing so for each k turns A into -A⁻¹ in n³ flops, nearly
all in matrix products, with one loop body whatever n is. Updating only the tiles past k is the
Cholesky factorisation, in n³/3. Nothing here is differentiated; its callers have the rules.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.blocks import (
    invert_by_elimination,
    invert_by_halves,
    invert_by_solving,
    is_well_conditioned,
)
from jaxgp.linalg.matrices import Symmetric
from jaxgp.linalg.platforms import Tiling
from jaxgp.linalg.primitives import inner, matmul, native_cholesky, native_solve
from jaxgp.linalg.streaming import chunks


class Swept(NamedTuple):
    """The outcome of a sweep of A, with right-hand sides R of shape `(n, p)`.

    Attributes:
        tiles: The lower tiles of -A⁻¹, or of the Cholesky factor, column by column.
        solution: A⁻¹R, in chunks of a tile's side. Only inversion completes it.
        quadratic: tr(RᵀA⁻¹R).
        log_det: log |A|; NaN if no jitter made A positive definite.
        level: The jitter that was added, relative to the matrix's scale.
        rounding: What `Symmetric.limit` bounds, or None if there is no limit.
    """

    tiles: Any
    solution: Array
    quadratic: Array
    log_det: Array
    level: Array
    rounding: Array | None


def tile_coordinates(count: int) -> tuple[Array, Array]:
    """The row and the column of each stored tile."""
    columns, rows = np.triu_indices(count)
    return jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32)


def _position(i: Any, j: Any, count: int) -> Any:
    """Where tile (i, j), or its mirror image, is stored."""
    row, column = (i + j + abs(i - j)) // 2, (i + j - abs(i - j)) // 2
    return column * (2 * count - column - 1) // 2 + row


# An unrolled sweep keeps its tiles in a list and counts in Python; a rolled one keeps them in an
# array and counts in the program. These four helpers let one piece of code be either.


def _get(stack: Any, index: Any) -> Any:
    if isinstance(index, int):
        return stack[index]
    return lax.dynamic_index_in_dim(
        jnp.asarray(stack), index, 0, False, allow_negative_indices=False
    )


def _put(stack: Any, item: Array, index: Any) -> Any:
    if isinstance(stack, list):
        return [*stack[:index], item, *stack[index + 1 :]]
    return lax.dynamic_update_index_in_dim(stack, item, index, 0, allow_negative_indices=False)


def _loop(
    start: Any, stop: int, body: Callable[[Any, Any], Any], stack: Any, unroll: int = 1
) -> Any:
    if isinstance(stack, list):
        return functools.reduce(lambda stack, i: body(i, stack), range(start, stop), stack)
    return lax.fori_loop(start, stop, body, stack, unroll=unroll)


def _where(condition: Any, yes: Callable[[], Array], no: Callable[[], Array]) -> Array:
    if isinstance(condition, bool):
        return yes() if condition else no()
    return lax.cond(condition, yes, no)


def _log_det(roots: Array, diagonal: Array) -> Array:
    """log |L Lᵀ| from L's diagonal, or NaN if a pivot is no more than its row's rounding error."""
    sound = roots**2 > jnp.finfo(roots.dtype).eps * diagonal
    return 2 * jnp.sum(jnp.log(jnp.where(sound, roots, jnp.nan)))


def _rounding(before: Array | None, roots: Array, diagonal: Array) -> Array | None:
    """`Swept.rounding`, after these further pivots."""
    eps = jnp.finfo(roots.dtype).eps
    return None if before is None else before + eps * jnp.sum(diagonal / roots**2)


def _sweep_whole(
    matrix: Symmetric, R: Array, level: Array, rounding: Array | None, invert: bool
) -> Swept:
    """The sweep of a matrix that is a single tile."""
    A, diagonal = matrix.dense(level), matrix.pivots(level)
    tile = L = native_cholesky(A.T)  # Transposed, it is already in LAPACK's order.
    if invert:
        V = invert_by_solving(L.T)
        whitened = matmul(R.T, V)
        tile, R = -inner(V, V), inner(V, whitened)
    else:
        whitened = native_solve(L.T, R.T)
    log_det = _log_det(jnp.diagonal(L), diagonal)
    rounding = _rounding(rounding, jnp.diagonal(L), diagonal)
    return Swept(tile[None], R[None], jnp.sum(whitened**2), log_det, level, rounding)


def _factor_pivot(pivot: Array, diagonal: Array, cut: Tiling, invert: bool) -> tuple:
    """L, L⁻ᵀ, and whether multiplying by that is as accurate as solving with L, which is slower."""

    def by_solving() -> tuple[Array, Array]:
        L = native_cholesky(pivot)
        return L, invert_by_solving(L.T)

    if not cut.eliminate:
        L = native_cholesky(pivot)
        V, well_conditioned = (
            invert_by_halves(L.T, cut.leaf),
            is_well_conditioned(jnp.diagonal(L), diagonal),
        )
        return (
            L,
            lax.cond(well_conditioned, lambda: V, lambda: invert_by_solving(L.T)),
            well_conditioned,
        )
    V = invert_by_elimination(pivot, cut.leaf)
    well_conditioned = is_well_conditioned(1 / jnp.diagonal(V), diagonal)
    # Of a well-conditioned L, inversion reads only the diagonal.
    L = jnp.diag(1 / jnp.diagonal(V)) if invert else jnp.tril(matmul(pivot, V))
    return *lax.cond(well_conditioned, lambda: (L, V), by_solving), well_conditioned


def _sweep_pivot(k: Any, swept: Swept, diagonal: Array, cut: Tiling, invert: bool) -> Swept:
    """Eliminates pivot tile k."""
    tiles, R = swept.tiles, swept.solution
    count, side = diagonal.shape
    indices = np.triu_indices(count)
    columns, rows = (a.tolist() if cut.unrolled else a.astype(np.int32) for a in indices)
    pivot = _get(tiles, _position(k, k, count))
    L, V, well_conditioned = _factor_pivot(pivot, _get(diagonal, k), cut, invert)

    def apart(*operands: Array) -> tuple[Array, ...]:
        """Keeps XLA from merging products that share an operand, which it does by copying."""
        return lax.optimization_barrier(operands) if cut.unrolled else operands

    def divided(divide: Callable[[Array], Array]) -> tuple[Any, Array]:
        def fill(step: Any, panel: Any) -> Any:
            i = step + (step >= k)
            tile = _get(tiles, _position(i, k, count))
            return _put(panel, divide(_where(invert and i < k, lambda: tile.T, lambda: tile)), i)

        panel = [None] * count if cut.unrolled else jnp.zeros((count, side, side), L.dtype)
        panel = _loop(0 if invert else k, count - 1, fill, _put(panel, -V if invert else L, k))
        return panel, divide(_get(R, k).T)

    panel, whitened = lax.cond(
        well_conditioned,
        lambda: divided(lambda B: matmul(*apart(B, V))),
        lambda: divided(lambda B: native_solve(L.T, B)),
    )

    def update(t: Any, tiles: Any) -> Any:
        i, j = _get(rows, t), _get(columns, t)
        tile, left, right = _get(tiles, t), _get(panel, i), _get(panel, j)
        if invert:
            tile = jnp.where((i == k) | (j == k), 0, tile)
        return _put(tiles, tile - inner(*apart(left, right)), t)

    def store(i: Any, tiles: Any) -> Any:
        return _put(tiles, _get(panel, i), _position(i, k, count))

    if invert:
        tiles = _loop(0, len(tiles), update, tiles, unroll=2)  # One is copied as one multiplies.
    else:
        tiles = _loop(k, count, store, tiles)
        tiles = _loop(_position(k, k, count) + count - k, len(tiles), update, tiles)

    if cut.unrolled:
        change = jnp.stack([0 * R[0] if C is None else inner(*apart(C, whitened)) for C in panel])
    else:
        change = inner(panel.reshape(-1, side), whitened).reshape(R.shape)
    R = jnp.where(jnp.arange(count)[:, None, None] == k, 0, R) - change
    log_det = swept.log_det + _log_det(jnp.diagonal(L), _get(diagonal, k))
    rounding = _rounding(swept.rounding, jnp.diagonal(L), _get(diagonal, k))
    return Swept(tiles, R, swept.quadratic + jnp.sum(whitened**2), log_det, swept.level, rounding)


def sweep(matrix: Symmetric, R: Array, cut: Tiling, *, invert: bool) -> Swept:
    """Factorises or inverts a matrix, with the least jitter that succeeds.

    The first try has none. Later ones add 10, 100, ... times the machine epsilon, relative to the
    matrix's scale, up to its cube root.
    """
    n, side = len(R), cut.side
    count = -(-n // side)
    rows, columns = tile_coordinates(count)
    index = jnp.arange(count * side, dtype=jnp.int32).reshape(count, side)
    zero, eps = jnp.zeros((), R.dtype), jnp.finfo(R.dtype).eps
    limit = matrix.limit()
    rounding = None if limit is None else zero

    def attempt(last: Swept) -> Swept:
        level = jnp.where(last.level < 0, 0, 10 * jnp.maximum(last.level, eps))
        if count == 1:
            return _sweep_whole(matrix, R, level, rounding, invert)
        diagonal = jnp.where(index < n, chunks(matrix.pivots(level), side), 1)

        def fill(t: Array, tiles: Array) -> Array:
            i, j = _get(rows, t), _get(columns, t)
            on_diagonal = (i == j) & jnp.eye(side, dtype=bool)
            tile = matrix.off_diagonal(matrix.span(i, side, n), matrix.span(j, side, n))
            return _put(tiles, jnp.where(on_diagonal, _get(diagonal, i), tile), t)

        tiles = lax.fori_loop(0, len(rows), fill, last.tiles)
        swept = Swept(tiles, chunks(R, side, "constant"), zero, zero, level, rounding)
        step = functools.partial(_sweep_pivot, diagonal=diagonal, cut=cut, invert=invert)
        if cut.unrolled:
            swept = swept._replace(tiles=list(jnp.unstack(tiles)))
            for k in range(count):
                swept = step(k, swept)
            return swept._replace(tiles=jnp.stack(swept.tiles))
        return lax.while_loop(
            lambda state: (state[0] < count) & jnp.isfinite(state[1].log_det),
            lambda state: (state[0] + 1, step(*state)),
            (jnp.int32(0), swept),
        )[1]

    untried = Swept(
        jnp.zeros((len(rows), side, side), R.dtype),
        chunks(R, side),
        quadratic=zero,
        log_det=zero + jnp.nan,
        level=zero - 1,
        rounding=rounding,
    )
    swept = lax.while_loop(
        lambda last: ~jnp.isfinite(last.log_det) & (10 * last.level < eps ** (1 / 3)),
        attempt,
        untried,
    )
    if limit is None or swept.rounding is None:
        return swept
    holds = jnp.where(swept.level > 0, jnp.inf, swept.rounding) <= limit
    return swept._replace(log_det=jnp.where(holds, swept.log_det, jnp.nan))


def factor_rows(swept: Swept, start: int, stop: int) -> Array:
    """L[start:stop, :stop]. Its diagonal is NaN on failure."""
    count, side = swept.solution.shape[:2]
    rows, columns = jnp.arange(start, stop, dtype=jnp.int32)[:, None], jnp.arange(stop)
    if count == 1:
        L = swept.tiles[0, start:stop, :stop]
    else:
        across = jnp.arange(-(-stop // side), dtype=jnp.int32)
        pieces = swept.tiles[_position(rows // side, across, count), rows % side]
        L = jnp.where(rows >= columns, pieces.reshape(len(rows), -1)[:, :stop], 0)
    return jnp.where(rows == columns, L + 0 * swept.log_det, L)


def inverse_tile(swept: Swept, i: Array, j: Array) -> Array:
    """Tile (i, j) of A⁻¹, on either side of the diagonal."""
    count = len(swept.solution)
    if count == 1:
        return -swept.tiles[0]
    tile = _get(swept.tiles, _position(i, j, count))
    return -_where(i < j, lambda: tile.T, lambda: tile)


def whole_inverse(swept: Swept, n: int) -> Array:
    """A⁻¹ as one `(n, n)` array. It is NaN on failure."""
    count, side = swept.solution.shape[:2]
    pairs = jnp.divmod(jnp.arange(count**2, dtype=jnp.int32), count)
    tiles = lax.map(lambda pair: inverse_tile(swept, *pair), pairs)
    whole = tiles.reshape(count, count, side, side).swapaxes(1, 2).reshape(count * side, -1)
    return whole[:n, :n] + 0 * swept.log_det


def inverse_diagonal(swept: Swept, n: int) -> Array:
    """The diagonal of A⁻¹."""
    count, side = swept.solution.shape[:2]
    tile, within = np.divmod(np.arange(n, dtype=np.int32), side)
    return -swept.tiles[_position(tile, tile, count), within, within]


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
