"""Titsias's (2009) variational approximation, on m inducing points."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp import arrays
from jaxgp.kernels import Kernel
from jaxgp.kernels.base import terms
from jaxgp.linalg import gaussian
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, matmul, whiten
from jaxgp.linalg.rows import scattered
from jaxgp.modules import evolve
from jaxgp.parameters import Mark, Marked, settle
from jaxgp.solvers import paths
from jaxgp.solvers.base import Solver, require_memory, require_mesh
from jaxgp.solvers.low_rank import Basis, LowRankState, Regression, is_resolved, regress
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import State

# Points are chosen in rounds, each from a pool of fresh rows and the last round's runners-up.
_POOL, _KEPT, _ROUNDS, _BATCH = 768, 256, 32, 64


class Sections(Basis):
    """k(z, ·) for some points z, of which `live` ones count."""

    points: Array
    live: Array | None = None

    def __call__(self, X: Array, term: int | None = None) -> Array:
        kernel = self.kernel if term is None else terms(self.kernel)[term]
        values = kernel.cross(self.points, X)
        return values if self.live is None else jnp.where(self.live[:, None], values, 0)

    def spread_out(self) -> "Sections":
        """The same points, ordered so that each is the farthest from those before.

        U's pivots then fall steadily. A small one early on would cost a gradient all its digits.
        """
        K = lax.stop_gradient(self.kernel.cross(self.points, self.points))
        variances = jnp.diagonal(K)

        def take(nearest: Array, _: None) -> tuple[Array, Array]:
            pick = jnp.argmax(nearest)
            distances = variances[pick] + variances - 2 * K[pick]
            return jnp.minimum(nearest, distances).at[pick].set(-jnp.inf), pick

        order = lax.scan(take, jnp.full_like(K[0], jnp.inf), length=len(K))[1]
        return Sections(self.kernel, *jax.tree.map(lambda a: a[order], (self.points, self.live)))

    def factor(self, nugget: Array | float = 0.0) -> tuple[Array, Array]:
        """U, and all that was added to the diagonal of k(Z, Z) for it.

        Pivots near rounding error would let the basis claim more variance than the kernel has, so
        some is always added. That makes the points noisy, which leaves the bound a bound.
        """
        K = self.kernel.cross(self.points, self.points)
        scale = jnp.mean(jnp.diagonal(K))
        eps = jnp.finfo(K.dtype).eps
        added = nugget + 8 * eps * (jnp.diagonal(K) + eps * scale)
        U, jitter = gaussian.cholesky(Explicit(K, jnp.diagonal(K) + added, scale, self.live))
        return U, added + jitter


def _greedy(schur: Array, live: Array, count: int) -> tuple[Array, Array]:
    """The first pivots of a Cholesky factorisation, largest first, and the diagonal left."""

    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple, Array]:
        rows, left = carry
        pivot = jnp.argmax(left)
        scale = jnp.where(left[pivot] > 0, lax.rsqrt(left[pivot]), 0)
        row = scale * (schur[pivot] - matmul(rows[:, pivot], rows))
        return (rows.at[k].set(row), (left - row**2).at[pivot].set(-jnp.inf)), pivot

    start = jnp.zeros_like(schur[:count]), jnp.where(live, jnp.diagonal(schur), -jnp.inf)
    (_, left), pivots = lax.scan(step, start, jnp.arange(count))
    return pivots, left


def choose_points(kernel: Kernel, X: Array, live: Array, count: int) -> Array:
    """Rows of X by pivoted Cholesky: each is, of its pool, the least explained by those before."""
    if count >= len(X):
        return X
    (kernel, X), size = lax.stop_gradient((kernel, X)), _KEPT + _POOL
    if len(X) <= size:
        order, found = scattered(X, live, len(X))
        return X[order[_greedy(kernel.cross(X[order], X[order]), found, count)[0]]]
    batch = min(-(-count // min(-(-len(X) // _POOL), _ROUNDS)), _BATCH)
    rounds = -(-count // batch)
    order, found = scattered(X, live, min(len(X), rounds * _POOL + _KEPT))

    def fresh(start: Array | int, rows: int) -> Array:
        return X[order[(start + jnp.arange(rows)) % found.sum().clip(1)]]

    def add(carry: tuple[Array, Array], turn: Array) -> tuple[tuple, None]:
        points, pool = carry[0], jnp.vstack([carry[1], fresh(_KEPT + turn * _POOL, _POOL)])
        chosen = Sections(kernel, points, jnp.arange(len(points)) < turn * batch)
        explained = whiten(chosen.factor()[0], chosen(pool).T)
        schur = kernel.cross(pool, pool) - inner(explained, explained)
        pivots, left = _greedy(schur, jnp.ones(size, bool), batch)
        points = lax.dynamic_update_slice_in_dim(points, pool[pivots], turn * batch, 0)
        return (points, pool[lax.top_k(left, _KEPT)[1]]), None

    empty = jnp.broadcast_to(X[order[0]], (rounds * batch, X.shape[1]))
    return lax.scan(add, (empty, fresh(0, _KEPT)), jnp.arange(rounds))[0][0][:count]


class InducingState(LowRankState):
    """Also keeps the nugget of the points, and how far an upper bound is above the evidence."""

    nugget: Array
    gap: Array

    def drawn(self, problem: Problem, key: Array, num: int) -> State:
        assert isinstance(self.functions, Sections) and self.whitener is not None
        scatter = self.scatter(key, num)
        prior = paths.prior(problem.kernel, key, self.functions.points, len(scatter))
        change = scatter - whiten(self.whitener, paths.perturbed(prior, self.nugget, key).T)
        weights = jnp.tile(self.weights, num) + whiten(self.whitener, change, transpose=True).T
        return evolve(self, weights=weights)

    def diagnostics(self) -> dict[str, Array]:
        return {"gap": self.gap}


class Inducing(Solver):
    """An approximation on m points, in O(n m²) time, and O(m²) memory besides the data.

    The evidence becomes a lower bound. `Posterior.diagnostics["gap"]` is how far above it an upper
    bound lies: where that is small, m is enough.

    Args:
        points: An `(m, d)` array, or how many rows to choose from the data. A fit tunes them unless
            they are `fixed`.
        mesh: Devices to divide the rows among.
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

    def check(self, rows: int, dtype: np.dtype) -> None:
        count = min(self.count, rows) if self.points is None else self.count
        needed = 12 * count**2 * dtype.itemsize
        require_memory(self, needed, f"{count:,} points", "Use fewer points.")

    def least_gain(self, rows: Array) -> Array:
        """Points cross plateaus on their way, so a fit is patient while its steps are cheap."""
        return super().least_gain(rows) * jnp.minimum(rows / 50_000, 1)

    def least_noise(self, rows: Array) -> Array:
        """The bound's rounding grows as n, and the evidence's own error bar as √n."""
        return 100 * jnp.sqrt(rows) * jnp.finfo(rows.dtype).eps

    def failure(self) -> str:
        return (
            "Inducing gave NaN. The noise may be too small, beside the prior variance or beside y "
            "less its mean, for the bound to be resolved on so many rows: raise it, or use "
            "another solver. Or else: " + super().failure()
        )

    def pilot_rows(self, rows: int) -> int:
        return min(rows, int(np.clip(4 * self.count, 512, 2048)))

    def placed(self, problem: Problem) -> Solver:
        if self.points is not None:
            return self
        points = choose_points(problem.kernel, problem.X, problem.live, self.count)
        return evolve(self, points=points)

    def moved(self, move: Callable[[Array], Array]) -> Solver:
        return self if self.points is None else evolve(self, points=move(self.points))

    def _reduced(self, problem: Problem) -> tuple[Sections, Array, Array, Regression]:
        points = self.placed(problem).points  # type: ignore[attr-defined]
        if points.shape[1] != problem.X.shape[1]:
            raise ValueError(
                f"Inducing's points have {points.shape[1]} columns, but X has {problem.X.shape[1]}."
            )
        basis = Sections(problem.kernel, points).spread_out()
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
        return InducingState(bound, regression.jitter, weights, basis, U, factor, nugget, gap)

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
    deviation = jnp.sqrt(outputs * problem.live.sum(dtype=penalty.dtype) / 2)
    holds = (rounding <= deviation / 4 + 1e-3 * penalty) | problem.is_noise_free()
    holds &= is_resolved(regression.G, factor)
    return (regression.evidence(factor, quadratic) - penalty) * jnp.where(
        holds, 1, jnp.nan
    ), penalty
