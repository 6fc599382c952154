"""What dtype a computation runs in, and in what form its results go back to the caller.

Neither depends on JAX's x64 flag being on, and no call leaves a JAX setting changed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

from jaxgp.linalg import boundary, platforms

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


def targets() -> contextlib.AbstractContextManager:
    """A context in which a bare call traces for this machine's platforms alone."""
    return platforms.only_local() if is_bare() else contextlib.nullcontext()


def has_x64(dtype: np.dtype) -> bool:
    """The x64 flag within a computation of this dtype."""
    return dtype == FLOAT64 or jax.enable_x64.value


def to_host(array: Any) -> np.ndarray:
    """`np.asarray`, which a caller's transfer guard is not meant to stop."""
    if jax.config.jax_transfer_guard_device_to_host is None:  # type: ignore[attr-defined]
        return np.asarray(array)
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array)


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


def exemplar(batch: tuple[int, ...], *given: Any) -> Any:
    """An empty array, or a batch of them, that `for_caller` treats as it would these data.

    As a pytree's leaf, it becomes a JAX array in any transformation.
    """
    empty = np.zeros((*batch, 0), FLOAT32)
    return next((jax.device_put(empty) for array in given if isinstance(array, jax.Array)), empty)


def _to_numpy(tree: Any) -> Any:
    # A copy can be written to, and `[()]` makes a single number a scalar.
    return jax.tree.map(lambda array: np.array(to_host(array))[()], tree)


def for_caller(tree: Any, *given: Any) -> Any:
    """Results in the form that the caller can go on with, where `given` was their data.

    With x64 off, JAX would round float64 at the next operation. So a bare call on data that are not
    JAX arrays gets NumPy float64, and any other gets JAX's float32.
    """
    if usual_dtype() == FLOAT64 or not any(map(is_float64, jax.tree.leaves(tree))):
        return tree
    return _to_numpy(tree) if _wants_numpy(given) else cast_floats(tree, FLOAT32)


def always(*_: Any) -> bool:
    """An `is_brief` for a program that only sets work up."""
    return True


def _fewer(*_: Any) -> str:
    return "Give it fewer points at a time."


_compilers: ContextVar[ThreadPoolExecutor | None] = ContextVar("compilers", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """A context in which bare programs only compile, side by side, and give their results' shapes.

    XLA compiles one program while Python traces the next. Calls on those shapes are then warm.
    """
    with ThreadPoolExecutor() as compilers:
        token = _compilers.set(compilers)
        try:
            yield
        finally:
            _compilers.reset(token)


def is_rehearsal() -> bool:
    """Whether `rehearsal` is in force."""
    return _compilers.get() is not None


class _Full(Exception):
    """A program needs one more compilation than it may keep."""


class Program:
    """A compiled function that runs in a chosen dtype, to which its floating arguments are cast.

    It keeps a bounded number of compilations, and refuses a call that needs too much memory.

    Args:
        function: From pytrees of arrays to a pytree of arrays.
        static: The positions of the arguments that are not arrays.
        advise: From the other arguments to what that refusal advises.
        is_brief: From those to whether a bare call is so short that it should compile quickly, and
            not run as fast as it can.
    """

    # Each holds some hundred memory maps, of which a process may have 65,530.
    MOST_COMPILATIONS = 64

    def __init__(
        self,
        function: Callable,
        static: tuple[int, ...] = (),
        advise: Callable[..., str] = _fewer,
        is_brief: Callable[..., bool] = lambda *_: False,
    ):
        def body(dtype: np.dtype, narrow: bool, settings: tuple, *arrays: Any) -> Any:
            args = list(cast_floats(arrays, dtype))
            for position, setting in zip(static, settings, strict=True):
                args.insert(position, setting)
            results = function(*args)
            return cast_floats(results, FLOAT32) if narrow else results

        body.__name__ = body.__qualname__ = function.__name__
        self._body, self._static, self._advise = body, static, advise
        self._is_brief = is_brief
        self._forget()

    def _forget(self) -> None:
        def run(static: tuple, *arrays: Any) -> Any:
            if self._compilations == self.MOST_COMPILATIONS:
                raise _Full
            self._compilations += 1
            with platforms.only_local():
                return boundary.staged(self._body, static, self._advise, *arrays)(*arrays)

        run.__name__ = run.__qualname__ = self._body.__name__
        quick = jax.jit(run, static_argnums=0, compiler_options=platforms.quick_compilation())
        self._compiled, self._compilations = (jax.jit(run, static_argnums=0), quick), 0

    def _sorted(self, args: tuple) -> tuple[tuple, list]:
        settings = tuple(args[i] for i in self._static)
        return settings, [arg for i, arg in enumerate(args) if i not in self._static]

    def __call__(self, dtype: np.dtype, *args: Any, given: tuple | None = None) -> Any:
        """The results: as `for_caller` has them if the caller's data is `given`, else as made."""
        (settings, arrays), x64 = self._sorted(args), has_x64(dtype)
        is_converted = given is not None and x64 and usual_dtype() == FLOAT32
        narrow = is_converted and not _wants_numpy(given or ())
        static = dtype, narrow, settings
        if not is_bare():
            with jax.enable_x64(x64):
                return boundary.staged(self._body, static, self._advise, *arrays)(*arrays)
        with (jax.enable_x64 if boundary.has_our_settings() else boundary.settings)(x64):  # type: ignore[operator]
            try:
                results = self._run(static, arrays)
            except _Full:
                self._forget()
                results = self._run(static, arrays)
        return _to_numpy(results) if is_converted and not narrow else results

    def _run(self, static: tuple, arrays: list) -> Any:
        compiled = self._compiled[self._is_brief(*arrays)]
        if (compilers := _compilers.get()) is None:
            return compiled(static, *arrays)
        lowered = compiled.lower(static, *arrays)
        compilers.submit(lowered.compile)  # If it fails, so will the real call.
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), lowered.out_info)

    def _staged(self, dtype: np.dtype, args: tuple) -> Any:
        settings, arrays = self._sorted(args)
        with jax.enable_x64(has_x64(dtype)), targets():
            return boundary.staged(self._body, (dtype, False, settings), self._advise, *arrays)

    def shapes(self, dtype: np.dtype, *args: Any) -> Any:
        """The shapes and dtypes of the results."""
        call, _, tree = self._staged(dtype, args)
        types = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in call.jaxpr.outvars)
        return jax.tree.unflatten(tree, types)

    def require_room(self, dtype: np.dtype, *args: Any) -> None:
        """Refuses now what a later call with these shapes would refuse."""
        platform = jax.default_backend().replace("gpu", "cuda")
        boundary.require_room(self._staged(dtype, args).call, platform)


def on_device(tree: Any, dtype: np.dtype) -> Any:
    """A pytree whose floats are JAX arrays of `dtype`, so that no transformation rounds them."""
    return _identity(dtype, tree)


_identity = Program(lambda tree: tree)


def program(**options: Any) -> Callable[[Callable], Program]:
    """`Program` as a decorator, with its options."""
    return functools.partial(Program, **options)
