"""Between the caller's meshes and our programs, which are traced as if on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

NO_MESH = AbstractMesh((), ())


def plain_type(array: Any) -> Any:
    """An array's type, less what it says of a mesh."""
    kind = jax.typeof(array)
    if kind.sharding.mesh.empty:
        return kind
    return jax.core.ShapedArray(kind.shape, kind.dtype, kind.weak_type, sharding=_whole(NO_MESH))


def _whole(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def _shared(types: Sequence) -> tuple[Any, frozenset]:
    """The mesh of some types, and the axes of any `shard_map` over which one of them varies."""
    meshes = (kind.sharding.mesh for kind in types if not kind.sharding.mesh.empty)
    varying = frozenset().union(*(kind.manual_axis_type.varying for kind in types))
    return next(meshes, NO_MESH), varying


def gathered(arrays: Sequence) -> list:
    """The arrays, each whole on every device, and within a `shard_map` all varying alike."""
    types = list(map(jax.typeof, arrays))
    mesh, varying = _shared(types)

    def gather(array: Any, kind: Any) -> Any:
        if any(kind.sharding.spec):
            array = jax.reshard(array, _whole(kind.sharding.mesh))
        missing = tuple(varying - kind.manual_axis_type.varying)
        return lax.pcast(array, missing, to="varying") if missing else array

    return list(arrays) if mesh.empty else list(map(gather, arrays, types))


def result_types(plain: Sequence, operands: Sequence) -> list:
    """The types of a program's results, given those of its `gathered` operands."""
    mesh, varying = _shared(operands)
    placed = {"sharding": _whole(mesh), "manual_axis_type": ManualAxisType(varying=varying)}
    return [kind if mesh.empty else kind.update(**placed) for kind in plain]


def split_over(array: Any, axis: int = 0) -> NamedSharding | None:
    """How one axis of an array is divided among devices, as a vector's sharding, if it is."""
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else getattr(array, "sharding", None)
    names = (
        (*sharding.spec, *[None] * (axis + 1))[axis]
        if isinstance(sharding, NamedSharding)
        else None
    )
    return NamedSharding(sharding.mesh, PartitionSpec(names)) if names else None  # type: ignore[union-attr]


def divided(
    function: Callable, split: NamedSharding, axes: Sequence[int | None], *args: Any
) -> Any:
    """`function(*args)`, with each device taking its share of some arguments.

    Args:
        function: Its results have the shares as their first axis.
        split: From `split_over`.
        axes: For each argument, the axis that is shared out, or None.
        *args: Pytrees of arrays.
    """
    mesh = split.mesh
    specs = [PartitionSpec(*([] if a is None else [None] * a + [split.spec[0]])) for a in axes]
    if mesh.explicit_axes:
        args = tuple(
            jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip(args, specs, strict=True)
        )
    names = set(mesh.axis_names) - set(mesh.manual_axes)
    run = jax.shard_map(
        function, mesh=mesh, in_specs=tuple(specs), out_specs=split.spec, axis_names=names
    )
    return run(*args)
