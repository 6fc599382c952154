"""The matrix-free solver: conjugate gradients, and a stochastic log-determinant."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.linalg import gaussian
from jaxgp.linalg.conjugate import Solved, conjugate_gradients, product
from jaxgp.linalg.gram import gram, whitener
from jaxgp.linalg.primitives import inner, matmul, paired
from jaxgp.linalg.rows import scattered
from jaxgp.linalg.streaming import devices, map_rows
from jaxgp.modules import evolve
from jaxgp.solvers.base import Pose, Solver, require_memory, require_mesh
from jaxgp.solvers.inducing import Sections
from jaxgp.solvers.low_rank import precision_factor
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import Dual, State


def _least_noise(dtype: np.dtype) -> float:
    """The least that iterations can resolve, as a share of the prior variance."""
    return float(jnp.finfo(dtype).eps) ** 0.6


def _floored(problem: Problem) -> tuple[Covariance, Array]:
    """The matrix with at least that noise, and what that added."""
    matrix = problem.covariance()
    floor = _least_noise(matrix.X.dtype) * matrix.scale()
    lacking = problem.masked(jnp.maximum(floor - matrix.noise - matrix.kernel.white(matrix.X), 0))
    return evolve(matrix, noise=matrix.noise + lacking), lacking.max()


def _nystrom(matrix: Covariance, rank: int) -> tuple[Sections, Array, Array]:
    """The basis, its U, and D^-½, of P = ΦΦᵀ + D: a Nyström approximation on scattered rows.

    The rows do not depend on the hyperparameters, so the evidence is smooth in those.
    """
    live = jnp.ones(len(matrix.X), bool) if matrix.mask is None else matrix.mask
    rows, found = scattered(lax.stop_gradient(matrix.X), live, rank)
    basis = Sections(matrix.kernel, matrix.X[rows], found).spread_out()
    # Inverting P subtracts, so its condition number is held to what the dtype can bear.
    floor = jnp.finfo(matrix.X.dtype).eps ** 0.68 * live.sum() * matrix.scale()
    noise = jnp.maximum(matrix.noise + matrix.kernel.white(matrix.X), floor)
    U, _ = basis.factor(1e-3 * floor[rows] * rank / len(live))
    return basis, U, jnp.where(live, lax.rsqrt(jnp.where(live, noise, 1)), 0)


def _whitened(basis: Sections, V: Array, rows: Array) -> Array:
    """Rows of D^-½ Φ, from rows of X that end in their D^-½."""
    return inner(basis(rows[:, :-1]).T * rows[:, -1:], V)


def _log_det(factor: Array, weight: Array) -> Array:
    """log |P|."""
    logs = jnp.log(jnp.where(weight > 0, weight, 1))
    return gaussian.log_determinant(factor) - 2 * jnp.sum(logs)


class Preconditioner(eqx.Module):
    """P⁻¹ by Woodbury's identity, from D^-½, D^-½ Φ, and the inverse factor of I + ΦᵀD⁻¹Φ."""

    weight: Array
    features: Array
    root: Array

    def __call__(self, R: Array) -> Array:
        R = R * self.weight
        n, extra = R.shape[1], len(self.features) - R.shape[1]
        projected = matmul(jnp.pad(R, ((0, 0), (0, extra))), self.features)
        solved = matmul(inner(projected, self.root), self.root)
        return (R - inner(solved, self.features)[:, :n]) * self.weight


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
        """Its slope is the error of that mean for P in place of A: 0 on average, and much alike."""
        basis, U, weight = _nystrom(matrix, solver.rank_for(len(R)))
        scaled = dual.T / jnp.where(weight > 0, weight, 1)[:, None]
        G, b = gram(basis, U, matrix.X, weight, scaled, mesh=solver.mesh)
        estimate = (jnp.sum(b**2) + jnp.sum(scaled**2)) / len(dual)
        return -0.5 * outputs * (_log_det(precision_factor(G), weight) - estimate)

    change = eqx.filter_jvp(first_order, (matrix, R), tangents[:2])[1]
    if jax.tree.leaves(tangents[0]):
        change += eqx.filter_jvp(control, (lax.stop_gradient(matrix),), tangents[:1])[1]
    return _with_derivative(*primals, solver=solver), change


class IterativeState(Dual):
    """The weights, how well they were found, and what later solves need."""

    solver: "Iterative"
    preconditioner: Preconditioner
    report: dict[str, Array]

    def solve(self, problem: Problem, B: Array, tolerance: float | None = None) -> Array:
        return self.solver.solve(_floored(problem)[0], self.preconditioner, B, tolerance)[0]

    def remaining(self, problem: Problem, basis: Array, prior: Array) -> Array:
        # 2 bᵀx - xᵀAx errs by the square of x's error, and never overstates what is explained.
        solved = self.solve(problem, basis, self.solver.variance_tolerance**0.5)
        excess = product(_floored(problem)[0], solved, self.solver.mesh) - 2 * basis
        return prior + paired(solved, excess, prior.ndim)

    def diagnostics(self) -> dict[str, Array]:
        return self.report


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

    iterates: ClassVar[bool] = True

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

    def check(self, rows: int, dtype: np.dtype) -> None:
        needed = 2 * rows * self.rank_for(rows) * dtype.itemsize / devices(self.mesh)
        advice = "Give it a lower rank or a mesh, or use solvers.Inducing(512)."
        require_memory(self, needed, f"{rows:,} rows", advice)

    def least_gain(self, rows: Array) -> Array:
        """The probes' error moves the optimum by more than this."""
        return jnp.maximum(1e-4 * rows, 0.1)

    def least_noise(self, rows: Array) -> Array:
        return jnp.maximum(super().least_noise(rows), 2 * _least_noise(rows.dtype))

    def pilot_rows(self, rows: int) -> int:
        return min(rows, 2048 if rows < 16_384 else 4096)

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
        """P⁻¹ and log |P|, as constants."""
        matrix, n = lax.stop_gradient(matrix), len(matrix.X)
        basis, U, weight = _nystrom(matrix, self.rank_for(n))
        rows = jnp.pad(jnp.c_[matrix.X, weight], ((0, -n % devices(self.mesh)), (0, 0)), "edge")
        whiten = Partial(_whitened, basis, whitener(U))
        features = map_rows(whiten, rows.at[n:, -1].set(0), len(U), 1024, self.mesh)
        factor = precision_factor(matmul(features.T, features))
        return Preconditioner(weight, features, whitener(factor)), _log_det(factor, weight)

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
        holds = (record.converged > 0) & ((jitter == 0) | problem.is_noise_free())
        quadratic = jnp.where(holds, record.quadratic[:outputs].sum(), jnp.nan)
        value = gaussian.normalise(quadratic, log_det, R, problem.mask)
        value = _with_derivative(
            matrix, R, solved, precondition(probes), lax.stop_gradient(value), solver=self
        )
        report = {
            "converged": record.converged > 0,
            "iterations": record.iterations.astype(jnp.int32),
            "residual": record.residual,
        }
        return IterativeState(value, jitter, weights, self, precondition, report)

    def condition(self, problem: Problem) -> State:
        return self._conditioned(problem, self.tolerance)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        matrix, _ = _floored(problem)
        weights, _ = self.solve(matrix, self._precondition(matrix)[0], problem.residual.T, None)
        return product(evolve(matrix, noise=0 * matrix.noise), weights, self.mesh).T, weights.T

    @property
    def has_curvature(self) -> bool:
        return True

    def score(self, pose: Pose, free: Array) -> tuple[Array, Array, Array]:
        """The curvature is the average information, from a rough solve."""

        def evidence(free: Array) -> tuple[Array, IterativeState]:
            # The evidence errs by the square of this, which is far below the probes' error.
            state = self._conditioned(pose(free), max(self.tolerance, 1e-3))
            return state.evidence, state

        (value, state), gradient = jax.value_and_grad(evidence, has_aux=True)(free)

        def moved(free: Array) -> Array:
            problem = pose(free)
            applied = product(_floored(problem)[0], state.weights.T, self.mesh)
            return applied - 2**0.5 * problem.residual.T

        J = jnp.moveaxis(jax.jacfwd(moved)(free), -1, 0)
        multiply = partial(product, _floored(pose(free))[0], mesh=self.mesh)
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
