"""What every solver's Gaussian log density is made of."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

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


def normalise(quadratic: Array, log_det: Array, R: Array, observed: Array | None) -> Array:
    """Σ log N(r; 0, A) over the columns of R, from tr(RᵀA⁻¹R) and log |A|."""
    n = len(R) if observed is None else jnp.sum(observed, dtype=R.dtype)
    return -0.5 * (quadratic + R.shape[1] * (log_det + n * LOG_2PI))
