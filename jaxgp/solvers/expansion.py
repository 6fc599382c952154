"""The posterior of any solver that can solve with A = K + diag(noise)."""

import abc
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.primitives import inner, paired, row_sums
from jaxgp.linalg.streaming import map_rows
from jaxgp.modules import evolve
from jaxgp.solvers import paths
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    Moments,
    PathwiseUpdate,
    Query,
    State,
    at_least,
    least_variance,
    left_out,
    sum_rounding,
    variances,
)


class KernelExpansion(State):
    """A posterior whose mean is Σᵢ wᵢ k(·, xᵢ). A subclass need only define `solve`.

    Attributes:
        weights: A⁻¹ residual, of shape `(n, p)`.
    """

    weights: Array

    @abc.abstractmethod
    def solve(self, problem: Problem, B: Array) -> Array:
        """A⁻¹b for each row b of B."""

    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]:
        """See `protocols.solved`."""
        weights = problem.masked(self.solve(problem, problem.residual.T)).T
        return {"weights": weights}, weights

    def remaining(self, problem: Problem, cross: Array, prior: Array) -> Array:
        """What the data leaves of the prior variances, or covariance, given `Problem.cross`."""
        return prior - paired(cross, self.solve(problem, cross), prior.ndim)

    def rounding(self, problem: Problem, prior: Array, variance: Array) -> Array:
        """The least variance that can be claimed at each point, given its prior and found ones."""
        # No term k(x, xᵢ) wᵢ of a mean is larger than √(k(x, x) k(xᵢ, xᵢ)) wᵢ.
        sizes = problem.kernel.diagonal(problem.X) * jnp.max(self.weights**2, axis=1)
        return least_variance(prior) + sum_rounding(prior * row_sums(sizes[None]))

    def predict(self, problem: Problem, query: Query) -> Moments:
        def moments(cross: Array, prior: Array) -> Moments:
            spread = self.remaining(problem, cross, prior)
            floor = self.rounding(problem, variances(prior), variances(spread))
            return inner(cross, self.weights.T), at_least(spread, floor)

        basis = partial(problem.cross, term=query.term)
        return query.project(problem, basis, moments, len(problem.X))

    def mean(self, problem: Problem, X: Array) -> Array:
        return map_rows(lambda X: inner(problem.cross(X), self.weights.T), X, len(problem.X))

    def leave_one_out(self, problem: Problem) -> Moments:
        index, dtype = jnp.arange(len(problem.X)), problem.X.dtype

        def precision(rows: Array) -> Array:
            units = problem.masked((rows[:, None] == index).astype(dtype))
            return -self.remaining(problem, units, jnp.zeros(len(rows), dtype))

        diagonal = map_rows(precision, index, len(index), least=512)
        return left_out(problem.residual, self.weights, problem.masked(diagonal, 1))

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        misfit = paths.random_misfit(problem, self.jitter, key, num)
        return PathwiseUpdate(evolve(self, weights=self.solve(problem, misfit.T).T), key)
