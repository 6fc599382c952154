"""Arithmetic on the basis functions, exact or random, that kernels expand into."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.primitives import matmul


def multiplied(factors: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The features of a product: every product of one feature from each factor."""
    values, variances = zip(*factors, strict=True)
    return functools.reduce(jax.vmap(jnp.kron), values), functools.reduce(jnp.kron, variances)


def signed_sums(key: Array, values: Array, variances: Array, count: int) -> Array:
    """Random features from a kernel's `features`."""
    signs = jax.random.rademacher(key, (len(variances), count), values.dtype)
    return matmul(values * jnp.sqrt(variances), signs)
