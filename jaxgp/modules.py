"""The pytree base: Equinox's, without its cost on each method call, and with exact pickles."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import Partial

from jaxgp.linalg.internals import is_unrounded, unrounded

M = TypeVar("M")


def _unpickled(values: np.ndarray, on_device: bool) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(values) if on_device else unrounded(values)


class _Float64:
    """An array on its way into a pickle. JAX would round its own if unpickled with x64 off."""

    def __init__(self, array: Any):
        self.array = array

    def __reduce__(self) -> tuple:
        return _unpickled, (np.asarray(self.array), isinstance(self.array, jax.Array))


class Module(eqx.Module):
    """Equinox builds a module for each bound method, which outlasts a small prediction."""

    __getattribute__ = object.__getattribute__

    def __getstate__(self) -> dict[str, Any]:
        return jax.tree.map(lambda a: _Float64(a) if is_unrounded(a) else a, vars(self))

    def __copy__(self) -> Self:
        return evolve(self)


class _Method:
    def __init__(self, function: Callable):
        self.function = function
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Callable:
        if instance is None:
            return self.function
        bound = Partial(self.function, instance)
        bound.__doc__ = self.__doc__
        return bound


def pytree_method(function: M) -> M:
    """Makes a bound method a pytree, so that passing it into `jit` does not recompile."""
    return cast(M, _Method(cast(Callable, function)))


def assemble(kind: type[M], /, **fields: Any) -> M:
    """A module from all its fields, without running its constructor."""
    module = object.__new__(kind)
    module.__dict__.update(fields)
    return module


def evolve(module: M, /, **changes: Any) -> M:
    """A copy of a module with some fields replaced, without running its constructor."""
    return assemble(type(module), **vars(module) | changes)
