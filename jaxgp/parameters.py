"""Hyperparameters: how they are declared, marked and listed.

A leaf always holds the natural value. What else is known about it (its role, whether it is unset or
fixed, its bounds and its prior) is a static `Mark` on the module that owns it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import as_real, is_traced, require, require_finite
from jaxgp.data.frames import unit_of
from jaxgp.data.scales import Scales, Typical
from jaxgp.data.schema import Column
from jaxgp.linalg.internals import unrounded
from jaxgp.modules import Module, evolve
from jaxgp.precision import FLOAT32, FLOAT64, default_dtype, is_float, is_float64, usual_dtype

M = TypeVar("M")
Point = jax.ShapeDtypeStruct

# A role gives a hyperparameter's units, and so its starting value and its range.
Role = Literal[
    "variance",  # y²
    "noise",  # y², a share of it
    "slope_variance",  # y² / x²
    "length",  # x
    "width",  # x, of a step
    "period",  # x, found by the periodogram
    "shape",  # a positive number near 1
    "smoothness",  # a Matérn kernel's
    "positive",  # any other positive number
    "center",  # x, of either sign
    "anchor",  # a center that is taken from the data and then left alone
    "level",  # y, of either sign
    "slope",  # y / x, of either sign
    "span",  # the width of x, which is taken from the data and then left alone
    "points",  # rows of x
    "mixing",  # y, of either sign, with a row for each output
    "angle",  # degrees
    "real",  # any other number
    "count",  # data: a whole number, from 0 up
    "limit",  # data: y, or an infinity
    "weight",  # an array that has no mark, such as a network's
]
_SIGNED = (
    "center",
    "anchor",
    "level",
    "slope",
    "points",
    "mixing",
    "angle",
    "real",
    "limit",
    "weight",
)
# A small relative error in one of these can be a large one in the model.
_LOCATIONS = ("period", "center", "anchor", "points", "real")
_MAY_VANISH = ("variance", "noise", "slope_variance")


@dataclasses.dataclass(frozen=True)
class Mark:
    """What is known about a hyperparameter besides its value.

    `estimated` is for a coefficient of the mean that a fit has tuned. A posterior estimates such a
    one from its own data, and counts its uncertainty. A kernel's value that is `per_output` has a
    leading axis, with an entry for each independent output.
    """

    role: Role = "real"
    unset: bool = False
    fixed: bool = False
    bounds: tuple[Any, Any] | None = None
    prior: Callable[[Array], Array] | None = None
    estimated: bool = False
    per_output: bool = False

    @property
    def positive(self) -> bool:
        return self.role not in _SIGNED

    @property
    def stays_float64(self) -> bool:
        """Whether the value keeps its digits even in a caller's transformation with x64 off.

        The others become float32 there, as any parameter does, so that optax can train them.
        """
        return not self.unset and (
            self.role in _LOCATIONS or self.fixed and self.role not in ("noise", "weight")
        )

    def placeholder(self, shape: tuple[int, ...] = ()) -> Any:
        """What an unset value evaluates as. Mixing weights that were 0, or alike, would stay so."""
        if self.role == "mixing" and shape:
            return np.tri(shape[0], shape[1])
        return float(self.positive)


@dataclasses.dataclass(frozen=True)
class Marked:
    """A value on its way into a constructor, from `fixed` or `param`."""

    value: Any
    mark: Mark


def fixed(value: Any) -> Any:
    """Marks a hyperparameter that is never tuned.

    >>> jaxgp.unconstrain(kernels.Periodic(period=jaxgp.fixed(1.0)))[0].keys()
    dict_keys(['lengthscale', 'variance'])
    """
    if value is None:
        raise ValueError("fixed needs a value, as in fixed(1.0).")
    return Marked(value, Mark(fixed=True))


def _hashable(side: np.ndarray) -> Any:
    return tuple(side.tolist()) if side.ndim else side.item()


def param(
    value: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    prior: Any = None,
) -> Any:
    """Gives a hyperparameter bounds or a prior.

    Args:
        value: The starting value. Without one it is taken from the data.
        bounds: `(lower, upper)`: numbers, one a column, or None for an open side.
        prior: The log density of the natural value, or a distribution with a `log_prob`, such as
            NumPyro's, whose support gives default bounds. A fit then finds the MAP.

    >>> gp = jaxgp.GP(kernels.RBF(lengthscale=jaxgp.param(2.0, bounds=(1, 3))))
    >>> float(jaxgp.unconstrain(gp)[0]["kernel.lengthscale"])  # The logit of the middle.
    0.0
    """
    if hasattr(prior, "log_prob"):
        support = getattr(prior, "support", None)
        ends = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        is_limited = ends[1] is not None or ends[0] is not None and np.any(ends[0])
        bounds, prior = ends if bounds is None and is_limited else bounds, prior.log_prob
    if prior is not None and not callable(prior):
        raise TypeError(
            f"prior must be a log-density function that JAX can trace, such as "
            f"jax.scipy.stats.norm.logpdf, or a NumPyro distribution, but is {prior!r}."
        )
    if bounds is not None:
        if not hasattr(bounds, "__len__") or len(bounds) != 2:
            raise ValueError(f"bounds must be a pair (lower, upper), but is {bounds!r}.")
        low, high = (
            np.asarray(limit if side is None else side, float)
            for side, limit in zip(bounds, (-np.inf, np.inf), strict=True)
        )
        if not np.all(low < high):
            raise ValueError(f"bounds {bounds} must have lower < upper. Use fixed for one value.")
        bounds = (_hashable(low), _hashable(high))
    return Marked(value, Mark(bounds=bounds, prior=prior))


def hyperparameter(role: Role, *, per_column: bool = False) -> Any:
    """Declares a field of a `Parameterized` module as a hyperparameter, unset by default.

    Args:
        role: Its units, from which its starting value and range follow.
        per_column: Whether it may have one value for each column of X.

    >>> class Offset(kernels.Kernel):
    ...     variance: jax.Array = jaxgp.hyperparameter("variance")
    >>> Offset(2.0)
    Offset(variance=2)
    """
    return eqx.field(default=None, metadata={"role": role, "per_column": per_column})


def require_role(value: np.ndarray, role: Role, name: str) -> None:
    """Refuses a value that nothing with this role can have."""
    require_finite(np.where(np.isinf(value), 0, value) if role == "limit" else value, name, "")
    if role == "count":
        require(
            (value >= 0) & (value % 1 == 0), value, name, "It must be a whole number, from 0 up."
        )
    elif role in _MAY_VANISH:
        require(value >= 0, value, name, "A variance cannot be negative.")
    elif role not in _SIGNED:
        require(value > 0, value, name, "It must be positive.")


def settle(given: Any, role: Role, name: str, shape: tuple[int, ...] = ()) -> tuple[Array, Mark]:
    """Checks a constructor's argument, and splits it into a leaf and a mark."""
    value, mark = (given.value, given.mark) if isinstance(given, Marked) else (given, Mark())
    mark = dataclasses.replace(
        mark, role=role, unset=value is None, fixed=mark.fixed or role in ("anchor", "span")
    )
    if unit := unit_of(value):
        raise TypeError(f"{name} is in {unit}. Give it as a plain number, in the data's own units.")
    value = as_real(mark.placeholder(shape) if value is None else value, name)
    if is_traced(value):
        return (value if value.dtype.kind == "f" else value.astype(usual_dtype())), mark
    require_role(value, role, name)
    if role in _MAY_VANISH and not value.any():
        mark = dataclasses.replace(mark, fixed=True)
    if mark.bounds and not mark.unset:
        inside = (value >= mark.bounds[0]) & (value <= mark.bounds[1])
        shown = np.broadcast_to(value, inside.shape)
        require(inside, shown, name, f"It must lie within its bounds {mark.bounds}.")
    return as_leaf(value, mark), mark


def as_leaf(value: np.ndarray, mark: Mark) -> Any:
    """A concrete value as a model holds it, with all its digits."""
    value = value.astype(FLOAT32 if value.dtype == FLOAT32 else FLOAT64)
    if value.dtype == FLOAT32 or usual_dtype() == FLOAT64:
        with jax.transfer_guard_host_to_device("allow"):
            return jnp.asarray(value)
    return unrounded(value) if mark.stays_float64 and default_dtype() == FLOAT64 else value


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
