"""Solves with many small positive definite matrices, which `vmap` puts side by side."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import batch_safely, native_cholesky, native_solve

_PANEL = 8


def _in_lanes(A: Array, B: Array) -> Array:
    """A⁻¹B by Cholesky's method, with the batch as the last axis, where it fills vector lanes."""
    m, rest, panels = len(A), jnp.concatenate([A, B], axis=1), []

    def eliminate(j: Array, panel: Array) -> Array:
        row, index = panel[j] * lax.rsqrt(panel[j, j]), jnp.arange(len(panel))[:, None, None]
        below = jnp.where(index > j, panel - row[: len(panel), None] * row, panel)
        return jnp.where(index == j, row, below)

    for start in range(0, m, _PANEL):
        side = min(_PANEL, m - start)
        panel = lax.fori_loop(0, side, eliminate, rest[:side])
        rest = rest[side:, side:] - sum(row[side : m - start, None] * row[side:] for row in panel)
        panels.append(jnp.pad(panel, ((0, 0), (start, 0), (0, 0))))
    U = jnp.concatenate(panels)

    def substitute(step: Array, X: Array) -> Array:
        j, index = m - 1 - step, jnp.arange(m)[:, None, None]
        row = X[j] / U[j, j]
        return jnp.where(index == j, row, jnp.where(index < j, X - U[:, j, None] * row, X))

    return lax.fori_loop(0, m, substitute, U[:, m:])


@batch_safely
def _by_lapack(A: Array, B: Array) -> Array:
    U = native_cholesky(A.T).T
    return native_solve(U, native_solve(U, B), transpose=True)


_solve = custom_vmap(lambda A, B: _by_lapack(A, B))


@_solve.def_vmap
def _solve_batch(size: int, batched: list[bool], A: Array, B: Array) -> tuple[Array, bool]:
    if not batched[0]:
        return _solve(A, B.reshape(-1, B.shape[-1])).reshape(B.shape), True
    B = B if batched[1] else jnp.broadcast_to(B, (size, *B.shape))

    def run(in_lanes: bool) -> Array:
        if not in_lanes:
            return jax.vmap(_by_lapack)(A, B)
        return _in_lanes(A.transpose(1, 2, 0), B.transpose(2, 1, 0)).transpose(2, 1, 0)

    return per_platform(run, lambda plan: size >= 64 and A.shape[-1] <= plan.lanes), True


def solve(A: Array, B: Array) -> Array:
    """A⁻¹b for each row b of B. It is differentiable, and NaN if A is not positive definite."""
    held = lax.stop_gradient(A)
    return lax.custom_linear_solve(
        lambda B: jnp.sum(B[:, None] * A, axis=2), B, lambda _, B: _solve(held, B), symmetric=True
    )
