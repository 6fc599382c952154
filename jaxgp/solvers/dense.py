"""The exact solver: a Cholesky factorisation of the whole covariance matrix."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import gaussian, information
from jaxgp.linalg.conjugate import product
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import cho_solve, inner, lengths, whiten
from jaxgp.modules import evolve
from jaxgp.solvers.base import Pose, Solver, require_memory
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import Dual, Moments, State, left_out


class DenseState(Dual):
    """The factor U of UᵀU = K + diag(noise), and the weights (K + diag(noise))⁻¹ residual."""

    cholesky: Array

    def remaining(self, problem: Problem, basis: Array, prior: Array) -> Array:
        return prior - lengths(whiten(self.cholesky, basis), prior.ndim)

    def solve(self, problem: Problem, B: Array) -> Array:
        return cho_solve(self.cholesky, B)

    def extended(self, problem: Problem, start: Array, count: int) -> State:
        n, old = len(problem.X), len(self.cholesky)
        U = jnp.pad(self.cholesky, (0, n - old)) + jnp.diag(jnp.arange(n) >= old)
        X, noise, live = (
            lax.dynamic_slice_in_dim(array, start, count)
            for array in (problem.X, problem.noise, problem.live)
        )
        earlier = (jnp.arange(n) < start) & live[:, None]
        border = whiten(U, jnp.where(earlier, self.basis(problem, X), 0))
        schur = problem.kernel.square(X) - inner(border, border)
        diagonal = jnp.diagonal(schur) + noise + self.jitter
        corner, jitter = gaussian.cholesky(
            Explicit(schur, diagonal, problem.covariance().scale(), live)
        )
        columns = lax.dynamic_update_slice_in_dim(border.T, corner, start, axis=0)
        U = lax.dynamic_update_slice_in_dim(U, columns, start, axis=1)
        return _solved(problem, U, jnp.maximum(self.jitter, jitter))


def _solved(problem: Problem, U: Array, jitter: Array) -> DenseState:
    weights = cho_solve(U, problem.residual.T).T
    quadratic, log_det = jnp.sum(problem.residual * weights), gaussian.log_determinant(U)
    evidence = gaussian.normalise(quadratic, log_det, problem.residual, problem.mask)
    return DenseState(evidence, jitter, weights, U)


class Dense(Solver):
    """Exact inference for any kernel, in O(n³) time and O(n²) memory. The default."""

    is_cubic: ClassVar[bool] = True

    def evidence(self, problem: Problem) -> Array:
        return gaussian.log_density(problem.covariance(), problem.residual)

    def condition(self, problem: Problem) -> State:
        return _solved(problem, *gaussian.cholesky(problem.covariance()))

    def leave_one_out(self, problem: Problem) -> Moments:
        precision, weights = gaussian.precisions(problem.covariance(), problem.residual)
        return left_out(problem.residual, weights, precision)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        # Derivatives go through products with the matrix, in O(n²), and not through its factor.
        matrix = problem.covariance()
        U, _ = gaussian.cholesky(lax.stop_gradient(matrix))
        weights = lax.custom_linear_solve(
            lambda B: product(matrix, B, None),
            problem.residual.T,
            lambda _, B: cho_solve(U, B),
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
            1.6 * rows**2 * dtype.itemsize,
            f"{rows:,} rows",
            "For one column use solver=solvers.StateSpace(). Otherwise use solvers.Inducing(512), "
            "which is quick but approximate, or solvers.Iterative().",
        )
