"""Products and solves that are exact in float32 and safe under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxgp.linalg.platforms import even_split, per_platform

# Accelerators round the operands of a float32 product unless told otherwise.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def inner(A: Array, B: Array) -> Array:
    """A Bᵀ, with no transposed copy."""

    def run(as_sum: bool) -> Array:
        if as_sum:
            return jnp.sum(A * B, axis=1).reshape(len(A), len(B))
        return lax.dot_general(A, B, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)

    return per_platform(
        run, lambda plan: 1 in (len(A), len(B)) and max(A.size, B.size) > plan.long_sum
    )


def row_sums(A: Array) -> Array:
    """The sum of each row."""
    return per_platform(
        lambda as_sum: A.sum(axis=1) if as_sum else matmul(A, jnp.ones(A.shape[1], A.dtype)),
        lambda plan: A.size > plan.long_sum,
    )


def spread(value: Array, rows: int, columns: int) -> Array:
    """One number as a matrix. On a CPU its gradient is a product, and not a slow sum."""

    def run(as_product: bool) -> Array:
        if not as_product:
            return jnp.full((rows, columns), value)
        return matmul(jnp.full((rows, 1), value), jnp.ones((1, columns), value.dtype))

    return per_platform(run, lambda plan: plan.is_steered)


def lengths(A: Array, axes: int) -> Array:
    """A Aᵀ if `axes` is 2, and its diagonal, the rows' squared lengths, if it is 1."""
    return inner(A, A) if axes == 2 else row_sums(A**2)


def paired(A: Array, B: Array, axes: int) -> Array:
    """Likewise for A Bᵀ, where that is symmetric but for rounding."""
    if axes == 1:
        return row_sums(A * B)
    whole = inner(A, B)
    return (whole + whole.T) / 2


@custom_vmap
def all_in_batch(condition: Array) -> Array:
    """A condition that under `vmap` is true only if it is for the whole batch.

    A `cond` on it stays a `cond`. Otherwise both branches run, and tangents cannot be transposed.
    """
    return condition


all_in_batch.def_vmap(lambda size, batched, condition: (all_in_batch(condition.all(0)), False))


def batch_safely(routine: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over a LAPACK-style routine wherever its batched form is slow or hangs.

    The routine's first argument is its matrix. The result has no derivative.
    """
    safe = custom_vmap(routine)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Any, Any]:
        def item(index: Array) -> Any:
            return safe(*(a[index] if b else a for a, b in zip(args, batched, strict=True)))

        def run(together: bool) -> Any:
            if not together:
                return lax.map(item, jnp.arange(size))
            # An outer `vmap` may batch the matrix yet, so this call is guarded in its turn.
            return batch_safely(jax.vmap(routine, [0 if b else None for b in batched]))(*args)

        out = per_platform(run, lambda plan: not batched[0] or args[0].shape[-1] <= plan.batch)
        return out, jax.tree.map(lambda _: True, out)

    return safe


@batch_safely
def native_cholesky(A: Array) -> Array:
    """The platform's lower Cholesky factor, from A's lower triangle. NaN on failure."""
    return lax.linalg.cholesky(A, symmetrize_input=False)


def native_solve(U: Array, B: Array, *, transpose: bool = False) -> Array:
    """B U⁻¹, or B U⁻ᵀ, for upper triangular U. It has no derivative.

    Read column by column, as LAPACK does, these are solves from the left with the lower factor.
    """

    def solve(U: Array, B: Array) -> Array:
        flip = partial(jnp.swapaxes, axis1=-1, axis2=-2)
        return flip(
            lax.linalg.triangular_solve(
                flip(U), flip(B), left_side=True, lower=True, transpose_a=transpose
            )
        )

    return batch_safely(solve)(U, B)


def _substitute(U: Array, B: Array, side: int, *, transpose: bool) -> Array:
    """`native_solve` as a loop over blocks, so that the program does not grow with U."""
    n = len(U)
    if side >= n:
        return native_solve(U, B, transpose=transpose)
    extra = -n % side
    U = jnp.pad(U, (0, extra)) + jnp.diag(jnp.arange(n + extra) >= n)

    def step(solved: Array, start: Array) -> tuple[Array, None]:
        strip = lax.dynamic_slice_in_dim(U.T if transpose else U, start, side, axis=1)
        rest = lax.dynamic_slice_in_dim(padded, start, side, axis=1) - matmul(solved, strip)
        block = lax.dynamic_slice(U, (start, start), (side, side))
        piece = native_solve(block, rest, transpose=transpose)
        return lax.dynamic_update_slice_in_dim(solved, piece, start, axis=1), None

    padded = jnp.pad(B, ((0, 0), (0, extra)))
    starts = jnp.arange(0, n, side)
    return lax.scan(step, jnp.zeros_like(padded), starts, reverse=transpose)[0][:, :n]


def whiten(U: Array, B: Array, *, transpose: bool = False) -> Array:
    """L⁻¹b (or L⁻ᵀb) for each row b of B, where L = Uᵀ is a Cholesky factor. Differentiable."""

    def solve(_: Any, B: Array, transpose: bool) -> Array:
        return per_platform(
            lambda side: _substitute(U, B, side, transpose=transpose),
            lambda plan: even_split(len(U), plan.solve),
        )

    return lax.custom_linear_solve(
        lambda X: inner(X, U) if transpose else matmul(X, U),
        B.reshape(-1, len(U)),
        partial(solve, transpose=transpose),
        partial(solve, transpose=not transpose),
    ).reshape(B.shape)


def cho_solve(U: Array, B: Array) -> Array:
    """(UᵀU)⁻¹b for each row b of B, for a small U. Differentiable."""
    solve = batch_safely(lambda U, B: jsl.cho_solve((U.T, True), B.T).T)
    return lax.custom_linear_solve(
        lambda X: matmul(inner(X, U), U), B, lambda _, B: solve(U, B), symmetric=True
    )
