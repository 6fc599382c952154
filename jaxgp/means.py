"""Prior means: functions of one point. `GP(mean=...)` also takes a plain number or function."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxgp.data.scales import Scales
from jaxgp.data.schema import Column
from jaxgp.data.selection import as_chosen, has_names, positions, resolved
from jaxgp.functions import Function
from jaxgp.kernels.base import per_column
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized


class Mean(Parameterized):
    """A prior mean."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Array:
        """The mean at one point."""


class Constant(Mean):
    """m(x) = value.

    >>> float(jaxgp.means.Constant(3.0)(np.zeros(2)))
    3.0
    """

    value: Array = hyperparameter("level")

    def __call__(self, x: Array) -> Array:
        return self.value


class Linear(Mean):
    """m(x) = intercept + slope · (x - center).

    `center` is never tuned. Left unset, a fit puts it in the middle of the data, which keeps the
    intercept meaningful on inputs such as dates. `columns` gives the positions or the names of the
    columns that the trend is in. By default it is in all that are not categories.

    >>> float(jaxgp.means.Linear(slope=2, intercept=1)(np.array([3.0])))
    7.0
    """

    slope: Array = hyperparameter("slope", per_column=True)
    intercept: Array = hyperparameter("level")
    center: Array = hyperparameter("anchor", per_column=True)
    columns: Any = eqx.field(
        static=True,
        default=None,
        kw_only=True,
        converter=lambda c: c if c is None else as_chosen(c),
    )
    found: tuple[int, ...] | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    @property
    def needs_columns(self) -> bool:
        return has_names(self.columns)

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        numbers = tuple(i for i, column in enumerate(columns) if not column.levels)
        found = resolved(self.columns, columns, self.found) if self.columns else numbers
        if not found or not set(positions(found, len(columns), "The mean")) <= set(numbers):
            raise ValueError(
                "A category has no slope. For a mean at each level, add "
                "kernels.Categorical(rank=0) to the kernel."
            )
        return evolve(self, found=found if self.columns or len(found) < len(columns) else None)

    def positions(self, width: int) -> list[int]:
        """The chosen columns, among `width`."""
        return positions(self.found or self.columns or range(width), width, "The mean")

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return super().starting_values(
            scales._replace(X=scales.X[:, self.positions(scales.X.shape[1])])
        )

    def __call__(self, x: Array) -> Array:
        x = jnp.atleast_1d(x)
        x = x if (self.found or self.columns) is None else x[np.array(self.positions(len(x)))]
        offset = x - per_column(self.center, x, "center")
        return self.intercept + jnp.sum(per_column(self.slope, x, "slope") * offset)


def from_function(function: Callable[..., Any], /, **hyperparameters: Any) -> Function:
    """A mean from `function(x, **hyperparameters)`, where x has shape `(d,)`.

    >>> trend = jaxgp.means.from_function(lambda x, rate: jnp.exp(rate * x[0]), rate=0.1)
    >>> jaxgp.GP(kernels.RBF(), mean=trend).mean
    <lambda>, rate=0.1
    """
    return Function(function, hyperparameters)
