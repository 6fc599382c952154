"""Starting values for a whole model: the data's scales, handed to each part's own method."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxgp.data import Data
from jaxgp.data.scales import Guess, Scales, Typical
from jaxgp.functions import code_of, thawed
from jaxgp.inference.problems import build_problem, count_latents, prepared
from jaxgp.kernels.outputs import count_outputs, stacked
from jaxgp.likelihoods.base import each
from jaxgp.linalg.rows import moments, winsorised
from jaxgp.model import GP, admit_table
from jaxgp.modules import evolve
from jaxgp.parameters import (
    Parameterized,
    Slot,
    as_given,
    map_modules,
    map_slots,
    prefixed,
    remarked,
    slots,
)
from jaxgp.precision import Program


def for_outputs(gp: GP, data: Data, *, shared_lengthscales: bool = True) -> GP:
    """The model with a value for each independent output, where one in y's units is unset."""
    outputs = data.y.shape[-1]
    if outputs == 1 or count_outputs(gp.kernel, data.X.shape[-1]):
        return gp
    roles = ("variance", "slope_variance", "noise") * gp.likelihood.has_noise
    roles += () if shared_lengthscales else ("length", "shape", "smoothness")

    def widen(_: str, module: Any) -> Any:
        own = [k for k, m in module.marks if m.unset and m.role in roles and not m.per_output]
        marks = (
            (k, dataclasses.replace(m, per_output=True) if k in own else m) for k, m in module.marks
        )
        values = {k: getattr(module, k) * np.ones(outputs, np.float32) for k in own}
        return evolve(module, marks=tuple(marks), **values)

    return evolve(gp, kernel=map_modules(widen, gp.kernel))


def require_solvable(gp: GP, data: Data) -> None:
    """Raises what a model that does not suit the data would raise later on."""

    def trial(gp: GP) -> tuple:
        regression = build_problem(gp, data)
        kernel, rows = stacked(gp.kernel.for_output(0), data.X[:2])
        return kernel.square(rows), regression.solver_for(regression.problem())

    jax.eval_shape(trial, gp)


def _latent_moments(gp: GP, data: Data) -> tuple[Array, Array, Array]:
    """Rough latent values, and each one's centre and the deviation for the kernel to explain."""
    latent = each(gp.likelihood, "latent", data.arguments, data.filled(data.y))
    latent = jnp.broadcast_to(latent, (len(latent), count_latents(gp, data)))
    if gp.likelihood.has_outliers:
        latent = winsorised(latent, data.observed())
    centre, deviation = moments(latent, data.observed())
    mean_marks = [slot.mark for slot in slots(gp) if slot.name.startswith("mean")]
    if not any(mark.role == "level" and not mark.fixed for mark in mean_marks):
        # The mean cannot move to the data, so the kernel has to reach it.
        prior = gp.mean_at(data.X, latent.shape[1])
        deviation = jnp.hypot(*moments(latent - prior, data.observed()))
    return latent, centre, deviation


def _scales(gp: GP, data: Data, guess: Guess) -> Scales:
    """What the whole model has to explain."""

    def nonzero(centre: Array, deviation: Array) -> Array:
        return jnp.where(deviation > 0, deviation, jnp.where(centre == 0, 1, jnp.abs(centre)))

    observed, (latent, centre, deviation) = data.observed().any(axis=1), _latent_moments(gp, data)
    level, size = gp.kernel.function_scales(
        centre, deviation, moments(data.X, observed[:, None])[1]
    )
    size = nonzero(level, size)
    variance = jnp.mean(size**2)
    shares = nonzero(centre, deviation).at[: len(size)].set(size) ** 2 / variance
    residual = jnp.where(data.observed(), latent - centre, 0)[:, 0]
    if callable(gp.mean):  # Periods are sought in what the mean's shape leaves.
        seen, prior = data.observed()[:, :1], gp.mean_at(data.X, latent.shape[1])[:, :1]
        shape = jnp.where(seen, prior - moments(prior, seen)[0], 0)[:, 0]
        squares = jnp.sum(shape**2)
        residual -= shape * jnp.sum(shape * residual) / jnp.where(squares > 0, squares, 1)
    typical = Typical(level.squeeze(), size.squeeze())
    return Scales(data.X, observed, residual, variance, shares, typical, guess)


def _shaped(slot: Slot, found: Any, dtype: np.dtype) -> Typical:
    """What was found for a slot, in the shape that it will have, and within its bounds."""
    value, unit = (
        jnp.asarray(a, dtype) for a in (found if isinstance(found, Typical) else (found, 1))
    )
    if not slot.mark.unset:  # A given value keeps its shape.
        value, unit = (a.mean() if a.size > slot.value.size else a for a in (value, unit))
        value = jnp.resize(value, slot.value.shape)
    if slot.mark.bounds is not None:
        value = jnp.clip(value, *(np.asarray(side, dtype) for side in slot.mark.bounds))
    return Typical(value, unit)


def _of_kernel(gp: GP, scales: Scales) -> dict[str, Any]:
    """Its starting values. Those that are per output are for that output's variance."""
    first = gp.full_kernel.for_output(0)
    own = [slot.name for slot in slots(gp.kernel) if slot.mark.per_output]

    def of_output(share: Array) -> dict[str, Array]:
        found = first.starting_values(scales._replace(variance=share * scales.variance))
        return {k: jnp.asarray(getattr(found[k], "value", found[k])) for k in own if k in found}

    return first.starting_values(scales) | (jax.vmap(of_output)(scales.shares) if own else {})


def typical_values(gp: GP, data: Data, guess: Guess) -> dict[str, Typical]:
    """By name, the typical value of each unset or tunable leaf that the data says something of."""
    scales = _scales(gp, data.cleaned(), guess)
    noise = scales.typical("noise").value * scales.shares
    mark = dict(gp.marks).get("noise_variance")
    is_per_output = (
        getattr(gp.noise_variance, "size", 1) > 1 or mark and mark.unset and data.y.shape[1] > 1
    )
    found = {"mean": scales.level, "noise_variance": noise if is_per_output else noise.mean()}
    for name in ("noise_variance", "mean", "likelihood"):
        if isinstance(part := getattr(gp, name), Parameterized):
            found |= prefixed(name, part.starting_values(scales))
    found |= prefixed("kernel", _of_kernel(gp, scales))
    return {
        slot.name: _shaped(slot, found[slot.name], data.X.dtype)
        for slot in slots(gp)
        if slot.name in found and (slot.mark.unset or not slot.mark.fixed)
    }


def own_typical(slot: Slot, data: Data) -> Typical:
    """What stands in for the typical value of any other leaf: itself, with a unit."""
    value = slot.value
    if slot.mark.role == "points":
        widths = moments(data.cleaned().X, data.observed().any(axis=1, keepdims=True))[1]
        return Typical(
            value, 3 * jnp.where(widths > 0, widths, 1) * len(value) ** (-1 / len(widths))
        )
    # A number of a user's own sets its own unit; a network's weights have none.
    return Typical(value, 1.0 if value.ndim else jnp.maximum(jnp.abs(value), 1))


def filled(gp: GP, data: Data, typical: dict[str, Typical]) -> GP:
    """The model with typical values in place of its unset ones, and with its solver prepared."""

    def choose(slot: Slot) -> Array:
        if not (slot.mark.unset and slot.name in typical):
            return slot.value
        # A value that has been trained or replaced since it was left unset counts as given.
        untouched = jnp.all(slot.value == slot.mark.placeholder(slot.value.shape))
        return jnp.where(untouched, typical[slot.name].value.T, slot.value.T).T.astype(
            slot.value.dtype
        )

    return prepared(remarked(map_slots(choose, gp), unset=False, estimated=False), data)


@Program
def initialized(gp: GP, data: Data) -> GP:
    """`initialize` for data that is already checked."""
    data = data.pooled()
    require_solvable(gp, data)
    return filled(gp, data, typical_values(gp, data, Guess()))


def initialize(gp: GP, X: ArrayLike, y: ArrayLike, *, mask: ArrayLike | None = None) -> GP:
    """The model with its unset hyperparameters taken from the data, in the data's units.

    An unset lengthscale becomes one for each column, the terms of a sum start at different scales,
    and periods come from the periodogram. Given values are kept.

    >>> jaxgp.initialize(jaxgp.GP(kernels.RBF()), [0, 20], [100, 106]).kernel
    RBF(lengthscale=10, variance=9)
    """
    model, data, schema = admit_table(gp, X, y, None, mask)
    start = initialized(data.X.dtype, for_outputs(model, data), data)
    return evolve(as_given(thawed(start, code_of(gp))), schema=schema)
