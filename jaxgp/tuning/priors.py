"""The default prior of a fit to few labels or counts.

Those say little, and free lengthscales would pick the columns that happen to separate them. So a
kernel's log lengthscales, in units of each column's spread, are held together. Their mean is free.
"""

import jax.numpy as jnp
from jax import Array

from jaxgp.model import GP
from jaxgp.parameters import slots
from jaxgp.tuning.schedule import ROWS_FOR_EACH_SCALE

_DEVIATION = 1.0


def weakly_held(gp: GP) -> tuple[str, ...]:
    """The names of the hyperparameters that may get a default prior."""
    if gp.likelihood.has_noise:
        return ()
    return tuple(
        name
        for name, _, mark, _ in slots(gp)
        if mark.role == "length" and mark.unset and not mark.prior
    )


def has_default_prior(coordinates: dict[str, Array], names: tuple[str, ...], rows: Array) -> Array:
    """Whether the rows are few, beside the lengthscales that they would have to tell apart."""
    values = sum(coordinates[name].size for name in names if coordinates[name].size > 1)
    return rows < ROWS_FOR_EACH_SCALE * values


def default_log_prior(coordinates: dict[str, Array], names: tuple[str, ...], rows: Array) -> Array:
    """Its density at a point's coordinates, but for a constant."""
    squares = sum(coordinates[name].size * jnp.var(coordinates[name]) for name in names)
    return jnp.where(has_default_prior(coordinates, names, rows), -squares / (2 * _DEVIATION**2), 0)
