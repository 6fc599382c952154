"""Titsias's (2009) variational approximation (SGPR), on m inducing points."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp.data import arrays
from jaxgp.linalg.primitives import lengths, matmul, whiten
from jaxgp.linalg.streaming import map_rows
from jaxgp.marks import Mark, Marked, settle
from jaxgp.modules import evolve
from jaxgp.solvers import paths
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.limits import require_mesh
from jaxgp.solvers.low_rank.points import InducingBasis, choose_rows, inverse_root
from jaxgp.solvers.low_rank.regression import (
    LowRankState,
    Regression,
    effective_noise,
    is_resolved,
    precision_factor,
    regress,
)
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    PathwiseUpdate,
    State,
)


class InducingState(LowRankState):
    """Also keeps the nugget of the points."""

    nugget: Array

    def missed(self, problem: Problem) -> Array:
        def explained(X: Array) -> Array:
            return lengths(self._whitened(self.functions(X).T), 1)

        return effective_noise(problem)[1] - map_rows(explained, problem.X, len(self.weights), 512)

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        assert isinstance(self.functions, InducingBasis) and self.whitener is not None
        scatter = self.scatter(key, num)
        prior = paths.prior(problem.kernel, key, self.functions.points, len(scatter))
        change = scatter - whiten(self.whitener, paths.perturbed(prior, self.nugget, key).T)
        weights = jnp.tile(self.weights, num) + whiten(self.whitener, change, transpose=True).T
        return PathwiseUpdate(evolve(self, weights=weights), key)


class Inducing(Solver):
    """An approximation on m points, in O(n m²) time, and O(m²) memory besides the data.

    The evidence becomes a lower bound. `Posterior.diagnostics["gap"]` is how far above it an upper
    bound lies: where that is small, m is enough.

    Args:
        points: An `(m, d)` array, or how many rows to choose from the data. A fit tunes them unless
            they are `fixed`.
        mesh: Devices to divide the rows among.

    >>> gp = jaxgp.GP(kernels.RBF(), solver=jaxgp.solvers.Inducing(256))
    """

    points: Array | None
    count: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def __init__(self, points: Any, *, mesh: Mesh | None = None):
        given = points if isinstance(points, Marked) else Marked(points, Mark())
        values, self.mesh = arrays.as_real(given.value, "points"), mesh
        require_mesh(mesh)
        is_count = values.ndim == 0
        if not values.size or is_count and (values.dtype.kind not in "iu" or values < 1):
            raise ValueError(f"points must be an array or a positive count, but is {given.value}.")
        if is_count:
            self.points, self.count = None, int(values)
            mark = dataclasses.replace(given.mark, role="points")
        else:
            values = arrays.as_points(values, "points")
            self.points, mark = settle(Marked(values, given.mark), "points", "points")
            self.count = len(values)
        self.marks = (("points", mark),)

    @property
    def cost(self) -> Cost:
        return Cost(is_approximate=True, rank=self.count, advice="Give Inducing fewer points.")

    def prepare(self, problem: Problem) -> Solver:
        X, points = problem.X, self.points
        if points is None:
            points = X[choose_rows(problem.kernel, X, problem.observed, self.count)]
        if points.shape[1] != X.shape[1]:
            raise ValueError(
                f"Inducing's points have {points.shape[1]} columns, but X has {X.shape[1]}."
            )
        return evolve(self, points=points)

    def resolution(self, rows: Array) -> Resolution:
        # The bound's rounding grows as n, and the evidence's own error bar as √n.
        noise = 100 * jnp.sqrt(rows) * jnp.finfo(rows.dtype).eps
        # Points cross plateaus on their way, so a fit is patient while its steps are cheap.
        return Resolution(noise, super().resolution(rows).gain * jnp.minimum(rows / 50_000, 1))

    def failure(self) -> str:
        return (
            "Inducing gave NaN. The noise may be too small, beside the prior variance or beside y "
            "less its mean, for the bound to be resolved on so many rows: raise it, or use "
            "another solver. Or else: " + super().failure()
        )

    def _basis(self, problem: Problem) -> InducingBasis:
        assert self.points is not None
        return InducingBasis(problem.kernel, self.points)

    def order(self, problem: Problem) -> Array:
        return self._basis(problem).order()

    def features(self, problem: Problem, order: Array) -> Callable[[Array], Array]:
        basis = self._basis(problem).spread_out(order)
        V = inverse_root(basis)
        return lambda X: matmul(V, basis(X))

    def state(self, problem: Problem, order: Array, mean: Array, precision: Array) -> State:
        basis = self._basis(problem).spread_out(order)
        U, nugget = basis.factor()
        factor = precision_factor(precision - jnp.eye(len(U), dtype=U.dtype))
        weights, zero = whiten(U, mean, transpose=True).T, jnp.zeros((), U.dtype)
        return InducingState(zero, weights, basis, U, factor, nugget, jitter=zero)

    def _reduced(self, problem: Problem) -> tuple[InducingBasis, Array, Array, Regression]:
        basis = self._basis(problem).spread_out()
        U, nugget = basis.factor()
        return basis, U, nugget, regress(problem, basis, U, self.mesh)

    def condition(self, problem: Problem) -> State:
        basis, U, nugget, regression = self._reduced(problem)
        factor, weights, quadratic = regression.solved()
        bound, penalty = _bound(problem, regression, factor, quadratic)
        # K ≤ Q + missed · N bounds the quadratic form, as K ≥ Q does the determinant.
        least = regression.solved(1 + jnp.maximum(regression.missed, 0))[2]
        gap = jnp.maximum(penalty + 0.5 * (quadratic - least), 0)
        weights = whiten(U, weights, transpose=True).T
        return InducingState(
            bound,
            weights,
            basis,
            U,
            factor,
            nugget,
            jitter=regression.jitter,
            diagnostics={"gap": gap},
        )

    def evidence(self, problem: Problem) -> Array:
        regression = self._reduced(problem)[3]
        factor, _, quadratic = regression.solved()
        return _bound(problem, regression, factor, quadratic)[0]


def _bound(
    problem: Problem, regression: Regression, factor: Array, quadratic: Array
) -> tuple[Array, Array]:
    """The bound, and its penalty for the variance that the points miss."""
    penalty = 0.5 * regression.b.shape[1] * regression.missed
    # Both that and the quadratic form are differences of sums that grow as the noise falls.
    outputs, eps = regression.b.shape[1], jnp.finfo(penalty.dtype).eps
    rounding = eps * (regression.squares + 4 * outputs * jnp.trace(regression.G))
    deviation = jnp.sqrt(outputs * problem.observed.sum(dtype=penalty.dtype) / 2)
    holds = (rounding <= deviation / 4 + 1e-3 * penalty) | problem.is_noise_free()
    holds &= is_resolved(regression.G, factor)
    return (regression.evidence(factor, quadratic) - penalty) * jnp.where(
        holds, 1, jnp.nan
    ), penalty
