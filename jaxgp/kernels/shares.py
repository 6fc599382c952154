"""How a sum or a product divides the data among its parts, for their starting values."""

from collections.abc import Sequence

import jax.numpy as jnp

from jaxgp.data.scales import Scales
from jaxgp.marks import Mark
from jaxgp.parameters import Parameterized, slots


def _has(kernel: Parameterized, role: str) -> bool:
    return any(slot.mark.role == role for slot in slots(kernel))


def amplitudes(kernel: Parameterized) -> list[Mark]:
    """The marks of the tunable values that set a kernel's size."""
    roles = ("variance", "slope_variance", "noise")
    return [s.mark for s in slots(kernel) if s.mark.role in roles and not s.mark.fixed]


def among_terms(parts: Sequence[Parameterized], scales: Scales) -> list[Scales]:
    """Gives the terms of a sum different lengthscales and periods, and a share of the variance."""
    guess, shares = scales.guess, []
    plain = [i for i, k in enumerate(parts) if _has(k, "length") and not _has(k, "period")]
    periodic = [i for i, k in enumerate(parts) if _has(k, "period")]
    for i in range(len(parts)):
        own = guess
        if i in periodic:
            own = guess._replace(peak=guess.peak + periodic.index(i))
        elif i in plain and len(plain) > 1:
            place = jnp.abs(guess.reverse - plain.index(i) / (len(plain) - 1))
            own = guess._replace(detail=place * (0.6 + 0.3 * guess.detail))
        shares.append(scales._replace(guess=own, variance=scales.variance / len(parts)))
    return shares


def among_factors(parts: Sequence[Parameterized], scales: Scales) -> list[Scales]:
    """Lets one factor of a product carry the variance: the first given, else the first unset."""
    marks = list(map(amplitudes, parts))
    given = [i for i, found in enumerate(marks) if any(not mark.unset for mark in found)]
    carrier = (given or [i for i, found in enumerate(marks) if found] or [0])[0]
    if any(_has(part, "period") for part in parts):  # A period should outlast a few cycles.
        scales = scales._replace(guess=scales.guess._replace(detail=scales.guess.detail / 4))
    unit = scales._replace(variance=jnp.ones_like(scales.variance))
    return [scales if i == carrier else unit for i in range(len(parts))]
