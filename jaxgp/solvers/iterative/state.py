"""The posterior of an iterative solver, in which each variance is a solve of its own."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.primitives import paired
from jaxgp.linalg.small import solve
from jaxgp.solvers.expansion import KernelExpansion
from jaxgp.solvers.iterative.conjugate_gradients import conjugate_gradients
from jaxgp.solvers.iterative.preconditioner import Preconditioner
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.vecchia.blocks import map_blocks
from jaxgp.solvers.vecchia.factor import covariance_block

# A solve for a variance starts from this many rows. It goes on to this share of its tolerance,
# since the preconditioner only estimates what is left.
_GUESSED_ROWS, _MARGIN = 640, 0.25


def _aim(solver: Any) -> float:
    """With no neighbours P ≤ A, so the estimate is a bound."""
    return solver.variance_error * (1 if solver.neighbours == 0 else _MARGIN)


def _guess(matrix: Covariance, cross: Array) -> Array:
    """For each point, its weights on the rows that are most correlated with it."""
    diagonal, n = matrix.diagonal(), cross.shape[1]
    strength = jnp.abs(cross) * lax.rsqrt(diagonal)
    strength /= strength.max(axis=1, keepdims=True).clip(jnp.finfo(cross.dtype).tiny)
    strength, near = lax.top_k(strength.astype(jnp.float32), min(_GUESSED_ROWS, n // 16 + 1))
    near, index = jnp.where(strength > 0, near, -1), jnp.arange(len(cross))

    def weights(i: Array) -> Array:
        b = jnp.where(near[i] >= 0, cross[i, near[i]], 0)
        return solve(covariance_block(matrix, diagonal, near[i]), b[None])[0]

    found = map_blocks(weights, index, near.shape[1] ** 2)
    return jnp.zeros_like(cross).at[index[:, None], near].add(jnp.nan_to_num(found))


def _explained(state: "IterativeState", problem: Problem, cross: Array, axes: int) -> Array:
    """2 bᵀx - xᵀAx, which errs by the square of x's error, and never overstates bᵀA⁻¹b."""
    solver = state.solver
    solved = state.solve(problem, cross, _aim(solver) ** 0.5)
    return paired(solved, 2 * cross - solver.multiplier(solver.matrix(problem)[0])(solved), axes)


@eqx.filter_custom_jvp
def _explained_variances(state: "IterativeState", problem: Problem, cross: Array) -> Array:
    """The same in fewer products, from a good guess."""
    solver, matrix = state.solver, state.solver.matrix(problem)[0]
    share = _aim(solver)
    found = conjugate_gradients(
        solver.multiplier(matrix),
        state.preconditioner,
        cross,
        share**0.5,
        solver.max_iterations,
        None if solver.neighbours == 0 else _guess(matrix, cross),
        verify=share < jnp.finfo(cross.dtype).eps ** 0.5,
    )
    return jnp.where(found.converged, found.quadratic, jnp.nan)


@_explained_variances.def_jvp
def _explained_variances_jvp(primals: tuple, tangents: tuple) -> tuple:
    value, change = eqx.filter_jvp(partial(_explained, axes=1), primals, tangents)
    return value, jnp.zeros_like(value) if change is None else change


class IterativeState(KernelExpansion):
    """The weights, and what later solves need."""

    solver: Any
    preconditioner: Preconditioner

    def solve(self, problem: Problem, B: Array, tolerance: float | None = None) -> Array:
        matrix = self.solver.matrix(problem)[0]
        return self.solver.solve(matrix, self.preconditioner, B, tolerance)[0]

    def remaining(self, problem: Problem, cross: Array, prior: Array) -> Array:
        if prior.ndim == 2:
            return prior - _explained(self, problem, cross, 2)
        return prior - _explained_variances(self, problem, cross)
