"""The iterative solver for rows on a lattice, whose products take O(n log n) time."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.data.arrays import is_traced
from jaxgp.kernels import Kernel
from jaxgp.linalg.primitives import all_in_batch
from jaxgp.linalg.streaming import map_rows
from jaxgp.modules import evolve
from jaxgp.solvers.base import Cost, Solver
from jaxgp.solvers.grid.lattice import Lattice, survey
from jaxgp.solvers.grid.products import Nodes
from jaxgp.solvers.iterative.conjugate_gradients import Operator
from jaxgp.solvers.iterative.solver import Iterative
from jaxgp.solvers.iterative.state import IterativeState
from jaxgp.solvers.limits import require_count
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.state import Moments, PathwiseUpdate, Query
from jaxgp.solvers.vecchia.kriging import krige
from jaxgp.solvers.vecchia.search import Pattern
from jaxgp.solvers.vecchia.solver import Vecchia

# Past this many rows, a solve for each variance is not the default.
_MOST_SOLVED = 10_000


@eqx.filter_custom_jvp
def _mean(state: "GridState", problem: Problem, X: Array) -> Array:
    """One product gives it at every node. A chunk with a point off them takes the plain sum."""
    nodes = Nodes.of(state.solver.lattice, problem.X)
    field = nodes.convolver(problem.kernel, problem.X)(state.weights.T).T
    seen = set().union(*problem.kernel.couplings(tuple(range(X.shape[1]))))
    held = np.array([c in seen and c not in nodes.lattice.columns for c in range(X.shape[1])])

    def of_chunk(X: Array) -> Array:
        node, is_on = nodes.locate(X, 1e-9)
        is_on = all_in_batch(is_on.all() & ~jnp.any(held & (nodes.point != X)))
        return lax.cond(is_on, lambda: field[node], lambda: IterativeState.mean(state, problem, X))

    return map_rows(of_chunk, X, 2**11)


@_mean.def_jvp
def _mean_jvp(primals: tuple, tangents: tuple) -> tuple:
    value, change = eqx.filter_jvp(IterativeState.mean, primals, tangents)
    return value, jnp.zeros_like(value) if change is None else change


class GridState(IterativeState):
    """Its means at the nodes take one product. Rounded coordinates count as their nodes'."""

    def mean(self, problem: Problem, X: Array) -> Array:
        mean: Any = _mean if len(X) > 32 else IterativeState.mean
        return mean(self, *self.solver.snapped(problem, X))

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        return super().sample_paths(self.solver.snapped(problem, problem.X)[0], key, num)

    def predict(self, problem: Problem, query: Query) -> Moments:
        problem, X = self.solver.snapped(problem, query.X)
        query = query._replace(X=X)
        is_solved = self.solver.variance_tolerance or len(problem.X) <= _MOST_SOLVED
        if is_solved or query.full_cov or any(part is not None for part in query[2:]):
            return super().predict(problem, query)
        around = self.solver.local(problem).around(problem, query.X)
        _, variance = krige(
            problem, query, self.solver.matrix(problem)[0], around, problem.residual
        )
        return self.mean(problem, query.X), variance


@jax.custom_jvp
def _refuse_derivative(X: Array) -> Array:
    return X


@_refuse_derivative.defjvp
def _refusal(*_: Any) -> Any:
    raise TypeError("Grid has no derivative in X, whose rows cannot leave their lattice.")


class Grid(Iterative):
    """`Iterative` for rows on a lattice of up to three axes, with gaps and in any order.

    On even axes it takes any stationary kernel, by FFT. On uneven ones it takes sums of products
    over the axes, by Kronecker factors. Means are exact to the tolerance.

    Args:
        tolerance: The relative error of the weights, in the norm of K + σ²I.
        variance_tolerance: The error of a variance, as a share of the prior variance. By default it
            is 10⁻⁶ to 10,000 rows. Past that, a variance is `Vecchia`'s, which is an upper bound.
        probes: How many random vectors estimate the log-determinant. By default 15, falling to 3
            for large data.
        rank: That of the preconditioner. By default 512, falling to 32.
        max_iterations: When to give up.
        seed: Of the probes.
        neighbours: How many the preconditioner gives each row.

    Attributes:
        lattice: What a call last found in an X that was not traced.

    >>> gp = jaxgp.GP(kernels.Matern32(), solver=jaxgp.solvers.Grid())
    """

    state: ClassVar[type[IterativeState]] = GridState

    variance_tolerance: float | None = eqx.field(static=True, default=None)  # type: ignore[assignment]
    probes: int | None = eqx.field(static=True, default=None)  # type: ignore[assignment]
    neighbours: int = eqx.field(static=True, default=15, kw_only=True)
    lattice: Lattice | None = eqx.field(
        static=True, default=None, kw_only=True, converter=lambda given: given and Lattice(*given)
    )

    def __check_init__(self) -> None:
        require_count(self.neighbours, "neighbours")
        if self.mesh is not None:
            raise ValueError("Grid runs on one device, and takes no mesh.")

    @property
    def cost(self) -> Cost:
        advice = "Give Grid a lower rank or fewer probes, or use solvers.Vecchia()."
        return Cost(is_approximate=True, iterates=True, advice=advice, stand_in=Vecchia())

    def rank_for(self, rows: int) -> int:
        return min(rows, self.rank or int(np.clip(2**22 // rows // 32 * 32, 32, 512)))

    def probes_for(self, rows: int) -> int:
        return self.probes or int(np.clip(2**18 // rows, 3, 15))

    @property
    def variance_error(self) -> float:
        return self.variance_tolerance or 1e-6

    def surveyed(self, kernel: Kernel, X: Any, observed: Any) -> Solver:
        if is_traced(X):
            _refuse_derivative(X)
            return self
        X = np.asarray(X)
        seen = np.isfinite(X).all(axis=1) if is_traced(observed) else np.asarray(observed)
        return evolve(self, lattice=survey(kernel, X, seen))

    def prepare(self, problem: Problem) -> Solver:
        if self.lattice is None:
            raise ValueError(
                "Grid cannot find the lattice of a traced X. Close over X, or first call "
                "gp = jaxgp.initialize(gp, X, y), which keeps the lattice's shape."
            )
        return self

    def snapped(self, problem: Problem, X: Array) -> tuple[Problem, Array]:
        """A problem and some points on the nodes, as the products take them to be."""
        assert self.lattice is not None
        nodes = Nodes.of(self.lattice, problem.X)
        return evolve(problem, X=nodes.snapped(problem.X, problem.X)), nodes.snapped(X, problem.X)

    def local(self, problem: Problem) -> Vecchia:
        """The solver whose neighbours it borrows."""
        return Vecchia(self.neighbours).prepare(problem)

    def matrix(self, problem: Problem, *, unwrap: bool = False) -> tuple[Covariance, Array]:
        return super().matrix(self.snapped(problem, problem.X)[0], unwrap=unwrap)

    def multiplier(self, matrix: Covariance) -> Operator:
        assert self.lattice is not None
        nodes, mask = Nodes.of(self.lattice, matrix.X), matrix.mask
        convolve, node = nodes.convolver(matrix.kernel, matrix.X), nodes.locate(matrix.X)[0]
        own = matrix.noise + matrix.kernel.white(matrix.X)
        if mask is None:
            return lambda B: convolve(B)[:, node] + own * B
        return lambda B: jnp.where(mask, convolve(B * mask)[:, node] + own * B, B)

    def pattern(self, problem: Problem) -> Pattern:
        if self.rank_for(len(problem.X)) == len(problem.X):
            return super().pattern(problem)
        return self.local(problem).search(problem).pattern(self.neighbours)

    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]:
        """Each variance would take a solve, so they come from each row's neighbours."""
        if self.rank_for(len(problem.X)) == len(problem.X):
            return super().marginals(problem)
        local, pattern = self.local(problem).marginals(problem), self.pattern(problem)
        return lambda problem: (self._fitted(problem, pattern)[0], local(problem)[1])

    def failure(self) -> str:
        return f"{super().failure()} If X was traced, it may also be off the lattice."
