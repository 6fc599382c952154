"""`save` and `load`: one NumPy archive, with the structure as JSON and no pickle.

A solver's factorisation is not stored. Loading conditions the model on its data again, which keeps
files O(n) and lets solvers change without a new format.
"""

import dataclasses
import inspect
import json
import math
import os
import tempfile
import types
import typing
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.arrays import is_traced
from jaxgp.data import Data
from jaxgp.inference.evidence import require_room, require_success
from jaxgp.inference.posterior import Posterior, condition
from jaxgp.model import GP
from jaxgp.modules import assemble, evolve
from jaxgp.parameters import Function, Mark, Parameterized, settle
from jaxgp.tuning.fit import Fit

VERSION = 1

# These two are stored as what they are made from, and not as their fields.
_PARTS: dict[type, dict[str, Any]] = {
    Posterior: {"gp": GP, "data": Data, "used": Array | None, "columns": tuple[str, ...] | None},
    Function: {"callable": Any, "parameters": dict[str, Array], "marks": tuple},
}


class _Refusal(ValueError):
    """Why a file cannot be loaded, in words that follow its name."""


def _classes() -> dict[str, type]:
    """Our classes that are already imported, by names such as "kernels.RBF"."""
    table: dict[str, type] = {}
    queue: list[type] = [Mark, eqx.Module]
    for kind in queue:
        queue += kind.__subclasses__()
        if kind.__module__.startswith("jaxgp."):
            table[f"{kind.__module__.split('.')[1]}.{kind.__name__}"] = kind
    return table


def _hints(kind: type) -> dict[str, Any]:
    """The name and type of each stored part of a class."""
    return _PARTS.get(kind) or {
        field.name: Array | Parameterized if "role" in field.metadata else field.type
        for field in dataclasses.fields(kind)
    }


def _is_a(value: Any, hint: Any) -> bool:
    """Whether a value has an annotation's type. Numbers and arrays count as one type."""
    kind, args = typing.get_origin(hint) or getattr(hint, "array_type", hint), typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return any(_is_a(value, arg) for arg in args)
    if kind is typing.Literal:
        return value in args
    if kind in (Array, np.ndarray, int, float, bool):
        return isinstance(value, Array | int | float)
    if kind is dict and args and isinstance(value, dict):
        return all(_is_a(item, args[1]) for item in value.values())
    if kind is tuple and args and isinstance(value, tuple):
        args = args[:1] * len(value) if args[-1] is ... else args
        return len(args) == len(value) and all(map(_is_a, value, args))
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _name(value: Any) -> str:
    """What a user's function, network or object is called."""
    return getattr(value, "__name__", type(value).__name__)


class _Writer:
    """Turns a model into JSON, and gathers its arrays and the names of the user's own code."""

    def __init__(self) -> None:
        self.names = {kind: name for name, kind in _classes().items()}
        self.arrays: dict[str, Any] = {}
        self.needs: list[str] = []

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return self.encode(value.item(), where)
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
        if kind in (tuple, list):
            return {kind.__name__: [self.encode(v, f"{where}.{i}") for i, v in enumerate(value)]}
        if kind is dict and all(isinstance(key, str) for key in value):
            return {"dict": {k: self.encode(v, f"{where}.{k}") for k, v in value.items()}}
        if kind in self.names:
            return {"class": self.names[kind], "fields": self.fields(value, where)}
        self.needs.append(f"{_name(value)} at {_place(where)}")
        if isinstance(value, Parameterized):
            return {"own": _name(value), "fields": self.fields(value, where)}
        weights = jax.tree.leaves(eqx.filter(value, eqx.is_array))
        return {"own": _name(value), "weights": [self.encode(w, where) for w in weights]}

    def fields(self, module: Any, where: str) -> dict[str, Any]:
        where = "gp" if isinstance(module, GP) else where
        return {k: self.encode(getattr(module, k), f"{where}.{k}") for k in _hints(type(module))}


@dataclasses.dataclass
class _Reader:
    """Builds a model from JSON, walking `like` beside it for the user's own code."""

    arrays: dict[str, np.ndarray]
    gp: GP | None
    classes: dict[str, type] = dataclasses.field(default_factory=_classes)

    def decode(self, node: Any, like: Any, where: str) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"array": str(key)} if key in self.arrays:
                return _unnarrowed(self.arrays[key])
            case {"tuple": list(items)} | {"list": list(items)}:
                values = self.parts(dict(enumerate(items)), like, where).values()
                return tuple(values) if "tuple" in node else list(values)
            case {"dict": dict(items)}:
                return self.parts(items, like, where)
            case {"class": str(name), "fields": dict(fields)}:
                if name not in self.classes:
                    raise _Refusal(f"holds a {name!r}, which this jaxgp lacks. Upgrade jaxgp.")
                if not inspect.isabstract(self.classes[name]):
                    return self.module(self.classes[name], fields, like, where)
            case {"own": str(name)} if like is None or _name(like) != name:
                found = "nothing" if like is None else _name(like)
                raise _Refusal(f"needs {name} at {_place(where)}, but like has {found} there.")
            case {"own": str(), "fields": dict(fields)} if isinstance(like, Parameterized):
                return self.module(type(like), fields, like, where)
            case {"own": str(), "weights": list(items)}:
                return _with_weights(like, self.decode({"list": items}, None, where), where)
        raise _Refusal(f"is damaged: {where} cannot be read.")

    def parts(self, nodes: dict, like: Any, where: str) -> dict:
        held = dict(enumerate(like)) if isinstance(like, tuple | list) else like
        return {
            key: self.decode(
                node,
                held.get(key) if isinstance(held, dict) else getattr(held, str(key), None),
                f"{where}.{key}",
            )
            for key, node in nodes.items()
        }

    def module(self, kind: type, nodes: dict[str, Any], like: Any, where: str) -> Any:
        like = {"gp": self.gp} if kind is Posterior else like
        where = "gp" if issubclass(kind, GP) else where
        hints = _hints(kind)
        if unknown := sorted(set(nodes) - set(hints)):
            raise _Refusal(
                f"gives {kind.__name__} the unknown field {unknown[0]!r}. Load it with the code "
                "that saved it."
            )
        defaults = _defaults(kind)
        values = defaults | self.parts(nodes, like, where)
        is_ours = kind in self.classes.values()  # Users' annotations need not be true.
        for name, hint in hints.items():
            if name not in values:
                raise _Refusal(f"is damaged: {where}.{name} is missing.")
            is_default = name in defaults and values[name] is defaults[name]
            if is_ours and not is_default and not _is_a(values[name], hint):
                raise _Refusal(f"is damaged: {where}.{name} is a {type(values[name]).__name__}.")
        return _build(kind, {name: values[name] for name in hints})


def _place(where: str) -> str:
    """A dotted path, without the steps that users never write."""
    owner, marks, _ = where.partition(".marks.")
    return f"a prior of {owner}" if marks else where.removesuffix(".callable")


def _defaults(kind: type) -> dict[str, Any]:
    """The default of each field that has one."""
    found = {}
    for field in dataclasses.fields(kind):
        if field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    return found


def _build(kind: type, values: dict[str, Any]) -> Any:
    """A module from its parts. Its constructor is not run, since that would reset the marks."""
    if kind is Posterior:
        return _conditioned(**values)
    if kind is Function:
        return evolve(Function(values.pop("callable"), {}), **values)
    for field in dataclasses.fields(kind):
        if "role" in field.metadata and values[field.name] is None:  # The file predates it.
            values[field.name], mark = settle(None, field.metadata["role"], field.name)
            values["marks"] += ((field.name, mark),)
    return assemble(kind, **values)


def _conditioned(gp: GP, data: Data, used: Any, columns: tuple[str, ...] | None) -> Posterior:
    if data.X.ndim > 2:
        batch = jax.vmap(lambda gp, data: _conditioned(gp, data, None, columns))(gp, data)
        return evolve(batch, used=used)
    require_room(gp, data, len(data.X))
    result = condition(gp, data, used, columns)
    require_success(gp, result.log_marginal_likelihood)
    return result


def _unnarrowed(array: np.ndarray) -> Array:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise _Refusal(
            f"holds {array.dtype} values, which JAX would narrow. Before loading it, call "
            'jax.config.update("jax_enable_x64", True).'
        )
    return jnp.asarray(array)


def _with_weights(like: Any, weights: list[Array], where: str) -> Any:
    """A user's function or network, with the saved arrays in place of its own."""
    theirs, rest = eqx.partition(like, eqx.is_array)
    leaves, structure = jax.tree.flatten(theirs)
    saved, given = ([np.shape(leaf) for leaf in side] for side in (weights, leaves))
    if saved != given:
        raise _Refusal(f"has weights of shapes {saved} at {_place(where)}, but like has {given}.")
    return eqx.combine(jax.tree.unflatten(structure, weights), rest) if weights else like


def save(path: str | os.PathLike, obj: GP | Posterior | Fit) -> None:
    """Writes a model, posterior or fit to exactly this path. The file appears whole or not at all.

    It holds the structure, values, marks and data, in their dtype. It holds no code: functions,
    priors and classes of your own are stored by name, and given again to `load`.
    """
    if not isinstance(obj, GP | Posterior | Fit):
        raise TypeError(
            f"save(path, obj) takes a GP, Posterior or Fit, but obj is a {type(obj).__name__}."
        )
    if is_traced(obj):
        raise TypeError("obj is traced, so it has no values. Call save outside jit, grad and vmap.")
    if np.any(getattr(obj, "overflowed", False)):
        raise ValueError("This posterior lost rows when a traced update outgrew its capacity.")
    writer, path = _Writer(), Path(path)
    node = writer.encode(obj, type(obj).__name__.lower())
    structure = {"format": "jaxgp", "version": VERSION, "needs": writer.needs, "object": node}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            np.savez(file, structure=np.bytes_(json.dumps(structure)), **writer.arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _read(path: str | os.PathLike) -> tuple[Any, dict[str, np.ndarray]]:
    """The structure and arrays of a file."""
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            return json.loads(bytes(arrays.pop("structure"))), arrays
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise _Refusal("is truncated or damaged, or was not written by jaxgp.save.") from error


def _load(path: str | os.PathLike, gp: GP | None) -> Any:
    structure, arrays = _read(path)
    match structure:
        case {"format": "jaxgp", "version": int(version)} if version > VERSION:
            raise _Refusal(
                f"has format version {version}, newer than the {VERSION} that this jaxgp reads. "
                "Upgrade jaxgp."
            )
        case {"format": "jaxgp", "version": int(), "needs": list(needs), "object": node}:
            if needs and gp is None:
                raise _Refusal(
                    f"needs code of your own: {'; '.join(map(str, needs))}. Build the model as "
                    "you did before, and call load(path, like=gp)."
                )
            obj = _Reader(arrays, gp).decode(node, gp, "object")
            if isinstance(obj, GP | Posterior | Fit):
                return obj
    raise _Refusal("was not written by jaxgp.save.")


def load(path: str | os.PathLike, *, like: GP | None = None) -> Any:
    """Reads what `save` wrote. It runs no code from the file, and imports nothing that it names.

    A posterior or fit is conditioned on its data again, at the cost of one call of `posterior`.

    Args:
        path: The file.
        like: For a model with functions, networks, priors or classes of your own: a `GP` built in
            the same way. Only that code is taken from it; values and weights come from the file.

    Returns:
        The `GP`, `Posterior` or `Fit`.

    Raises:
        ValueError: If the file is truncated, foreign or newer, needs code that `like` lacks, or
            holds float64 while JAX's x64 flag is off.
    """
    if like is not None and not isinstance(like, GP):
        raise TypeError(f"like must be a jaxgp.GP, but is a {type(like).__name__}.")
    try:
        return _load(path, like)
    except _Refusal as error:
        raise ValueError(f"{os.fspath(path)} {error}") from error.__cause__
