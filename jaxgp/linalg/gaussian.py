"""The Gaussian log density and the Cholesky factor, each with a derivative rule of its own."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.matrices import Explicit, Symmetric
from jaxgp.linalg.platforms import Tiling, per_platform, tiling
from jaxgp.linalg.primitives import inner, matmul, whiten
from jaxgp.linalg.strips import Strips
from jaxgp.linalg.sweep import (
    Swept,
    factor_rows,
    inverse_diagonal,
    sweep,
    tile_coordinates,
    whole_inverse,
)

LOG_2PI = math.log(2 * math.pi)


def with_gradient(
    value: Callable[[Any], Array],
    value_and_gradient: Callable[[Any], tuple[Array, Any]],
    reference: Callable[[Any], Array],
) -> Callable[[Any], Array]:
    """A scalar function of one pytree with a hand-made gradient, in forward and reverse mode.

    Args:
        value: The function. It is never differentiated.
        value_and_gradient: The function with its gradient. It is never differentiated either.
        reference: The same function in a form that autodiff can follow, for higher derivatives.
    """
    function, both = eqx.filter_custom_jvp(value), eqx.filter_custom_jvp(value_and_gradient)

    @function.def_jvp
    def first_order(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        result, gradient = both(*primals)
        terms = jax.tree.map(
            lambda t, g: None if t is None else jnp.sum(t * g),
            tangents[0],
            gradient,
            is_leaf=lambda t: t is None,
        )
        return result, sum(jax.tree.leaves(terms), jnp.zeros_like(result))

    @both.def_jvp
    def higher_order(primals: tuple, tangents: tuple) -> Any:
        return eqx.filter_jvp(eqx.filter_value_and_grad(reference), primals, tangents)

    return function


def _swept_into(assemble: Callable, matrix: Symmetric, *, invert: bool) -> tuple[Any, Array]:
    """What `assemble` makes of a sweep and n, and the jitter level."""
    diagonal = matrix.diagonal()

    def run(cut: Tiling) -> tuple[Array, Array]:
        swept = sweep(matrix, jnp.zeros_like(diagonal)[:, None], cut, invert=invert)
        return assemble(swept, len(diagonal)), swept.level

    return per_platform(run, lambda plan: tiling(len(diagonal), plan))


def _change(level: Array, primals: tuple, tangents: tuple) -> Array:
    """The tangent of a matrix's entries."""
    entries, change = eqx.filter_jvp(lambda matrix: matrix.dense(level), primals, tangents)
    return jnp.zeros_like(entries) if change is None else change


@eqx.filter_custom_jvp
def _cholesky(matrix: Symmetric) -> tuple[Array, Array]:
    return _swept_into(lambda swept, n: factor_rows(swept, 0, n).T, matrix, invert=False)


def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple:
    U, level = _cholesky(*primals)
    whitened = whiten(U, whiten(U, _change(level, primals, tangents)).T)
    half = jnp.triu(whitened) - jnp.diag(jnp.diagonal(whitened)) / 2
    return (U, level), (matmul(half, U), jnp.zeros_like(level))


_cholesky.def_jvp(_cholesky_jvp)


def cholesky(matrix: Symmetric) -> tuple[Array, Array]:
    """The upper factor U of UᵀU = A + jitter · I, and the jitter, which is 0 if none was needed."""
    U, level = _cholesky(matrix)
    return U, level * matrix.scale()


@eqx.filter_custom_jvp
def _strips(matrix: Symmetric) -> tuple[Strips, Array]:
    def assemble(swept: Swept, n: int) -> Strips:
        return Strips.of_rows(partial(factor_rows, swept), n)

    return _swept_into(assemble, matrix, invert=False)


@_strips.def_jvp
def _strips_jvp(primals: tuple, tangents: tuple) -> tuple:
    return tuple((Strips.of_upper(U), level) for U, level in _cholesky_jvp(primals, tangents))


def strips(matrix: Symmetric) -> tuple[Strips, Array]:
    """`cholesky`, in the form that is quickest to solve with."""
    factor, level = _strips(matrix)
    return factor, level * matrix.scale()


@eqx.filter_custom_jvp
def _inverse(matrix: Symmetric) -> tuple[Array, Array]:
    return _swept_into(whole_inverse, matrix, invert=True)


@_inverse.def_jvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, level = _inverse(*primals)
    change = _change(level, primals, tangents)
    return (inverse, level), (-matmul(matmul(inverse, change), inverse), jnp.zeros_like(level))


@eqx.filter_custom_jvp
def precisions(matrix: Symmetric, R: Array) -> tuple[Array, Array]:
    """The diagonal of A⁻¹, and A⁻¹R. Their derivative takes one more matrix product."""
    inverse, _ = _inverse(matrix)
    return jnp.diagonal(inverse), matmul(inverse, R)


@precisions.def_jvp
def _precisions_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, level = _inverse(primals[0])
    weights = matmul(inverse, primals[1])

    def first_order(matrix: Symmetric, R: Array) -> tuple[Array, Array]:
        A = matrix.dense(level)
        return -jnp.sum(inner(inverse, A) * inverse, axis=1), matmul(
            inverse, R - matmul(A, weights)
        )

    return (jnp.diagonal(inverse), weights), eqx.filter_jvp(first_order, primals, tangents)[1]


def normalise(quadratic: Array, log_det: Array, R: Array, live: Array | None) -> Array:
    """Σ log N(r; 0, A) over the columns of R, from tr(RᵀA⁻¹R) and log |A|."""
    n = len(R) if live is None else jnp.sum(live, dtype=R.dtype)
    return -0.5 * (quadratic + R.shape[1] * (log_det + n * LOG_2PI))


def log_determinant(U: Array) -> Array:
    """log |UᵀU|."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(U)))


def _value(args: tuple[Symmetric, Array]) -> Array:
    def run(cut: Tiling) -> Array:
        swept = sweep(*args, cut, invert=False)
        return normalise(swept.quadratic, swept.log_det, args[1], args[0].live())

    return per_platform(run, lambda plan: tiling(len(args[1]), plan))


def _reference(args: tuple[Symmetric, Array]) -> Array:
    (matrix, R), U = args, cholesky(args[0])[0]
    return normalise(jnp.sum(whiten(U, R.T) ** 2), log_determinant(U), R, matrix.live())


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
    value = normalise(swept.quadratic, swept.log_det, R, matrix.live())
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


def draw(key: Array, covariance: Array, prior: Array, num: int) -> Array:
    """`num` draws from N(0, covariance), whose rounding errors are relative to `prior` variances.

    Any jitter that the factorisation needs is scaled away, so each draw has its stated variance.
    """
    unit = lax.stop_gradient(jnp.sqrt(jnp.where(prior > 0, prior, 1)))
    covariance = covariance / unit / unit[:, None]
    variances = jnp.diagonal(covariance)
    U, jitter = cholesky(Explicit(covariance, variances, jnp.ones((), unit.dtype)))
    unit *= lax.stop_gradient(jnp.sqrt(variances / (variances + jitter)))
    return matmul(jax.random.normal(key, (num, len(U)), U.dtype), U) * unit
