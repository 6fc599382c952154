"""Likelihoods made from users' functions."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.functions import Function
from jaxgp.likelihoods.base import Likelihood
from jaxgp.marks import fixed
from jaxgp.modules import evolve
from jaxgp.parameters import Point
from jaxgp.precision import usual_dtype


class FromFunction(Likelihood):
    """A user's log density.

    Attributes:
        function: It, with its hyperparameters and its per-row arguments.
        rows: The names of those that are per-row arguments.
    """

    function: Function
    rows: tuple[str, ...] = eqx.field(static=True, default=())

    def arguments(self) -> dict[str, Any]:
        return {name: self.function.parameters[name] for name in self.rows}

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        parameters = self.function.parameters | arguments
        return evolve(self, function=evolve(self.function, parameters=parameters))

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return self.function(y, f)

    def latent(self, y: Array) -> Array:
        """The peak of the density, on a grid that spans every scale."""
        grid = jnp.append(y, jnp.sinh(jnp.linspace(-12, 12, 97, dtype=y.dtype)))
        logs = jax.vmap(self.function, (None, 0))(y, grid)
        # A density that only levels off, as a label's does, peaks where it is nearly level.
        scores = jnp.where(jnp.isnan(logs), -jnp.inf, logs)
        near = scores >= scores.max() - 0.1
        return grid[jnp.argmin(jnp.where(near, jnp.abs(grid - y), jnp.inf))]

    def traced(self, point: Point) -> Self:
        number = Point((), point.dtype)
        one = self.with_arguments(dict.fromkeys(self.rows, np.zeros((), point.dtype)))
        return evolve(self, function=one.function.traced(number, number)).with_arguments(
            self.arguments()
        )

    def __repr__(self) -> str:
        return f"from_function({self.function!r})"


def _per_row(function: Function) -> tuple[str, ...]:
    """The names of the arrays whose shape the density takes on."""
    shapes = {name: value.shape for name, value in function.parameters.items() if value.ndim}
    if not shapes:
        return ()
    number = Point((), usual_dtype())
    found = jax.eval_shape(function, number, number).shape
    return tuple(name for name, shape in shapes.items() if shape == found)


def from_function(log_density: Callable[..., Any], /, **hyperparameters: Any) -> Likelihood:
    """A likelihood from `log_density(y, f, **hyperparameters)`, where y and f are numbers.

    Hyperparameters behave as in `kernels.from_function`. An array that would make the density an
    array is a per-row argument, such as a number of trials: each row sees its own entry.

    >>> def exponential(y, f):
    ...     return -f - y * jnp.exp(-f)
    >>> jaxgp.GP(kernels.RBF(), likelihood=jaxgp.likelihoods.from_function(exponential)).likelihood
    from_function(exponential)
    """
    function = Function(log_density, hyperparameters, positive=True)
    rows = _per_row(function)
    held = {name: fixed(function.parameters[name]) for name in rows}
    return FromFunction(Function(log_density, hyperparameters | held, positive=True), rows)
