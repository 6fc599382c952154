"""What a part of a model has to explain, and the typical value of each role that follows from it.

A role says what a value's units are, so a user's own kernel gets starting values as ours do.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data.periodogram import PEAKS, strongest_periods
from jaxgp.linalg.rows import moments


class Guess(NamedTuple):
    """One idea of what the data is like. A fit starts from several.

    Attributes:
        detail: Lengthscales, from the spread of the inputs (0) down to their spacing (1).
        noise: The share of the variance that is noise.
        reverse: Whether the terms of a sum run from short scales to long ones.
        peak: Which peak of the periodogram the first periodic term takes.
        harmonic: The multiple of that peak's period that it takes.
    """

    detail: Any = 0.0
    noise: Any = 0.1
    reverse: Any = 0
    peak: Any = 0
    harmonic: Any = 1.0


class Typical(NamedTuple):
    """A hyperparameter's typical value, and a unit: a signed one's change, or a period's span."""

    value: Any
    unit: Any = 1.0


class Scales(NamedTuple):
    """What one part of a model has to explain.

    Attributes:
        X: The inputs that it sees, of shape `(n, d)`.
        observed: Which rows are observed.
        residual: The first output less its mean.
        variance: The variance that it should have.
        shares: Each output's variance, over their mean.
        level: The centre and the deviation of the outputs.
        guess: The idea being followed.
        is_isotropic: Whether the columns are one space, in which an unset value is one number.
    """

    X: Array
    observed: Array
    residual: Array
    variance: Array
    shares: Array
    level: Typical
    guess: Guess
    is_isotropic: bool = False

    def dimension(self) -> Array:
        """How many columns vary, or 1 if none does."""
        deviation = moments(self.X, self.observed[:, None])[1]
        return jnp.maximum(jnp.sum(deviation > 0, dtype=deviation.dtype), 1)

    def _extent(self, per_column: bool) -> tuple[Array, Array]:
        """The centre and the width of each column, or of them all."""
        centre, deviation = moments(self.X, self.observed[:, None])
        # The data says nothing of a constant column, so small changes in it must not matter.
        width = jnp.where(deviation > 0, deviation, 1e3 * jnp.maximum(jnp.abs(centre), 1))
        if per_column:
            return centre, width
        widest = width.max()
        pooled = jnp.sqrt(jnp.sum((deviation / widest) ** 2) / self.dimension()) * widest
        return centre.mean(), jnp.where(deviation.any(), pooled, widest)

    def typical(self, role: str, per_column: bool = False) -> Typical:
        """The typical value of a role, with or without an entry for each column."""
        if role in ("variance", "noise"):
            return Typical((self.guess.noise if role == "noise" else 1) * self.variance)
        if role == "level":
            return self.level
        (centre, width), d = self._extent(per_column), self.dimension()
        if role == "length":
            spacing = jnp.minimum(2 * self.observed.sum(dtype=d.dtype) ** (-1 / d), 0.25)
            return Typical(width * jnp.sqrt(d) * spacing**self.guess.detail)
        if role == "period":
            peaks = jax.vmap(strongest_periods, (1, None, None))(
                self.X, self.residual, self.observed
            )
            periods = peaks[:, self.guess.peak % PEAKS] * self.guess.harmonic
            return Typical(periods if per_column else periods[0], 2 * jnp.pi * width)
        if role == "slope_variance":
            return Typical(self.variance / (d * width**2))
        if role == "slope":
            return Typical(jnp.zeros_like(width), jnp.sqrt(self.variance) / width)
        if role in ("center", "anchor"):
            return Typical(centre, width)
        return Typical(jnp.ones_like(width))
