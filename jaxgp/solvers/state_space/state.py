"""The posterior of a series, in which each prediction is a pass of the smoother."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import jax.random
from jax import Array

from jaxgp.linalg.primitives import matmul, paired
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
    variances,
)
from jaxgp.solvers.state_space.loadings import Reflected
from jaxgp.solvers.state_space.series import (
    as_column,
    probe_of,
    restored,
    series_of,
    varying_rows,
)
from jaxgp.solvers.state_space.smoother import Smoothed, smooth, smoothed_moments


def smoothed(
    solver: Any,
    problem: Problem,
    residual: Array,
    X: Array | None = None,
    term: int | None = None,
) -> Smoothed:
    """The smoother's results at X, or else at the data, in the caller's order."""
    dynamics = solver.dynamics(problem.kernel, problem.X)
    series, order, units = series_of(dynamics, evolve(problem, residual=residual), X)
    mean, variance, filtered, weights, precision = smooth(
        dynamics, series, probe_of(dynamics, term, series)
    )
    found = (
        mean * as_column(units),
        variance * units**2,
        filtered * units**2,
        weights / as_column(units),
        precision / units**2,
    )
    start = 0 if X is None else len(residual)
    return Smoothed(*(restored(values, order)[start:] for values in found))


class StateSpaceState(State):
    """Each prediction is a fresh pass of the smoother, so this keeps only what it is about."""

    residual: Array
    solver: Any

    def mean(self, problem: Problem, X: Array) -> Array:
        return smoothed(self.solver, problem, self.residual, X).mean

    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]:
        weights = smoothed(self.solver, problem, problem.residual).weights
        return {"residual": problem.residual}, problem.masked(weights.T).T

    def _projected(self, problem: Problem, query: Query) -> Moments:
        """The answer to any query, in a pass for each of its points."""

        def moments(cross: Array, prior: Array) -> Moments:
            weights = smoothed(self.solver, problem, jnp.hstack([cross.T, self.residual])).weights
            solved, weights = jnp.split(weights, [len(cross)], axis=1)
            variance = prior - paired(cross, solved.T, prior.ndim)
            return matmul(cross, weights), at_least(variance, least_variance(variances(prior)))

        return query.project(
            problem, partial(problem.cross, term=query.term), moments, len(problem.X)
        )

    def _joint(self, problem: Problem, X: Array, term: int | None) -> Moments:
        """The mean and the covariance. What the data explains is the mean given k(·, X) as data.

        The smoother finds that without forming K⁻¹k, which is huge if the noise is small.
        """
        columns = jnp.hstack([problem.cross(X, term).T, self.residual])
        means = smoothed(self.solver, problem, columns, X, term).mean
        explained, mean = jnp.split(means, [len(X)], axis=1)
        prior = problem.term(term).square(X)
        covariance = prior - (explained + explained.T) / 2
        return mean, at_least(covariance, least_variance(variances(prior)))

    def predict(self, problem: Problem, query: Query) -> Moments:
        X, full_cov, term, column, weights = query
        dynamics, rows = self.solver.dynamics(problem.kernel, X), len(problem.X)
        lacks_probe = term is not None and isinstance(dynamics, Reflected)
        if column is not None or weights is not None or lacks_probe:
            return self._projected(problem, query)
        if full_cov:
            return self._joint(problem, X, term)
        series, order, units = series_of(dynamics, evolve(problem, residual=self.residual), X)
        found = smoothed_moments(dynamics, series, probe_of(dynamics, term, series), order >= rows)
        found = found[0] * as_column(units), found[1] * units**2
        mean, variance = (restored(values, order)[rows:] for values in found)
        # These are no differences from the prior, but the means of undamped waves need this much.
        X = varying_rows(problem.kernel, X)
        floor = least_variance(problem.term(term).diagonal(X)) / 4
        return mean, jnp.maximum(variance + problem.term(term).white(X), floor)

    def leave_one_out(self, problem: Problem) -> Moments:
        found = smoothed(self.solver, problem, self.residual)
        return left_out(self.residual, found.weights, problem.masked(found.precision, 1))

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        misfit = paths.random_misfit(problem, self.jitter, key, num)
        return PathwiseUpdate(evolve(self, residual=misfit), key)

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """Exact prior draws at the data and X together, moved onto the data by the smoother."""
        everywhere, columns = jnp.concatenate([problem.X, X]), num * self.residual.shape[1]
        prior = self.solver.sample_prior(
            problem.kernel, jax.random.fold_in(key, 0), everywhere, columns
        )
        at_data, at_points = jnp.split(prior.T, [len(problem.X)])
        misfit = paths.misfit(problem, paths.perturbed(at_data, problem.noise, key))
        return paths.by_draw(at_points + smoothed(self.solver, problem, misfit, X).mean, num)
