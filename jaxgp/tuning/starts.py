"""Starting values for a whole model: each part is given its share of the data to explain."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxgp import kernels, means
from jaxgp.arrays import beside
from jaxgp.data import Data, log_exposure
from jaxgp.inference.evidence import pose, prepare
from jaxgp.kernels.base import Kernel, Mapped
from jaxgp.kernels.oscillating import SHO
from jaxgp.kernels.outputs import count_outputs, stacked
from jaxgp.linalg.rows import moments, winsorised
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.noise import Interpolated
from jaxgp.parameters import Function, Mark, all_set, as_given, slots
from jaxgp.precision import Program
from jaxgp.solvers import Inducing, Solver
from jaxgp.tuning.scales import Guess, Scales, Typical, own_values


def _amplitude(kernel: Kernel) -> list[tuple[Array, Mark]]:
    """The hyperparameters that set a kernel's size."""
    roles = ("variance", "slope_variance", "noise")
    return [(slot.value, slot.mark) for slot in slots(kernel) if slot.mark.role in roles]


def _has(kernel: Kernel, role: str) -> bool:
    return any(slot.mark.role == role for slot in slots(kernel))


def _spread_terms(parts: tuple[Kernel, ...], scales: Scales) -> list[Scales]:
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
        share = scales.variance / len(parts)
        shares.append(dataclasses.replace(scales, guess=own, variance=share))
    return shares


def _spread_factors(parts: tuple[Kernel, ...], scales: Scales) -> list[Scales]:
    """Lets one factor of a product carry the variance: the first given, else the first unset."""
    marks = [[mark for _, mark in _amplitude(part) if not mark.fixed] for part in parts]
    given = [i for i, found in enumerate(marks) if any(not mark.unset for mark in found)]
    carrier = (given or [i for i, found in enumerate(marks) if found] or [0])[0]
    variance = scales.variance
    for part, found in zip(parts, marks, strict=True):
        if not found and isinstance(part, kernels.Stationary):
            variance = variance / jnp.where(part.variance > 0, part.variance, 1).reshape(())
    guess = scales.guess
    if any(_has(part, "period") for part in parts):  # A period should outlast a few cycles.
        guess = guess._replace(detail=guess.detail / 4)
    return [
        dataclasses.replace(scales, guess=guess, variance=variance if i == carrier else variance**0)
        for i in range(len(parts))
    ]


def _coregion(kernel: kernels.Coregion, scales: Scales) -> Kernel:
    """Half of each output's variance is shared, in patterns that differ so that they can part."""
    p, rank = kernel.outputs, kernel.rank
    deviation = jnp.sqrt(scales.variance * scales.shares)[:, None] * np.ones(rank, scales.X.dtype)
    pattern = np.cos(
        np.pi * (np.arange(p)[:, None] + 0.25) * np.arange(rank) / p
    ) * 0.6 ** np.arange(1, rank + 1)
    own = Typical(scales.variance * scales.shares / 2)
    return evolve(kernel, mixing=Typical(deviation * pattern, deviation), variance=own)


def _features(kernel: kernels.Features, scales: Scales) -> Kernel:
    """Each feature explains an equal share, if each has a variance of its own."""
    sizes = jnp.hypot(*moments(kernel.features(scales.X)[0], scales.live[:, None])) ** 2
    total = sizes * len(sizes) if kernel.variance.size > 1 else sizes.sum()
    return evolve(kernel, variance=Typical(scales.variance / jnp.where(total > 0, total, 1)))


def _visit(kernel: Kernel, scales: Scales) -> Kernel:
    """The kernel with a `Typical` in place of each tunable value that has a role."""
    if isinstance(kernel, kernels.Sum | kernels.Product):
        share = _spread_terms if isinstance(kernel, kernels.Sum) else _spread_factors
        return evolve(kernel, parts=tuple(map(_visit, kernel.parts, share(kernel.parts, scales))))
    if isinstance(kernel, Mapped):
        inner = dataclasses.replace(scales, X=kernel.transform(scales.X))
        return evolve(kernel, kernel=_visit(kernel.kernel, inner))
    if isinstance(kernel, kernels.Derivatives | kernels.RandomFeatures):
        return evolve(kernel, kernel=_visit(kernel.kernel, scales))
    if isinstance(kernel, kernels.Coregion):
        return _coregion(kernel, scales)
    if isinstance(kernel, kernels.Features):
        return _features(kernel, scales)
    if isinstance(kernel, kernels.Polynomial):
        scales = dataclasses.replace(scales, variance=scales.variance ** (1 / kernel.degree) / 2)
    found = own_values(kernel, scales)
    if isinstance(kernel, SHO) and "quality" in found:
        found["quality"] = Typical(2 * 10 ** (1 - 2 * jnp.abs(scales.guess.detail)))
    return evolve(kernel, **found)


def _noise(gp: GP, scales: Scales, variances: Array) -> Any:
    """The model's noise with `Typical` values, given the variance of each output."""
    noise, typical = gp.noise_variance, scales.guess.noise * variances
    if isinstance(noise, Interpolated):
        x = scales.X[:, noise.column]
        low, high = x.min(), x.max()  # Masked rows repeat an observed one.
        return evolve(
            noise,
            variance=Typical(jnp.full(noise.knots, typical.mean())),
            center=Typical((low + high) / 2),
            span=Typical(jnp.where(high > low, high - low, 1)),
        )
    if isinstance(noise, Function):
        return noise
    is_per_output = noise.size > 1 or count_outputs(gp.kernel, scales.X.shape[1])
    return Typical(typical if is_per_output else typical.mean())


def _heights(gp: GP, data: Data) -> tuple[Array, Array, Array]:
    """Rough latent values, and each output's centre and the deviation for the kernel to explain."""
    latent = gp.likelihood.latent(data.y) - log_exposure(data.exposure)
    if gp.likelihood.has_outliers:
        latent = winsorised(latent, data.observed())
    centre, deviation = moments(latent, data.observed())
    mean_marks = [slot.mark for slot in slots(gp) if slot.name.startswith("mean")]
    if not any(mark.role == "level" and not mark.fixed for mark in mean_marks):
        # The mean cannot move to the data, so the kernel has to reach it.
        prior = gp.mean_at(data.X, data.y.shape[1])
        deviation = jnp.hypot(*moments(latent - prior, data.observed()))
    return latent, centre, deviation


def typical_values(gp: GP, data: Data, guess: Guess) -> list[Typical]:
    """A typical value for each leaf of the model. Where the data says nothing, it is the leaf."""
    data, dtype = data.cleaned(), data.X.dtype

    def check_shapes(gp: GP) -> Array:
        kernel, rows = stacked(pose(gp, data)[1].kernel, data.X[:2])
        return kernel.square(rows)

    jax.eval_shape(check_shapes, gp)
    live = data.observed().any(axis=1)
    latent, centre, deviation = _heights(gp, data)
    fallback, modelled = jnp.where(centre == 0, 1, jnp.abs(centre)), slice(None)
    widths = moments(data.X, live[:, None])[1]
    if isinstance(gp.kernel, kernels.Derivatives):
        # The kernel and the mean are those of the values, whose size the slopes may have to tell.
        rise = jnp.linalg.norm(jnp.hypot(centre, deviation)[1:] * widths)
        fallback, modelled = fallback.at[0].set(jnp.where(rise > 0, rise, fallback[0])), slice(1)
    deviation = jnp.where(deviation > 0, deviation, fallback)
    variance = jnp.mean(deviation[modelled] ** 2)
    residual = jnp.where(data.observed(), latent - centre, 0)[:, 0]
    scales = Scales(data.X, live, residual, variance, guess, deviation**2 / variance)

    level = Typical(centre[modelled].squeeze(), deviation[modelled].squeeze())
    changes = {
        "kernel": _visit(gp.kernel, scales),
        "noise_variance": _noise(gp, scales, deviation**2),
    }
    if isinstance(gp.mean, means.Mean):
        levels = {name: level for name, mark in gp.mean.marks if mark.role == "level"}
        changes["mean"] = evolve(gp.mean, **own_values(gp.mean, scales), **levels)
    elif not isinstance(gp.mean, Function):
        changes["mean"] = level
    if isinstance(gp.solver, Inducing) and (points := gp.solver.points) is not None:
        spacing = jnp.where(widths > 0, widths, 1) * len(points) ** (-1 / len(widths))
        changes["solver"] = evolve(gp.solver, points=Typical(points, 3 * spacing))

    def complete(leaf: Any, slot: Any) -> Typical:
        if not isinstance(leaf, Typical) or (slot.mark.fixed and not slot.mark.unset):
            # A number of a user's own sets its own unit; a network's weights have none.
            sized = slot.value.ndim == 0 and not slot.mark.fixed
            return Typical(slot.value, jnp.maximum(jnp.abs(slot.value), 1) if sized else 1.0)
        value, unit = (jnp.asarray(a, dtype) for a in (leaf.value, leaf.unit))
        if not slot.mark.unset:  # A given value keeps its shape.
            value, unit = (a.mean() if a.size > slot.value.size else a for a in (value, unit))
            value = jnp.resize(value, slot.value.shape)
        if slot.mark.bounds is not None:
            value = jnp.clip(value, *(np.asarray(side, dtype) for side in slot.mark.bounds))
        return Typical(value, unit)

    return list(map(complete, jax.tree.leaves(evolve(gp, **changes)), slots(gp)))


def fill(gp: GP, typical: list[Typical]) -> GP:
    """The model with typical values in place of its unset ones."""

    def choose(slot: Any, found: Typical) -> Array:
        if not slot.mark.unset:
            return slot.value
        # A value that has been trained or replaced since it was left unset counts as given.
        untouched = jnp.all(slot.value == slot.mark.placeholder(slot.value.shape))
        return jnp.where(untouched, found.value, slot.value).astype(slot.value.dtype)

    return all_set(jax.tree.unflatten(jax.tree.structure(gp), map(choose, slots(gp), typical)))


def place(gp: GP, data: Data) -> GP:
    """The model with inducing points in place of their number."""
    if not isinstance(gp.solver, Inducing) or gp.solver.points is not None:
        return gp
    return evolve(gp, solver=_placed(gp.compute_dtype, gp, data))


@Program
def _placed(gp: GP, data: Data) -> Solver:
    solver, problem = pose(gp, data)
    return solver.placed(problem)


@Program
def _initialize(gp: GP, data: Data) -> GP:
    return place(fill(gp, typical_values(gp, data, Guess())), data)


def initialize(gp: GP, X: ArrayLike, y: ArrayLike, *, mask: ArrayLike | None = None) -> GP:
    """The model with its unset hyperparameters taken from the data, in the data's units.

    An unset lengthscale becomes one for each column, the terms of a sum start at different scales,
    and periods come from the periodogram. Given values are kept.

    >>> jaxgp.initialize(jaxgp.GP(kernels.RBF()), [0, 20], [100, 106]).kernel
    RBF(lengthscale=10, variance=9)
    """
    data = beside(prepare(gp, X, y, None, mask), X, y)
    return as_given(_initialize(data.X.dtype, gp, data))
