"""Prior means: functions of one point. `GP(mean=...)` also takes a plain number or function."""

import abc
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxgp.functions import Function
from jaxgp.kernels.base import per_column
from jaxgp.parameters import Parameterized, hyperparameter


class Mean(Parameterized):
    """A prior mean."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Array:
        """The mean at one point."""


class Constant(Mean):
    """m(x) = value."""

    value: Array = hyperparameter("level")

    def __call__(self, x: Array) -> Array:
        return self.value


class Linear(Mean):
    """m(x) = intercept + slope · (x - center).

    `center` is never tuned. Left unset, a fit puts it in the middle of the data, which keeps the
    intercept meaningful on inputs such as dates.
    """

    slope: Array = hyperparameter("slope", per_column=True)
    intercept: Array = hyperparameter("level")
    center: Array = hyperparameter("anchor", per_column=True)

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(x)
        offset = x - per_column(self.center, x, "center")
        return self.intercept + jnp.sum(per_column(self.slope, x, "slope") * offset)


def from_function(function: Callable[..., Any], /, **hyperparameters: Any) -> Function:
    """A mean from `function(x, **hyperparameters)`, where x has shape `(d,)`.

    >>> trend = jaxgp.means.from_function(lambda x, rate: jnp.exp(rate * x[0]), rate=0.1)
    >>> jaxgp.GP(kernels.RBF(), mean=trend).mean
    <lambda>, rate=0.1
    """
    return Function(function, hyperparameters)
