"""Test points at shared sizes, so that bare calls on ever new numbers of them seldom compile."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgp.data.arrays import beside
from jaxgp.data.rows import padded_size
from jaxgp.precision import is_bare, to_host


def on_host(change: Callable[[np.ndarray], np.ndarray], array: Any) -> Any:
    """Changes an array's shape on the host. On its device, each new one would be compiled for."""
    if isinstance(array, np.ndarray):
        return change(array)
    with jax.enable_x64(True):
        return beside(jax.device_put(change(to_host(array))), array)


def at_shared_size(function: Callable, rows: tuple, axes: Callable[[int], tuple]) -> Any:
    """`function(*rows)`. In a bare call, the last row is repeated and its results are dropped.

    Args:
        function: Its result for a row does not depend on the other rows.
        rows: Pytrees of arrays that each have a row for each point.
        axes: From the number of a result's axes to those that run over the points.
    """
    count = len(jax.tree.leaves(rows)[0])
    size = next((small for small in (0, 1, 8, 32) if count <= small), padded_size(count))
    if size == count or not is_bare():
        return function(*rows)

    def extend(array: np.ndarray) -> np.ndarray:
        return array.take(np.arange(size), axis=0, mode="clip")

    def trim(array: np.ndarray) -> np.ndarray:
        for axis in axes(array.ndim):
            array = array[(slice(None),) * axis + (slice(count),)]
        return array

    results = function(*jax.tree.map(lambda array: on_host(extend, array), rows))
    return jax.tree.map(lambda array: on_host(trim, array), results)
