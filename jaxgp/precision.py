"""What dtype a computation runs in, and in what form its results go back to the caller.

Neither depends on JAX's x64 flag being on, and no call leaves a JAX setting changed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

from jaxgp.linalg.float64 import in_float64

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())


def default_dtype() -> np.dtype:
    """What to compute in unless told: float64, but on a TPU, which only emulates it, float32."""
    return FLOAT32 if jax.default_backend() == "tpu" else FLOAT64


def as_dtype(dtype: Any) -> np.dtype | None:
    """Checks a choice of what to compute in."""
    if dtype is None:
        return None
    for known in (FLOAT32, FLOAT64):
        if dtype in (known.name, known.type, getattr(jnp, known.name)):
            return known
    raise ValueError(f"dtype must be np.float32, np.float64 or None, but is {dtype!r}.")


def usual_dtype() -> np.dtype:
    """The dtype of the caller's JAX arrays: float64 if the x64 flag is on, and else float32."""
    return FLOAT64 if jax.enable_x64.value else FLOAT32


def is_bare() -> bool:
    """Whether the running call is outside every JAX transformation."""
    return find_top_trace(()) is _NO_TRANSFORMATION


def enabled(dtype: np.dtype) -> contextlib.AbstractContextManager:
    """A context in which JAX has this dtype. Under a transformation, only a `Program` is safe."""
    return jax.enable_x64(True) if dtype == FLOAT64 else contextlib.nullcontext()


def is_float(leaf: Any) -> bool:
    """Whether a leaf is an array of floats, or one float."""
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) if dtype is None else jnp.issubdtype(dtype, jnp.floating)


def is_float64(leaf: Any) -> bool:
    """Whether a leaf is an array of float64."""
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype == FLOAT64


def cast_floats(tree: Any, dtype: np.dtype) -> Any:
    """The pytree with its floating leaves as JAX arrays of `dtype`."""

    def cast(leaf: Any) -> Any:
        is_done = isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
        return jnp.asarray(leaf, dtype) if not is_done and is_float(leaf) else leaf

    return jax.tree.map(cast, tree)


def usual(array: Any) -> Any:
    """The array, but float32 in place of a float64 that JAX's arithmetic would warn of."""
    return jnp.asarray(array, FLOAT32) if is_float64(array) and usual_dtype() == FLOAT32 else array


def _wants_numpy(given: tuple) -> bool:
    return is_bare() and not any(isinstance(array, jax.Array) for array in given)


def result_dtype(dtype: np.dtype, *given: Any) -> np.dtype:
    """The dtype in which `for_caller` gives results of that dtype."""
    return dtype if usual_dtype() == FLOAT64 or _wants_numpy(given) else FLOAT32


def exemplar(*given: Any) -> Any:
    """An empty array that `for_caller` treats as it would these data.

    As a pytree's leaf, it becomes a JAX array in any transformation.
    """
    empty = np.zeros(0, FLOAT32)
    return next((jax.device_put(empty) for array in given if isinstance(array, jax.Array)), empty)


def _to_numpy(tree: Any) -> Any:
    # A copy can be written to, and `[()]` makes a single number a scalar.
    return jax.tree.map(lambda array: np.array(array)[()], tree)


def for_caller(tree: Any, *given: Any) -> Any:
    """Results in the form that the caller can go on with, where `given` was their data.

    With x64 off, JAX would round float64 at the next operation. So a bare call on data that are not
    JAX arrays gets NumPy float64, and any other gets JAX's float32.
    """
    if usual_dtype() == FLOAT64 or not any(map(is_float64, jax.tree.leaves(tree))):
        return tree
    return _to_numpy(tree) if _wants_numpy(given) else cast_floats(tree, FLOAT32)


class Program:
    """A compiled function that runs in a chosen dtype, to which its floating arguments are cast.

    Args:
        function: From pytrees of arrays to a pytree of arrays.
        static: The positions of the arguments that are not arrays.
    """

    def __init__(self, function: Callable, static: tuple[int, ...] = ()):
        def body(dtype: np.dtype, narrow: bool, settings: tuple, *arrays: Any) -> Any:
            args = list(cast_floats(arrays, dtype))
            for position, setting in zip(static, settings, strict=True):
                args.insert(position, setting)
            results = function(*args)
            return cast_floats(results, FLOAT32) if narrow else results

        body.__name__ = body.__qualname__ = function.__name__
        self._static, self._compiled = static, jax.jit(body, static_argnums=(0, 1, 2))

    def __call__(self, dtype: np.dtype, *args: Any, given: tuple | None = None) -> Any:
        """The results: as `for_caller` has them if the caller's data is `given`, else as made."""
        settings = tuple(args[i] for i in self._static)
        arrays = [arg for i, arg in enumerate(args) if i not in self._static]
        if usual_dtype() == FLOAT64 or dtype == FLOAT32:
            return self._compiled(dtype, False, settings, *arrays)
        narrow = given is not None and not _wants_numpy(given)
        if not is_bare():
            return in_float64(self._compiled, (dtype, narrow, settings), *arrays)
        with jax.enable_x64(True):
            results = self._compiled(dtype, narrow, settings, *arrays)
        return results if given is None or narrow else _to_numpy(results)


def on_device(tree: Any, dtype: np.dtype) -> Any:
    """A pytree whose floats are JAX arrays of `dtype`, so that no transformation rounds them."""
    return _identity(dtype, tree)


_identity = Program(lambda tree: tree)


def program(*, static: tuple[int, ...]) -> Callable[[Callable], Program]:
    """`Program` as a decorator, for a function with static arguments."""
    return functools.partial(Program, static=static)
