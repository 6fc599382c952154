"""Vecchia's log density with its gradient and its information, in one pass over the blocks.

Each row has an error e given its neighbours, of variance v. The information is the sum of
de deᵀ / v + dv dvᵀ / 2v², whose expectation is Fisher's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp.linalg.gaussian import LOG_2PI
from jaxgp.linalg.primitives import einsum
from jaxgp.linalg.small import solve
from jaxgp.linalg.streaming import accumulate, by_chunk_size, chunks, devices
from jaxgp.solvers.problem import Covariance
from jaxgp.solvers.vecchia.blocks import with_diagonal

Describe = Callable[[Array], tuple[Covariance, Array]]


def score(
    describe: Describe, point: Array, blocks: Array, weights: Array, mesh: Mesh | None
) -> tuple[Array, Array, Array]:
    """The weighted sums over some blocks of rows, for the matrix and residual at a point."""

    def by_row(point: Array) -> Array:
        matrix, R = describe(point)
        return jnp.c_[matrix.diagonal(), R]

    matrix = describe(point)[0]
    kernel, to_point = jax.vjp(lambda point: describe(point)[0].kernel, point)

    def of_block(rows: Array, shared: tuple) -> tuple[Array, ...]:
        kernel, to_point, X, own, changes = shared
        entries, to_kernel = jax.vjp(lambda kernel: kernel.cross(X[rows], X[rows]), kernel)
        own, changes = own[rows] * (rows >= 0)[:, None], changes[rows]
        A = with_diagonal(entries, own[:, 0], rows)
        solved = solve(A[:-1, :-1], jnp.vstack([A[-1, :-1], own[:-1, 1:].T]))
        u = jnp.append(-solved[0], rows[-1] >= 0)
        # dv is uᵀ dA u, and de is uᵀ dr less αᵀ dA u, for the neighbours' own weights α.
        left = jnp.vstack([u, -jnp.pad(solved[1:], ((0, 0), (0, 1)))])
        off_diagonal = jnp.where(jnp.eye(len(rows), dtype=bool), 0, left[..., None] * u)
        slopes = jax.vmap(lambda weights: to_point(*to_kernel(weights))[0])(off_diagonal)
        slopes += einsum("am,mq->aq", left * u, changes[:, 0])
        de = slopes[1:] + einsum("m,mpq->pq", u, changes[:, 1:])
        v = jnp.where(rows[-1] >= 0, jnp.sum(u * A[-1]), 1)
        return einsum("m,mp->p", u, own[:, 1:]) * lax.rsqrt(v), v, de * lax.rsqrt(v), slopes[0] / v

    def sums(blocks: Array, weights: Array, shared: tuple) -> tuple[Array, Array, Array]:
        z, v, dz, dv = jax.vmap(of_block, (0, None))(blocks, shared)
        value = -0.5 * jnp.sum(weights[:, None] * (z**2 + jnp.log(v)[:, None] + LOG_2PI))
        gradient = einsum("b,bq->q", weights * jnp.sum(z**2 - 1, axis=1) / 2, dv)
        gradient -= einsum("bp,bpq->q", weights[:, None] * z, dz)
        J = jnp.concatenate([dz, dv[:, None] * (z.shape[1] / 2) ** 0.5], axis=1)
        return value, gradient, einsum("baq,bar->qr", weights[:, None, None] * J, J)

    zeros = jax.tree.map(jnp.zeros_like, (point[0], point, jnp.diag(point)))

    def add(totals: tuple, item: tuple, shared: tuple) -> tuple:
        found = lax.cond(item[1].any(), lambda: sums(item[0], item[1], shared), lambda: zeros)
        return jax.tree.map(jnp.add, totals, found)

    def run(size: int) -> tuple[Array, Array, Array]:
        counted = weights * (blocks[:, -1] >= 0)
        items = (
            chunks(blocks, size, multiple=devices(mesh)),
            chunks(counted, size, "constant", devices(mesh)),
        )
        shared = kernel, to_point, matrix.X, by_row(point), jax.jacfwd(by_row)(point)
        return accumulate(add, zeros, items, shared, mesh)

    return by_chunk_size(run, len(blocks), blocks.shape[1] ** 2, 8, devices(mesh))
