"""Which columns of the data each per-column hyperparameter of a model belongs to."""

import dataclasses

import jax

from jaxgp.kernels.base import Mapped, On
from jaxgp.kernels.change_point import ChangePoint
from jaxgp.parameters import Parameterized, prefixed

Names = tuple[str, ...] | None


def columns_seen(model: Parameterized, names: Names) -> dict[str, Names]:
    """By each such value's name, those of its columns, or None if they are a network's outputs."""
    if hasattr(model, "positions") and names:
        names = tuple(names[i] for i in model.positions(len(names)))
    found = {f.name: names for f in dataclasses.fields(model) if f.metadata.get("per_column")}
    if isinstance(model, ChangePoint) and names:
        found["location"] = (names[model.column],)
    if isinstance(model, Mapped) and not isinstance(model, On):
        names = None

    def is_part(node: object) -> bool:
        return node is not model and isinstance(node, Parameterized)

    for path, part in jax.tree.leaves_with_path(model, is_part):
        if is_part(part):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            found |= prefixed(name, columns_seen(part, names))
    return found
