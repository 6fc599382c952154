"""The matrix-free solver: conjugate gradients, and a stochastic log-determinant."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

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
from jaxgp.solvers.iterative.conjugate_gradients import Operator, Solved, conjugate_gradients
from jaxgp.solvers.iterative.control import control
from jaxgp.solvers.iterative.preconditioner import Preconditioner, nystrom, scattered_pattern
from jaxgp.solvers.iterative.state import IterativeState
from jaxgp.solvers.limits import require_count, require_mesh
from jaxgp.solvers.low_rank.regression import precision_factor
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.protocols import Family
from jaxgp.solvers.state import Moments, State, sum_rounding, with_own_share
from jaxgp.solvers.vecchia.search import Pattern


def _least_noise(dtype: np.dtype) -> float:
    """The least that iterations can resolve, as a share of the prior variance."""
    return float(jnp.finfo(dtype).eps) ** 0.6


def _is_sharp(problem: Problem) -> Array:
    """Whether the rounding error of a mean, a sum over all rows, is small beside the noise."""
    prior = problem.kernel.diagonal(problem.X)
    signal = problem.masked(prior / (problem.noise + problem.kernel.white(problem.X)))
    return sum_rounding(signal.sum() ** 2 / problem.observed.sum(dtype=prior.dtype).clip(1)) < 0.1


@eqx.filter_custom_jvp
def _with_derivative(
    matrix: Covariance, R: Array, solved: Array, probes: tuple, value: Array, *, solver: "Iterative"
) -> Array:
    """The evidence, given A⁻¹ of the residuals and probes z; and z and P."""
    return value


@_with_derivative.def_jvp
def _evidence_jvp(primals: tuple, tangents: tuple, *, solver: "Iterative") -> tuple[Array, Array]:
    matrix, R, solved, (probes, P), _ = primals
    outputs, dual = R.shape[1], P(probes)

    def first_order(matrix: Covariance, R: Array) -> Array:
        """½ αᵀAα - αᵀr, and tr(A⁻¹ dA) as the mean of (P⁻¹z)ᵀ dA (A⁻¹z)."""
        left = jnp.vstack([solved[:outputs], -outputs / len(dual) * dual])
        moved = solver.multiplier(matrix)(solved)
        return 0.5 * jnp.sum(left * moved) - jnp.sum(solved[:outputs].T * R)

    def error(matrix: Covariance) -> Array:
        return -0.5 * outputs * control(matrix, P, probes, solver.mesh)

    change = eqx.filter_jvp(first_order, (matrix, R), tangents[:2])[1]
    if jax.tree.leaves(tangents[0]):
        change += eqx.filter_jvp(error, (lax.stop_gradient(matrix),), tangents[:1])[1]
    return _with_derivative(*primals, solver=solver), change


class Iterative(Solver):
    """Inference by conjugate gradients, in O(n²) time an iteration and O(n · rank) memory.

    The kernel matrix is computed a tile at a time and never held. Predictions are exact to the
    tolerances. The evidence and its gradient are unbiased estimates, from fixed probes. A solve
    that does not converge raises in a bare call, and gives NaN under tracing.

    Attributes:
        tolerance: The relative error of the weights, in the norm of K + σ²I.
        variance_tolerance: The error of a variance, as a share of the prior variance.
        probes: How many random vectors estimate the log-determinant.
        rank: That of the preconditioner. By default it grows with n, from 512 to 1,536.
        max_iterations: When to give up.
        seed: Of the probes.
        mesh: Devices to divide the rows among.
        neighbours: How many the preconditioner gives each row, for what its low rank misses.
            By default 30, and for thousands of rows in over three columns, up to 160.

    >>> gp = jaxgp.GP(kernels.RBF(), solver=jaxgp.solvers.Iterative(tolerance=1e-6))
    """

    state: ClassVar[type[IterativeState]] = IterativeState

    tolerance: float = eqx.field(static=True, default=1e-5)
    variance_tolerance: float = eqx.field(static=True, default=1e-6)
    probes: int = eqx.field(static=True, default=15)
    rank: int | None = eqx.field(static=True, default=None)
    max_iterations: int = eqx.field(static=True, default=1000)
    seed: int = eqx.field(static=True, default=0)
    mesh: Mesh | None = eqx.field(static=True, default=None)
    neighbours: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        require_mesh(self.mesh)
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:  # Chosen from the number of rows.
                continue
            if name in ("tolerance", "variance_tolerance") and not 0 < (value or 0) < 1:
                raise ValueError(f"{name} must lie between 0 and 1, but is {value!r}.")
            if name in ("probes", "max_iterations", "rank"):
                require_count(value, name)
        require_count(self.neighbours or 0, "neighbours", 0)

    def rank_for(self, rows: int) -> int:
        """The preconditioner's rank, which has more to do if there are no neighbours."""
        usual = rows // (640 if self.neighbours == 0 else 2048) * 128
        return min(rows, self.rank or int(np.clip(usual, 512, 1536)))

    def probes_for(self, rows: int) -> int:
        """How many probes there are."""
        return self.probes

    @property
    def variance_error(self) -> float:
        """What a solve for a variance aims at."""
        return self.variance_tolerance

    def matrix(self, problem: Problem, *, unwrap: bool = True) -> tuple[Covariance, Array]:
        """The covariance with the least noise that iterations need, and what that added."""
        return problem.covariance(unwrap=unwrap).floored(_least_noise(problem.X.dtype))

    def multiplier(self, matrix: Covariance) -> Operator:
        """From rows b to rows A b."""
        return partial(product, matrix, mesh=self.mesh)

    def pattern(self, problem: Problem) -> Pattern:
        """The preconditioner's. At full rank, nothing is left for neighbours to explain."""
        n, d = problem.X.shape
        usual = 30 if d <= 3 else int(np.clip(min(20 * d, n // 160), 30, 160))
        count = usual if self.neighbours is None else self.neighbours
        return scattered_pattern(problem, count * (self.rank_for(n) < n))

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
            self.multiplier(matrix), B, run, symmetric=True, has_aux=True
        )

    def _precondition(self, matrix: Covariance, pattern: Pattern) -> Preconditioner:
        rank = self.rank_for(len(matrix.X))
        return Preconditioner.of(lax.stop_gradient(matrix), pattern, rank, self.mesh)

    def _conditioned(self, problem: Problem, tolerance: float) -> IterativeState:
        (matrix, jitter), R, pattern = self.matrix(problem), problem.residual, self.pattern(problem)
        precondition, outputs = self._precondition(matrix, pattern), R.shape[1]
        probes = precondition.probes(jax.random.key(self.seed), self.probes_for(len(R)))
        solved, record = self.solve(matrix, precondition, jnp.vstack([R.T, probes]), tolerance)
        weights, record = solved[:outputs].T, lax.stop_gradient(record)
        log_det = precondition.log_det() + jnp.mean(record.log_form[outputs:])
        # Noise-free data gets jitter, but a noise that was given is never quietly replaced.
        holds = (record.converged > 0) & (
            (jitter == 0) & _is_sharp(problem) | problem.is_noise_free()
        )
        quadratic = jnp.where(holds, record.quadratic[:outputs].sum(), jnp.nan)
        value = normalise(quadratic, log_det, R, problem.mask)
        drawn = probes, precondition
        value = _with_derivative(matrix, R, solved, drawn, lax.stop_gradient(value), solver=self)
        report = {
            "converged": record.converged > 0,
            "iterations": record.iterations.astype(jnp.int32),
            "residual": record.residual,
        }
        return self.state(value, weights, self, precondition, jitter=jitter, diagnostics=report)

    def condition(self, problem: Problem) -> State:
        return self._conditioned(problem, self.tolerance)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        return self._fitted(problem, self.pattern(problem))

    def _fitted(self, problem: Problem, pattern: Pattern) -> tuple[Array, Array]:
        matrix, _ = self.matrix(problem)
        weights, _ = self.solve(
            matrix, self._precondition(matrix, pattern), problem.residual.T, None
        )
        return self.multiplier(evolve(matrix, noise=0 * matrix.noise))(weights).T, weights.T

    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]:
        """Each variance would take a solve, so they are those of the preconditioner's low rank.

        What that misses of a row's prior variance counts as the row's own, as in FITC.
        """
        matrix, pattern = problem.covariance(), self.pattern(problem)
        features, _ = nystrom(matrix, pattern.order[: self.rank_for(len(matrix.X))])
        own = jnp.maximum(matrix.kernel.diagonal(matrix.X) - lengths(features, 1), 0)

        def at_rows(problem: Problem) -> Moments:
            scaled = features.T * problem.masked(lax.rsqrt(problem.noise + own))
            shared = lengths(whiten(precision_factor(inner(scaled, scaled)), features), 1)
            mean = self._fitted(problem, pattern)[0]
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
            applied = self.multiplier(self.matrix(problem)[0])(state.weights.T)
            return applied - 2**0.5 * problem.residual.T

        J = jnp.moveaxis(jax.jacfwd(moved)(point), -1, 0)
        multiply = self.multiplier(self.matrix(family(point))[0])
        rough = conjugate_gradients(
            multiply, state.preconditioner, J.reshape(-1, J.shape[-1]), 0.1, self.max_iterations
        ).solution
        left, right = (rows.reshape(len(J), -1) for rows in (rough, multiply(rough)))
        return value, gradient, 0.5 * paired(left, right, 2)

    def failure(self) -> str:
        return (
            f"{type(self).__name__} did not converge in {self.max_iterations} iterations, or "
            "rounding kept it from the answer, as a noise under 4e-10 of the prior variance does, "
            "or 7e-5 in float32. Raise `rank`, `max_iterations` or the noise, or use another "
            "solver. Also check that the kernel is a valid covariance function."
        )
