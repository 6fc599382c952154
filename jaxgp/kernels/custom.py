"""Kernels made from users' functions and networks."""

from collections.abc import Callable
from typing import Any, Self

import jax
from jax import Array

from jaxgp.data.schema import Column
from jaxgp.functions import Function
from jaxgp.kernels.base import Kernel, Mapped
from jaxgp.modules import evolve
from jaxgp.parameters import Point


class FromFunction(Kernel):
    """A user's covariance function. Its hyperparameters are attributes."""

    function: Function

    def pair(self, x: Array, z: Array) -> Array:
        value = self.function(x, z)
        if value.size != 1:
            raise ValueError(
                f"A kernel's function must return one number for two points, but returned shape "
                f"{value.shape}. Sum over the columns."
            )
        return value.reshape(())

    def traced(self, point: Point) -> Self:
        return evolve(self, function=self.function.traced(point, point))

    def __getattr__(self, name: str) -> Array:
        if name != "function" and name in self.function.parameters:
            return self.function.parameters[name]
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"from_function({self.function!r})"


def from_function(function: Callable[..., Any], /, **hyperparameters: Any) -> Kernel:
    """A kernel from `function(x, z, **hyperparameters)`, where x and z have shape `(d,)`.

    A hyperparameter that starts positive stays positive, unless `param` gives it a negative lower
    bound.

    >>> def cauchy(x, z, scale):
    ...     return 1 / (1 + jnp.sum((x - z) ** 2) / scale**2)
    >>> float(kernels.from_function(cauchy, scale=2.0)(0.0, 2.0))
    0.5
    """
    return FromFunction(Function(function, hyperparameters, positive=True))


class Warp(Mapped):
    """A kernel on learned features: kernel(f(x), f(z)).

    Args:
        f: A function, or an Equinox or Flax module, from one row of X to a vector. A row may have
            several axes, as an image has. A module runs in inference mode, and its parameters are
            tuned with the other hyperparameters.
        kernel: The kernel on the features.
        **parameters: Tunable values, or dicts of arrays, that `f` takes by keyword. For a Linen
            module, its variables.

    >>> round(float(kernels.Warp(jnp.square, kernels.Linear())(2, 3)), 4)
    36.0
    """

    function: Function
    kernel: Kernel

    def __init__(self, f: Callable[..., Any], kernel: Kernel, **parameters: Any):
        if isinstance(f, Kernel) or not isinstance(kernel, Kernel):
            raise TypeError("Warp takes the function first and then the kernel: Warp(f, kernel).")
        self.function, self.kernel = Function(f, parameters), kernel

    @property
    def f(self) -> Callable[..., Any]:
        """The function or module, with its current weights."""
        return self.function.callable

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        return self

    def with_levels(self, counts: tuple[int, ...]) -> Kernel:
        return self

    def transform(self, X: Array) -> Array:
        return jax.vmap(self.function)(X).reshape(len(X), -1)

    def traced(self, point: Point) -> Self:
        function = self.function.traced(point)
        assert function.body is not None
        features = Point((function.body.formula.results.size,), point.dtype)
        return evolve(self, function=function, kernel=self.kernel.traced(features))
