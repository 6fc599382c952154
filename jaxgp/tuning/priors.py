"""The weak default priors of a fit to few rows, on the logarithms of a `Space`'s coordinates.

Without them, lengthscales pick the columns that happen to fit, and the noise goes to nothing. Being
relative to the typical values, they scale with the data's units and with the dimension.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgp.model import GP
from jaxgp.noise import Interpolated
from jaxgp.parameters import Slot, slots
from jaxgp.tuning.schedule import ROWS_FOR_EACH_SCALE, ROWS_FOR_EACH_VALUE

# The deviation of log lengthscales about their common value.
SPREAD = 0.7
# By role: the centre and the deviation of that common value, or of any other, and the most nats
# that a factor of e can cost. The typical noise is a tenth of y's variance.
_PRIORS = {
    "length": (0.0, 1.0, 2.0),
    "variance": (0.0, 1.5, 2.0),
    "noise": (math.log(10) - 4, 1.5, 0.7),
}


def _roles(gp: GP) -> tuple[str, ...]:
    """Labels and counts fix the scale of f no better than its typical value does."""
    return tuple(_PRIORS) if gp.likelihood.has_noise else ("length",)


def may_have_prior(gp: GP, slot: Slot) -> bool:
    """Whether a default prior suits a hyperparameter, if it is unset."""
    has_own = slot.mark.prior or isinstance(slot.owner, Interpolated)
    return slot.mark.role in _roles(gp) and not (slot.mark.fixed or has_own)


def weakly_held(gp: GP) -> tuple[str, ...]:
    """The names of the hyperparameters that get a default prior if the rows are few."""
    return tuple(slot.name for slot in slots(gp) if slot.mark.unset and may_have_prior(gp, slot))


def _by_column(slot: Slot, values: Array) -> Array:
    """Values with a row for each output that has its own."""
    return values.reshape(len(values) if slot.mark.per_output else 1, -1)


def are_few(gp: GP, names: tuple[str, ...], rows: Any) -> Any:
    """Whether these rows are few. Labels and counts are judged beside the lengthscales alone."""
    tuned = [s for s in slots(gp) if not s.mark.fixed and s.mark.role not in ("points", "weight")]
    if gp.likelihood.has_noise:
        return rows < ROWS_FOR_EACH_VALUE * sum(slot.value.size for slot in tuned) * bool(names)
    sizes = [slot.value.size for slot in tuned if slot.name in names and slot.value.size > 1]
    return rows < ROWS_FOR_EACH_SCALE * sum(sizes)


def default_log_prior(
    gp: GP, names: tuple[str, ...], coordinates: dict[str, Array]
) -> Array | float:
    """Their density, but for a constant. Its tails are exponential, so clear data overrules it."""
    total: Array | float = 0.0
    for slot in (slot for slot in slots(gp) if slot.name in names):
        values, (centre, deviation, slope) = coordinates[slot.name], _PRIORS[slot.mark.role]
        if slot.mark.role == "length":
            columns = _by_column(slot, values)
            values = columns.mean(axis=1)
            total -= jnp.sum((columns - values[:, None]) ** 2) / (2 * SPREAD**2)
        if gp.likelihood.has_noise:
            bend = (slope * deviation) ** 2
            total -= jnp.sum(
                bend * jnp.sqrt(1 + ((values - centre) / deviation) ** 2 / bend) - bend
            )
    return total


def default_precision(slot: Slot) -> float:
    """The prior's curvature in one value, at its centre."""
    is_ard = slot.mark.role == "length" and _by_column(slot, slot.value).shape[1] > 1
    return (SPREAD if is_ard else _PRIORS[slot.mark.role][1]) ** -2
