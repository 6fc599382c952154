"""Calls that run in float64 under any JAX transformation, while the caller's x64 flag stays off.

`jax.enable_x64` around a function is not enough, since the caller's `grad`, `vmap` and `jit` apply
their rules after it has returned. So the function is staged as one primitive, each of whose rules
turns the flag on again, and gives another such primitive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxgp.linalg.internals import cached

_call = core.Primitive("in_float64")
_call.multiple_results = True
# JAX must not expand what is inside before `_lower` does, with x64 on.
_call.is_high = lambda *_, **__: False  # type: ignore[method-assign]


class _Staged(NamedTuple):
    """A function traced with x64 on: its jaxpr, what it closes over, and its result's tree."""

    jaxpr: core.Jaxpr
    constants: list
    tree: Any

    @jax.enable_x64(True)
    def __call__(self, *args: Any) -> Any:
        results = _call.bind(*self.constants, *jax.tree.leaves(args), jaxpr=self.jaxpr)
        return jax.tree.unflatten(self.tree, results)


@jax.enable_x64(True)
def _stage(function: Callable, *args: Any) -> _Staged:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return _Staged(closed.jaxpr, closed.consts, jax.tree.structure(shapes))


# Transformations outside `jit` come here, and to each rule, on every call.
@cached
def _staged(function: Callable, static: tuple, structure: Any, types: tuple) -> _Staged:
    return _stage(functools.partial(function, *static), *jax.tree.unflatten(structure, types))


@jax.enable_x64(True)
def in_float64(function: Callable, static: tuple, *args: Any) -> Any:
    """`function(*static, *args)`, traced, transformed and compiled with x64 on.

    Args:
        function: It gives a pytree of arrays.
        static: Its leading arguments, which are hashable.
        *args: The rest, which are pytrees of arrays.
    """
    leaves, structure = jax.tree.flatten(args)
    return _staged(function, static, structure, tuple(map(jax.typeof, leaves)))(*leaves)


def _inputs(jaxpr: core.Jaxpr) -> list:
    """The type of each operand."""
    return [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)]


def _evaluate(jaxpr: core.Jaxpr, *args: Any) -> list:
    count = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])


def _split(flags: Sequence[bool], values: Sequence) -> tuple[list, list]:
    """The flagged values and the others, each with None in the places of the rest."""
    pairs = list(zip(flags, values, strict=True))
    return [v if f else None for f, v in pairs], [None if f else v for f, v in pairs]


def _merge(first: Sequence, second: Sequence) -> list:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _affected(jaxpr: core.Jaxpr, transformed: list, held: list) -> tuple[list, list]:
    """The results that the transformation in progress has reached, and the others.

    Keeping them apart spares a batch its copies of a shared factor, and constants their tangents.
    """
    tracer = type(jax.tree.leaves(transformed)[0])
    results = _evaluate(jaxpr, *_merge(transformed, held))
    return _split([type(result) is tracer for result in results], results)


@cached
def _compiled(jaxpr: core.Jaxpr) -> Callable:
    return jax.jit(functools.partial(_evaluate, jaxpr))


@jax.enable_x64(True)
def _run(*args: Any, jaxpr: core.Jaxpr) -> list:
    return _compiled(jaxpr)(*args)


@jax.enable_x64(True)
def _lower(context: Any, *args: Any, jaxpr: core.Jaxpr) -> Any:
    return mlir.lower_fun(functools.partial(_evaluate, jaxpr))(context, *args)


@cached
def _batched(jaxpr: core.Jaxpr, axes: tuple, types: tuple) -> _Staged:
    def run(*args: Any) -> tuple[list, list]:
        mapped, held = _split([axis is not None for axis in axes], args)
        shared: list = []

        def of_item(mapped: list) -> list:
            own, shared[:] = _affected(jaxpr, mapped, held)
            return own

        return jax.vmap(of_item, (list(axes),))(mapped), shared

    return _stage(run, *types)


def _batch(axis: Any, args: Sequence, axes: Sequence, *, jaxpr: core.Jaxpr) -> tuple[list, list]:
    if all(each is None for each in axes):
        return _call.bind(*args, jaxpr=jaxpr), [None] * len(jaxpr.outvars)
    own, shared = _batched(jaxpr, tuple(axes), tuple(map(jax.typeof, args)))(*args)
    return _merge(own, shared), [None if result is None else 0 for result in own]


@cached
def _linearized(jaxpr: core.Jaxpr, moving: tuple[bool, ...]) -> tuple[_Staged, _Staged]:
    """The function with its linear part as a further result, and the function that applies that."""

    def forward(*args: Any) -> tuple:
        free, held = _split(moving, args)
        return jax.linearize(lambda free: _affected(jaxpr, free, held), free, has_aux=True)

    staged = _stage(forward, *_inputs(jaxpr))
    _, linear, _ = jax.tree.unflatten(staged.tree, [v.aval for v in staged.jaxpr.outvars])
    tangents = _split(moving, [aval.to_tangent_aval() for aval in _inputs(jaxpr)])[0]
    return staged, _stage(lambda linear, tangents: linear(tangents), linear, tangents)


def _jvp(primals: Sequence, tangents: Sequence, *, jaxpr: core.Jaxpr) -> tuple[list, list]:
    moving = tuple(
        type(tangent) is not ad.Zero and jnp.issubdtype(aval.dtype, jnp.inexact)
        for tangent, aval in zip(tangents, _inputs(jaxpr), strict=True)
    )
    zeros = [ad.Zero(variable.aval.to_tangent_aval()) for variable in jaxpr.outvars]
    if not any(moving):
        return _call.bind(*primals, jaxpr=jaxpr), zeros
    forward, apply = _linearized(jaxpr, moving)
    moved, linear, still = forward(*primals)
    return _merge(moved, still), _merge(apply(linear, _split(moving, tangents)[0]), zeros)


@cached
def _transposed(jaxpr: core.Jaxpr, linear: tuple[bool, ...], given: tuple[bool, ...]) -> _Staged:
    unknown, known = _split(linear, _inputs(jaxpr))

    def run(known: list, cotangents: list) -> list:
        def function(unknown: list) -> list:
            return _split(given, _evaluate(jaxpr, *_merge(unknown, known)))[0]

        return jax.linear_transpose(function, unknown)(cotangents)[0]

    return _stage(run, known, _split(given, [variable.aval for variable in jaxpr.outvars])[0])


def _transpose(cotangents: Sequence, *args: Any, jaxpr: core.Jaxpr) -> list:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    return _transposed(jaxpr, linear, given)(_split(linear, args)[1], _split(given, cotangents)[0])


_call.def_impl(_run)
_call.def_effectful_abstract_eval(
    lambda *_, jaxpr: ([variable.aval for variable in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(_call, _lower)
batching.fancy_primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
