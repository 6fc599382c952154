"""Functions as polynomials, good to rounding. XLA's own are not vectorised on a CPU."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.platforms import per_platform

# π in two parts, of which the first has so few bits that its multiples are exact.
_PI = 3.140625, 9.676535897932384626e-4


def _where_steered(polynomial: Callable, own: Callable) -> jax.custom_jvp:
    def function(x: Array) -> Array:
        return per_platform(
            lambda steer: (polynomial if steer else own)(x), lambda plan: plan.is_steered
        )

    return jax.custom_jvp(function)


def _sine(angle: Array) -> Array:
    """sin. Past a thousand, its error grows, but stays below the angle's own rounding."""
    turns, series = jnp.round(angle / jnp.pi), jnp.ones_like(angle)
    rest = (angle - turns * _PI[0] - turns * _PI[1]).clip(-2, 2)
    for k in range(20, 0, -2):
        series = 1 - series * rest**2 * (1 / (k * (k + 1)))
    return jnp.where(jnp.round(turns / 2) == turns / 2, rest, -rest) * series


sine = _where_steered(_sine, jnp.sin)


def cosine(angle: Array) -> Array:
    """cos."""
    return 1 - 2 * sine(angle / 2) ** 2


sine.defjvps(lambda change, _, angle: change * cosine(angle))


def _log1p(x: Array) -> Array:
    """log(1 + x) for x ≥ 0, as e log 2 + 2 artanh(f / (2 + f)), where 1 + x = 2ᵉ (1 + f)."""
    digits, whole = jnp.finfo(x.dtype).nmant, f"int{8 * x.dtype.itemsize}"
    bits, least = (lax.bitcast_convert_type(a, whole) for a in (1 + x, x.dtype.type(0.5**0.5)))
    e = (bits - least) >> digits
    f = jnp.where(e == 0, x, lax.bitcast_convert_type(bits - (e << digits), x.dtype) - 1)
    ratio, series = f / (2 + f), jnp.zeros_like(x)
    for k in range(21, 0, -2):
        series = 2 / k + series * ratio**2
    return jnp.where(x < jnp.inf, e.astype(x.dtype) * math.log(2) + ratio * series, x)


log1p = _where_steered(_log1p, jnp.log1p)
log1p.defjvps(lambda change, _, x: change / (1 + x))
