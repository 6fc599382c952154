"""Summaries and samples of rows that do not depend on their order or units."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.jit
def moments(values: Array, observed: Array) -> tuple[Array, Array]:
    """The mean and deviation of each column. The deviation of a constant one is exactly 0."""
    observed = jnp.broadcast_to(observed, values.shape)
    top = jnp.where(
        observed.any(axis=0), jnp.max(values, axis=0, where=observed, initial=-jnp.inf), 0
    )
    offsets = jnp.where(observed, values - top, 0)
    reach = jnp.max(jnp.abs(offsets), axis=0)
    varies = reach > 4 * jnp.finfo(values.dtype).eps * jnp.abs(top)
    # Dividing by the reach keeps the squares within float32's range.
    offsets, count = offsets / jnp.where(varies, reach, 1), observed.sum(0, values.dtype).clip(1)
    mean = offsets.sum(axis=0) / count
    variance = jnp.sum((offsets - mean) ** 2, axis=0, where=observed) / count
    return top + mean * reach, jnp.where(varies, reach * jnp.sqrt(variance), 0)


def winsorised(values: Array, observed: Array) -> Array:
    """Each column, clipped to twenty of its usual distances from its median."""
    seen = jnp.where(observed, values, jnp.nan)
    centre = jnp.nanmedian(seen, axis=0)
    distances = jnp.abs(seen - centre)
    reach = 20 * jnp.nanmedian(jnp.where(distances > 0, distances, jnp.nan), axis=0)
    return jnp.where(reach > 0, values.clip(centre - reach, centre + reach), values)


def scattered(values: Array, observed: Array, size: int) -> tuple[Array, Array]:
    """The positions of `size` observed rows, as if at random, and which of them exist."""
    centre, deviation = moments(values, observed[:, None])
    mix = np.sqrt(np.arange(2, values.shape[1] + 2), dtype=values.dtype)
    signature = jnp.sum((values - centre) / jnp.where(deviation > 0, deviation, 1) * mix, axis=1)
    order = jnp.argsort(jnp.where(observed, signature, jnp.inf))
    order = order[np.argsort(np.random.default_rng(0).random(len(order))).astype(np.int32)]
    rows = order[jnp.nonzero(observed[order], size=size, fill_value=len(order))[0]]
    return rows, jnp.arange(size) < observed.sum()
