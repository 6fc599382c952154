"""The seam between models and solvers: the questions that a Gaussian process answers."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgp.parameters import Parameterized, map_slots
from jaxgp.solvers.limits import MOST_ROUNDING
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import State


class Cost(NamedTuple):
    """How a solver's work grows, from which a fit plans its stages.

    Attributes:
        order: The power of n in its time.
        is_approximate: Whether its evidence is a bound or an estimate.
        rank: How many basis functions it is limited to, if it is.
        iterates: Whether each prediction is a solve of its own, which may fail.
        advice: What to do if it needs more memory than there is.
        overhead: About how many flops each row takes in a gradient, besides that growth.
        stand_in: A quicker solver for the same rows, with which a fit starts.
    """

    order: int = 1
    is_approximate: bool = False
    rank: int | None = None
    iterates: bool = False
    advice: str = "Use fewer rows, or another solver."
    overhead: int = 20_000
    stand_in: "Solver | None" = None


class Resolution(NamedTuple):
    """The least that a solver can tell from nothing, which is where a fit stops.

    Attributes:
        noise: A noise variance, as a share of the prior variance.
        gain: A gain in the evidence, in nats.
    """

    noise: Array
    gain: Array


class Solver(Parameterized):
    """A way to compute Gaussian regression. A subclass need only define `condition`.

    `solvers.protocols` has the methods that a solver may add.
    """

    def prepare(self, problem: Problem) -> "Solver":
        """The solver with what it takes from the data, such as inducing points.

        It runs as a program is traced, before the other methods, and refuses a problem that it
        cannot solve. A fit keeps the result, so what is already there must be left alone.
        """
        return self

    @abc.abstractmethod
    def condition(self, problem: Problem) -> State:
        """Does the work that all predictions share."""

    def evidence(self, problem: Problem) -> Array:
        """The log marginal likelihood, summed over the outputs."""
        return self.condition(problem).evidence

    @property
    def cost(self) -> Cost:
        """How its work grows."""
        return Cost()

    def resolution(self, rows: Array) -> Resolution:
        """What it can resolve on this many rows, given in the dtype of the computation."""
        return Resolution(2.5 / MOST_ROUNDING * rows * jnp.finfo(rows.dtype).eps, 1e-6 * rows)

    def failure(self) -> str:
        """Why a result came out as NaN."""
        return (
            "The covariance matrix is not positive definite, even with jitter. Check that the "
            "kernel is a valid covariance function, that it, the mean and the noise are finite at "
            "every row, and that the noise is not negative."
        )


def map_points(function: Callable[[Array], Array], solver: Solver) -> Solver:
    """The solver with a function applied to any points of the input space that it holds."""
    return map_slots(lambda s: function(s.value) if s.mark.role == "points" else s.value, solver)
