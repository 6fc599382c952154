"""Products with a symmetric matrix that is never held."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp.linalg.matrices import Symmetric
from jaxgp.linalg.platforms import Plan, even_split, per_platform
from jaxgp.linalg.primitives import inner, matmul
from jaxgp.linalg.streaming import accumulate, chunks, devices


def product(matrix: Symmetric, B: Array, mesh: Mesh | None) -> Array:
    """A b for each row b of B. Each tile off the diagonal is computed once, and used both ways."""
    n, shares = B.shape[1], devices(mesh)

    def run(side: int) -> Array:
        # With an odd count, each strip's next count / 2 tiles, wrapping round, cover one triangle.
        count = -(-n // side) | 1
        pieces = chunks(B.T, side, "constant", count).swapaxes(1, 2)

        def add_strip(total: Array, i: Array, shared: tuple[Symmetric, Array]) -> Array:
            matrix, pieces = shared

            @jax.checkpoint
            def add_tile(total: Array, offset: Array) -> tuple[Array, None]:
                j = (i + offset) % count
                tile = matrix.off_diagonal(matrix.span(i, side, n), matrix.span(j, side, n))
                total = total.at[i].add(inner(pieces[j], tile), mode="drop")
                return total.at[j].add((offset > 0) * matmul(pieces[i], tile)), None

            return lax.scan(add_tile, total, jnp.arange(count // 2 + 1, dtype=jnp.int32))[0]

        # Strips past the end even out the devices' shares, and are all 0.
        strips = jnp.arange(count + -count % shares, dtype=jnp.int32)
        total = accumulate(add_strip, pieces, strips, (matrix, pieces), mesh)
        return total.swapaxes(0, 1).reshape(len(B), -1)[:, :n]

    def side(plan: Plan) -> int:
        return even_split(-(-n // shares), math.isqrt(plan.entries), plan.align)

    return per_platform(run, side) + B * matrix.pivots(jnp.zeros((), B.dtype))
