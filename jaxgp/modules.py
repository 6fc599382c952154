"""The pytree base: Equinox's, without its cost on each method call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
from jax.tree_util import Partial

M = TypeVar("M")


class Module(eqx.Module):
    """Equinox builds a module for each bound method, which outlasts a small prediction."""

    __getattribute__ = object.__getattribute__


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
