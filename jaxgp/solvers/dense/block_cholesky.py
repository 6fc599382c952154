"""A Cholesky factor held as block rows, so that solving with it is mostly matrix products.

XLA copies a slice before it multiplies by it, and from JAX 0.12 a whole matrix before LAPACK sees
it. Block rows are arrays of their own: little is copied, and the empty triangle is not stored.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.blocks import is_well_conditioned
from jaxgp.linalg.cholesky import (
    cholesky_jvp,
    swept_into,
)
from jaxgp.linalg.matrices import Symmetric
from jaxgp.linalg.platforms import block_rows
from jaxgp.linalg.primitives import cho_solve, inner, lengths, matmul, whiten
from jaxgp.linalg.sweep import Swept, factor_rows

# From a and b to L[a:b, :b].
Rows = Callable[[int, int], Array]


def _edges(n: int) -> list[tuple[int, int]]:
    """The ends of each block row."""
    return list(pairwise([*range(0, n, block_rows(n)), n]))


class BlockCholesky(eqx.Module):
    """The lower triangular L of L Lᵀ = A.

    Attributes:
        borders: The part of each block row that is left of its diagonal block.
        corners: Each diagonal block, transposed.
        inverses: After `with_inverted_blocks`, each corner's inverse, and whether to trust it.
    """

    borders: tuple[Array, ...]
    corners: tuple[Array, ...]
    inverses: tuple[tuple[Array, Array], ...] = ()

    @staticmethod
    def of_rows(rows: Rows, n: int) -> "BlockCholesky":
        """The factor with these rows."""
        parts = [jnp.split(rows(a, b), [a], axis=1) for a, b in _edges(n)]
        return BlockCholesky(tuple(part[0] for part in parts), tuple(part[1].T for part in parts))

    @staticmethod
    def of_upper(U: Array) -> "BlockCholesky":
        """The factor Uᵀ."""
        return BlockCholesky.of_rows(lambda a, b: U[:b, a:b].T, len(U))

    @property
    def size(self) -> int:
        """How many rows it has."""
        return sum(map(len, self.corners))

    def _rows(self, a: int, b: int) -> Array:
        k = _edges(self.size).index((a, b))
        return jnp.hstack([self.borders[k], self.corners[k].T])

    def padded(self, n: int) -> "BlockCholesky":
        """The factor with rows of the identity added, to make n."""
        if n == self.size:
            return self
        rows = [jnp.pad(self._rows(a, b), ((0, 0), (0, n - b))) for a, b in _edges(self.size)]
        L = jnp.vstack([*rows, jnp.eye(n - self.size, n, self.size, rows[0].dtype)])
        return BlockCholesky.of_upper(L.T)

    def replaced(self, start: Array, new: Array) -> "BlockCholesky":
        """The factor with new rows from `start` on."""

        def rows(a: int, b: int) -> Array:
            index = jnp.arange(a, b) - start
            is_new = (index >= 0) & (index < len(new))
            return jnp.where(is_new[:, None], new[index.clip(0), :b], self._rows(a, b))

        return BlockCholesky.of_rows(rows, self.size)

    def with_inverted_blocks(self, solves: int) -> "BlockCholesky":
        """The factor with its diagonal blocks inverted, if that many solves would repay it."""

        def invert(U: Array) -> tuple[Array, Array]:
            V = whiten(U, jnp.eye(len(U), dtype=U.dtype))
            return V, is_well_conditioned(jnp.diagonal(U), lengths(U.T, 1))

        if solves < 4 * len(self.corners[0]):
            return self
        return BlockCholesky(
            self.borders, self.corners, tuple(map(invert, lax.stop_gradient(self.corners)))
        )

    def _divide(self, k: int, B: Array, *, transpose: bool) -> Array:
        solve = partial(whiten, self.corners[k], transpose=transpose)
        if not self.inverses:
            return solve(B)
        V, well_conditioned = self.inverses[k]
        return lax.cond(
            well_conditioned, lambda B: (inner if transpose else matmul)(B, V), solve, B
        )

    def _forward(self, _: Callable, B: Array) -> Array:
        solved = B[:, :0]
        for k, (a, b) in enumerate(_edges(self.size)):
            rest = B[:, a:b] - inner(solved, self.borders[k])
            solved = jnp.hstack([solved, self._divide(k, rest, transpose=False)])
        return solved

    def _backward(self, _: Callable, B: Array) -> Array:
        pieces = []
        for k, border in reversed(list(enumerate(self.borders))):
            a = border.shape[1]
            pieces.append(self._divide(k, B[:, a:], transpose=True))
            B = B[:, :a] - matmul(pieces[-1], border)
        return jnp.hstack(pieces[::-1])

    def _times(self, X: Array) -> Array:
        """L x for each row x of X."""
        return jnp.hstack([inner(X[:, :b], self._rows(a, b)) for a, b in _edges(self.size)])

    def whiten(self, B: Array) -> Array:
        """L⁻¹b for each row b of B. Differentiable."""
        return lax.custom_linear_solve(self._times, B, self._forward, self._backward)

    def cho_solve(self, B: Array) -> Array:
        """A⁻¹b for each row b of B. Differentiable."""
        if len(self.corners) == 1:
            return cho_solve(self.corners[0], B)
        return jax.linear_transpose(self.whiten, B)(self.whiten(B))[0]


@eqx.filter_custom_jvp
def _factor(matrix: Symmetric) -> tuple[BlockCholesky, Array]:
    def assemble(swept: Swept, n: int) -> BlockCholesky:
        return BlockCholesky.of_rows(partial(factor_rows, swept), n)

    return swept_into(assemble, matrix, invert=False)


@_factor.def_jvp
def _factor_jvp(primals: tuple, tangents: tuple) -> tuple:
    return tuple((BlockCholesky.of_upper(U), level) for U, level in cholesky_jvp(primals, tangents))


def block_cholesky(matrix: Symmetric) -> tuple[BlockCholesky, Array]:
    """`cholesky`, in the form that is quickest to solve with."""
    factor, level = _factor(matrix)
    return factor, level * matrix.scale()
