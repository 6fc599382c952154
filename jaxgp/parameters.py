"""Modules that hold hyperparameters, and walks over all of a model's."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxgp.data.arrays import is_traced
from jaxgp.data.scales import Scales, Typical
from jaxgp.data.schema import Column
from jaxgp.marks import (
    Mark,
    Marked,
    as_leaf,
    fixed,
    settle,
)
from jaxgp.modules import Module, evolve
from jaxgp.precision import FLOAT32, FLOAT64, is_float, is_float64, usual_dtype

M = TypeVar("M")
Point = jax.ShapeDtypeStruct


def show(value: Any) -> str:
    """A short text for a value."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, jax.core.Tracer):
        return "..."
    if not isinstance(value, Array | np.ndarray):
        return getattr(value, "__name__", None) or repr(value)
    if value.size > (32 if value.ndim < 2 else 12):
        return f"<{' x '.join(map(str, value.shape))} values>"
    number = {"float_kind": "{:.6g}".format}
    text = np.array2string(np.asarray(value), 10**6, separator=", ", formatter=number)  # type: ignore[arg-type]
    return text.replace("\n", "")


class Parameterized(Module):
    """A module whose `hyperparameter` fields take numbers, arrays, `fixed` and `param`."""

    marks: tuple[tuple[str, Mark], ...] = eqx.field(static=True, default=(), kw_only=True)

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        """The typical value of each hyperparameter, by its name in `unconstrain`.

        They follow from the roles. An override may give an array or a `Typical` for any of them.
        """
        marks, found = dict(self.marks), {}
        for field in dataclasses.fields(self):
            if "role" not in field.metadata or field.name not in marks:
                continue
            mark, value = marks[field.name], getattr(self, field.name)
            if mark.role in ("real", "positive"):
                found[field.name] = Typical(value)
            elif mark.unset or not mark.fixed:
                is_wide = scales.X.shape[1] > 1 and (
                    mark.unset and not scales.is_isotropic or value.size > 1
                )
                found[field.name] = scales.typical(
                    mark.role, field.metadata["per_column"] and is_wide
                )
        return found

    def traced(self, point: Point) -> Self:
        """The module with each user's function in it traced, given the point that it takes."""
        return self

    @property
    def needs_columns(self) -> bool:
        """Whether its own `bound` does anything."""
        return False

    def bound(self, columns: tuple[Column, ...], X: np.ndarray | None) -> Self:
        """The module, with what it takes from the columns that it sees, such as their positions.

        X is their observed rows, unless those are traced. It refuses any that it cannot use.
        """
        return map_parts(lambda part: part.bound(columns, X), self)

    def mark_of(self, field: str, key: Any) -> Mark | None:
        """The mark of a leaf within a field, if it has one. `key` is the last of its path."""
        return dict(self.marks).get(field)

    def default_prior(self, name: str) -> Array | float:
        """The log prior of a hyperparameter that was given none."""
        return 0.0

    def unset_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a hyperparameter that is left out."""
        return ()

    def __check_init__(self) -> None:
        # Unlike `__post_init__`, this also runs after a subclass's own constructor.
        marks = dict(self.marks)
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            if "role" in field.metadata and not isinstance(given, Parameterized):
                role, shape = field.metadata["role"], self.unset_shape(field.name)
                if "per_row" in field.metadata and not isinstance(given, Marked):
                    given = fixed(given)
                value, marks[field.name] = settle(given, role, field.name, shape)
                object.__setattr__(self, field.name, value)
        object.__setattr__(self, "marks", tuple(marks.items()))

    def __repr__(self) -> str:
        marks, parts = dict(self.marks), []
        for field in dataclasses.fields(self)[1:]:
            is_optional = field.name in ("dtype", "inference", "columns")
            if not field.repr or is_optional and getattr(self, field.name) is None:
                continue
            text = show(getattr(self, field.name))
            if marks.get(field.name, Mark()).fixed:
                text = f"fixed({text})"
            parts.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(parts)})"


class Slot(NamedTuple):
    """One leaf of a model, with its dotted name and the module that owns it."""

    name: str
    value: Array
    mark: Mark
    owner: Any


def slots(model: Any) -> list[Slot]:
    """Every leaf of a model, in pytree order. Unmarked floats, such as weights, are free."""
    found = []
    for path, leaf in jax.tree.leaves_with_path(model):
        labels = [
            getattr(key, "name", getattr(key, "key", getattr(key, "idx", None))) for key in path
        ]
        node, owner, mark = model, None, None
        for key, label in zip(path, labels, strict=True):
            if isinstance(node, Parameterized):
                owner, mark = node, node.mark_of(str(label), labels[-1])
            is_item = isinstance(node, dict | list | tuple) and not hasattr(key, "name")
            node = node[label] if is_item else getattr(node, str(label), None)
        name = ".".join(map(str, labels)).replace("function.parameters.", "")
        found.append(Slot(name, leaf, mark or Mark("weight", fixed=not is_float(leaf)), owner))
    return found


def prefixed(prefix: str, named: dict[str, M]) -> dict[str, M]:
    """Values by the names of a part's slots, by their names in the module that holds the part."""
    return {f"{prefix}.{name}": value for name, value in named.items()}


def map_slots(function: Callable[[Slot], Any], model: M) -> M:
    """The model with `function(slot)` in place of each leaf."""
    return jax.tree.unflatten(jax.tree.structure(model), map(function, slots(model)))


def as_given(model: M) -> M:
    """A model that a program has worked on, with its values in the form of newly given ones."""

    def convert(slot: Slot) -> Any:
        if not is_float64(slot.value):
            return slot.value
        if is_traced(slot.value):
            return slot.value if slot.mark.stays_float64 else slot.value.astype(FLOAT32)
        return as_leaf(np.asarray(slot.value), slot.mark)

    return model if usual_dtype() == FLOAT64 else map_slots(convert, model)


def map_parts(function: Callable[[Any], Any], module: M) -> M:
    """A module with a function applied to each module in its fields, or in tuples there."""

    def visit(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(visit, part))
        return function(part) if isinstance(part, Parameterized) else part

    return evolve(module, **{k: visit(v) for k, v in vars(module).items() if k != "marks"})


def map_modules(function: Callable[[str, Any], Any], node: M, path: str = "") -> M:
    """A model with `function(path, module)` in place of each module that has hyperparameters."""

    def is_inner(part: Any) -> bool:
        return part is not node and isinstance(part, Parameterized)

    def visit(keys: tuple, part: Any) -> Any:
        return (
            map_modules(function, part, path + jax.tree_util.keystr(keys))
            if is_inner(part)
            else part
        )

    mapped = jax.tree.map_with_path(visit, node, is_leaf=is_inner)
    return function(path, mapped) if isinstance(node, Parameterized) else mapped


def count_own_outputs(model: Any) -> int | None:
    """How many outputs have values of their own in a model, if any have."""
    return next((len(slot.value) for slot in slots(model) if slot.mark.per_output), None)


def for_output(model: M, index: Any) -> M:
    """A model with one output's entry of each value that is `per_output`."""
    if count_own_outputs(model) is None:
        return model
    chosen = map_slots(
        lambda slot: slot.value[index] if slot.mark.per_output else slot.value, model
    )
    return remarked(chosen, per_output=False)


def remarked(model: M, **changes: Any) -> M:
    """The model with these changes to every mark."""

    def change(_: str, module: Parameterized) -> Parameterized:
        marks = tuple((name, dataclasses.replace(mark, **changes)) for name, mark in module.marks)
        return evolve(module, marks=marks)

    return map_modules(change, model)
