"""A sparse inverse Cholesky factor: A⁻¹ ≈ U Uᵀ, where each row is regressed on a few earlier ones.

With coefficients b and the conditional variance v, a column of U is (-b, 1) / √v (Vecchia 1988).
Vectors are the columns of `(n, k)` arrays here, since rows are gathered whole.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import einsum, whiten
from jaxgp.linalg.small import solve
from jaxgp.linalg.streaming import accumulate, by_chunk_size, chunks
from jaxgp.modules import Module
from jaxgp.solvers.problem import Covariance
from jaxgp.solvers.vecchia.blocks import map_blocks, with_diagonal
from jaxgp.solvers.vecchia.search import Pattern


def block_rows(pattern: Pattern) -> Array:
    """The rows of each block, with its own last."""
    return jnp.c_[pattern.neighbours, pattern.order]


def covariance_block(matrix: Covariance, diagonal: Array, rows: Array) -> Array:
    """A matrix's block. Its diagonal is given, so that it is computed once."""
    return with_diagonal(matrix.block(rows, rows), diagonal[rows], rows)


def _column(block: Callable[[Array], Array], rows: Array) -> Array:
    A = block(rows)
    b = solve(A[:-1, :-1], A[-1:, :-1])[0] if len(rows) > 1 else A[0, :0]
    variance = A[-1, -1] - jnp.sum(b * A[-1, :-1])
    return jnp.append(-b, rows[-1] >= 0) * lax.rsqrt(variance)


class InverseFactor(Module):
    """U, as the rows and the values of each column's entries, in the pattern's order."""

    rows: Array
    values: Array

    @staticmethod
    def of(block: Partial, pattern: Pattern, mesh: Mesh | None, depth: int = 0) -> "InverseFactor":
        """That of the matrix with these blocks, each of whose rows takes `depth` more numbers."""
        rows = block_rows(pattern)
        width = rows.shape[1] * max(rows.shape[1], depth // 8)
        return InverseFactor(rows, map_blocks(Partial(_column, block), rows, width, mesh))

    def log_det(self) -> Array:
        """log |A|."""
        return -2 * jnp.sum(jnp.log(jnp.where(self.rows[:, -1] < 0, 1, self.values[:, -1])))

    def whiten(self, B: Array) -> Array:
        """UᵀB, which is 0 for masked rows."""

        def of_column(index: Array) -> Array:
            return einsum("m,mk->k", self.values[index], B[self.rows[index]])

        return map_blocks(of_column, jnp.arange(len(B)), self.rows.shape[1] * B.shape[1])

    def _scattered(self, values: Array, B: Array) -> Array:
        def add(total: Array, item: tuple, _: None) -> Array:
            rows, values, B = item
            return total.at[rows].add(values[..., None] * B[:, None])

        def run(size: int) -> Array:
            items = tuple(chunks(array, size, "constant") for array in (self.rows, values, B))
            return accumulate(add, B, items, None, None)

        return by_chunk_size(run, len(B), values.shape[1] * B.shape[1], 8, 1)

    def times(self, B: Array) -> Array:
        """U B."""
        return self._scattered(self.values, B)

    def precisions(self) -> Array:
        """The diagonal of A⁻¹."""
        return self._scattered(self.values**2, jnp.ones_like(self.values[:, :1]))[:, 0]

    def colour(self, B: Array) -> Array:
        """U⁻ᵀB, which turns standard normals into draws. It substitutes a chunk at a time."""
        n, own = len(B), self.rows[:, -1]
        places = jnp.full(n + 1, n).at[own].set(jnp.arange(n)).at[-1].set(n)
        values = self.values.at[:, -1].add(own < 0)
        columns = places[self.rows].at[:, -1].set(jnp.arange(n))

        def run(side: int) -> Array:
            def step(found: Array, item: tuple) -> tuple[Array, None]:
                start, columns, values, B = item
                rest = B - einsum("cm,cmk->ck", values, found[columns])
                inside = jnp.where(columns >= start, columns - start, side)
                corner = jnp.diag(values[:, -1] == 0).astype(B.dtype)
                corner = corner.at[inside, jnp.arange(side)[:, None]].add(values, mode="drop")
                solved = whiten(corner, rest.T).T
                return lax.dynamic_update_slice_in_dim(found, solved, start, 0), None

            items = [chunks(array, side, "constant") for array in (columns, values, B)]
            empty = jnp.zeros((len(items[0]) * side + 1, B.shape[1]), B.dtype)
            return lax.scan(step, empty, (jnp.arange(0, n, side), *items))[0][:n]

        found = per_platform(run, lambda plan: min(n, plan.tile[0]))
        return jnp.where(places[:n, None] < n, found[places[:n]], 0)
