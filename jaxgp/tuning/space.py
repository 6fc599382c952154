"""`unconstrain`'s free values as one vector, in which a step of 1 means the same everywhere."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.data.scales import Typical
from jaxgp.functions import is_guessed_positive
from jaxgp.marks import Mark
from jaxgp.model import GP
from jaxgp.parameters import Slot, map_slots, remarked, slots
from jaxgp.transforms import Builder, unconstrain

# How far below and above its typical value a positive hyperparameter may go, as powers of ten.
_RANGES = {
    "length": (-7, 6),
    "width": (-7, 3),
    "period": (-7, 6),
    "shape": (-4, 6),
    "smoothness": (-1.69, 3.3),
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


def _tunable(gp: GP) -> list[Slot]:
    return [slot for slot in slots(gp) if not slot.mark.fixed]


def _free(gp: GP, values: dict[str, Array]) -> dict[str, Array]:
    """The free values of a model with these natural ones.

    Its bounds are left to the optimiser's box, where a fit can reach them, as no logit could.
    """
    model = map_slots(lambda slot: values.get(slot.name, slot.value), gp)
    return unconstrain(remarked(model, bounds=None))[0]


def _bound(slot: Slot, side: int) -> Array:
    """The user's lower or upper bound on each entry, or NaN."""
    bounds = slot.mark.bounds or (np.nan, np.nan)
    return jnp.asarray(bounds[side], slot.value.dtype) + jnp.zeros_like(slot.value)


class Space(eqx.Module):
    """The free values less those of the typical model, each over its unit. A trend's is the arsinh.

    Attributes:
        template: The starting model, which supplies the structure and the fixed values.
        centres: The typical free value of each tunable hyperparameter, by name.
        drift: Zeros, with the derivatives in the data that the centres are kept from having.
        units: The `Typical.unit` of each. Of logarithms, only a user's own are divided by theirs.
        lower: The least value of each coordinate.
        upper: The greatest.
    """

    template: GP
    centres: dict[str, Array]
    drift: dict[str, Array]
    units: dict[str, Array]
    lower: Array
    upper: Array

    def __init__(self, start: GP, typical: dict[str, Typical], dtype: np.dtype):
        """The range is the user's bounds, or else relative to the data, and holds the start."""
        tunable, self.template = _tunable(start), start
        usual = {s.name: jnp.broadcast_to(typical[s.name].value, s.value.shape) for s in tunable}
        moving = _free(start, usual)
        self.centres, typical = jax.lax.stop_gradient((moving, typical))
        self.drift = jax.tree.map(jnp.subtract, moving, self.centres)
        self.units = {name: jnp.asarray(typical[name].unit, dtype) for name in usual}

        def limit(side: int, outer: Callable) -> Array:
            given = self._standardised({slot.name: _bound(slot, side) for slot in tunable})
            ours = self.by_coordinate(
                lambda s: dtype.type(_range(s.mark, dtype)[side]) / self._step(s.name, s.mark)
            )
            return jnp.where(jnp.isfinite(given), given, outer(self._standardised({}), ours))

        self.lower, self.upper = jax.lax.stop_gradient(
            (limit(0, jnp.minimum), limit(1, jnp.maximum))
        )

    def by_coordinate(self, function: Callable[[Slot], Any]) -> Array:
        """For each coordinate, a function of the hyperparameter that it belongs to."""
        found = {s.name: jnp.full(s.value.shape, function(s)) for s in _tunable(self.template)}
        return ravel_pytree(found)[0]

    def _step(self, name: str, mark: Mark) -> Any:
        return 1 if mark.positive and mark.role != "positive" else self.units[name]

    def _standardised(self, values: dict[str, Array]) -> Array:
        free, found = _free(self.template, values), {}
        for name, _, mark, _ in _tunable(self.template):
            u = (free[name] - self.centres[name]) / self._step(name, mark)
            found[name] = jnp.arcsinh(u) if mark.role in _TRENDS else u
        return ravel_pytree(found)[0]

    def encode(self, values: dict[str, Array]) -> Array:
        """The point of the template, with these natural values in place of its own."""
        return jnp.clip(self._standardised(values), self.lower, self.upper)

    def unravel(self, point: Array) -> dict[str, Array]:
        """A point's coordinates by name."""
        return ravel_pytree(self.centres)[1](point)

    def from_typical(self, point: Array) -> dict[str, Array]:
        """The same, where they are logarithms, but following the typical values as data moves."""
        return jax.tree.map(jnp.subtract, self.unravel(point), self.drift)

    def decode(self, point: Array) -> GP:
        """The model at a point."""
        coordinates, free = self.unravel(point), {}
        for name, _, mark, _ in _tunable(self.template):
            u = jnp.sinh(coordinates[name]) if mark.role in _TRENDS else coordinates[name]
            free[name] = self.centres[name] + self._step(name, mark) * u
        build = Builder(remarked(self.template, bounds=None))
        natural = {slot.name: slot.value for slot in slots(build(free))}

        def held(slot: Slot) -> Array:
            value = natural[slot.name]
            if slot.mark.bounds is None:
                return value
            # Rounding must not carry a value past its bound, nor the bound take its gradient away.
            low, high = (np.asarray(side, value.dtype) for side in slot.mark.bounds)
            still = jax.lax.stop_gradient(value)
            return jnp.clip(still, low, high) + (value - still)

        return map_slots(held, self.template)

    def strides(self, point: Array) -> Array:
        """How far each coordinate can usefully move: less, for a period with many cycles."""
        found = {
            name: jnp.minimum(value / self.units[name], 1) if mark.role == "period" else value**0
            for name, value, mark, _ in slots(self.decode(point))
            if not mark.fixed
        }
        return ravel_pytree(found)[0].astype(point.dtype)

    def collapsed(self, gp: GP) -> dict[str, Array]:
        """Where a value that is only guessed to be positive has fallen to nearly 0."""
        return {
            slot.name: slot.value < 1e-3 * jnp.exp(self.centres[slot.name])
            for slot in _tunable(gp)
            if is_guessed_positive(slot)
        }

    def at_bounds(self, point: Array) -> dict[str, Array]:
        """For each hyperparameter: -1 at its lower bound, 1 at its upper, and 0 between."""
        side = (point > self.upper - 1e-5).astype(point.dtype) - (point < self.lower + 1e-5)
        return jax.tree.map(lambda a: a.astype(jnp.int8), self.unravel(side))
