"""The boundary of our programs: the caller's JAX settings and meshes stop here.

A context such as `jax.enable_x64` around a function is not enough, since the caller's `grad`,
`vmap` and `jit` apply their rules after it has returned. So the function is staged as one
primitive, each of whose rules enters our settings again, and gives another such primitive.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxgp.linalg import meshes
from jaxgp.linalg.internals import cached
from jaxgp.linalg.memory import require_memory

_call = core.Primitive("jaxgp")
_call.multiple_results = True
# JAX must not expand what is inside before `_lower` does, with our settings.
_call.is_high = lambda *_, **__: False  # type: ignore[method-assign]

# JAX's debugging aids would trip on our code, which broadcasts, and finds failures by their NaN.
_OURS = {
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.disable_jit: False,
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.transfer_guard: "allow",
}


def has_our_settings() -> bool:
    """Whether none of those aids is on, so that a compiled program can simply be run."""
    config: Any = jax.config
    is_guarded = config.jax_transfer_guard_host_to_device not in (None, "allow")
    return not (
        is_guarded or config.jax_debug_nans or config.jax_debug_infs or config.jax_disable_jit
    )


@contextlib.contextmanager
def settings(x64: bool) -> Iterator[None]:
    """A context with the settings that our code is written for, and this value of the x64 flag."""
    with contextlib.ExitStack() as stack:
        for setting, value in (*_OURS.items(), (jax.enable_x64, x64)):
            stack.enter_context(setting(value))  # type: ignore[operator]
        yield


@contextlib.contextmanager
def tracing(x64: bool) -> Iterator[None]:
    """`settings`, outside any mesh."""
    with settings(x64), jax.sharding.use_abstract_mesh(meshes.NO_MESH):
        yield


class _Call(NamedTuple):
    """The primitive's parameters: its body, its x64 flag, and advice for a lack of memory."""

    jaxpr: core.Jaxpr
    x64: bool
    advice: str

    def evaluate(self, *args: Any) -> list:
        count = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, args[:count], *args[count:])

    def inputs(self) -> list:
        """The type of each operand."""
        return [variable.aval for variable in (*self.jaxpr.constvars, *self.jaxpr.invars)]

    def typed(self, args: Sequence) -> list:
        """The operands as traced. JAX may hand on NumPy float64 that it took for float32."""
        pairs = zip(args, self.inputs(), strict=True)
        return [a.astype(t.dtype, copy=False) if type(a) is np.ndarray else a for a, t in pairs]

    def bind(self, *args: Any) -> list:
        with jax.enable_x64(self.x64):
            return _call.bind(*meshes.gathered(self.typed(args)), **self._asdict())


class _Staged(NamedTuple):
    """A traced function: its call, what it closes over, and its result's tree."""

    call: _Call
    constants: list
    tree: Any

    def __call__(self, *args: Any) -> Any:
        return jax.tree.unflatten(
            self.tree, self.call.bind(*self.constants, *jax.tree.leaves(args))
        )


def _stage(function: Callable, x64: bool, advice: str, *args: Any) -> _Staged:
    with tracing(x64):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return _Staged(_Call(closed.jaxpr, x64, advice), closed.consts, jax.tree.structure(shapes))


# Transformations outside `jit` come here, and to each rule, on every call.
@cached
def _staged(
    function: Callable, static: tuple, advise: Callable, structure: Any, types: tuple
) -> _Staged:
    args = jax.tree.unflatten(structure, types)
    body = jax.jit(functools.update_wrapper(lambda *args: function(*static, *args), function))
    return _stage(body, jax.enable_x64.value, advise(*args), *args)


def staged(function: Callable, static: tuple, advise: Callable[..., str], *args: Any) -> _Staged:
    """A function of `args`, which is traced, transformed and compiled with the present x64 flag.

    Args:
        function: It takes `(*static, *args)`, and gives a pytree of arrays.
        static: Its leading arguments, which are hashable.
        advise: From `args` to what a caller can do if the call needs too much memory.
        *args: Pytrees of arrays.
    """
    leaves, structure = jax.tree.flatten(args)
    return _staged(function, static, advise, structure, tuple(map(meshes.plain_type, leaves)))


def _split(flags: Sequence[bool], values: Sequence) -> tuple[list, list]:
    """The flagged values and the others, each with None in the places of the rest."""
    pairs = list(zip(flags, values, strict=True))
    return [v if f else None for f, v in pairs], [None if f else v for f, v in pairs]


def _merge(first: Sequence, second: Sequence) -> list:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _affected(call: _Call, transformed: list, held: list) -> tuple[list, list]:
    """The results that the transformation in progress has reached, and the others.

    Keeping them apart spares a batch its copies of a shared factor, and constants their tangents.
    """
    tracer = type(jax.tree.leaves(transformed)[0])
    results = call.evaluate(*_merge(transformed, held))
    return _split([type(result) is tracer for result in results], results)


@cached
def _compiled(call: _Call) -> Callable:
    return jax.jit(lambda *args: _call.bind(*args, **call._asdict()))


def _run(*args: Any, **params: Any) -> list:
    with settings(params["x64"]):
        return _compiled(_Call(**params))(*args)


def require_room(call: _Call, platform: str) -> None:
    """Refuses a call that would run out of memory on a platform."""

    def exact() -> float:
        with (
            tracing(call.x64),
            jax.core.eval_context(),
            jax.default_device(jax.local_devices(backend=platform)[0]),
        ):
            found: Any = (
                jax.jit(lambda *args: call.evaluate(*args))
                .lower(*call.inputs())
                .compile()
                .memory_analysis()
            )
        return found.temp_size_in_bytes + found.argument_size_in_bytes + found.output_size_in_bytes

    require_memory(call.jaxpr, platform, call.advice, exact)


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    call = _Call(**params)
    call = call._replace(jaxpr=pe.dce_jaxpr(call.jaxpr, [True] * len(call.jaxpr.outvars), True)[0])
    for platform in context.platforms or context.module_context.platforms:
        require_room(call, platform)
    with tracing(call.x64):
        outputs = [variable.aval for variable in call.jaxpr.outvars]
        plain = context.replace(avals_in=call.inputs(), avals_out=outputs)
        results = mlir.lower_fun(call.evaluate)(plain, *args)
    context.set_tokens_out(plain.tokens_out)
    return results


@cached
def _batched(call: _Call, axes: tuple, types: tuple) -> _Staged:
    def run(*args: Any) -> tuple[list, list]:
        mapped, held = _split([axis is not None for axis in axes], args)
        shared: list = []

        def of_item(mapped: list) -> list:
            own, shared[:] = _affected(call, mapped, held)
            return own

        return jax.vmap(of_item, (list(axes),))(mapped), shared

    advice = "In place of vmap, jax.lax.map(..., batch_size=) holds a few items at a time."
    return _stage(run, call.x64, f"{call.advice.removesuffix(advice)} {advice}", *types)


def _batch(axis: Any, args: Sequence, axes: Sequence, **params: Any) -> tuple[list, list]:
    call = _Call(**params)
    args = call.typed(args)
    if all(each is None for each in axes):
        return call.bind(*args), [None] * len(call.jaxpr.outvars)

    def run(*args: Any) -> tuple[list, list]:
        return _batched(call, tuple(axes), tuple(map(meshes.plain_type, args)))(*args)

    with jax.enable_x64(call.x64):
        splits = (meshes.split_over(a, i) for a, i in zip(args, axes, strict=True) if i is not None)
        if split := next(filter(None, splits), None):
            own = meshes.divided(lambda *args: run(*args)[0], split, axes, *args)
            # What no item affects is the same for a batch of one blank item, which is not divided.
            blank = (a if i is None else _blank(a, i) for a, i in zip(args, axes, strict=True))
            shared = run(*blank)[1] if any(result is None for result in own) else own
        else:
            own, shared = run(*args)
    return _merge(own, shared), [None if result is None else 0 for result in own]


def _blank(batch: Any, axis: int) -> Any:
    return jnp.zeros((*batch.shape[:axis], 1, *batch.shape[axis + 1 :]), batch.dtype)


@cached
def _linearized(call: _Call, moving: tuple[bool, ...]) -> tuple[_Staged, _Staged]:
    """The function with its linear part as a further result, and the function that applies that."""

    def forward(*args: Any) -> tuple:
        free, held = _split(moving, args)
        return jax.linearize(lambda free: _affected(call, free, held), free, has_aux=True)

    first = _stage(forward, *call[1:], *call.inputs())
    _, linear, _ = jax.tree.unflatten(first.tree, [v.aval for v in first.call.jaxpr.outvars])
    tangents = _split(moving, [aval.to_tangent_aval() for aval in call.inputs()])[0]
    return first, _stage(lambda linear, tangents: linear(tangents), *call[1:], linear, tangents)


def _jvp(primals: Sequence, tangents: Sequence, **params: Any) -> tuple[list, list]:
    call = _Call(**params)
    moving = tuple(
        type(tangent) is not ad.Zero and jnp.issubdtype(aval.dtype, jnp.inexact)
        for tangent, aval in zip(tangents, call.inputs(), strict=True)
    )
    if any(moving):
        forward, apply = _linearized(call, moving)
        moved, linear, still = forward(*primals)
        results, changes = _merge(moved, still), apply(linear, _split(moving, tangents)[0])
    else:
        results, changes = call.bind(*primals), [None] * len(call.jaxpr.outvars)
    return results, _merge(changes, [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results])


@cached
def _transposed(call: _Call, linear: tuple[bool, ...], given: tuple[bool, ...]) -> _Staged:
    unknown, known = _split(linear, call.inputs())

    def run(known: list, cotangents: list) -> list:
        def function(unknown: list) -> list:
            return _split(given, call.evaluate(*_merge(unknown, known)))[0]

        return jax.linear_transpose(function, unknown)(cotangents)[0]

    outputs = [variable.aval for variable in call.jaxpr.outvars]
    return _stage(run, *call[1:], known, _split(given, outputs)[0])


def _transpose(cotangents: Sequence, *args: Any, **params: Any) -> list:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    back = _transposed(_Call(**params), linear, given)
    return back(_split(linear, args)[1], _split(given, cotangents)[0])


def _types(*operands: Any, jaxpr: core.Jaxpr, **_: Any) -> tuple[list, Any]:
    return meshes.result_types(
        [variable.aval for variable in jaxpr.outvars], operands
    ), jaxpr.effects


_call.def_impl(_run)
_call.def_effectful_abstract_eval(_types)
mlir.register_lowering(_call, _lower)
batching.fancy_primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
