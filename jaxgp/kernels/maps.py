"""Kernels for maps: along learned directions, and on the globe."""

import itertools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import require
from jaxgp.data.scales import Scales, Typical
from jaxgp.data.schema import Column
from jaxgp.kernels.base import Kernel, Mapped
from jaxgp.linalg.primitives import matmul
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Point, Slot, map_slots, prefixed, slots

EARTH_RADIUS = 6371.0088


class _Geometry(Mapped):
    """A kernel on other coordinates for the same points."""

    kernel: Kernel

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            name = type(self).__name__
            raise TypeError(
                f"{name} takes a kernel, as in {name}(Matern32()), not {self.kernel!r}."
            )

    @property
    def needs_columns(self) -> bool:
        return True

    def _require_numbers(self, columns: tuple[Column, ...]) -> None:
        if any(column.levels for column in columns):
            raise ValueError(
                f"{type(self).__name__} takes no category. Choose its columns with on."
            )


class Anisotropic(_Geometry):
    """A kernel along rotated axes, each with a lengthscale of its own: its range along that axis.

    Attributes:
        kernel: Its tunable lengthscales get a value for each axis. The columns must share a unit.
        angle: In degrees. In two columns, that of the first axis, anticlockwise from the first
            column. In more, one for each pair of columns, whose rotations are applied in turn.

    >>> kernel = kernels.Anisotropic(kernels.Matern12([1.0, 4.0]), angle=30.0)
    >>> kernel.ellipse()
    (120.0, 4.0, 1.0)
    """

    angle: Array = hyperparameter("angle")

    @property
    def is_stationary(self) -> bool:
        return self.kernel.is_stationary

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        self._require_numbers(columns)

        def widened(slot: Slot) -> Array:
            is_free = slot.mark.role == "length" and not (slot.mark.fixed or slot.mark.unset)
            is_one = is_free and slot.value.ndim == 0
            return slot.value * np.ones(len(columns), np.float32) if is_one else slot.value

        inner = self.kernel.bound((Column(),) * len(columns), None)
        return evolve(self, kernel=map_slots(widened, inner))

    def traced(self, point: Point) -> Self:
        return evolve(self, kernel=self.kernel.traced(point))

    def transform(self, X: Array) -> Array:
        pairs = list(itertools.combinations(range(X.shape[1]), 2))
        if not 2 <= X.shape[1] <= 8 or self.angle.size not in (1, len(pairs)):
            raise ValueError(
                f"Anisotropic takes 2 to 8 columns, with an angle for each pair, but has "
                f"{X.shape[1]} and {self.angle.size}. Choose its columns with on."
            )
        axes = list(jnp.eye(X.shape[1], dtype=X.dtype))
        angles = jnp.broadcast_to(jnp.radians(self.angle), len(pairs))
        for (i, j), cos, sin in zip(pairs, jnp.cos(angles), jnp.sin(angles), strict=True):
            axes[i], axes[j] = cos * axes[i] + sin * axes[j], cos * axes[j] - sin * axes[i]
        return matmul(X, jnp.stack(axes, axis=1))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        """Starts differ in angle, since with equal ranges it has no gradient."""
        count, guess = math.comb(scales.X.shape[1], 2), scales.guess
        angle = jnp.full(count if count > 1 else (), 20.0 * guess.peak + 60 * guess.detail)
        return prefixed("kernel", self.kernel.starting_values(scales)) | {
            "angle": Typical(angle, 30)
        }

    def ellipse(self) -> tuple[float, float, float]:
        """In two columns: the angle of the longer range, from 0 to 180; that range; and the other.

        They are those of the kernel's first lengthscale.
        """
        ranges = next(slot.value for slot in slots(self.kernel) if slot.mark.role == "length")
        first, second = map(float, np.broadcast_to(ranges, 2))
        angle = np.asarray(self.angle).item() + 90 * (second > first)
        return angle % 180, max(first, second), min(first, second)


def on_globe(longitude: Array, latitude: Array) -> Array:
    """Points in space, in km, from degrees. They are NaN past a pole."""
    east, north = (
        jnp.radians(longitude),
        jnp.radians(jnp.where(abs(latitude) > 90, jnp.nan, latitude)),
    )
    parts = jnp.cos(north) * jnp.cos(east), jnp.cos(north) * jnp.sin(east), jnp.sin(north)
    return EARTH_RADIUS * jnp.stack(parts, axis=1)


class Sphere(_Geometry):
    """A kernel on two columns, longitude and latitude in degrees, with lengthscales in km.

    Distance is the chord through the Earth, under which any kernel stays positive semi-definite. To
    1,000 km it is within 0.1% of the distance over the surface.

    >>> round(float(kernels.Sphere(kernels.Matern12(111.2))([179.5, 0], [-179.5, 0])), 3)
    0.368
    """

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        self._require_numbers(columns)
        advice = "Sphere takes longitude and then latitude, in degrees."
        is_swapped = (columns[0].name or "").lower().startswith("lat")
        if is_swapped or any(c.unit not in (None, "deg", "degree") for c in columns):
            given = " and ".join(
                f"{c.name} in {c.unit}" if c.unit else str(c.name) for c in columns
            )
            raise ValueError(f"{advice} It was given {given}.")
        if X is not None and len(columns) == 2:
            require(np.abs(X[:, 1]) <= 90, X[:, 1], "The latitude", advice)
            require(np.abs(X[:, 0]) <= 720, X[:, 0], "The longitude", advice)
        return evolve(self, kernel=self.kernel.bound((Column(),) * 3, None))

    def globes(self, columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        return {columns}

    def transform(self, X: Array) -> Array:
        if X.shape[1] != 2:
            raise ValueError(
                f"Sphere takes longitude and latitude, but got {X.shape[1]} columns. Choose them, "
                'as in Sphere(kernel).on(["lon", "lat"]).'
            )
        return on_globe(X[:, 0], X[:, 1])

    def traced(self, point: Point) -> Self:
        return evolve(self, kernel=self.kernel.traced(Point((3,), point.dtype)))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return super().starting_values(scales._replace(is_isotropic=True))
