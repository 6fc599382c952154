"""The Cholesky factor and the inverse, with any jitter that they need, and derivative rules."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.matrices import Explicit, Symmetric
from jaxgp.linalg.platforms import Tiling, per_platform, tiling
from jaxgp.linalg.primitives import matmul, whiten
from jaxgp.linalg.sweep import (
    factor_rows,
    sweep,
    whole_inverse,
)


def swept_into(assemble: Callable, matrix: Symmetric, *, invert: bool) -> tuple[Any, Array]:
    """What `assemble` makes of a sweep and n, and the jitter level."""
    diagonal = matrix.diagonal()

    def run(cut: Tiling) -> tuple[Array, Array]:
        swept = sweep(matrix, jnp.zeros_like(diagonal)[:, None], cut, invert=invert)
        return assemble(swept, len(diagonal)), swept.level

    return per_platform(run, lambda plan: tiling(len(diagonal), plan))


def tangent_entries(level: Array, primals: tuple, tangents: tuple) -> Array:
    """The tangent of a matrix's entries."""
    entries, change = eqx.filter_jvp(lambda matrix: matrix.dense(level), primals, tangents)
    return jnp.zeros_like(entries) if change is None else change


@eqx.filter_custom_jvp
def _cholesky(matrix: Symmetric) -> tuple[Array, Array]:
    return swept_into(lambda swept, n: factor_rows(swept, 0, n).T, matrix, invert=False)


def cholesky_jvp(primals: tuple, tangents: tuple) -> tuple:
    """U and the jitter level, and their tangents."""
    U, level = _cholesky(*primals)
    whitened = whiten(U, whiten(U, tangent_entries(level, primals, tangents)).T)
    half = jnp.triu(whitened) - jnp.diag(jnp.diagonal(whitened)) / 2
    return (U, level), (matmul(half, U), jnp.zeros_like(level))


_cholesky.def_jvp(cholesky_jvp)


def cholesky(matrix: Symmetric) -> tuple[Array, Array]:
    """The upper factor U of UᵀU = A + jitter · I, and the jitter, which is 0 if none was needed."""
    U, level = _cholesky(matrix)
    return U, level * matrix.scale()


@eqx.filter_custom_jvp
def inverted(matrix: Symmetric) -> tuple[Array, Array]:
    """A⁻¹, and the jitter level."""
    return swept_into(whole_inverse, matrix, invert=True)


@inverted.def_jvp
def _inverted_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, level = inverted(*primals)
    change = tangent_entries(level, primals, tangents)
    return (inverse, level), (-matmul(matmul(inverse, change), inverse), jnp.zeros_like(level))


@jax.custom_jvp
def inverse_and_log_det(A: Array) -> tuple[Array, Array]:
    """A⁻¹ and log |A|, from one sweep of a matrix in memory."""
    matrix = Explicit(A, jnp.diagonal(A), jnp.diagonal(A))
    return swept_into(lambda s, n: (whole_inverse(s, n), s.log_det), matrix, invert=True)[0]


@inverse_and_log_det.defjvp
def _inverse_and_log_det_jvp(primals: tuple, tangents: tuple) -> tuple:
    inverse, log_det = inverse_and_log_det(*primals)
    change = matmul(inverse, tangents[0])
    return (inverse, log_det), (-matmul(change, inverse), jnp.trace(change))


def log_determinant(U: Array) -> Array:
    """log |UᵀU|."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(U)))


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
