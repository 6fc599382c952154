"""Users' functions within a model, and the form in which a compiled program is given them."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import networks
from jaxgp.data.arrays import is_traced
from jaxgp.data.schema import Column, Columns
from jaxgp.marks import Mark, settle
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized, Point, Slot, map_modules, show
from jaxgp.tracing import Traced, trace

P = TypeVar("P", bound=Parameterized)
# For each module of a model that has some: its path, its function, and its priors by name.
Code = tuple[tuple[str, tuple | None, tuple[tuple[str, Any], ...]], ...]


def _combined(skeleton: tuple, weights: dict[str, Any]) -> Any:
    names, others, structure = skeleton
    leaves = [weights.get(name, other) for name, other in zip(names, others, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def _apply(skeleton: tuple, weights: dict, parameters: dict, *points: Array) -> Array:
    return jnp.asarray(_combined(skeleton, weights)(*points, **parameters), points[0].dtype)


class Function(Parameterized):
    """A user's function or network, with named hyperparameters, as a pytree of arrays.

    Attributes:
        weights: The arrays inside the callable, by their dotted paths.
        parameters: The hyperparameters that it takes by keyword.
        skeleton: The rest of the callable, until it is traced.
        state: The paths of the weights that are never tuned.
        body: What it has been traced to.
    """

    weights: dict[str, Any]
    parameters: dict[str, Array]
    skeleton: tuple | None = eqx.field(static=True)
    state: frozenset[str] = eqx.field(static=True)
    body: Traced | None

    def __init__(self, function: Callable, parameters: dict[str, Any], *, positive: bool = False):
        """With `positive`, a hyperparameter stays positive unless its start or bounds are not."""
        if not callable(function):
            raise TypeError(f"Expected a function, but got {function!r}.")
        trees = {k: v for k, v in parameters.items() if isinstance(v, Mapping | eqx.Module)}
        function = networks.as_pytree(function, trees)
        paths, structure = jax.tree.flatten_with_path(function)
        leaves = {networks.dotted(path): leaf for path, leaf in paths}
        self.weights = OrderedDict(item for item in leaves.items() if eqx.is_array(item[1]))
        others = tuple(None if name in self.weights else leaf for name, leaf in leaves.items())
        self.skeleton, self.body = (tuple(leaves), others, structure), None
        self.state, self.parameters, marks = networks.state_paths(function), {}, []
        for name in sorted(parameters.keys() - trees.keys()):
            value, mark = settle(parameters[name], "real", name)
            signed = mark.bounds is not None and np.any(np.less(mark.bounds[0], 0))
            if positive and not signed and (mark.unset or is_traced(value) or np.min(value) > 0):
                value, mark = settle(parameters[name], "positive", name)
            self.parameters[name] = value
            marks.append((name, mark))
        self.marks = tuple(marks)

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        return self

    def mark_of(self, field: str, key: Any) -> Mark | None:
        if field == "parameters":
            return dict(self.marks)[key]
        return Mark("weight", fixed=True) if field == "body" or key in self.state else None

    @property
    def callable(self) -> Callable:
        """The function or module, with its current weights."""
        assert self.skeleton is not None
        return _combined(self.skeleton, self.weights)

    @property
    def name(self) -> str:
        """What the user calls it."""
        if self.body is not None:
            return self.body.formula.name
        return getattr(self.callable, "__name__", type(self.callable).__name__)

    def traced(self, *points: Point) -> Self:
        """What it now computes from points of these shapes."""
        if self.skeleton is None:
            return self
        function, dtype = functools.partial(_apply, self.skeleton), points[0].dtype
        body = trace(function, self.name, dtype, self.weights, self.parameters, *points)
        return evolve(self, skeleton=None, body=body)

    def __call__(self, *points: Array) -> Array:
        if self.body is not None:
            return self.body(self.weights, self.parameters, *points).astype(points[0].dtype)
        assert self.skeleton is not None
        with jax.default_matmul_precision("highest"):
            return _apply(self.skeleton, self.weights, self.parameters, *points)

    def __repr__(self) -> str:
        return ", ".join([self.name, *(f"{k}={show(v)}" for k, v in self.parameters.items())])


def is_guessed_positive(slot: Slot) -> bool:
    """Whether a function's hyperparameter is held positive only because its start was."""
    return isinstance(slot.owner, Function) and slot.mark.positive and not slot.mark.bounds


def withheld(value: Array) -> float:
    """Stands for a prior in a `frozen` model, where it adds nothing."""
    return 0.0


def _modules(model: Any) -> Iterator[Parameterized]:
    """Each module of a model. It is asked at every call, so it avoids JAX's flattening."""
    nodes = [model]
    for node in nodes:
        if type(node) is tuple:
            nodes += node
        elif (marks := getattr(node, "marks", None)) is not None:
            yield node
            nodes += [part for part in vars(node).values() if part is not marks]


def has_code(model: Any) -> bool:
    """Whether a model has a function or a prior of the user's."""
    return any(
        type(node) is Function or [mark for _, mark in node.marks if mark.prior is not None]
        for node in _modules(model)
    )


def bound(model: P, inputs: Columns, X: Any, mask: Any) -> P:
    """A model or kernel `bound` to its data's columns, if any part of it needs that."""
    if not (any(inputs.counts()) or any(node.needs_columns for node in _modules(model))):
        return model
    rows = None if is_traced(X, mask) else np.asarray(X)
    if rows is not None and mask is not None:
        rows = rows[np.asarray(mask).any(axis=1)]
    is_known = len(inputs.each) == X.shape[1]
    return model.bound(inputs.each if is_known else (Column(),) * X.shape[1], rows)


def _with_priors(module: P, priors: dict[str, Any]) -> P:
    marks = ((k, dataclasses.replace(m, prior=priors.get(k, m.prior))) for k, m in module.marks)
    return evolve(module, marks=tuple(marks))


def _priors(module: Parameterized) -> dict[str, Any]:
    return {name: mark.prior for name, mark in module.marks if mark.prior is not None}


def frozen(model: P, shape: tuple[int, ...], dtype: np.dtype) -> P:
    """A model or kernel as programs take it: its functions traced on such points, and no priors.

    Equal models then share their programs, whichever function objects they were built from.
    """
    if not has_code(model):
        return model
    plain = map_modules(lambda _, m: _with_priors(m, dict.fromkeys(_priors(m), withheld)), model)
    return plain.traced(Point(shape, dtype))


def code_of(model: Parameterized) -> Code:
    """What `frozen` takes out of a model."""
    found = []

    def note(path: str, module: Parameterized) -> Parameterized:
        if (skeleton := getattr(module, "skeleton", None)) or _priors(module):
            found.append((path, skeleton, tuple(_priors(module).items())))
        return module

    if has_code(model):
        map_modules(note, model)
    return tuple(found)


def thawed(model: P, code: Code) -> P:
    """A frozen model, with the user's own functions and priors back in it."""
    places = {path: rest for path, *rest in code}

    def restore(path: str, module: Any) -> Parameterized:
        skeleton, priors = places.get(path, (None, ()))
        module = _with_priors(module, dict(priors))  # type: ignore[arg-type]
        return evolve(module, skeleton=skeleton, body=None) if skeleton else module

    return map_modules(restore, model) if code else model
