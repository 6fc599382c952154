"""Sets of points, as rows of one length."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgp.data import arrays, categories, frames
from jaxgp.data.arrays import AnyArray
from jaxgp.data.rows import padded_size


def _numbers(groups: Any, count: int) -> np.ndarray:
    """The position of each point's label among the sorted labels."""
    if groups is None:
        return np.zeros(count, int)
    if arrays.is_traced(groups):
        raise TypeError("groups sets the result's shape, so it cannot be traced. Close over it.")
    values = np.asarray(frames.as_array(groups))
    if values.shape != (count,):
        raise ValueError(
            f"groups has shape {values.shape}, but needs a label for each of {count} points."
        )
    labels = categories.as_labels(values)
    if None in labels:
        raise ValueError(f"groups is missing in row {labels.index(None)}.")
    levels = categories.sorted_levels(labels, frames.declared_levels(groups))
    return np.unique(categories.as_codes(labels, levels, "groups"), return_inverse=True)[1]


def as_sets(
    groups: Any, weights: Any, count: int, *, normalise: bool
) -> tuple[np.ndarray, AnyArray]:
    """Each group's points and their weights, of shape `(g, s)`. Spare places have the weight 0."""
    if not count:
        raise ValueError("X has no rows, so there is nothing to add up.")
    numbers = _numbers(groups, count)
    weights = np.ones(count) if weights is None else arrays.as_real(weights, "weights")
    if weights.shape not in ((), (count,)):
        raise ValueError(f"weights has shape {weights.shape}, but X has {count} rows.")
    arrays.require_finite(weights, "weights")
    sizes, xp = np.bincount(numbers), jnp if arrays.is_traced(weights) else np
    places = np.arange(sizes.max() if sizes.max() <= 32 else padded_size(int(sizes.max())))
    starts = (np.cumsum(sizes) - sizes)[:, None]
    members = np.argsort(numbers, kind="stable")[starts + np.minimum(places, sizes[:, None] - 1)]
    weights = xp.broadcast_to(weights, count)[members] * (places < sizes[:, None]) * 1.0
    totals = weights.sum(axis=1, keepdims=True)
    if normalise and xp is np and not totals.all():
        raise ValueError("The weights of an average add up to 0. For a contrast, use total.")
    return members.astype(np.int32), weights / totals if normalise else weights
