"""Likelihoods made from users' functions."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.functions import Function
from jaxgp.likelihoods.base import Likelihood
from jaxgp.modules import evolve
from jaxgp.parameters import Point


class FromFunction(Likelihood):
    """A user's log density."""

    function: Function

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
        return evolve(self, function=self.function.traced(number, number))

    def __repr__(self) -> str:
        return f"from_function({self.function!r})"


def from_function(log_density: Callable[..., Any], /, **hyperparameters: Any) -> Likelihood:
    """A likelihood from `log_density(y, f, **hyperparameters)`, where y and f are numbers.

    Hyperparameters behave as in `kernels.from_function`.

    >>> def exponential(y, f):
    ...     return -f - y * jnp.exp(-f)
    >>> jaxgp.GP(kernels.RBF(), likelihood=jaxgp.likelihoods.from_function(exponential)).likelihood
    from_function(exponential)
    """
    return FromFunction(Function(log_density, hyperparameters, positive=True))
