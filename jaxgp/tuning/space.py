"""The optimiser's coordinates: one vector, in which a step of 1 means about the same everywhere."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.model import GP
from jaxgp.parameters import Mark, Slot, slots
from jaxgp.tuning.scales import Typical

# How far below and above its typical value a positive hyperparameter may go, as powers of ten.
_RANGES = {
    "length": (-7, 6),
    "period": (-7, 6),
    "shape": (-4, 6),
    "positive": (-15, 15),
    "variance": (-12, 8),
    "slope_variance": (-12, 8),
}
# On smooth data a mean may lie hundreds of units away, so its steps grow with the distance.
_TRENDS = ("level", "slope")


def _range(mark: Mark, dtype: np.dtype) -> tuple[float, float]:
    if not mark.positive:
        return -np.inf, np.inf
    # Typical noise is a tenth of y's variance, and y's own rounding is about eps² of that.
    least = 2 * np.log10(np.finfo(dtype).eps) + 6
    low, high = _RANGES.get(mark.role, (least, 3))
    low = min(low, least) if mark.role == "variance" else low
    return low * np.log(10), high * np.log(10)


class Space(eqx.Module):
    """Coordinates around typical values: log(value / typical), or (value - typical) / unit.

    A mean's is the arsinh of the latter.

    Attributes:
        template: The starting model, which supplies the structure and the fixed values.
        centres: The typical value of each tunable hyperparameter, by name.
        units: The unit of each.
        lower: The least value of each coordinate.
        upper: The greatest.
    """

    template: GP
    centres: dict[str, Array]
    units: dict[str, Array]
    lower: Array
    upper: Array

    def __init__(self, start: GP, typical: list[Typical], dtype: np.dtype):
        """The range is the user's bounds, or else relative to the data, and holds the start."""
        tunable = [(s, t) for s, t in zip(slots(start), typical, strict=True) if not s.mark.fixed]
        self.template = start
        self.centres = {
            s.name: jnp.broadcast_to(t.value, s.value.shape).astype(dtype) for s, t in tunable
        }
        self.units = {s.name: jnp.asarray(t.unit, dtype) for s, t in tunable}
        lower, upper = {}, {}
        for slot, _ in tunable:
            here = self._coordinate(slot, slot.value)
            low, high = _range(slot.mark, dtype)
            sides = [jnp.minimum(here, low), jnp.maximum(here, high)]
            for i, bound in enumerate(slot.mark.bounds or ()):
                given = self._coordinate(slot, jnp.asarray(bound) + 0 * slot.value)
                sides[i] = jnp.where(jnp.isfinite(given), given, sides[i])
            lower[slot.name], upper[slot.name] = (side.astype(dtype) for side in sides)
        self.lower, self.upper = ravel_pytree(lower)[0], ravel_pytree(upper)[0]

    def _coordinate(self, slot: Slot, value: Array) -> Array:
        centre, unit = self.centres[slot.name], self.units[slot.name]
        result = jnp.log(value / centre) if slot.mark.positive else (value - centre) / unit
        return (jnp.arcsinh(result) if slot.mark.role in _TRENDS else result).astype(centre.dtype)

    def encode(self, gp: GP) -> Array:
        """The point of a model."""
        point = {s.name: self._coordinate(s, s.value) for s in slots(gp) if not s.mark.fixed}
        return jnp.clip(ravel_pytree(point)[0], self.lower, self.upper)

    def unravel(self, point: Array) -> dict[str, Array]:
        """A point's coordinates by name."""
        return ravel_pytree(self.centres)[1](point)

    def decode(self, point: Array) -> GP:
        """The model at a point."""
        coordinates = self.unravel(point)

        def natural(slot: Slot) -> Array:
            if slot.mark.fixed:
                return slot.value
            centre, unit, u = (d[slot.name] for d in (self.centres, self.units, coordinates))
            u = jnp.sinh(u) if slot.mark.role in _TRENDS else u
            value = centre * jnp.exp(u) if slot.mark.positive else centre + unit * u
            value = value.astype(slot.value.dtype)
            if slot.mark.bounds is None:
                return value
            # Rounding must not carry a value past its bound, nor the bound take its gradient away.
            low, high = (np.asarray(side, value.dtype) for side in slot.mark.bounds)
            still = jax.lax.stop_gradient(value)
            return jnp.clip(still, low, high) + (value - still)

        leaves = map(natural, slots(self.template))
        return jax.tree.unflatten(jax.tree.structure(self.template), leaves)

    def strides(self, point: Array) -> Array:
        """How far each coordinate can usefully move: less, for a period with many cycles."""
        found = {
            name: jnp.minimum(value / self.units[name], 1) if mark.role == "period" else value**0
            for name, value, mark, _ in slots(self.decode(point))
            if not mark.fixed
        }
        return ravel_pytree(found)[0].astype(point.dtype)

    def at_bounds(self, point: Array) -> dict[str, Array]:
        """For each hyperparameter: -1 at its lower bound, 1 at its upper, and 0 between."""
        side = (point > self.upper - 1e-5).astype(point.dtype) - (point < self.lower + 1e-5)
        return jax.tree.map(lambda a: a.astype(jnp.int8), self.unravel(side))
