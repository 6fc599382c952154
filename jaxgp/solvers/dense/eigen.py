"""The Gaussian whose covariance is A = K ⊗ B + I ⊗ diag(D), in O(n³ + p³).

With K = U S Uᵀ, and T making both B and D diagonal, (U ⊗ T)ᵀ A (U ⊗ T) is diagonal too. The
eigenvectors are never differentiated: their derivatives blow up where eigenvalues crowd together,
as a kernel matrix's do.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.gaussian import normalise, with_gradient
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import batch_safely, einsum, inner, matmul
from jaxgp.solvers.dense import density


def _eigh(A: Array) -> tuple[Array, Array]:
    """The eigenvalues in rising order, and the eigenvectors."""
    values, U = batch_safely(lambda A: tuple(jnp.linalg.eigh(A)))(A)

    def refined() -> tuple[Array, Array]:
        """Jacobi's method stops at a share of the greatest, so the least are found again."""
        V = matmul(U, 1.5 * jnp.eye(len(A), dtype=A.dtype) - 0.5 * matmul(U.T, U))
        is_small = values < 1e-2 * values[-1]
        rotated = matmul(V.T, matmul(A, V))
        # Each of the others is set apart, with an eigenvalue of the same order as those.
        block = jnp.where(
            is_small & is_small[:, None], rotated, jnp.diag(1e-2 * values[-1] + 1e-2 * values)
        )
        V = matmul(V, batch_safely(lambda A: jnp.linalg.eigh(A)[1])(block))
        V = matmul(V, 1.5 * jnp.eye(len(A), dtype=A.dtype) - 0.5 * matmul(V.T, V))
        return jnp.sum(V * matmul(A, V), axis=0), V

    return per_platform(
        lambda refine: refined() if refine else (values, U), lambda plan: plan.is_coarse
    )


class Factors(NamedTuple):
    """K, B and D, and any limit on the relative rounding error of the eigenvalues of A."""

    K: Array
    B: Array
    D: Array
    limit: Array | None = None

    def multiply(self, R: Array) -> Array:
        """A r for each `(n, p)` slice r of R."""
        return einsum("ab,...bj,jk->...ak", self.K, R, self.B) + R * self.D


class Spectrum(NamedTuple):
    """U and T; the diagonals of UᵀKU, TᵀBT and the rotated A; log |A|; and the jitter added."""

    U: Array
    T: Array
    of_K: Array
    of_B: Array
    values: Array
    log_det: Array
    jitter: Array

    def solve(self, R: Array) -> Array:
        """A⁻¹r for each `(n, p)` slice r of R. It is not differentiable in A."""
        rotated = einsum("ab,...aj,jk->...bk", self.U, R, self.T) / self.values
        return einsum("ab,...bk,jk->...aj", self.U, rotated, self.T)


def decompose(factors: Factors) -> Spectrum:
    """The spectrum, with NaN in it if K is plainly indefinite."""
    K, B, D, limit = lax.stop_gradient(factors)
    eps, (of_K, U) = jnp.finfo(K.dtype).eps, _eigh(K)
    # Whitening by B and D together allows either to be singular, and outputs in any units.
    both = jnp.mean(of_K) * B + jnp.diag(D)
    unit = lax.rsqrt(jnp.diagonal(both))
    sizes, axes = _eigh(both * unit * unit[:, None])
    sizes = jnp.maximum(sizes, eps)
    W = unit[:, None] * axes * lax.rsqrt(sizes)
    T = matmul(W, _eigh(matmul(W.T * D, W))[1])
    of_B, of_D = jnp.maximum(jnp.sum(T * matmul(B, T), axis=0), 0), matmul(D, T**2)
    # Eigenvalues are known to eps times the largest, and any below that count as failed pivots.
    floor = eps * of_K[-1] * of_B + eps**2
    lacking = jnp.where(of_K[0] * of_B + of_D > floor, 0, floor - of_K[0] * of_B)
    of_K = jnp.where(of_K[0] > -(eps ** (1 / 3)) * jnp.mean(of_K), of_K, jnp.nan)
    values = of_K[:, None] * of_B + of_D + lacking
    log_det = jnp.sum(jnp.log(values)) + len(K) * jnp.sum(jnp.log(sizes) - 2 * jnp.log(unit))
    if limit is not None:
        rounding = jnp.where(lacking > 0, jnp.inf, floor / values)
        log_det = jnp.where(rounding.max() <= limit, log_det, jnp.nan)
    return Spectrum(U, T, of_K, of_B, values, log_det, jnp.max(lacking / jnp.sum(T**2, axis=0)))


def solve(factors: Factors, spectrum: Spectrum, R: Array) -> Array:
    """`Spectrum.solve`, with derivatives of every order."""
    return lax.custom_linear_solve(
        factors.multiply, R, lambda _, R: spectrum.solve(R), symmetric=True
    )


def _value_and_gradient(args: tuple[Factors, Array]) -> tuple[Array, tuple]:
    (K, B, *_), R = args
    spectrum = decompose(args[0])
    U, T, alpha, inverse = spectrum.U, spectrum.T, spectrum.solve(R), 1 / spectrum.values
    gradient = Factors(
        K=(inner(matmul(alpha, B), alpha) - inner(U * matmul(inverse, spectrum.of_B), U)) / 2,
        B=(matmul(alpha.T, matmul(K, alpha)) - inner(T * matmul(spectrum.of_K, inverse), T)) / 2,
        D=(jnp.sum(alpha**2, axis=0) - matmul(T**2, inverse.sum(axis=0))) / 2,
    )
    value = normalise(jnp.sum(R * alpha), spectrum.log_det, R.reshape(-1, 1), None)
    return value, jax.tree.map(lambda g: g + 0 * spectrum.log_det, (gradient, -alpha))


def _reference(args: tuple[Factors, Array]) -> Array:
    (K, B, D, _), R = args
    A = jnp.kron(K, B)
    diagonal = jnp.diagonal(A)
    whole = Explicit(A, diagonal + jnp.tile(D, len(K)), jnp.mean(diagonal))
    return density.log_density(whole, R.reshape(-1, 1))


def log_density(factors: Factors, R: Array) -> Array:
    """log N(R; 0, A) for R of shape `(n, p)`. Second derivatives form A whole."""
    return with_gradient(
        lambda args: _value_and_gradient(args)[0], _value_and_gradient, _reference
    )((factors, R))
