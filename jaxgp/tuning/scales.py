"""The typical value of a hyperparameter, from its role and what its part has to explain.

A role says what a value's units are, so a user's own kernel gets starting values as ours do.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp import kernels
from jaxgp.kernels.oscillating import SHO
from jaxgp.linalg.rows import moments
from jaxgp.parameters import Parameterized
from jaxgp.tuning.periodogram import PEAKS, strongest_periods


class Guess(NamedTuple):
    """One idea of what the data is like.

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


# In order of preference. Short lengthscales with little noise come first: from there the optimiser
# drops structure as it proves useless, whereas from "smooth and noisy" it cannot find any.
GUESSES = (
    Guess(detail=0.75, noise=0.01),
    Guess(detail=0.25, noise=0.003, reverse=1),
    Guess(),
    Guess(detail=0.5, peak=1),
    Guess(detail=1.0, reverse=1, peak=2),
    Guess(detail=-0.5, noise=0.01, harmonic=2.0),
)


@dataclasses.dataclass(frozen=True)
class Typical:
    """A hyperparameter's typical value, and a unit: a signed one's change, or a period's span."""

    value: Any
    unit: Any = 1.0


@dataclasses.dataclass(frozen=True)
class Scales:
    """What one part of a model has to explain.

    Attributes:
        X: The inputs that it sees.
        live: Which rows are observed.
        residual: The first output less its mean.
        variance: The variance that it should have.
        guess: The idea being followed.
        shares: Each output's variance, over their mean.
    """

    X: Array
    live: Array
    residual: Array
    variance: Array
    guess: Guess
    shares: Array

    def spread(self) -> tuple[Array, Array, Array]:
        """Each column's centre and deviation, and whether it varies at all."""
        centre, deviation = moments(self.X, self.live[:, None])
        return centre, deviation, deviation > 0


def _typical(role: str, owner: Any, scales: Scales, per_column: bool) -> Typical:
    """The typical value of one role, with or without an entry for each column."""
    if role in ("variance", "noise"):
        share = scales.guess.noise if role == "noise" else 1
        return Typical(share * scales.variance)
    centre, deviation, varies = scales.spread()
    active = jnp.maximum(varies.sum(dtype=centre.dtype), 1)
    # The data says nothing of a constant column, so small changes in it must not matter.
    width = jnp.where(varies, deviation, 1e3 * jnp.maximum(jnp.abs(centre), 1))
    if not per_column:
        pooled = jnp.sqrt(jnp.sum((deviation / width.max()) ** 2) / active) * width.max()
        width, centre = jnp.where(varies.any(), pooled, width.max()), centre.mean()
    if role == "length":
        spacing = jnp.minimum(2 * scales.live.sum(dtype=width.dtype) ** (-1 / active), 0.25)
        return Typical(width * jnp.sqrt(active) * spacing**scales.guess.detail)
    if role == "period":
        periods = jax.vmap(strongest_periods, (1, None, None))(
            scales.X, scales.residual, scales.live
        )
        periods = periods[:, scales.guess.peak % PEAKS] * scales.guess.harmonic
        # A damped oscillator forgets its phase, so the span of the data does not pin its period.
        span = 0 * width if isinstance(owner, SHO) else 2 * jnp.pi * width
        return Typical(periods if per_column else periods[0], span)
    if role == "slope_variance":
        return Typical(scales.variance / (active * width**2))
    if role == "slope":
        return Typical(jnp.zeros_like(width), jnp.sqrt(scales.variance) / width)
    if role in ("center", "anchor"):
        return Typical(centre, width)
    smoothness = jnp.sqrt(active) if isinstance(owner, kernels.Periodic) else 1
    return Typical(smoothness * jnp.ones_like(width))


def own_values(module: Parameterized, scales: Scales) -> dict[str, Typical]:
    """The typical values of a module's own hyperparameters, in the shapes that they will have."""
    marks, found = dict(module.marks), {}
    for field in dataclasses.fields(module):
        mark, value = marks.get(field.name), getattr(module, field.name)
        if mark is None or mark.role == "level" or (mark.fixed and not mark.unset):
            continue
        wide = field.metadata["per_column"] and scales.X.shape[1] > 1
        if mark.role in ("real", "positive"):
            found[field.name] = Typical(value)
        else:
            per_column = wide and (mark.unset or value.size > 1)
            typical = _typical(mark.role, module, scales, per_column)
            found[field.name] = typical
    return found
