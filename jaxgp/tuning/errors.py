"""Standard errors, from the curvature of the evidence and the priors at a fit's optimum.

The curvature comes from differences of the gradient, which is the quick derivative on every solver.
Each value's step is set by its own error bar, so no unit need be known.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxgp.data import Data
from jaxgp.inference.evidence import evidence
from jaxgp.linalg.primitives import batch_safely
from jaxgp.model import GP, smaller
from jaxgp.parameters import Slot, map_slots, slots
from jaxgp.precision import program
from jaxgp.tracing import Traced
from jaxgp.transforms import withheld_log_prior
from jaxgp.tuning.priors import default_precision, may_have_prior

# A step as a share of its value's deviation given the others, and the longest in a logarithm.
_STEP, _LONGEST = 0.02, 0.1


def is_judged(slot: Slot) -> bool:
    """Inducing points and a network's weights are held as they are."""
    return not slot.mark.fixed and slot.mark.role not in ("points", "weight")


def _hessian(gradient: Callable[[Array], Array], first: Array, longest: Array) -> Array:
    """That of a loss at 0. Each step grows from its `first` until it suits the curvature found."""

    def column(item: tuple[Array, Array, Array]) -> Array:
        way, start, most = item

        def retry(carry: tuple) -> tuple:
            count, step = carry[0], carry[2]
            behind, ahead = lax.map(
                lambda sign: gradient(sign * step * way), jnp.array([-1, 1], way.dtype)
            )
            found = (ahead - behind) / (2 * step)
            suited = _STEP * lax.rsqrt(jnp.abs(jnp.sum(found * way)))
            return count + 1, step, jnp.minimum(suited, jnp.minimum(1e5 * step, most)), found

        def is_open(carry: tuple) -> Array:
            return (carry[0] < 6) & (jnp.abs(jnp.log(carry[2] / carry[1])) > 1.5)

        return lax.while_loop(is_open, retry, (0, 0 * start, start, way))[3]

    return lax.map(column, (jnp.eye(len(first), dtype=first.dtype), first, longest))


def _deviations(H: Array) -> Array:
    """The roots of H⁻¹'s diagonal. They are infinite along any direction that does not curve."""
    unit = lax.rsqrt(jnp.where(jnp.diagonal(H) == 0, 1, jnp.abs(jnp.diagonal(H))))
    values, vectors = batch_safely(lambda A: jnp.linalg.eigh(A))(unit[:, None] * H * unit)
    is_flat = values < 1e-6
    variances = jnp.sum(vectors**2 / jnp.where(is_flat, jnp.inf, values), axis=1)
    return jnp.where(
        jnp.sum(vectors**2 * is_flat, axis=1) > 1e-2, jnp.inf, unit * jnp.sqrt(variances)
    )


@program(advise=smaller)
def standard_errors(
    gp: GP,
    data: Data,
    priors: dict[str, Traced],
    at_bounds: dict[str, Array],
    has_default_priors: Array,
) -> dict[str, Array]:
    """By name, in natural units. One that is held, at a bound or otherwise, is NaN."""
    gp, data = lax.stop_gradient((gp, data))
    judged = [slot for slot in slots(gp) if is_judged(slot)]
    unknown = {s.name: s.value * jnp.nan for s in slots(gp) if not s.mark.fixed}
    if not judged:
        return unknown
    values, unravel = ravel_pytree({slot.name: slot.value for slot in judged})

    def for_each(function: Callable[[Slot], Any]) -> Array:
        return ravel_pytree(
            {s.name: jnp.full(s.value.shape, function(s), values.dtype) for s in judged}
        )[0]

    is_log, is_free = (
        for_each(lambda s: s.mark.positive) > 0,
        for_each(lambda s: at_bounds.get(s.name, 0)) == 0,
    )

    def loss(change: Array) -> Array:
        moved = unravel(jnp.where(is_log, values * jnp.exp(change * is_log), values + change))
        model = map_slots(lambda slot: moved.get(slot.name, slot.value), gp)
        found = (
            jax.vmap(evidence, (None, 0))(model, data).sum()
            if data.X.ndim > 2
            else evidence(model, data)
        )
        return -found - withheld_log_prior(model, priors)

    first = jnp.finfo(values.dtype).eps ** 0.55 * jnp.where(
        is_log | (values == 0), 1, jnp.abs(values)
    )
    H = _hessian(jax.grad(loss), first, jnp.where(is_log, _LONGEST, jnp.inf).astype(first.dtype))
    weak = for_each(lambda slot: default_precision(slot) if may_have_prior(gp, slot) else 0)
    H = (H + H.T) / 2 + jnp.diag(weak * has_default_priors)
    H = jnp.where(is_free[:, None] & is_free, H, jnp.eye(len(H), dtype=H.dtype))
    errors = _deviations(H) * jnp.where(is_log, values, 1)
    return unknown | unravel(jnp.where(is_free, errors, jnp.nan))
