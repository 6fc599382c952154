"""What a solver keeps of a conditioned problem, and the predictions that all solvers share."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxgp.kernels.derivatives import along, slope_variance
from jaxgp.linalg.gaussian import draw
from jaxgp.linalg.primitives import inner, paired, row_sums
from jaxgp.linalg.streaming import map_rows
from jaxgp.modules import Module, evolve
from jaxgp.solvers import paths
from jaxgp.solvers.problem import Problem

Moments = tuple[Array, Array]


def left_out(residual: Array, weights: Array, precision: Array) -> Moments:
    """Each residual's mean and variance given the others, from A⁻¹ residual and A⁻¹'s diagonal."""
    return residual - weights / precision[:, None], 1 / precision


def least_variance(prior: Array) -> Array:
    """The rounding error of a variance that is a difference from this prior one."""
    return 4 * jnp.finfo(prior.dtype).eps * prior


def sum_rounding(squares: Array) -> Array:
    """The variance that covers the rounding error of a sum, from the sum of its terms' squares."""
    return (12 * jnp.finfo(squares.dtype).eps) ** 2 * squares


class State(Module):
    """A conditioned problem. Each method takes that problem again.

    Attributes:
        evidence: The log marginal likelihood; NaN if conditioning failed.
        jitter: What had to be added to a diagonal.
    """

    evidence: Array
    jitter: Array

    @abc.abstractmethod
    def mean(self, problem: Problem, X: Array) -> Array:
        """The posterior mean, of shape `(m, p)`."""

    @abc.abstractmethod
    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> Moments:
        """The mean with the variances `(m,)` or the covariance `(m, m)`, of one term or of all."""

    @abc.abstractmethod
    def slope(self, problem: Problem, X: Array, column: Array) -> Moments:
        """The mean and variances of the derivative along one column."""

    @abc.abstractmethod
    def leave_one_out(self, problem: Problem) -> Moments:
        """The mean `(n, p)` and variance `(n,)` of each residual given all the others."""

    def cavity(self, problem: Problem) -> Moments:
        """`leave_one_out` for the latent values. It stays accurate however large a noise is."""
        mean, variance = self.predict(problem, problem.X)
        white = problem.kernel.white(problem.X)
        gain = (variance - white) / (problem.noise + 2 * white - variance)
        return mean - gain[:, None] * (problem.residual - mean), variance + gain * (
            variance - white
        )

    @abc.abstractmethod
    def drawn(self, problem: Problem, key: Array, num: int) -> "State":
        """The state whose means carry `num` prior paths onto the data."""

    def paths(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """The paths of a `drawn` state at X, of shape `(num, m, p)`."""
        update = self.mean(problem, X)
        return paths.by_draw(paths.prior(problem.kernel, key, X, update.shape[1]) + update, num)

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """Joint draws, of shape `(num, m, p)`."""
        mean, covariance = self.predict(problem, X, full_cov=True)
        draws = draw(key, covariance, problem.kernel.diagonal(X), num * mean.shape[1])
        return mean + paths.by_draw(draws.T, num)

    def extended(self, problem: Problem, start: Array, count: int) -> "State | None":
        """The state with `count` more rows from `start`, if that is quicker than starting anew."""
        return None

    def weight_posterior(self, problem: Problem) -> Moments:
        """The mean `(h, p)` and covariance `(h, h)` of the weights of the kernel's features."""
        raise TypeError("Only a posterior with solver=solvers.WeightSpace() has weights.")

    def diagnostics(self) -> dict[str, Array]:
        """What says how good an approximation is."""
        return {}


class Projection(State):
    """A state that sees test points through their covariances with the data, or other features."""

    def basis(self, problem: Problem, X: Array, term: int | None = None) -> Array:
        """Those covariances, with a row for each point."""
        values = problem.term(term).cross(X, problem.X)
        return values if problem.mask is None else values * problem.mask

    def width(self, problem: Problem) -> int:
        """How many columns the basis has."""
        return len(problem.X)

    @abc.abstractmethod
    def moments(self, problem: Problem, basis: Array, prior: Array) -> Moments:
        """The mean, and what the data leaves of the prior variances `(m,)` or covariance."""

    def rounding(self, problem: Problem, basis: Array, prior: Array, variance: Array) -> Array:
        """The least variance that can be claimed at each point, given its prior and found ones."""
        return least_variance(prior)

    def ready_for(self, points: int) -> Self:
        """This state, with any work done that only pays for that many points."""
        return self

    def _clamped(self, problem: Problem, describe: Callable, X: Array, full_cov: bool) -> Moments:
        state = self.ready_for(len(X))

        def moments(rows: Array) -> Moments:
            basis, prior = describe(rows)
            mean, spread = state.moments(problem, basis, prior)
            floor = self.rounding(
                problem, basis, *(jnp.diagonal(a) if full_cov else a for a in (prior, spread))
            )
            is_variance = jnp.eye(len(rows), dtype=bool) if full_cov else True
            return mean, jnp.where(is_variance & (spread < floor), floor, spread)

        # Chunks are tall enough for the triangular solves to run at full speed.
        width = self.width(problem)
        return moments(X) if full_cov else map_rows(moments, X, width, min(512, 2**24 // width + 1))

    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> Moments:
        prior = problem.term(term).square if full_cov else problem.term(term).diagonal
        return self._clamped(
            problem, lambda rows: (self.basis(problem, rows, term), prior(rows)), X, full_cov
        )

    def slope(self, problem: Problem, X: Array, column: Array) -> Moments:
        def describe(rows: Array) -> Moments:
            basis = along(lambda rows: self.basis(problem, rows), column)(rows)
            return basis, slope_variance(problem.kernel, rows, column)

        return self._clamped(problem, describe, X, False)


class Expansion(Projection):
    """A posterior whose mean is a weighted sum of the basis functions.

    Attributes:
        weights: One row for each basis function, and one column for each output.
    """

    weights: Array

    def width(self, problem: Problem) -> int:
        return len(self.weights)

    @abc.abstractmethod
    def remaining(self, problem: Problem, basis: Array, prior: Array) -> Array:
        """What the data leaves of the prior variances, or covariance."""

    def moments(self, problem: Problem, basis: Array, prior: Array) -> Moments:
        return inner(basis, self.weights.T), self.remaining(problem, basis, prior)

    def mean(self, problem: Problem, X: Array) -> Array:
        return map_rows(
            lambda rows: inner(self.basis(problem, rows), self.weights.T), X, len(self.weights)
        )


class Dual(Expansion):
    """An expansion in k(·, xᵢ), whose weights are A⁻¹ residual for A = K + diag(noise)."""

    @abc.abstractmethod
    def solve(self, problem: Problem, B: Array) -> Array:
        """A⁻¹b for each row b of B."""

    def remaining(self, problem: Problem, basis: Array, prior: Array) -> Array:
        return prior - paired(basis, self.solve(problem, basis), prior.ndim)

    def rounding(self, problem: Problem, basis: Array, prior: Array, variance: Array) -> Array:
        # No term k(x, xᵢ) wᵢ of a mean is larger than √(k(x, x) k(xᵢ, xᵢ)) wᵢ.
        sizes = problem.kernel.diagonal(problem.X) * jnp.max(self.weights**2, axis=1)
        return least_variance(prior) + sum_rounding(prior * row_sums(sizes[None]))

    def drawn(self, problem: Problem, key: Array, num: int) -> State:
        misfit = paths.random_misfit(problem, self.jitter, key, num)
        return evolve(self, weights=self.solve(problem, misfit.T).T)

    def leave_one_out(self, problem: Problem) -> Moments:
        index, dtype = jnp.arange(len(problem.X)), problem.X.dtype
        state = self.ready_for(len(index))

        def precision(rows: Array) -> Array:
            units = problem.masked((rows[:, None] == index).astype(dtype))
            return -state.remaining(problem, units, jnp.zeros(len(rows), dtype))

        diagonal = map_rows(precision, index, len(index), least=512)
        return left_out(problem.residual, self.weights, problem.masked(diagonal, 1))


class Relay(State):
    """A state that puts each question to an inner one, about a problem of its own making."""

    inner: State

    @abc.abstractmethod
    def ask(self, problem: Problem, question: Callable, X: Array, key: Array | None = None) -> Any:
        """`question(state, problem, X, key)`, with the inner state and its form of the rest."""

    def gather(self, answer: Array, *leading: int) -> Array:
        """An array from `ask`, with these leading axes and then the outputs."""
        return answer

    def _moments(self, problem: Problem, question: Callable, X: Array, axes: int = 1) -> Moments:
        mean, spread = self.ask(problem, question, X)
        return self.gather(mean, len(X)), self.gather(spread, *[len(X)] * axes)

    def mean(self, problem: Problem, X: Array) -> Array:
        return self.gather(self.ask(problem, lambda s, q, X, _: s.mean(q, X), X), len(X))

    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> Moments:
        return self._moments(
            problem,
            lambda s, q, X, _: s.predict(q, X, full_cov=full_cov, term=term),
            X,
            1 + full_cov,
        )

    def slope(self, problem: Problem, X: Array, column: Array) -> Moments:
        return self._moments(problem, lambda s, q, X, _: s.slope(q, X, column), X)

    def leave_one_out(self, problem: Problem) -> Moments:
        return self._moments(problem, lambda s, q, *_: s.leave_one_out(q), problem.X)

    def cavity(self, problem: Problem) -> Moments:
        return self._moments(problem, lambda s, q, *_: s.cavity(q), problem.X)

    def drawn(self, problem: Problem, key: Array, num: int) -> State:
        inner = self.ask(problem, lambda s, q, _, key: s.drawn(q, key, num), problem.X, key)
        return evolve(self, inner=inner)

    def paths(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        values = self.ask(problem, lambda s, q, X, key: s.paths(q, key, X, num), X, key)
        return self.gather(values, num, len(X))

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        values = self.ask(problem, lambda s, q, X, key: s.sample(q, key, X, num), X, key)
        return self.gather(values, num, len(X))

    def weight_posterior(self, problem: Problem) -> Moments:
        return self.ask(problem, lambda s, q, *_: s.weight_posterior(q), problem.X)

    def diagnostics(self) -> dict[str, Array]:
        return self.inner.diagnostics()
