"""All our uses of JAX's private names."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax._src import callback, dtypes, util
from jax._src.literals import TypedNdArray
from jax.extend import core
from jax.interpreters import mlir

# Like `lru_cache`, but it heeds JAX's settings, and `jax.clear_caches`.
cached = util.cache(max_size=128)


def unrounded(array: Any) -> np.ndarray:
    """A NumPy array that JAX does not round as it enters a transformation.

    A JAX array of float64 is not rounded either, but warns at the first arithmetic done with it.
    """
    return TypedNdArray(np.asarray(array))


def is_unrounded(leaf: Any) -> bool:
    """Whether a leaf is float64, and would stay so in a transformation with x64 off."""
    return isinstance(leaf, TypedNdArray | jax.Array) and leaf.dtype == np.float64


# By an array's id and the x64 flag: the array and its conversion, for as long as each is in use.
_arrays: WeakValueDictionary = WeakValueDictionary()
_conversions: WeakValueDictionary = WeakValueDictionary()


def _converted(array: np.ndarray) -> np.ndarray:
    """JAX's own conversion of a NumPy array, but remembered apart for each value of the flag.

    JAX remembers one for both. So an array that a user's kernel closes over would crash their own
    float32 code once we had traced it, and ours once they had.
    """
    key = id(array), jax.enable_x64.value
    found = _conversions.get(key)
    if found is None or _arrays.get(key) is not array:
        found = unrounded(np.asarray(array, jax.typeof(array).dtype))
        _arrays[key], _conversions[key] = array, found
    return found


dtypes.register_canonicalize_value_handler(np.ndarray, _converted)

_host = core.Primitive("host_callback")
_host.multiple_results = True


def on_host(function: Callable, shapes: Any, *args: Any) -> list:
    """`jax.pure_callback` for results of int32, without its copy of the arguments to a device.

    That copy needs a free thread of XLA's, and so never ends in a process that has one core.
    """
    types = tuple(jax.core.ShapedArray(shape, np.int32) for shape in shapes)
    run = jax.custom_batching.sequential_vmap(
        lambda *args: _host.bind(*args, function=function, types=types)
    )
    return run(*args)


def _lower_host(context: Any, *args: Any, function: Callable, types: tuple) -> Any:
    sharding = callback._callback_op_sharding(context.module_context.axis_context, None, types)
    return callback.emit_python_callback(
        context,
        lambda *arrays: tuple(np.asarray(found, np.int32) for found in function(*arrays)),
        None,
        args,
        context.avals_in,
        types,
        has_side_effect=False,
        returns_token=False,
        sharding=sharding,
    )[0]


_host.def_impl(lambda *args, **params: jax.jit(lambda: _host.bind(*args, **params))())
_host.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_host, _lower_host)
