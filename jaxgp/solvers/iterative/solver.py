"""The matrix-free solver: conjugate gradients, and a stochastic log-determinant."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp.linalg.gaussian import normalise
from jaxgp.linalg.primitives import inner, lengths, paired, whiten
from jaxgp.linalg.products import product
from jaxgp.modules import evolve
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.expansion import KernelExpansion
from jaxgp.solvers.iterative.conjugate_gradients import Solved, conjugate_gradients
from jaxgp.solvers.iterative.preconditioner import (
    Preconditioner,
    nystrom,
    nystrom_log_det,
    preconditioner,
)
from jaxgp.solvers.limits import require_mesh
from jaxgp.solvers.low_rank.gram import gram
from jaxgp.solvers.low_rank.regression import precision_factor
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.protocols import Family
from jaxgp.solvers.state import Moments, State, sum_rounding, with_own_share


def _least_noise(dtype: np.dtype) -> float:
    """The least that iterations can resolve, as a share of the prior variance."""
    return float(jnp.finfo(dtype).eps) ** 0.6


def _floored(problem: Problem) -> tuple[Covariance, Array]:
    """The matrix with at least that noise, and what that added."""
    matrix = problem.covariance()
    floor = _least_noise(matrix.X.dtype) * matrix.scale()
    lacking = problem.masked(jnp.maximum(floor - matrix.noise - matrix.kernel.white(matrix.X), 0))
    return evolve(matrix, noise=matrix.noise + lacking), lacking.max()


def _is_sharp(problem: Problem) -> Array:
    """Whether the rounding error of a mean, a sum over all rows, is small beside the noise."""
    prior = problem.kernel.diagonal(problem.X)
    signal = problem.masked(prior / (problem.noise + problem.kernel.white(problem.X)))
    return sum_rounding(signal.sum() ** 2 / problem.observed.sum(dtype=prior.dtype).clip(1)) < 0.1


@eqx.filter_custom_jvp
def _with_derivative(
    matrix: Covariance, R: Array, solved: Array, dual: Array, value: Array, *, solver: "Iterative"
) -> Array:
    """The evidence, given A⁻¹ of the residuals and then of the probes z, and P⁻¹z."""
    return value


@_with_derivative.def_jvp
def _evidence_jvp(primals: tuple, tangents: tuple, *, solver: "Iterative") -> tuple[Array, Array]:
    matrix, R, solved, dual, _ = primals
    outputs = R.shape[1]

    def first_order(matrix: Covariance, R: Array) -> Array:
        """½ αᵀAα - αᵀr, and tr(A⁻¹ dA) as the mean of (P⁻¹z)ᵀ dA (A⁻¹z)."""
        left = jnp.vstack([solved[:outputs], -outputs / len(dual) * dual])
        moved = product(matrix, solved, solver.mesh)
        return 0.5 * jnp.sum(left * moved) - jnp.sum(solved[:outputs].T * R)

    def control(matrix: Covariance) -> Array:
        """Its gradient is that mean's error for P in place of A: 0 on average, and much alike."""
        basis, U, weight = nystrom(matrix, solver.rank_for(len(R)))
        scaled = dual.T / jnp.where(weight > 0, weight, 1)[:, None]
        G, b = gram(basis, U, matrix.X, weight, scaled, mesh=solver.mesh)
        estimate = (jnp.sum(b**2) + jnp.sum(scaled**2)) / len(dual)
        return -0.5 * outputs * (nystrom_log_det(precision_factor(G), weight) - estimate)

    change = eqx.filter_jvp(first_order, (matrix, R), tangents[:2])[1]
    if jax.tree.leaves(tangents[0]):
        change += eqx.filter_jvp(control, (lax.stop_gradient(matrix),), tangents[:1])[1]
    return _with_derivative(*primals, solver=solver), change


class IterativeState(KernelExpansion):
    """The weights, and what later solves need."""

    solver: "Iterative"
    preconditioner: Preconditioner

    def solve(self, problem: Problem, B: Array, tolerance: float | None = None) -> Array:
        return self.solver.solve(_floored(problem)[0], self.preconditioner, B, tolerance)[0]

    def remaining(self, problem: Problem, cross: Array, prior: Array) -> Array:
        # 2 bᵀx - xᵀAx errs by the square of x's error, and never overstates what is explained.
        solved = self.solve(problem, cross, self.solver.variance_tolerance**0.5)
        excess = product(_floored(problem)[0], solved, self.solver.mesh) - 2 * cross
        return prior + paired(solved, excess, prior.ndim)


class Iterative(Solver):
    """Inference by conjugate gradients, in O(n²) time an iteration and O(n · rank) memory.

    The kernel matrix is computed a tile at a time and never held. Predictions are exact to the
    tolerances. The evidence and its gradient are unbiased estimates, from fixed probes. A solve
    that does not converge raises in a bare call, and gives NaN under tracing.

    Attributes:
        tolerance: A bound on the relative error of the weights, in the norm of K + σ²I.
        variance_tolerance: A bound on the error of a variance, as a share of the prior variance.
        probes: How many random vectors estimate the log-determinant.
        rank: That of the preconditioner. By default it grows with n, up to 1,536.
        max_iterations: When to give up.
        seed: Of the probes.
        mesh: Devices to divide the rows among.
    """

    tolerance: float = eqx.field(static=True, default=1e-5)
    variance_tolerance: float = eqx.field(static=True, default=1e-6)
    probes: int = eqx.field(static=True, default=15)
    rank: int | None = eqx.field(static=True, default=None)
    max_iterations: int = eqx.field(static=True, default=1000)
    seed: int = eqx.field(static=True, default=0)
    mesh: Mesh | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        require_mesh(self.mesh)
        for name in ("tolerance", "variance_tolerance"):
            if not 0 < (value := getattr(self, name)) < 1:
                raise ValueError(f"{name} must lie between 0 and 1, but is {value!r}.")
        for name in ("probes", "max_iterations", *(() if self.rank is None else ("rank",))):
            if not isinstance(value := getattr(self, name), int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive whole number, but is {value!r}.")

    def rank_for(self, rows: int) -> int:
        """The preconditioner's rank. A hard problem repays far more than an easy one loses."""
        return min(rows, self.rank or int(np.clip(rows // 640 * 128, 512, 1536)))

    @property
    def cost(self) -> Cost:
        advice = "Give Iterative a lower rank or a mesh, or use solvers.Inducing(512)."
        return Cost(order=2, is_approximate=True, iterates=True, advice=advice)

    def resolution(self, rows: Array) -> Resolution:
        noise = jnp.maximum(super().resolution(rows).noise, 2 * _least_noise(rows.dtype))
        # The probes' error moves the optimum by more than this gain.
        return Resolution(noise, jnp.maximum(1e-4 * rows, 0.1))

    def solve(
        self, matrix: Covariance, precondition: Preconditioner, B: Array, tolerance: float | None
    ) -> tuple[Array, Solved]:
        """A⁻¹b for each row b of B, differentiable, or NaN; and the record of the iterations."""
        tolerance = tolerance or self.tolerance

        def run(multiply: Any, B: Array) -> tuple[Array, Solved]:
            found = conjugate_gradients(multiply, precondition, B, tolerance, self.max_iterations)
            record = jax.tree.map(lambda a: a.astype(B.dtype), found)  # Tangents must be floats.
            return jnp.where(found.converged, found.solution, jnp.nan), record

        return lax.custom_linear_solve(
            lambda B: product(matrix, B, self.mesh), B, run, symmetric=True, has_aux=True
        )

    def _precondition(self, matrix: Covariance) -> tuple[Preconditioner, Array]:
        return preconditioner(matrix, self.rank_for(len(matrix.X)), self.mesh)

    def _conditioned(self, problem: Problem, tolerance: float) -> IterativeState:
        (matrix, jitter), R = _floored(problem), problem.residual
        precondition, log_det = self._precondition(matrix)
        weight, features = precondition.weight, precondition.features
        keys, outputs = jax.random.split(jax.random.key(self.seed)), R.shape[1]
        own, shared = (
            jnp.copysign(1, jax.random.normal(key, (size, self.probes), R.dtype)).T
            for key, size in zip(keys, (len(R), features.shape[1]), strict=True)
        )
        probes = (own + inner(shared, features)[:, : len(R)]) * jnp.where(weight > 0, 1 / weight, 0)
        solved, record = self.solve(matrix, precondition, jnp.vstack([R.T, probes]), tolerance)
        weights, record = solved[:outputs].T, lax.stop_gradient(record)
        log_det += jnp.mean(record.log_form[outputs:])
        # Noise-free data gets jitter, but a noise that was given is never quietly replaced.
        holds = (record.converged > 0) & (
            (jitter == 0) & _is_sharp(problem) | problem.is_noise_free()
        )
        quadratic = jnp.where(holds, record.quadratic[:outputs].sum(), jnp.nan)
        value = normalise(quadratic, log_det, R, problem.mask)
        value = _with_derivative(
            matrix, R, solved, precondition(probes), lax.stop_gradient(value), solver=self
        )
        report = {
            "converged": record.converged > 0,
            "iterations": record.iterations.astype(jnp.int32),
            "residual": record.residual,
        }
        return IterativeState(value, weights, self, precondition, jitter=jitter, diagnostics=report)

    def condition(self, problem: Problem) -> State:
        return self._conditioned(problem, self.tolerance)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        matrix, _ = _floored(problem)
        weights, _ = self.solve(matrix, self._precondition(matrix)[0], problem.residual.T, None)
        return product(evolve(matrix, noise=0 * matrix.noise), weights, self.mesh).T, weights.T

    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]:
        """Each variance would take a solve, so they are those of the preconditioner's low rank.

        What that misses of a row's prior variance counts as the row's own, as in FITC.
        """
        matrix = problem.covariance()
        basis, U, _ = nystrom(matrix, self.rank_for(len(matrix.X)))
        features = whiten(U, basis(matrix.X).T)
        own = jnp.maximum(matrix.kernel.diagonal(matrix.X) - lengths(features, 1), 0)

        def at_rows(problem: Problem) -> Moments:
            scaled = features.T * problem.masked(lax.rsqrt(problem.noise + own))
            shared = lengths(whiten(precision_factor(inner(scaled, scaled)), features), 1)
            mean = self.fitted(problem)[0]
            return mean, with_own_share(problem, mean, shared + own, own)[1]

        return at_rows

    def score(self, family: Family, point: Array) -> tuple[Array, Array, Array]:
        """The curvature is the average information, from a rough solve."""

        def evidence(point: Array) -> tuple[Array, IterativeState]:
            # The evidence errs by the square of this, which is far below the probes' error.
            state = self._conditioned(family(point), max(self.tolerance, 1e-3))
            return state.evidence, state

        (value, state), gradient = jax.value_and_grad(evidence, has_aux=True)(point)

        def moved(point: Array) -> Array:
            problem = family(point)
            applied = product(_floored(problem)[0], state.weights.T, self.mesh)
            return applied - 2**0.5 * problem.residual.T

        J = jnp.moveaxis(jax.jacfwd(moved)(point), -1, 0)
        multiply = partial(product, _floored(family(point))[0], mesh=self.mesh)
        rough = conjugate_gradients(
            multiply, state.preconditioner, J.reshape(-1, J.shape[-1]), 0.1, self.max_iterations
        ).solution
        left, right = (rows.reshape(len(J), -1) for rows in (rough, multiply(rough)))
        return value, gradient, 0.5 * paired(left, right, 2)

    def failure(self) -> str:
        return (
            f"Iterative did not converge in {self.max_iterations} iterations, or rounding kept it "
            "from the answer, as a noise under 4e-10 of the prior variance does, or 7e-5 in "
            "float32. Raise `rank`, `max_iterations` or the noise, or use another solver. Also "
            "check that the kernel is a valid covariance function."
        )
