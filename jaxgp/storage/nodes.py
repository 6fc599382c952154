"""Between objects and the JSON nodes that stand for them."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxgp import GP
from jaxgp.extend import Function, Mark, Marked, Parameterized, as_leaf, evolve
from jaxgp.storage.archive import Refusal
from jaxgp.storage.tags import TAGS, Tag

_TAG_OF = {tag.kind: name for name, tag in TAGS.items()}
_FLAGS = "unset", "fixed", "estimated", "per_output"


def _name(value: Any) -> str:
    """What a user's function, network or object is called."""
    return getattr(value, "__name__", type(value).__name__)


def _is_weight(leaf: Any) -> bool:
    """A network's random keys have no effect in inference mode, and are not stored."""
    return eqx.is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _place(where: str) -> str:
    """A dotted path, without the steps that users never write."""
    if where.endswith(".prior"):
        return f"a prior of {where.removesuffix('.prior')}"
    return where.removesuffix(".function")


def _tag(obj: Any) -> Tag:
    """How an object is stored: by its row of the table or, if its class is a user's, its fields."""
    if type(obj) in _TAG_OF:
        return TAGS[_TAG_OF[type(obj)]]
    names = " ".join(field.name for field in dataclasses.fields(obj) if field.name != "marks")
    return Tag(type(obj), names, lambda **arguments: evolve(obj, **arguments))


def _arguments(obj: Any) -> dict[str, Any]:
    """What is stored of an object. Hyperparameters come with their marks."""
    # A function's marks are those of its parameters, which `read` deals with.
    tag, marks = _tag(obj), {} if isinstance(obj, Function) else dict(getattr(obj, "marks", ()))
    special = tag.read(obj)
    values = {k: special[k] if k in special else getattr(obj, k) for k in tag.arguments.split()}
    return {k: Marked(v, marks[k]) if k in marks else v for k, v in values.items()}


def _built(tag: Tag, arguments: dict[str, Any]) -> Any:
    """An object from its arguments.

    Hyperparameters go in after the constructor has run, since they may be a batch, or trained
    although they are marked as unset.
    """
    marked = {name: given for name, given in arguments.items() if isinstance(given, Marked)}
    obj = (tag.build or tag.kind)(**{k: v for k, v in arguments.items() if k not in marked})
    if not marked:
        return obj
    marks, values = dict(obj.marks), {}
    for name, given in marked.items():
        marks[name] = dataclasses.replace(given.mark, role=marks[name].role)
        values[name] = None if given.value is None else as_leaf(given.value, marks[name])
    return evolve(obj, marks=tuple(marks.items()), **values)


class Writer:
    """Turns a model into JSON, and gathers its arrays and the names of the user's own code."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.needs: list[str] = []

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return self.encode(value.item(), where)
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if kind is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, jax.sharding.Mesh):  # Devices belong to the process.
            return None
        if eqx.is_array(value):
            if getattr(value.dtype, "kind", "V") not in "biufc":
                raise TypeError(f"{where} has dtype {value.dtype}, which NumPy cannot store.")
            key = f"array_{len(self.arrays)}"
            self.arrays[key] = np.asarray(value)
            return {"array": key}
        if kind is slice:
            return {"slice": [self.encode(v, where) for v in (value.start, value.stop, value.step)]}
        if kind in (tuple, list):
            return {kind.__name__: [self.encode(v, f"{where}.{i}") for i, v in enumerate(value)]}
        if kind is dict and all(isinstance(key, str) for key in value):
            return {"dict": self._entries(value, where)}
        if kind is Marked:
            return self._hyperparameter(value, where)
        where = "gp" if isinstance(value, GP) else where
        if kind in _TAG_OF:
            return {"tag": _TAG_OF[kind], "arguments": self._entries(_arguments(value), where)}
        self.needs.append(f"{_name(value)} at {_place(where)}")
        if isinstance(value, Parameterized):
            return {"own": _name(value), "arguments": self._entries(_arguments(value), where)}
        weights = jax.tree.leaves(eqx.filter(value, _is_weight))
        return {"own": _name(value), "weights": [self.encode(w, where) for w in weights]}

    def _entries(self, values: dict[str, Any], where: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in values.items()}

    def _hyperparameter(self, given: Marked, where: str) -> dict[str, Any]:
        mark = given.mark
        marks = {name: getattr(mark, name) for name in ("bounds", "prior", *_FLAGS)}
        marks["positive"] = mark.role == "positive"
        marks = {name: value for name, value in marks.items() if value not in (None, False)}
        return {"value": self.encode(given.value, where)} | self._entries(marks, where)


@dataclasses.dataclass
class Reader:
    """Builds a model from JSON, walking the `GP` given as `like` beside it for the user's code."""

    arrays: dict[str, np.ndarray]
    gp: GP | None

    def decode(self, node: Any, like: Any = None, where: str = "object") -> Any:
        if where == "object" or where.endswith(".gp"):
            like = self.gp
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"dtype": "float32" | "float64" as name}:
                return np.dtype(name)
            case {"array": str(key)} if key in self.arrays:
                return self.arrays[key]
            case {"slice": [int() | None, int() | None, int() | None] as ends}:
                return slice(*ends)
            case {"tuple": list(items)} | {"list": list(items)}:
                likes = dict(enumerate(like)) if isinstance(like, tuple | list) else None
                values = self._entries(dict(enumerate(items)), likes, where).values()
                return tuple(values) if "tuple" in node else list(values)
            case {"dict": dict(items)}:
                return self._entries(items, like, where)
            case {"value": {"array": _} | None}:
                return self._hyperparameter(node, like, where)
            case {"tag": str(name), "arguments": dict(items)}:
                if name not in TAGS:
                    raise Refusal(f"holds a {name!r}, which this jaxgp lacks. Upgrade jaxgp.")
                return self._object(TAGS[name], items, like, where)
            case {"own": str(name)} if like is None or _name(like) != name:
                found = "nothing" if like is None else _name(like)
                raise Refusal(f"needs {name} at {_place(where)}, but like has {found} there.")
            case {"own": str(), "arguments": dict(items)} if isinstance(like, Parameterized):
                return self._object(_tag(like), items, like, where)
            case {"own": str(), "weights": list(items)}:
                return _with_weights(like, [self.decode(w, None, where) for w in items], where)
        raise Refusal(f"is damaged: {where} cannot be read.")

    def _entries(self, nodes: dict, likes: Any, where: str) -> dict:
        likes = likes if isinstance(likes, dict) else {}
        return {k: self.decode(node, likes.get(k), f"{where}.{k}") for k, node in nodes.items()}

    def _hyperparameter(self, node: dict, like: Any, where: str) -> Marked:
        found = self._entries(node, vars(like.mark) if isinstance(like, Marked) else None, where)
        role: Any = "positive" if found.get("positive") else "real"
        flags = {name: bool(found.get(name)) for name in _FLAGS}
        mark = Mark(role, bounds=found.get("bounds"), prior=found.get("prior"), **flags)
        return Marked(found["value"], mark)

    def _object(self, tag: Tag, nodes: dict[str, Any], like: Any, where: str) -> Any:
        where = "gp" if issubclass(tag.kind, GP) else where
        if unknown := sorted(set(nodes) - set(tag.arguments.split())):
            raise Refusal(
                f"gives {tag.kind.__name__} the unknown argument {unknown[0]!r}. Load it with the "
                "code that saved it."
            )
        likes = _arguments(like) if isinstance(like, Parameterized) else None
        arguments = self._entries(nodes, likes, where)
        try:
            return _built(tag, arguments)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Refusal(f"cannot be read at {where}: {error}") from error


def _with_weights(like: Any, weights: list[np.ndarray], where: str) -> Any:
    """A user's function or network, with the saved arrays in place of its own."""
    theirs, rest = eqx.partition(like, _is_weight)
    leaves, structure = jax.tree.flatten(theirs)
    saved, given = ([np.shape(leaf) for leaf in side] for side in (weights, leaves))
    if saved != given:
        raise Refusal(f"has weights of shapes {saved} at {_place(where)}, but like has {given}.")
    is_narrowed = (jax.dtypes.canonicalize_dtype(w.dtype) != w.dtype for w in weights)
    kept = [w if stays else jnp.asarray(w) for w, stays in zip(weights, is_narrowed, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, kept), rest) if weights else like
