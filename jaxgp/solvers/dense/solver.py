"""The exact solver: a Cholesky factorisation of the whole covariance matrix."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.cholesky import cholesky, log_determinant
from jaxgp.linalg.gaussian import normalise
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, lengths, whiten
from jaxgp.linalg.products import product
from jaxgp.modules import evolve
from jaxgp.solvers.base import Cost, Solver
from jaxgp.solvers.dense import information, kronecker
from jaxgp.solvers.dense.block_cholesky import BlockCholesky, block_cholesky
from jaxgp.solvers.dense.density import log_density, precisions
from jaxgp.solvers.dense.marginals import covariance, marginals
from jaxgp.solvers.expansion import KernelExpansion
from jaxgp.solvers.limits import float32_limit
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.protocols import Family
from jaxgp.solvers.state import (
    Moments,
    Query,
    State,
    left_out,
)


class DenseState(KernelExpansion):
    """The Cholesky factor of A = K + diag(noise), and the weights A⁻¹ residual.

    Attributes:
        blur: What the factor's rounding can add to a mean near the data, over its deviation.
        least_pivot: The least Lᵢᵢ² / Aᵢᵢ, which bounds the share of the prior variance there.
    """

    cholesky: BlockCholesky
    blur: Array
    least_pivot: Array

    def rounding(self, problem: Problem, prior: Array, variance: Array) -> Array:
        floor = super().rounding(problem, prior, variance)
        # Rounding can have taken the found variance to nothing. The floor itself is generous.
        variance = jnp.maximum(variance, floor / 2)
        blurred = (2 * self.blur) ** 2 * jnp.minimum(variance, self.least_pivot * prior)
        return jnp.maximum(floor, blurred)

    def _for_solves(self, count: int) -> "DenseState":
        return evolve(self, cholesky=self.cholesky.with_inverted_blocks(count))

    def predict(self, problem: Problem, query: Query) -> Moments:
        return KernelExpansion.predict(
            self._for_solves(len(query.X if query.weights is None else query.weights)),
            problem,
            query,
        )

    def leave_one_out(self, problem: Problem) -> Moments:
        return KernelExpansion.leave_one_out(self._for_solves(len(problem.X)), problem)

    def remaining(self, problem: Problem, cross: Array, prior: Array) -> Array:
        return prior - lengths(self.cholesky.whiten(cross), prior.ndim)

    def solve(self, problem: Problem, B: Array) -> Array:
        return self.cholesky.cho_solve(B)

    def extended(self, problem: Problem, start: Array, count: int) -> State:
        factor = self.cholesky.padded(len(problem.X))
        sizes = problem.covariance().scale(), problem.jitters(self.jitter)
        X, noise, observed, scale, earlier_jitter = (
            lax.dynamic_slice_in_dim(array, start, count)
            for array in (problem.X, problem.noise, problem.observed, *sizes)
        )
        earlier = (jnp.arange(factor.size) < start) & observed[:, None]
        border = factor.whiten(jnp.where(earlier, problem.cross(X), 0))
        schur = problem.kernel.square(X) - inner(border, border)
        diagonal = jnp.diagonal(schur) + noise + earlier_jitter
        corner, jitter = cholesky(Explicit(schur, diagonal, scale, observed))
        rows = lax.dynamic_update_slice_in_dim(border, corner.T, start, axis=1)
        return _solved(
            problem, factor.replaced(start, rows), jnp.maximum(self.jitter, jitter.max())
        )


def _solved(problem: Problem, factor: BlockCholesky, jitter: Array) -> DenseState:
    weights = factor.cho_solve(problem.residual.T).T
    quadratic = jnp.sum(problem.residual * weights)
    log_det = jnp.stack([log_determinant(U) for U in factor.corners]).sum()
    evidence = normalise(quadratic, log_det, problem.residual, problem.mask)
    roots = jnp.concatenate([jnp.diagonal(U) for U in factor.corners])
    pivots = problem.masked(
        roots**2 / (problem.covariance().diagonal() + problem.jitters(jitter)), 1
    )
    misfit = jnp.sqrt(
        lax.stop_gradient(jnp.abs(quadratic)) / problem.observed.sum(dtype=roots.dtype).clip(1)
    )
    # Errors of 3 times this sum have been measured, at the edges of densely sampled data.
    blur = 4 * jnp.finfo(roots.dtype).eps * jnp.sum(1 / pivots) * misfit
    blur, least_pivot = lax.stop_gradient((blur, pivots.min()))
    return DenseState(evidence, weights, factor, blur, least_pivot, jitter=jitter)


class Dense(Solver):
    """Exact inference for any kernel, in O(n³) time and O(n²) memory. The default.

    >>> gp = jaxgp.GP(kernels.RBF(), solver=jaxgp.solvers.Dense())
    """

    @property
    def cost(self) -> Cost:
        advice = (
            "For one column use solver=solvers.StateSpace(). Otherwise use solvers.Inducing(512), "
            "or for rough data solvers.Vecchia(), which are approximate; or solvers.Iterative()."
        )
        return Cost(order=3, advice=advice)

    def prepare(self, problem: Problem) -> Solver:
        return kronecker.Kronecker() if kronecker.applies(problem) else self

    def evidence(self, problem: Problem) -> Array:
        return log_density(problem.covariance(limit=float32_limit(problem)), problem.residual)

    def condition(self, problem: Problem) -> State:
        # A noise too small to add to the diagonal counts as none here, where jitter is reported,
        # so long as that jitter is itself no more than rounding.
        eps = float(jnp.finfo(problem.X.dtype).eps)
        matrix = problem.covariance(limit=float32_limit(problem, eps))
        factor, jitter = block_cholesky(matrix)
        state = _solved(problem, factor, problem.masked(jitter).max())
        if matrix.limit() is None:
            return state
        holds = problem.is_noise_free() | jnp.all(jitter <= 101 * eps * matrix.scale())
        return evolve(state, evidence=state.evidence * jnp.where(holds, 1, jnp.nan))

    def leave_one_out(self, problem: Problem) -> Moments:
        matrix = problem.covariance(limit=float32_limit(problem))
        precision, weights = precisions(matrix, problem.residual)
        return left_out(problem.residual, weights, precision)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        # Derivatives go through products with the matrix, in O(n²), and not through its factor.
        matrix = problem.covariance()
        U, _ = cholesky(lax.stop_gradient(matrix))  # Block rows take longer to compile.
        weights = lax.custom_linear_solve(
            lambda B: product(matrix, B, None),
            problem.residual.T,
            lambda _, B: whiten(U, whiten(U, B), transpose=True),
            symmetric=True,
        )
        return product(evolve(matrix, noise=0 * matrix.noise), weights, None).T, weights.T

    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]:
        K = problem.kernel.square(problem.X)
        return lambda problem: marginals(K, problem.noise, problem.residual, problem.mask)

    def covariances(self, problem: Problem) -> Callable[[Problem], tuple[Moments, Array]]:
        K = problem.kernel.square(problem.X)
        return lambda problem: covariance(K, problem.noise, problem.residual, problem.mask)

    def score(self, family: Family, point: Array) -> tuple[Array, Array, Array]:
        def describe(point: Array) -> tuple[Covariance, Array]:
            problem = family(point)
            return problem.covariance(unwrap=False), problem.residual

        return information.score(describe, point)
