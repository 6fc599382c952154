"""`Dense`'s shortcut for one coregionalised term whose outputs share their rows."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxgp.kernels.base import walk
from jaxgp.kernels.outputs import Separable
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, matmul
from jaxgp.linalg.streaming import map_rows
from jaxgp.solvers.base import Solver
from jaxgp.solvers.dense import eigen
from jaxgp.solvers.dense.density import log_density
from jaxgp.solvers.expansion import KernelExpansion
from jaxgp.solvers.limits import float32_limit
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import (
    Moments,
    Query,
    State,
)


def applies(problem: Problem) -> bool:
    """Whether the covariance is K ⊗ B + I ⊗ diag(noise)."""
    is_one_term = isinstance(problem.kernel, Separable)
    return problem.is_isotopic and is_one_term and not any(k.is_white for k in walk(problem.kernel))


def _unstacked(problem: Problem) -> tuple[Separable, Covariance]:
    """The kernel, and its factor K over the points."""
    assert isinstance(problem.kernel, Separable)
    p = problem.kernel.coregion.outputs
    X, mask = problem.X[::p, :-1], None if problem.mask is None else problem.mask[::p]
    return problem.kernel, Covariance(problem.kernel.kernel, X, jnp.zeros_like(X[:, 0]), mask)


def _factors(problem: Problem, limit: Array | None = None) -> tuple[eigen.Factors, Array]:
    """The factors, in which each masked point stands alone, and the log density of those points."""
    (kernel, points), zero = _unstacked(problem), jnp.zeros((), problem.X.dtype)
    B, K = kernel.coregion.covariance(), points.dense(zero)
    D = problem.noise[: len(B)]
    if points.mask is None:
        return eigen.Factors(K, B, D, limit), zero
    scale = jnp.where(points.mask.any(), points.mean_variance(), 1)
    K = jnp.where(jnp.diag(~points.mask), scale, K)
    alone = Explicit(scale * B, scale * jnp.diagonal(B) + D, scale * jnp.diagonal(B))
    spare = jnp.sum(~points.mask, dtype=K.dtype) * log_density(alone, 0 * B[:, :1])
    return eigen.Factors(K, B, D, limit), spare


class KroneckerState(KernelExpansion):
    """The eigenvectors of the two factors."""

    spectrum: eigen.Spectrum

    def solve(self, problem: Problem, B: Array) -> Array:
        slices = B.reshape(len(B), *self.spectrum.values.shape)
        return eigen.solve(_factors(problem)[0], self.spectrum, slices).reshape(B.shape)

    def mean(self, problem: Problem, X: Array) -> Array:
        (kernel, points), p = _unstacked(problem), len(self.spectrum.T)
        weights = matmul(
            self.weights.reshape(len(points.X), p, -1).swapaxes(1, 2), kernel.coregion.covariance()
        )

        def of_points(X: Array) -> Array:
            return matmul(kernel.kernel.cross(X, points.X), weights.reshape(len(points.X), -1))

        values = map_rows(of_points, X[::p, :-1], len(points.X))
        return values.reshape(len(values), -1, p).swapaxes(1, 2).reshape(len(X), -1)

    def predict(self, problem: Problem, query: Query) -> Moments:
        if query.full_cov or query.column is not None or query.weights is not None:
            return super().predict(problem, query)
        return self.mean(problem, query.X), _variances(self, problem, query.X)


@eqx.filter_custom_jvp
def _variances(state: KroneckerState, problem: Problem, X: Array) -> Array:
    """The variances in O(n²) a point, for all its outputs. Their derivative takes p² times that."""
    (kernel, points), spectrum = _unstacked(problem), state.spectrum
    shares = inner(1 / spectrum.values, matmul(kernel.coregion.covariance(), spectrum.T) ** 2)

    def explained(X: Array) -> Array:
        basis = kernel.kernel.cross(X, points.X) * (1 if points.mask is None else points.mask)
        return matmul(matmul(basis, spectrum.U) ** 2, shares)

    found = map_rows(explained, X[:: len(spectrum.T), :-1], len(points.X), 512)
    prior = kernel.diagonal(X)
    variance = prior - found.ravel()
    return jnp.maximum(variance, state.rounding(problem, prior, variance))


@_variances.def_jvp
def _variances_jvp(primals: tuple, tangents: tuple) -> tuple:
    return eqx.filter_jvp(
        lambda state, problem, X: KernelExpansion.predict(state, problem, Query(X))[1],
        primals,
        tangents,
    )


class Kronecker(Solver):
    """Exact inference on stacked rows whose covariance is K ⊗ B + I ⊗ diag(noise)."""

    def evidence(self, problem: Problem) -> Array:
        factors, spare = _factors(problem, float32_limit(problem))
        return eigen.log_density(factors, problem.residual.reshape(-1, len(factors.B))) - spare

    def condition(self, problem: Problem) -> State:
        factors, _ = _factors(problem)
        spectrum = eigen.decompose(factors)
        weights = eigen.solve(factors, spectrum, problem.residual.reshape(-1, len(factors.B)))
        weights = problem.masked(weights.ravel())[:, None]
        return KroneckerState(self.evidence(problem), weights, spectrum, jitter=spectrum.jitter)
