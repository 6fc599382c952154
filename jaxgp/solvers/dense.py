"""The exact solver: a Cholesky factorisation of the whole covariance matrix."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import gaussian, information
from jaxgp.linalg.conjugate import product
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, lengths, whiten
from jaxgp.linalg.strips import Strips
from jaxgp.modules import evolve
from jaxgp.solvers.base import Pose, Solver, float32_limit, require_memory
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import Dual, Moments, State, left_out


class DenseState(Dual):
    """The Cholesky factor of A = K + diag(noise), and the weights A⁻¹ residual.

    Attributes:
        blur: What the factor's rounding can add to a mean near the data, over its deviation.
        least_pivot: The least Lᵢᵢ² / Aᵢᵢ, which bounds the share of the prior variance there.
    """

    cholesky: Strips
    blur: Array
    least_pivot: Array

    def rounding(self, problem: Problem, basis: Array, prior: Array, variance: Array) -> Array:
        blurred = (2 * self.blur) ** 2 * jnp.minimum(variance, self.least_pivot * prior)
        return jnp.maximum(super().rounding(problem, basis, prior, variance), blurred)

    def ready_for(self, points: int) -> "DenseState":
        return evolve(self, cholesky=self.cholesky.quickened(points))

    def remaining(self, problem: Problem, basis: Array, prior: Array) -> Array:
        return prior - lengths(self.cholesky.whiten(basis), prior.ndim)

    def solve(self, problem: Problem, B: Array) -> Array:
        return self.cholesky.cho_solve(B)

    def extended(self, problem: Problem, start: Array, count: int) -> State:
        factor = self.cholesky.padded(len(problem.X))
        sizes = problem.covariance().scale(), problem.jitters(self.jitter)
        X, noise, live, scale, earlier_jitter = (
            lax.dynamic_slice_in_dim(array, start, count)
            for array in (problem.X, problem.noise, problem.live, *sizes)
        )
        earlier = (jnp.arange(factor.size) < start) & live[:, None]
        border = factor.whiten(jnp.where(earlier, self.basis(problem, X), 0))
        schur = problem.kernel.square(X) - inner(border, border)
        diagonal = jnp.diagonal(schur) + noise + earlier_jitter
        corner, jitter = gaussian.cholesky(Explicit(schur, diagonal, scale, live))
        rows = lax.dynamic_update_slice_in_dim(border, corner.T, start, axis=1)
        return _solved(
            problem, factor.replaced(start, rows), jnp.maximum(self.jitter, jitter.max())
        )


def _solved(problem: Problem, factor: Strips, jitter: Array) -> DenseState:
    weights = factor.cho_solve(problem.residual.T).T
    quadratic = jnp.sum(problem.residual * weights)
    log_det = jnp.stack([gaussian.log_determinant(U) for U in factor.corners]).sum()
    evidence = gaussian.normalise(quadratic, log_det, problem.residual, problem.mask)
    roots = jnp.concatenate([jnp.diagonal(U) for U in factor.corners])
    pivots = problem.masked(
        roots**2 / (problem.covariance().diagonal() + problem.jitters(jitter)), 1
    )
    misfit = jnp.sqrt(
        lax.stop_gradient(jnp.abs(quadratic)) / problem.live.sum(dtype=roots.dtype).clip(1)
    )
    # Errors of 3 times this sum have been measured, at the edges of densely sampled data.
    blur = 4 * jnp.finfo(roots.dtype).eps * jnp.sum(1 / pivots) * misfit
    return DenseState(evidence, jitter, weights, factor, *lax.stop_gradient((blur, pivots.min())))


class Dense(Solver):
    """Exact inference for any kernel, in O(n³) time and O(n²) memory. The default."""

    is_cubic: ClassVar[bool] = True

    def evidence(self, problem: Problem) -> Array:
        return gaussian.log_density(
            problem.covariance(limit=float32_limit(problem)), problem.residual
        )

    def condition(self, problem: Problem) -> State:
        # A noise too small to add to the diagonal counts as none here, where jitter is reported,
        # so long as that jitter is itself no more than rounding.
        eps = float(jnp.finfo(problem.X.dtype).eps)
        matrix = problem.covariance(limit=float32_limit(problem, eps))
        factor, jitter = gaussian.strips(matrix)
        state = _solved(problem, factor, problem.masked(jitter).max())
        if matrix.limit() is None:
            return state
        holds = problem.is_noise_free() | jnp.all(jitter <= 101 * eps * matrix.scale())
        return evolve(state, evidence=state.evidence * jnp.where(holds, 1, jnp.nan))

    def leave_one_out(self, problem: Problem) -> Moments:
        matrix = problem.covariance(limit=float32_limit(problem))
        precision, weights = gaussian.precisions(matrix, problem.residual)
        return left_out(problem.residual, weights, precision)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        # Derivatives go through products with the matrix, in O(n²), and not through its factor.
        matrix = problem.covariance()
        U, _ = gaussian.cholesky(lax.stop_gradient(matrix))  # Strips would take longer to compile.
        weights = lax.custom_linear_solve(
            lambda B: product(matrix, B, None),
            problem.residual.T,
            lambda _, B: whiten(U, whiten(U, B), transpose=True),
            symmetric=True,
        )
        return product(evolve(matrix, noise=0 * matrix.noise), weights, None).T, weights.T

    @property
    def has_curvature(self) -> bool:
        return True

    def score(self, pose: Pose, free: Array) -> tuple[Array, Array, Array]:
        def describe(free: Array) -> tuple[Covariance, Array]:
            problem = pose(free)
            return problem.covariance(unwrap=False), problem.residual

        return information.score(describe, free)

    def check(self, rows: int, dtype: np.dtype) -> None:
        require_memory(
            self,
            1.75 * rows**2 * dtype.itemsize,
            f"{rows:,} rows",
            "For one column use solver=solvers.StateSpace(). Otherwise use solvers.Inducing(512), "
            "which is quick but approximate, or solvers.Iterative().",
        )
