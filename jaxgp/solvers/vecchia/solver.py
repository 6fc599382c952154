"""Vecchia's (1988) approximation, in which each observation depends on its nearest earlier ones."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.kernels import Kernel
from jaxgp.linalg.gaussian import normalise
from jaxgp.marks import Mark
from jaxgp.modules import evolve
from jaxgp.solvers import paths
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.limits import require_count, require_mesh
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.protocols import Family
from jaxgp.solvers.state import Moments, PathwiseUpdate, Query, State, left_out, with_own_share
from jaxgp.solvers.vecchia import information
from jaxgp.solvers.vecchia.factor import InverseFactor, block_rows, covariance_block
from jaxgp.solvers.vecchia.kriging import krige
from jaxgp.solvers.vecchia.metric import search_lengthscales
from jaxgp.solvers.vecchia.search import Search


class VecchiaState(State):
    """The sparse factor, and the values at the rows that a mean is a weighted sum of."""

    values: Array
    factor: InverseFactor
    solver: "Vecchia"

    def predict(self, problem: Problem, query: Query) -> Moments:
        around = self.solver.around(problem, query.X)
        return krige(problem, query, self.solver.matrix(problem)[0], around, self.values)

    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]:
        """See `protocols.solved`."""
        return {"values": problem.residual}, self.factor.times(self.factor.whiten(problem.residual))

    def leave_one_out(self, problem: Problem) -> Moments:
        precisions = problem.masked(self.factor.precisions(), 1)
        return left_out(problem.residual, self.solved(problem)[1], precisions)

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """A prior draw at the points and the rows around them is moved onto the data."""
        around, (n, outputs) = self.solver.around(problem, X), problem.residual.shape
        used = jnp.unique(around, size=min(around.size, n + 1), fill_value=-1)
        is_used = jnp.append(used >= 0, jnp.ones(len(X), bool))
        points = jnp.vstack([problem.X[used], X])
        prior = self.solver.draws(problem.kernel, key, points, is_used, num * outputs)
        matrix = self.solver.matrix(problem)[0]
        seen = paths.perturbed(prior[: len(used)], matrix.noise[used], key)
        seen = jnp.zeros((n + 1, num * outputs), X.dtype).at[used].set(seen)[:n]
        update = krige(problem, Query(X), matrix, around, paths.misfit(problem, seen))[0]
        return paths.by_draw(prior[len(used) :] + update, num)

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        misfit = paths.random_misfit(problem, self.jitter, key, num)
        return PathwiseUpdate(evolve(self, values=misfit), key)


class Vecchia(Solver):
    """Nearest neighbours, for large rough fields, in O(n m³) time and O(n m) memory.

    p(y) is approximated by Πᵢ p(yᵢ | its m nearest earlier rows), which is exact if those are all
    of them. A prediction is from the 2m rows nearest to its point, and 2m at growing distances.

    Args:
        neighbours: m.
        mesh: Devices to divide the rows among.

    Attributes:
        lengthscale: Each column's unit of distance. It follows the kernel, until `initialize` or a
            fit stores it.
        budget: During a fit, how many rows' terms stand for them all.

    >>> gp = jaxgp.GP(kernels.Matern12(), 0.1, solver=jaxgp.solvers.Vecchia(1))
    >>> round(float(jaxgp.log_marginal_likelihood(gp, [0, 1], [0, 0])), 3)
    -1.874
    """

    neighbours: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)
    lengthscale: Array | None
    budget: Array | None

    def __init__(self, neighbours: int = 30, *, mesh: Mesh | None = None):
        require_mesh(mesh)
        self.neighbours, self.mesh = require_count(neighbours, "neighbours"), mesh
        self.lengthscale = self.budget = None
        self.marks = (("lengthscale", Mark("span", fixed=True)),)

    def __repr__(self) -> str:
        return f"Vecchia(neighbours={self.neighbours})"

    @property
    def cost(self) -> Cost:
        advice = "Give Vecchia fewer neighbours."
        return Cost(is_approximate=True, advice=advice, overhead=1000 * self.neighbours**2)

    def prepare(self, problem: Problem) -> "Vecchia":
        lengthscale, columns = self.lengthscale, problem.X.shape[1]
        if lengthscale is not None and problem.stacked > 1 and len(lengthscale) < columns:
            lengthscale = jnp.append(lengthscale, np.inf)  # All outputs at a point are as near.
        if lengthscale is None or len(lengthscale) != columns:
            lengthscale = search_lengthscales(problem, self.neighbours)
        return evolve(self, lengthscale=lengthscale)

    def refreshed(self) -> Solver:
        return evolve(self, lengthscale=None)

    def thinned(self, budget: Array) -> Solver:
        return evolve(self, budget=budget)

    def _least_noise(self, dtype: Any) -> float:
        """What a block can resolve, as a share of the prior variance."""
        return 8 * min(max(self.neighbours, 8), 100) * float(jnp.finfo(dtype).eps)

    def resolution(self, rows: Array) -> Resolution:
        noise = jnp.asarray(10 * self._least_noise(rows.dtype), rows.dtype)
        # Another order of the rows would move the evidence by far more than this gain.
        gain = jnp.clip(5e-6 * rows, max=jnp.maximum(0.5, super().resolution(rows).gain))
        return Resolution(
            noise, gain * (1 if self.budget is None else jnp.maximum(rows / self.budget, 1))
        )

    def matrix(self, problem: Problem, *, unwrap: bool = True) -> tuple[Covariance, Array]:
        """The covariance with the least noise that it needs, and what that added."""
        return problem.covariance(unwrap=unwrap).floored(self._least_noise(problem.X.dtype))

    def search(self, problem: Problem) -> Search:
        """The search for neighbours among a problem's rows."""
        assert self.lengthscale is not None
        globes = sorted(problem.kernel.globes(tuple(range(problem.X.shape[1]))))
        return Search(problem.X, problem.observed, self.lengthscale, tuple(globes))

    def around(self, problem: Problem, X: Array) -> Array:
        """The rows that each point is predicted from."""
        return self.search(problem).around(X, 2 * self.neighbours, 2 * self.neighbours)

    def condition(self, problem: Problem) -> VecchiaState:
        (matrix, jitter), R = self.matrix(problem), problem.residual
        block = Partial(covariance_block, matrix, matrix.diagonal())
        factor = InverseFactor.of(block, self.search(problem).pattern(self.neighbours), self.mesh)
        evidence = normalise(jnp.sum(factor.whiten(R) ** 2), factor.log_det(), R, problem.mask)
        if (
            R.dtype == np.float32
        ):  # There the least noise is too much to put in a given one's place.
            evidence *= jnp.where((jitter == 0) | problem.is_noise_free(), 1, jnp.nan)
        return VecchiaState(evidence, R, factor, self, jitter=jitter)

    def score(self, family: Family, point: Array) -> tuple[Array, Array, Array]:
        def describe(point: Array) -> tuple[Covariance, Array]:
            problem = family(point)
            return self.matrix(problem, unwrap=False)[0], problem.residual

        search = self.search(family(point))
        budget = jnp.int32(len(search.X)) if self.budget is None else self.budget
        blocks = block_rows(search.pattern(self.neighbours, budget))
        return information.score(describe, point, blocks, search.weights(budget), self.mesh)

    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]:
        """Those of each row come from its nearest rows, of which it is one."""
        around = self.search(problem).around(problem.X, 2 * self.neighbours, 0)

        def at_rows(problem: Problem) -> Moments:
            matrix = self.matrix(problem)[0]
            found = krige(problem, Query(problem.X), matrix, around, problem.residual)
            return with_own_share(problem, *found, problem.kernel.white(problem.X))

        return at_rows

    def draws(self, kernel: Kernel, key: Array, X: Array, mask: Array | None, num: int) -> Array:
        """Sequential draws from the prior, of shape `(m, num)`."""
        zeros = jnp.zeros_like(X[:, 0])
        prior = Problem(kernel, X, zeros[:, None], zeros, mask)
        factor = self.prepare(prior).condition(prior).factor
        normal = jax.random.normal(jax.random.fold_in(key, 2), (len(X), num), X.dtype)
        return factor.colour(normal)

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        return self.draws(kernel, key, X, None, num).T
