"""The Gaussian log density with its gradient and its average information, for an optimiser.

With α = A⁻¹r, and subscripts for derivatives, the average information is
½ (Aᵢα)ᵀ A⁻¹ (Aⱼα) + rᵢᵀ A⁻¹ rⱼ. It is the mean of the observed and the expected information, and
needs no more cubic work than the gradient does.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.gaussian import normalise
from jaxgp.linalg.matrices import Span, Symmetric
from jaxgp.linalg.platforms import Tiling, per_platform, tiling
from jaxgp.linalg.primitives import einsum, inner
from jaxgp.linalg.sweep import Swept, inverse_diagonal, inverse_form, inverse_tile, sweep

Describe = Callable[[Array], tuple[Symmetric, Array]]


def _by_rows(describe: Describe, point: Array, swept: Swept, n: int) -> Array:
    """For each row, off the diagonal: its share of the gradient, then its entry of every Aᵢα.

    Each is the gradient of one number, so a backward pass over the row gives it for all i at once.
    """
    matrix, alpha = describe(point)[0], swept.solution
    count, side, outputs = alpha.shape

    def of_tile(i: Array, j: Array) -> Array:
        rows, columns = matrix.span(i, side, n), matrix.span(j, side, n)
        outer = alpha[i] * alpha[j].T if outputs == 1 else inner(alpha[i], alpha[j])

        def of_row(index: Array, counts: Array, cotangent: Array) -> Array:
            row = Span(index[None], jnp.minimum(index, n - 1)[None], counts[None])
            _, back = jax.vjp(lambda u: describe(u)[0].off_diagonal(row, columns)[0], point)
            return jax.vmap(back)(jnp.vstack([cotangent, alpha[j].T]))[0]

        cotangent = 0.5 * (outer - outputs * inverse_tile(swept, i, j))
        return jax.vmap(of_row)(rows.number, rows.counts, cotangent)

    tiles = jnp.arange(count, dtype=jnp.int32)
    zeros = jnp.zeros((side, 1 + outputs, len(point)), alpha.dtype)

    def of_strip(i: Array) -> Array:
        return lax.scan(lambda total, j: (total + of_tile(i, j), None), zeros, tiles)[0]

    return lax.map(of_strip, tiles).reshape(-1, *zeros.shape[1:])[:n]


def score(describe: Describe, point: Array) -> tuple[Array, Array, Array]:
    """`log_density(*describe(point))`, its gradient by the vector, and its average information."""
    matrix, R = describe(point)
    n, outputs = R.shape

    def run(cut: Tiling) -> tuple[Array, Array, Array]:
        swept = sweep(matrix, R, cut, invert=True)
        alpha = swept.solution.reshape(-1, outputs)[:n]
        rows = _by_rows(describe, point, swept, n)
        by_pivot, by_residual = jax.jacfwd(
            lambda u: (describe(u)[0].pivots(swept.level), describe(u)[1])
        )(point)
        on_diagonal = 0.5 * (jnp.sum(alpha**2, axis=1) - outputs * inverse_diagonal(swept, n))
        gradient = rows[:, 0] + on_diagonal[:, None] * by_pivot
        gradient -= jnp.sum(alpha[..., None] * by_residual, axis=1)
        J = rows[:, 1:] + einsum("ao,ai->aoi", alpha, by_pivot) - math.sqrt(2) * by_residual
        information = 0.5 * jax.vmap(inverse_form, (None, 1))(swept, J).sum(axis=0)
        value = normalise(swept.quadratic, swept.log_det, R, matrix.observed())
        return value, gradient.sum(axis=0), information

    return per_platform(run, lambda plan: tiling(n, plan))
