"""The Gaussian log density and leave-one-out precisions, with derivative rules of their own."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.cholesky import (
    cholesky,
    inverted,
    log_determinant,
)
from jaxgp.linalg.gaussian import normalise, with_gradient
from jaxgp.linalg.matrices import Explicit, Symmetric
from jaxgp.linalg.platforms import Tiling, per_platform, tiling
from jaxgp.linalg.primitives import inner, matmul, whiten
from jaxgp.linalg.sweep import (
    inverse_diagonal,
    sweep,
    tile_coordinates,
)


@eqx.filter_custom_jvp
def precisions(matrix: Symmetric, R: Array) -> tuple[Array, Array]:
    """The diagonal of A⁻¹, and A⁻¹R. Their derivative takes one more matrix product."""
    inverse, _ = inverted(matrix)
    return jnp.diagonal(inverse), matmul(inverse, R)


@precisions.def_jvp
def _precisions_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, level = inverted(primals[0])
    weights = matmul(inverse, primals[1])

    def first_order(matrix: Symmetric, R: Array) -> tuple[Array, Array]:
        A = matrix.dense(level)
        return -jnp.sum(inner(inverse, A) * inverse, axis=1), matmul(
            inverse, R - matmul(A, weights)
        )

    return (jnp.diagonal(inverse), weights), eqx.filter_jvp(first_order, primals, tangents)[1]


def _value(args: tuple[Symmetric, Array]) -> Array:
    def run(cut: Tiling) -> Array:
        swept = sweep(*args, cut, invert=False)
        return normalise(swept.quadratic, swept.log_det, args[1], args[0].observed())

    return per_platform(run, lambda plan: tiling(len(args[1]), plan))


def _reference(args: tuple[Symmetric, Array]) -> Array:
    (matrix, R), U = args, cholesky(args[0])[0]
    return normalise(jnp.sum(whiten(U, R.T) ** 2), log_determinant(U), R, matrix.observed())


def _swept_gradient(matrix: Symmetric, R: Array, cut: Tiling) -> tuple[Array, tuple]:
    """The log density and its gradient.

    With α = A⁻¹R, the derivative with respect to A is ½(ααᵀ - p A⁻¹). That is pulled back through
    the matrix's entries a tile at a time, while the tile is in cache.
    """
    n, outputs = R.shape
    if cut.side == n and not isinstance(matrix, Explicit):
        # A single tile is still in cache when its gradient is known, so it is computed only once.
        explicit, back = eqx.filter_vjp(lambda m: m.explicit(), matrix)
        value, (gradient, by_residual) = _swept_gradient(explicit, R, cut)
        return value, (back(gradient)[0], by_residual)
    swept = sweep(matrix, R, cut, invert=True)
    alpha = swept.solution
    weights = alpha.reshape(-1, outputs)[:n]

    def pull_back(entries: Callable[[Symmetric], Array], cotangent: Array) -> Symmetric:
        return eqx.filter_vjp(entries, matrix)[1](cotangent)[0]

    def add_tile(total: Symmetric, item: tuple[Array, Array, Array]) -> tuple[Symmetric, None]:
        i, j, tile = item
        outer = alpha[i] * alpha[j].T if outputs == 1 else inner(alpha[i], alpha[j])
        cotangent = jnp.where(i == j, 0.5, 1) * (outer + outputs * tile)
        part = pull_back(
            lambda m: m.off_diagonal(m.span(i, cut.side, n), m.span(j, cut.side, n)), cotangent
        )
        return jax.tree.map(operator.add, total, part), None

    on_diagonal = 0.5 * (jnp.sum(weights**2, axis=1) - outputs * inverse_diagonal(swept, n))
    gradient = pull_back(lambda m: m.pivots(swept.level), on_diagonal)
    gradient = lax.scan(add_tile, gradient, (*tile_coordinates(len(alpha)), swept.tiles))[0]
    value = normalise(swept.quadratic, swept.log_det, R, matrix.observed())
    # A failed factorisation must not leave a plausible gradient behind.
    return value, jax.tree.map(lambda g: g + 0 * swept.log_det, (gradient, -weights))


def _value_and_gradient(args: tuple[Symmetric, Array]) -> tuple[Array, Any]:
    return per_platform(
        lambda cut: _swept_gradient(*args, cut),
        lambda plan: tiling(len(args[1]), plan, hot=True),
    )


def log_density(matrix: Symmetric, R: Array) -> Array:
    """Σ log N(r; 0, A) over the columns r of R, which must be 0 in rows that do not count.

    It costs n³/3 flops, or n³ with the gradient, and holds half of one matrix.
    """
    return with_gradient(_value, _value_and_gradient, _reference)((matrix, R))
