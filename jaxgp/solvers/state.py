"""What a solver keeps of a conditioned problem, and what it is asked."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels import Kernel
from jaxgp.kernels.derivatives import along, derivative_variance
from jaxgp.linalg.cholesky import draw
from jaxgp.linalg.primitives import matmul
from jaxgp.linalg.products import product
from jaxgp.linalg.streaming import accumulate, by_chunk_size, chunks, map_rows
from jaxgp.modules import Module
from jaxgp.solvers import paths
from jaxgp.solvers.problem import Covariance, Problem

Moments = tuple[Array, Array]


class Query(NamedTuple):
    """What is to be predicted.

    Attributes:
        X: The points, of shape `(m, d)`.
        full_cov: Whether the covariance `(m, m)` is wanted, in place of the variances `(m,)`.
        term: The position of one term of the kernel's sum, or None for the whole function.
        column: The column along which to differentiate, or None for the function's values.
        weights: Of shape `(g, s)`, if what is wanted is g weighted sums, each of s points in turn.
    """

    X: Array
    full_cov: bool = False
    term: int | None = None
    column: Array | None = None
    weights: Array | None = None

    def sets(self) -> tuple[Array, Array]:
        """The points of each weighted sum, of shape `(g, s, d)`, and their weights."""
        assert self.weights is not None
        return self.X.reshape(*self.weights.shape, -1), self.weights

    def _summed(self, kernel: Kernel, basis: Callable, moments: Callable, width: int) -> Moments:
        points, weights = self.sets()

        def of_set(index: Array) -> tuple[Array, Array]:
            X, w = points[index], weights[index]

            def run(size: int) -> Array:
                def add(total: Array, item: tuple, _: None) -> Array:
                    return total + matmul(item[1], basis(item[0]))

                items = chunks(X, size), chunks(w, size, "constant")
                return accumulate(add, jax.eval_shape(lambda: basis(X[:1])[0]), items, None, None)

            moved = product(Covariance(kernel, X, 0 * w, None), w[None], None)[0]
            return by_chunk_size(run, len(X), width, 8, 1), jnp.sum(w * moved)

        least = min(512, 2**24 // width + 1)
        return map_rows(
            lambda i: moments(*lax.map(of_set, i)), jnp.arange(len(points)), width, least
        )

    def project(self, problem: Problem, basis: Callable, moments: Callable, width: int) -> Moments:
        """The answer of a posterior that sees points through basis functions, a chunk at a time.

        Args:
            problem: What was conditioned.
            basis: From some points to the functions' values, with a row for each point.
            moments: From those and the prior variances, or covariance, to the posterior's.
            width: How many functions there are.
        """
        kernel = problem.term(self.term)
        if self.weights is not None:
            return self._summed(kernel, basis, moments, width)

        def of_rows(X: Array) -> Moments:
            if self.column is not None:
                prior = derivative_variance(kernel, X, self.column)
                return moments(along(basis, self.column)(X), prior)
            return moments(basis(X), kernel.square(X) if self.full_cov else kernel.diagonal(X))

        # Chunks are tall enough for the triangular solves to run at full speed.
        least = min(512, 2**24 // width + 1)
        return of_rows(self.X) if self.full_cov else map_rows(of_rows, self.X, width, least)


class State(Module):
    """A conditioned problem. Each method takes that problem again.

    Attributes:
        evidence: The log marginal likelihood; NaN if conditioning failed.
        jitter: What had to be added to a diagonal.
        diagnostics: What says how good an approximation is.
    """

    evidence: Array
    jitter: Array = eqx.field(default=0.0, kw_only=True)
    diagnostics: dict[str, Array] = eqx.field(default_factory=dict, kw_only=True)

    @abc.abstractmethod
    def predict(self, problem: Problem, query: Query) -> Moments:
        """The posterior mean `(m, p)`, with the variances or the covariance."""

    def mean(self, problem: Problem, X: Array) -> Array:
        """The posterior mean alone."""
        return self.predict(problem, Query(X))[0]

    @abc.abstractmethod
    def leave_one_out(self, problem: Problem) -> Moments:
        """The mean `(n, p)` and variance `(n,)` of each residual given all the others."""

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """Joint draws, of shape `(num, m, p)`."""
        mean, covariance = self.predict(problem, Query(X, full_cov=True))
        draws = draw(key, covariance, problem.kernel.diagonal(X), num * mean.shape[1])
        return mean + paths.by_draw(draws.T, num)

    @abc.abstractmethod
    def sample_paths(self, problem: Problem, key: Array, num: int) -> "PathwiseUpdate":
        """`num` draws that can be evaluated anywhere."""


class PathwiseUpdate(Module):
    """Posterior sample paths: prior paths, and the means that carry them onto the data.

    Attributes:
        update: A state with a column of means for each path of each output.
        key: That of the prior paths, or None if the means are the whole paths.
    """

    update: State
    key: Array | None

    def __call__(self, problem: Problem, X: Array) -> Array:
        """The paths at X, of shape `(num, m, p)`."""
        values = self.update.mean(problem, X)
        if self.key is not None:
            values = paths.prior(problem.kernel, self.key, X, values.shape[1]) + values
        return paths.by_draw(values, values.shape[1] // problem.residual.shape[1])


def left_out(residual: Array, weights: Array, precision: Array) -> Moments:
    """Each residual's mean and variance given the others, from A⁻¹ residual and A⁻¹'s diagonal."""
    return residual - weights / precision[:, None], 1 / precision


def with_own_share(problem: Problem, mean: Array, variance: Array, own: Array) -> Moments:
    """Moments at the rows, from those at new points in the same places.

    `own` is the part of each prior variance that no other point shares, so only its row informs it.
    """
    kept = problem.noise / (problem.noise + own)
    learned = (own / (problem.noise + own))[:, None] * (problem.residual - mean)
    return mean + learned, kept * own + kept**2 * (variance - own)


def least_variance(prior: Array) -> Array:
    """The rounding error of a variance that is a difference from this prior one."""
    return 4 * jnp.finfo(prior.dtype).eps * prior


def sum_rounding(squares: Array) -> Array:
    """The variance that covers the rounding error of a sum, from the sum of its terms' squares."""
    return (12 * jnp.finfo(squares.dtype).eps) ** 2 * squares


def variances(spread: Array) -> Array:
    """The variances, from themselves or from a covariance matrix."""
    return jnp.diagonal(spread) if spread.ndim == 2 else spread


def at_least(spread: Array, floor: Array) -> Array:
    """Variances, or a covariance matrix, with no variance below its floor."""
    is_variance = jnp.eye(len(spread), dtype=bool) if spread.ndim == 2 else True
    return jnp.where(is_variance & (spread < floor), floor, spread)
