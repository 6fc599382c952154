"""Users' functions as what they compute now: a formula, and the values that it closes over.

`jit` knows a function by its identity. So it would answer with a closure's old values, and compile
anew for an equal lambda. A `Traced` function is instead known by its operations, and its values are
arguments.
"""

import collections
import functools
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.extend import core, linear_util

from jaxgp.linalg import boundary
from jaxgp.modules import Module
from jaxgp.precision import has_x64, is_float, targets, to_host


class Signature:
    """A nested tuple that is hashed only once."""

    def __init__(self, parts: tuple):
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or isinstance(other, Signature) and self._parts == other._parts


_inner_signatures: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _by_value(value: Any) -> Hashable:
    """What tells an operation's parameter from those that mean something else."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in _inner_signatures:
            constants = _by_value(tuple(getattr(value, "consts", ())))
            operations = _operations(
                getattr(value, "jaxpr", value), lambda atom: _by_value(atom.val)
            )
            _inner_signatures[value] = Signature((operations, constants))
        return _inner_signatures[value]
    if isinstance(value, tuple | list):
        return tuple(map(_by_value, value))
    if isinstance(value, jax.core.Tracer):
        return id(value)
    if isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return (
            value.shape,
            value.dtype,
            to_host(jax.random.key_data(value) if is_key else value).tobytes(),
        )
    if isinstance(value, linear_util.WrappedFun):  # A derivative rule, which is traced on demand.
        return value.debug_info.func_src_info
    return getattr(value, "__code__", value)


def _operations(jaxpr: Any, literal: Callable[[Any], Hashable]) -> tuple:
    numbers = {v: i for i, v in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def names(atoms: Any) -> tuple:
        return tuple(
            (a.aval, literal(a)) if isinstance(a, core.Literal) else numbers[a] for a in atoms
        )

    found: list = [tuple(variable.aval for variable in numbers)]
    for step in jaxpr.eqns:
        params = tuple(sorted(step.params.items()))
        is_ours = step.primitive.name == "jaxgp"  # Equal calls of ours have the same jaxpr.
        found.append((step.primitive, names(step.invars), params if is_ours else _by_value(params)))
        numbers |= {variable: (len(found), i) for i, variable in enumerate(step.outvars)}  # type: ignore[misc]
    return *found, names(jaxpr.outvars)


def signature(function: Callable, *args: Any) -> Signature:
    """What a function does to such arguments, with its values. It is hashable."""
    return Signature((_by_value(jax.make_jaxpr(lambda *args: function(*args))(*args)),))


def _has_own_rules(jaxpr: Any) -> bool:
    """Whether there is a custom derivative that is not one of JAX's, such as relu's."""
    for step in jaxpr.eqns:
        for inner in () if step.primitive.name == "jaxgp" else core.jaxprs_in_params(step.params):
            is_custom = step.primitive.name.startswith(("custom_jvp", "custom_vjp"))
            is_jaxs = jax.__path__[0] + os.sep in (inner.debug_info.func_src_info or "")
            if is_custom and not is_jaxs or _has_own_rules(inner):
                return True
    return False


class Formula:
    """A function's operations. Two are equal if they differ only in the values closed over.

    Attributes:
        name: The function's.
        results: The shapes of what it returns.
        source: What `trace` makes it from again in a pickle, unless it closed over a traced value.
        signature: What tells it from others.
    """

    def __init__(self, name: str, jaxpr: core.Jaxpr, results: Any, source: tuple):
        self.name, self.results, self.source = name, results, source
        # Not the jaxpr itself, which may hold the values.
        self.constvars, self.invars = list(jaxpr.constvars), list(jaxpr.invars)
        self.eqns, self.outvars = jaxpr.eqns, jaxpr.outvars
        self.signature = Signature((name, _operations(jaxpr, lambda _: None)))

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.signature == other.signature

    def __reduce__(self) -> tuple:
        if not self.source:
            raise TypeError(f"{self.name} closed over a traced value, so it cannot be pickled.")
        return _formula, self.source


def _formula(*source: Any) -> Formula:
    return trace(*source).formula


def _literals(jaxpr: core.Jaxpr) -> list:
    atoms = [*(atom for step in jaxpr.eqns for atom in step.invars), *jaxpr.outvars]
    return [atom for atom in atoms if isinstance(atom, core.Literal)]


class Traced(Module):
    """A function of arguments with fixed shapes, and a pytree of the values that it closed over.

    Attributes:
        arrays: The arrays among those values.
        numbers: The single numbers, in one vector for each dtype.
        formula: What is done with them.
    """

    arrays: list
    numbers: dict[str, Any]
    formula: Formula = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        jaxpr: Any = self.formula
        used = collections.Counter[str]()

        def typed(value: Any, atom: Any) -> Any:
            value = (
                lax.reshape(value, atom.aval.shape) if np.shape(value) != atom.aval.shape else value
            )
            is_same = jax.typeof(value).dtype == atom.aval.dtype
            return value if is_same else lax.convert_element_type(value, atom.aval.dtype)

        def read(atom: Any) -> Any:
            if not hasattr(atom, "val"):
                return values[atom]
            start, name = used[atom.aval.dtype.name], atom.aval.dtype.name
            used[name] += atom.aval.size
            return typed(self.numbers[name][start : used[name]], atom)

        given = zip(
            (*self.arrays, *jax.tree.leaves(args)), (*jaxpr.constvars, *jaxpr.invars), strict=True
        )
        values = {variable: typed(value, variable) for value, variable in given}
        for step in jaxpr.eqns:
            params = step.primitive.get_bind_params(step.params)
            found = step.primitive.bind(*map(read, step.invars), **params)
            values |= zip(
                step.outvars, found if step.primitive.multiple_results else [found], strict=True
            )
        return jax.tree.unflatten(
            jax.tree.structure(self.formula.results), map(read, jaxpr.outvars)
        )


def _type(dtype: np.dtype, leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype if is_float(leaf) else jax.typeof(leaf).dtype)


def trace(function: Callable, name: str, dtype: np.dtype, *args: Any) -> Traced:
    """What a function now computes, from pytrees with these shapes and with floats of `dtype`."""
    # Products in users' code get the precision that ours have.
    with targets(), boundary.tracing(has_x64(dtype)), jax.default_matmul_precision("highest"):
        args = jax.tree.map(functools.partial(_type, dtype), args)
        # A new function each time, or JAX would remember the last one's values.
        closed, results = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    numbers = collections.defaultdict(list)
    for atom in _literals(closed.jaxpr):
        numbers[atom.aval.dtype.name].append(np.asarray(atom.val, atom.aval.dtype).ravel())
    # NumPy's arrays are copied, since their owner may yet write to them.
    arrays = [np.array(a) if isinstance(a, np.ndarray) else a for a in closed.consts]
    is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    formula = Formula(
        name, closed.jaxpr, results, () if is_traced else (function, name, dtype, *args)
    )
    traced = Traced(arrays, {key: np.concatenate(found) for key, found in numbers.items()}, formula)
    if _has_own_rules(closed.jaxpr):  # What those close over shows only in a derivative.
        with boundary.tracing(has_x64(dtype)):
            formula.signature = Signature(
                (formula.signature, signature(_pulled_back, traced, args))
            )
    return traced


def _pulled_back(function: Traced, args: tuple) -> Any:
    results, back = jax.vjp(lambda function, args: function(*args), function, args)
    return back(results)
