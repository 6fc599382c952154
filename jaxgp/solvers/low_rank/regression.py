"""Regression on h basis functions, in O(n h²) time: the algebra of `Inducing` and `WeightSpace`.

With whitened features Φ and noise N, the weights have precision B = I + ΦᵀN⁻¹Φ.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp.kernels import Kernel
from jaxgp.linalg.cholesky import cholesky, log_determinant
from jaxgp.linalg.gaussian import normalise
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, lengths, whiten
from jaxgp.linalg.streaming import map_rows
from jaxgp.modules import evolve
from jaxgp.solvers.limits import MOST_ROUNDING
from jaxgp.solvers.low_rank.gram import gram, whitener
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    Moments,
    Query,
    State,
    at_least,
    least_variance,
    sum_rounding,
    variances,
)


class Basis(eqx.Module):
    """Basis functions of a kernel. Their weights have precision UᵀU, or I if there is no U."""

    kernel: Kernel

    @abc.abstractmethod
    def __call__(self, X: Array, term: int | None = None) -> Array:
        """Their values, or those of one term's share, with a column for each point."""


def precision_factor(G: Array) -> Array:
    """The upper Cholesky factor of I + G."""
    diagonal = 1 + jnp.diagonal(G)
    return cholesky(Explicit(G, diagonal, diagonal))[0]


def is_resolved(G: Array, factor: Array) -> Array:
    """Whether G's rounding is small in every direction of B: ε Σᵢ Bᵢᵢ [B⁻¹]ᵢᵢ is the measure."""
    G, factor = lax.stop_gradient((G, factor))
    inflation = (1 + jnp.diagonal(G)) * lengths(whitener(factor).T, 1)
    return jnp.finfo(G.dtype).eps * inflation.sum() <= MOST_ROUNDING / 4


def effective_noise(problem: Problem) -> tuple[Array, Array, Array]:
    """The noise with any `White` term, the rest of each prior variance, and the jitter added.

    The algebra divides by the noise, so one that is nothing gets a little.
    """
    kernel, eps = problem.kernel, jnp.finfo(problem.X.dtype).eps
    variance, white = kernel.diagonal(problem.X), kernel.white(problem.X)
    noise, scale = problem.noise + white, problem.covariance(unwrap=False).scale()
    jitter = problem.masked(jnp.where(noise <= eps**2 * scale, eps**0.6 * scale, 0))
    return problem.masked(noise + jitter, 1), variance - white, jitter.max()


class LowRankState(State):
    """A posterior whose mean is a weighted sum of basis functions.

    Attributes:
        weights: One row for each function, and one column for each output.
        functions: The basis functions.
        whitener: Their U.
        cholesky: The factor of B.
    """

    weights: Array
    functions: Basis
    whitener: Array | None
    cholesky: Array

    def _whitened(self, basis: Array) -> Array:
        return basis if self.whitener is None else whiten(self.whitener, basis)

    def _remaining(self, basis: Array, prior: Array) -> Array:
        features = self._whitened(basis)
        # What the basis leaves out may be nothing but rounding, which would swamp a small variance.
        missed = prior - lengths(features, prior.ndim)
        size = prior if prior.ndim == 1 else jnp.diagonal(prior)[:, None] + jnp.diagonal(prior)
        missed = jnp.where(jnp.abs(missed) < 8 * jnp.finfo(prior.dtype).eps * size, 0, missed)
        return missed + lengths(whiten(self.cholesky, features), prior.ndim)

    def _rounding(self, basis: Array, prior: Array) -> Array:
        # Without a whitener, variances are sums of squares and not differences.
        of_mean = sum_rounding(lengths(basis * jnp.abs(self.weights).max(axis=1), 1))
        return of_mean if self.whitener is None else of_mean + least_variance(prior)

    def predict(self, problem: Problem, query: Query) -> Moments:
        def moments(basis: Array, prior: Array) -> Moments:
            spread, floor = self._remaining(basis, prior), self._rounding(basis, variances(prior))
            return inner(basis, self.weights.T), at_least(spread, floor)

        return query.project(
            problem, lambda X: self.functions(X, query.term).T, moments, len(self.weights)
        )

    def mean(self, problem: Problem, X: Array) -> Array:
        return map_rows(lambda X: inner(self.functions(X).T, self.weights.T), X, len(self.weights))

    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]:
        """What the weights leave unexplained is a small difference, so it is solved for again."""
        precision = problem.masked(1 / effective_noise(problem)[0])[:, None]

        def unwhitened(rows: Array) -> Array:
            return rows if self.whitener is None else whiten(self.whitener, rows, transpose=True)

        def explained(rows: Array) -> Array:
            return evolve(self, weights=unwhitened(rows).T).mean(problem, problem.X)

        def refine(carry: tuple[Array, Array], _: None) -> tuple[tuple, None]:
            rows, error = carry
            pull = jax.vjp(explained, rows)[1](error * precision)[0] - rows
            step = whiten(self.cholesky, whiten(self.cholesky, pull), transpose=True)
            return (rows + step, error - explained(step)), None

        rows, error = lax.scan(refine, (0 * self.weights.T, problem.residual), length=2)[0]
        return {"weights": unwhitened(rows).T}, error * precision

    def leave_one_out(self, problem: Problem) -> Moments:
        def within_basis(X: Array) -> Array:
            return lengths(whiten(self.cholesky, self._whitened(self.functions(X).T)), 1)

        mean, variance = self.predict(problem, Query(problem.X))
        learned = problem.masked(map_rows(within_basis, problem.X, len(self.weights), 512))
        gain = learned / (effective_noise(problem)[0] - learned)
        spread = variance + gain * learned + problem.noise
        return mean - gain[:, None] * (problem.residual - mean), spread

    def scatter(self, key: Array, num: int) -> Array:
        """Draws of the whitened weights less their mean, with a row for each of each output."""
        shape = (num * self.weights.shape[1], len(self.weights))
        normal = jax.random.normal(jax.random.fold_in(key, 2), shape, self.weights.dtype)
        return whiten(self.cholesky, normal, transpose=True)


class Regression(NamedTuple):
    """A problem, reduced to a basis.

    Attributes:
        G: ΦᵀN⁻¹Φ.
        b: ΦᵀN⁻¹ residual.
        squares: The sum of residual² / N.
        constant: The log density of a zero residual under the noise alone.
        missed: The sum over rows of the prior variance that the basis leaves out, over the noise.
        jitter: What was added to the noise.
    """

    G: Array
    b: Array
    squares: Array
    constant: Array
    missed: Array
    jitter: Array

    def solved(self, inflation: Array | float = 1.0) -> tuple[Array, Array, Array]:
        """B's factor, the whitened weights' mean as rows, and rᵀ(ΦΦᵀ + inflation · N)⁻¹r."""
        factor = precision_factor(self.G / inflation)
        half = whiten(factor, self.b.T / inflation)
        quadratic = self.squares / inflation - jnp.sum(half**2)
        return factor, whiten(factor, half, transpose=True), quadratic

    def evidence(self, factor: Array, quadratic: Array) -> Array:
        """log N(r; 0, ΦΦᵀ + N), from `solved`."""
        log_det = log_determinant(factor)
        return self.constant - 0.5 * (quadratic + self.b.shape[1] * log_det)


def regress(problem: Problem, basis: Basis, U: Array | None, mesh: Mesh | None) -> Regression:
    """Streams the rows once."""
    noise, variance, jitter = effective_noise(problem)
    weight = problem.masked(lax.rsqrt(noise))
    scaled = problem.residual * weight[:, None]
    G, b = gram(basis, U, problem.X, weight, scaled, mesh=mesh)
    constant = normalise(0 * jitter, jnp.sum(jnp.log(noise)), scaled, problem.mask)
    missed = jnp.sum(variance * weight**2) - jnp.trace(G)
    return Regression(G, b, jnp.sum(scaled**2), constant, missed, jitter)
