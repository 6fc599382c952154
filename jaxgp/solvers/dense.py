"""The exact solver: a Cholesky factorisation of the whole covariance matrix."""

import functools
import os
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg import gaussian, information
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import cho_solve, inner, map_rows, whiten
from jaxgp.parameters import evolve
from jaxgp.solvers.base import Covariance, Expansion, Problem, Solver, State, left_out


class DenseState(Expansion):
    """The factor U of UᵀU = K + diag(noise), and the weights (K + diag(noise))⁻¹ residual."""

    cholesky: Array

    def explained(self, problem: Problem, basis: Array, *, full_cov: bool) -> Array:
        whitened = whiten(self.cholesky, basis)
        return inner(whitened, whitened) if full_cov else jnp.sum(whitened**2, axis=1)

    def leave_one_out(self, problem: Problem) -> tuple[Array, Array]:
        U, index = self.cholesky, jnp.arange(len(self.cholesky))

        def precision(rows: Array) -> Array:
            return jnp.sum(whiten(U, (rows[:, None] == index).astype(U.dtype)) ** 2, axis=1)

        diagonal = map_rows(precision, index, len(U), least=512)
        return left_out(problem.residual, self.weights, diagonal)

    def extended(self, solver: Solver, problem: Problem, start: Array, count: int) -> State:
        n, old = len(problem.X), len(self.cholesky)
        U = jnp.pad(self.cholesky, (0, n - old)) + jnp.diag(jnp.arange(n) >= old)
        X, noise, live = (
            lax.dynamic_slice_in_dim(array, start, count)
            for array in (problem.X, problem.noise, problem.masked(jnp.ones(n, bool), False))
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
    evidence = gaussian.from_factor(U, problem.residual, problem.mask)
    return DenseState(evidence, jitter, weights, U)


@functools.cache
def _memory() -> float:
    """The bytes that the default device has."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else np.inf
    )


class Dense(Solver):
    """Exact inference for any kernel, in O(n³) time and O(n²) memory. The default."""

    has_curvature: ClassVar[bool] = True
    is_cubic: ClassVar[bool] = True

    def evidence(self, problem: Problem) -> Array:
        return gaussian.log_density(problem.covariance(), problem.residual)

    def condition(self, problem: Problem) -> State:
        return _solved(problem, *gaussian.cholesky(problem.covariance()))

    def leave_one_out(self, problem: Problem) -> tuple[Array, Array]:
        precision, weights = gaussian.precisions(problem.covariance(), problem.residual)
        return left_out(problem.residual, weights, precision)

    def with_residual(self, problem: Problem, state: State, residual: Array) -> State:
        assert isinstance(state, DenseState)
        return _solved(evolve(problem, residual=residual), state.cholesky, state.jitter)

    def score(
        self, pose: Callable[[Array], tuple[Solver, Problem]], free: Array
    ) -> tuple[Array, Array, Array]:
        def describe(free: Array) -> tuple[Covariance, Array]:
            problem = pose(free)[1]
            return Covariance(
                problem.kernel, problem.X, problem.noise, problem.mask
            ), problem.residual

        return information.score(describe, free)

    def check(self, rows: int, dtype: np.dtype) -> None:
        needed = 1.6 * rows**2 * dtype.itemsize
        if needed > 2**30 and needed > _memory():
            raise ValueError(
                f"Dense needs {needed / 1e9:,.0f} GB for {rows:,} rows, and the device has "
                f"{_memory() / 1e9:,.0f} GB. Use solver=solvers.StateSpace() for one column. "
                f"Otherwise use at most {int(rows * (_memory() / needed) ** 0.5):,} rows."
            )
