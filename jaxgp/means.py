"""Prior means: functions of one point. `GP(mean=...)` also takes a plain number or function."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxgp.data.scales import Scales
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


def _as_columns(columns: Any) -> tuple[int, ...] | None:
    if columns is None:
        return None
    chosen = np.ravel(columns)
    if not chosen.size or chosen.dtype.kind not in "iu":
        raise TypeError(f"columns must be positions, such as 0 or [0, 2], but is {columns!r}.")
    return tuple(chosen.tolist())


class Linear(Mean):
    """m(x) = intercept + slope · (x - center).

    `center` is never tuned. Left unset, a fit puts it in the middle of the data, which keeps the
    intercept meaningful on inputs such as dates. `columns` gives the positions of the columns of X
    that the trend is in, if not all.
    """

    slope: Array = hyperparameter("slope", per_column=True)
    intercept: Array = hyperparameter("level")
    center: Array = hyperparameter("anchor", per_column=True)
    columns: tuple[int, ...] | None = eqx.field(
        static=True, default=None, kw_only=True, converter=_as_columns
    )

    def positions(self, width: int) -> list[int]:
        """The chosen columns, among `width`."""
        if self.columns and not all(-width <= column < width for column in self.columns):
            raise ValueError(f"The mean asks for the columns {self.columns}, but X has {width}.")
        return [column % width for column in self.columns or range(width)]

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return super().starting_values(
            scales._replace(X=scales.X[:, self.positions(scales.X.shape[1])])
        )

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(x)
        x = x if self.columns is None else x[np.array(self.positions(len(x)))]
        offset = x - per_column(self.center, x, "center")
        return self.intercept + jnp.sum(per_column(self.slope, x, "slope") * offset)


def from_function(function: Callable[..., Any], /, **hyperparameters: Any) -> Function:
    """A mean from `function(x, **hyperparameters)`, where x has shape `(d,)`.

    >>> trend = jaxgp.means.from_function(lambda x, rate: jnp.exp(rate * x[0]), rate=0.1)
    >>> jaxgp.GP(kernels.RBF(), mean=trend).mean
    <lambda>, rate=0.1
    """
    return Function(function, hyperparameters)
