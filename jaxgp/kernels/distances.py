"""Squared distances between two sets of points: accurate for close pairs, and quick to derive."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import all_in_batch, inner, lengths, spread


def _direct(X: Array, Z: Array, rate: Array, unroll: int = 1) -> Array:
    """Subtracts before scaling, so that close points far from the origin keep their digits."""

    @jax.checkpoint
    def add(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, z, scale = column
        return total + ((x[:, None] - z) * scale) ** 2, None

    zeros = jnp.zeros((len(X), len(Z)), X.dtype)
    return lax.scan(add, zeros, (X.T, Z.T, rate), unroll=unroll)[0]


def _expanded(X: Array, Z: Array, rate: Array) -> Array:
    """The distances as one product, with the rates all in its left factor. For derivatives only.

    The centre and the unit cancel from the value, so holding them fixed is right at every order.
    """
    centre, unit = lax.stop_gradient((Z[0], rate))
    X, Z, weight = (X - centre) * unit, (Z - centre) * unit, (rate / unit) ** 2
    left = [jnp.sum(weight * X**2, 1, keepdims=True), -2 * weight * X, weight * jnp.ones_like(X)]
    return inner(jnp.hstack(left), jnp.hstack([jnp.ones_like(Z[:, :1]), Z, Z**2]))


@eqx.filter_custom_jvp
def _distances(X: Array, Z: Array, rate: Array) -> Array:
    def direct() -> Array:
        d = X.shape[1]
        return per_platform(
            partial(_direct, X, Z, rate),
            lambda plan: d if d <= plan.fused_columns else min(d // 2, 8),
        )

    if X.shape[1] <= 32 or len(X) < 16:
        return direct()
    # In many columns points are seldom close, and a product is far quicker. It is used only if
    # no distance cancels to under a sixteenth of its terms, which costs four bits at most.
    centre = jnp.mean(Z, axis=0)
    A, B = (X - centre) * rate, (Z - centre) * rate
    terms = lengths(A, 1)[:, None] + lengths(B, 1)
    quick = terms - 2 * inner(A, B)
    if len(X) == len(Z):  # They may be the same points.
        own = jnp.eye(len(X), dtype=bool)
        quick = jnp.where(own, lengths((X - Z) * rate, 1), quick)
        terms = jnp.where(own, 0, terms)
    return lax.cond(jnp.min(16 * quick - terms) >= 0, lambda: quick, direct)


@_distances.def_jvp
def _distances_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    X, Z, rate = primals

    def change(is_fused: bool) -> Array:
        if is_fused:
            return eqx.filter_jvp(partial(_direct, unroll=X.shape[1]), primals, tangents)[1]
        reach = jnp.max(jnp.sum(((Z - Z[0]) * rate) ** 2, axis=1))
        # The product cancels if Z spans many lengthscales; then half the digits would be lost.
        return lax.cond(
            all_in_batch(reach < jnp.finfo(X.dtype).eps ** -0.5),
            lambda: eqx.filter_jvp(_expanded, primals, tangents)[1],
            lambda: eqx.filter_jvp(_direct, primals, tangents)[1],
        )

    is_tiny = X.shape[1] <= 4 and len(X) * len(Z) <= 40**2  # Setting a product up would cost more.
    return _distances(X, Z, rate), per_platform(
        change, lambda plan: is_tiny or X.shape[1] <= plan.fused_columns
    )


def squared_distances(X: Array, Z: Array, lengthscale: Array) -> Array:
    """Σₖ ((xₖ - zₖ) / lengthscaleₖ)² for each pair of rows, with no `(n, m, d)` array."""
    rate = jnp.broadcast_to(1 / lengthscale, X.shape[1:])
    dtype = jnp.result_type(X, Z, rate)
    X, Z, rate = X.astype(dtype), Z.astype(dtype), rate.astype(dtype)
    if X.shape[1] == 1:
        return ((X - Z.T) * spread(rate[0], len(X), len(Z))) ** 2
    if len(Z) == 1:
        return jnp.sum(((X[:, None] - Z) * rate) ** 2, axis=2)
    return _distances(X, Z, rate)
