"""The posterior's means and variances at the data's own rows, from one inversion of A = K + S.

Its covariance is B S, where B = K A⁻¹ = I - S A⁻¹. The first form keeps its digits in a row whose
noise is over its prior variance, and the second in the others.
"""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.cholesky import inverted
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import matmul, row_sums


def _solved(K: Array, noise: Array, R: Array, mask: Array | None) -> tuple[Array, Array, Array]:
    """A⁻¹, which is 0 in masked rows; A⁻¹R; and B's diagonal."""
    inverse, _ = inverted(Explicit(K, jnp.diagonal(K) + noise, jnp.diagonal(K), mask))
    inverse = inverse if mask is None else inverse * mask
    own = jnp.where(
        noise > jnp.diagonal(K), row_sums(inverse * K), 1 - noise * jnp.diagonal(inverse)
    )
    return inverse, matmul(inverse, R), own


def _moments(K: Array, noise: Array, R: Array, weights: Array, own: Array) -> tuple[Array, Array]:
    is_vague = (noise > jnp.diagonal(K))[:, None]
    mean = jnp.where(is_vague, matmul(K, weights), R - noise[:, None] * weights)
    return mean, own * noise


def covariance(K: Array, noise: Array, R: Array, mask: Array | None) -> tuple[tuple, Array]:
    """`marginals`, and the whole covariance in float32."""
    inverse, weights, own = _solved(K, noise, R, mask)
    B = jnp.where(jnp.eye(len(K), dtype=bool), own, -noise[:, None] * inverse)
    return _moments(K, noise, R, weights, own), (B * noise).astype(jnp.float32)


@eqx.filter_custom_jvp
def marginals(K: Array, noise: Array, R: Array, mask: Array | None) -> tuple[Array, Array]:
    """It takes n³ flops. A derivative takes O(n²) in the noise or R, and one product in K."""
    _, weights, own = _solved(K, noise, R, mask)
    return _moments(K, noise, R, weights, own)


@marginals.def_jvp
def _marginals_jvp(primals: tuple, tangents: tuple) -> tuple:
    (K, noise, R, _), (dK, dnoise, dR, _) = primals, tangents
    inverse, weights, own = _solved(*primals)
    C = noise[:, None] * inverse
    B = jnp.where(jnp.eye(len(K), dtype=bool), own, -C)
    dnoise, dR = (jnp.zeros_like(a) if d is None else d for a, d in ((noise, dnoise), (R, dR)))
    dmean, dvariance = matmul(B, dR - dnoise[:, None] * weights), matmul(B**2, dnoise)
    if dK is not None:
        dmean += matmul(C, matmul(dK, weights))
        dvariance += row_sums(matmul(C, dK) * C)
    return _moments(K, noise, R, weights, own), (dmean, dvariance)
