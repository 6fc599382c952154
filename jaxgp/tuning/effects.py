"""Units for users' own parameters, from what they do and not from how large they are.

An epoch near 2.4e6 may matter to a hundredth. Its unit is the change that would move the mean by a
deviation of y, or a covariance by its own size, in the row that is most sensitive.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data import Data
from jaxgp.data.scales import Typical
from jaxgp.inference.problems import count_latents
from jaxgp.kernels.outputs import stacked
from jaxgp.linalg.rows import moments
from jaxgp.model import GP
from jaxgp.parameters import Slot, map_slots, slots

# Covariances are judged on about this many rows, and an array of more values than this is not.
_ROWS, _MOST_VALUES = 128, 64


def _effects(gp: GP, data: Data, part: str, deviation: Array) -> Array:
    """What one part of the model gives, in units of its size."""
    if part == "mean":
        return gp.mean_at(data.X, count_latents(gp, data)) / deviation
    X = data.X[:: -(-len(data.X) // _ROWS)]
    if part == "kernel":
        kernel, rows = stacked(gp.full_kernel.for_output(0), X)
        values = kernel.square(rows)
    else:
        values = gp.noise_at(X, data.y.shape[1])
    return values / jax.lax.stop_gradient(jnp.abs(values).max())


def _unit(gp: GP, data: Data, slot: Slot, deviation: Array) -> Array:
    """The change of each entry whose greatest effect is 1. It is infinite if there is none."""

    def effects(value: Array) -> Array:
        changed = map_slots(lambda other: value if other.name == slot.name else other.value, gp)
        return _effects(changed, data, slot.name.split(".")[0], deviation)

    def greatest(direction: Array) -> Array:
        slopes = jax.jvp(effects, (slot.value,), (direction.reshape(slot.value.shape),))[1]
        return jnp.max(jnp.abs(slopes), where=jnp.isfinite(slopes), initial=0)

    directions = jnp.eye(slot.value.size, dtype=slot.value.dtype)
    return 1 / jax.lax.map(greatest, directions).reshape(slot.value.shape)


def with_units(gp: GP, data: Data, typical: dict[str, Typical]) -> dict[str, Typical]:
    """The typical values, with such units for those that have no role to give them one."""
    found, data = dict(typical), data.cleaned()
    deviation = moments(data.y, data.observed())[1] if gp.likelihood.has_noise else 1
    deviation = jnp.where(deviation > 0, deviation, 1).astype(data.X.dtype)
    for slot in slots(gp):
        is_own = slot.mark.role in ("real", "positive") and not slot.name.startswith("likelihood")
        if is_own and slot.name in typical and slot.value.size <= _MOST_VALUES:
            unit, (value, usual) = (
                _unit(*jax.lax.stop_gradient((gp, data)), slot, deviation),
                typical[slot.name],
            )
            if slot.mark.positive:  # Its logarithm is stepped, by a factor of e at most.
                unit = jnp.minimum(unit / slot.value, 1)
            else:
                unit = jnp.where(unit < 1e6 * usual, unit, usual)
            found[slot.name] = Typical(value, unit)
    return found
