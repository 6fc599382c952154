"""Noise that varies with the input. Pass one as `GP(kernel, noise_variance=...)`."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.scales import Scales
from jaxgp.data.schema import Column
from jaxgp.data.selection import as_chosen, resolved
from jaxgp.functions import Function
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized


class Interpolated(Parameterized):
    """A variance whose logarithm runs straight between even knots along one column.

    Past the end knots it is constant. `center` and `span` are never tuned; left unset, a fit
    spreads the knots over the data.

    Attributes:
        knots: How many.
        column: The position or the name of the column. The data turns a name into its position.
        variance: The variance at each knot.
        center: The middle of the knots.
        span: The distance from the first to the last.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=jaxgp.noise.Interpolated(5))
    """

    knots: int = eqx.field(static=True, default=6)
    column: Any = eqx.field(static=True, default=0)
    variance: Array = hyperparameter("noise")
    center: Array = hyperparameter("anchor")
    span: Array = hyperparameter("span")

    def __check_init__(self) -> None:
        if not isinstance(self.knots, int | np.integer) or self.knots < 2:
            raise ValueError(f"knots must be a whole number, at least 2, but is {self.knots!r}.")

    @property
    def needs_columns(self) -> bool:
        return isinstance(self.column, str)

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        return evolve(self, column=resolved(as_chosen(self.column), columns, None)[0])

    def __call__(self, x: Array) -> Array:
        """The variance at one point."""
        if not -len(x) <= self.column < len(x) or self.variance.shape not in ((), (self.knots,)):
            raise ValueError(
                f"{self!r} needs a column among the {len(x)} of X, and one variance or one a knot."
            )
        place = ((x[self.column] - self.center) / self.span + 0.5).clip(0, 1) * (self.knots - 1)
        shares = jnp.maximum(1 - jnp.abs(place - jnp.arange(self.knots)), 0)
        return jnp.exp(jnp.sum(shares * jnp.log(self.variance)))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        x = scales.X[:, self.column]
        low, high = x.min(), x.max()  # Masked rows repeat an observed one.
        variance = scales.typical("noise").value * scales.shares.mean()
        return {
            "variance": jnp.full(self.knots, variance),
            "center": (low + high) / 2,
            "span": jnp.where(high > low, high - low, 1),
        }

    def default_prior(self, name: str) -> Array | float:
        """Neighbours' log variances differ by N(0, 2²), or a knot with few rows could collapse."""
        is_varied = name.endswith("variance") and self.variance.ndim
        return -jnp.sum(jnp.diff(jnp.log(self.variance)) ** 2) / 8 if is_varied else 0.0


def from_function(function: Callable[..., Any], /, **hyperparameters: Any) -> Function:
    """A noise variance from `function(x, **hyperparameters)`, where x has shape `(d,)`.

    Hyperparameters behave as in `kernels.from_function`.

    >>> noise = jaxgp.noise.from_function(lambda x, rate: rate * x[0] ** 2, rate=0.5)
    >>> float(noise(np.array([2.0])))
    2.0
    """
    return Function(function, hyperparameters, positive=True)
