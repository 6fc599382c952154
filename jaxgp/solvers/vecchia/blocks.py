"""Small regressions on a few rows each, which are mapped over chunks of many."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.linalg.streaming import map_rows


def with_diagonal(entries: Array, diagonal: Array, rows: Array) -> Array:
    """The block of some rows, with those of the identity where a row is -1."""
    off = jnp.where((rows[:, None] >= 0) & (rows >= 0), entries, 0)
    return jnp.where(jnp.eye(len(rows), dtype=bool), jnp.where(rows >= 0, diagonal, 1), off)


def _of_chunk(function: Callable, items: Array) -> Any:
    return jax.vmap(function)(items)


def map_blocks(function: Callable, items: Array, width: int, mesh: Mesh | None = None) -> Any:
    """`function` of each item, which holds `width` numbers. With a mesh, it must be a pytree."""
    function = function if isinstance(function, Partial) else Partial(function)
    return map_rows(Partial(_of_chunk, function), items, width, mesh=mesh)
