"""Loops over chunks of rows, on one device or divided among those of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxgp.linalg.platforms import even_split, per_platform


def devices(mesh: Mesh | None) -> int:
    """How many devices share the work."""
    return 1 if mesh is None else mesh.size


def _divided(function: Callable[[Any, Any], Any], mesh: Mesh, *, gathered: bool) -> Callable:
    """`function(items, shared)`, run by each device on its share of the items.

    What all devices share is an argument, since `shard_map` mistypes a sharded value in a closure.
    """
    rows, whole = PartitionSpec(mesh.axis_names), PartitionSpec()
    return jax.shard_map(
        function,
        mesh=Mesh(mesh.devices, mesh.axis_names),
        in_specs=(rows, whole),
        out_specs=whole if gathered else rows,
        check_vma=False,
    )


def accumulate(add: Callable, like: Any, items: Any, shared: Any, mesh: Mesh | None) -> Any:
    """Sums by `total = add(total, item, shared)`, from zeros in the shapes of `like`.

    Each device takes some of the items, and one all-reduce follows. No item's intermediate values
    outlive its turn, in a gradient either.
    """

    def local(items: Any, shared: Any) -> Any:
        step = jax.checkpoint(
            lambda total, item: (add(total, item, shared), None), prevent_cse=False
        )
        total = lax.scan(step, jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like), items)[0]
        return total if mesh is None else lax.psum(total, mesh.axis_names)

    return (local if mesh is None else _divided(local, mesh, gathered=True))(items, shared)


def chunks(array: Array, size: int, mode: str = "edge", multiple: int = 1) -> Array:
    """Splits the rows into a `multiple` of equal chunks of `size`, padding the end."""
    padding = [(0, -len(array) % (size * multiple))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, mode).reshape(-1, size, *array.shape[1:])


def by_chunk_size(run: Callable[[int], Any], n: int, width: int, least: int, shares: int) -> Any:
    """Calls `run` with the platform's chunk size for n rows of `width` numbers, in equal shares."""
    return per_platform(
        run, lambda plan: even_split(-(-n // shares), max(plan.entries // width, least))
    )


def map_rows(
    function: Callable[[Array], Any], X: Array, width: int, least: int = 8, mesh: Mesh | None = None
) -> Any:
    """Applies a row-wise function to X in chunks, so that memory stays bounded, in `grad` too.

    Args:
        function: From some rows of X to arrays with as many rows. With a mesh, it must be a pytree.
        X: The rows.
        width: How many numbers the function holds for each row.
        least: The fewest rows in a chunk.
        mesh: Devices that each compute and keep a share of the rows, if they divide evenly.
    """

    def local(pieces: Array, function: Callable) -> Any:
        return lax.map(jax.checkpoint(lambda rows: function(rows), prevent_cse=False), pieces)

    def run(size: int) -> Any:
        if size >= len(X):
            return function(X)
        mapped = local if mesh is None else _divided(local, mesh, gathered=False)
        results = mapped(chunks(X, size, multiple=devices(mesh)), function)
        return jax.tree.map(lambda r: r.reshape(-1, *r.shape[2:])[: len(X)], results)

    return by_chunk_size(run, len(X), width, least, devices(mesh))
