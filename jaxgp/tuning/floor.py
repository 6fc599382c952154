"""The least noise that a fit may have: that at which its dtype still resolves the posterior.

Rounding grows with the ratio of the prior variance to the noise, so the floor moves with the
kernel. Without it, a fit to noise-free data would climb rounding error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import Data
from jaxgp.functions import Function
from jaxgp.kernels.outputs import stacked
from jaxgp.marks import Mark
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.noise import Interpolated
from jaxgp.parameters import count_own_outputs

# The prior variance is averaged over about this many rows.
_ROWS = 64


def _noise(gp: GP) -> tuple[Array, Mark] | None:
    """The noise variances that can be raised, and their mark."""
    noise = gp.noise_variance
    if not gp.likelihood.has_noise or isinstance(noise, Function):
        return None
    if isinstance(noise, Interpolated):
        return noise.variance, dict(noise.marks)["variance"]
    return noise, dict(gp.marks)["noise_variance"]


def _floor(gp: GP, data: Data) -> Array:
    """What `noise_variance` must supply of the least noise, after `y_var` and any `White` term."""
    most_rows, data = (
        data.observed().any(axis=-1).sum(-1, data.X.dtype).max(),
        data.pooled().cleaned(),
    )
    X, observed = data.X[:: -(-len(data.X) // _ROWS)], data.observed()

    def variances(output: Array) -> Array:
        kernel, rows = stacked(gp.full_kernel.for_output(output), X)
        return jnp.stack([kernel.diagonal(rows), kernel.white(rows)]).reshape(2, len(X), -1)

    found = jax.vmap(variances, out_axes=3)(jnp.arange(count_own_outputs(gp.kernel) or 1))
    (prior, white), count = found.reshape(2, len(X), -1), most_rows * found.shape[2]
    floor = gp.solver.resolution(count).noise * prior.mean(axis=0) - white.min(axis=0)
    if data.y_var is not None:
        known, observed = jnp.broadcast_arrays(data.y_var, observed)
        floor -= jnp.min(known, axis=0, where=observed, initial=jnp.inf)
    floor, noise = jnp.where(floor > 0, floor, 0), gp.noise_variance
    return floor if not callable(noise) and noise.shape == floor.shape else floor.max()


def floored(gp: GP, data: Data, *, fixed_too: bool) -> GP:
    """The model with its noise on or above the floor.

    The objective stays smooth, since a tuned noise is added to the floor. A fixed one is raised,
    in quadrature, only with `fixed_too`, which is for the search and not for its result.
    """
    if (found := _noise(gp)) is None or (found[1].fixed and not fixed_too):
        return gp
    (value, mark), floor = found, _floor(gp, data)
    raised: Any = jnp.hypot(value, floor) if mark.fixed else value + floor
    if mark.bounds is not None:
        upper = np.asarray(mark.bounds[1], value.dtype)
        raised = jnp.where(raised > upper, upper, raised)
    if isinstance(gp.noise_variance, Interpolated):
        raised = evolve(gp.noise_variance, variance=raised)
    return evolve(gp, noise_variance=raised)


def least_real_gain(gp: GP, data: Data) -> Array | float:
    """The nats that rounding can promise falsely: one on the floor. `gp` is not yet `floored`."""
    if (found := _noise(gp)) is None:
        return 0.0
    floor = _floor(gp, data)
    return jnp.where(floor > 0, floor / (floor + found[0]), 0).max()


def on_floor(gp: GP, data: Data) -> dict[str, Array]:
    """By the noise's name, where the floor has held the fit back. `gp` is not yet `floored`."""
    if (found := _noise(gp)) is None:
        return {}
    suffix = ".variance" if isinstance(gp.noise_variance, Interpolated) else ""
    value, mark = found
    return {"noise_variance" + suffix: _floor(gp, data) > (value / 2 if mark.fixed else value)}
