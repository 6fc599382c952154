"""How several outputs are handed to a solver, which knows one noise and one mask for each row."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels import Kernel
from jaxgp.kernels.outputs import FirstOutput, stack_rows, stacked
from jaxgp.modules import Module, evolve
from jaxgp.parameters import count_own_outputs
from jaxgp.solvers import Problem, Query, Solver, State, protocols
from jaxgp.solvers.base import map_points
from jaxgp.solvers.state import Moments


class Layout(Module):
    """Gaussian regression with p outputs. In this base they share one problem, as its columns.

    Results have a last axis for the outputs, of length 1 if they share it.

    Attributes:
        solver: The model's.
        kernel: Likewise.
        X: The inputs, of shape `(n, d)`.
        residual: The outputs less the prior mean, of shape `(n, p)`.
        noise: The noise variances, of shape `(n, 1)` or `(n, p)`.
        mask: What is observed, likewise, or None for all.
    """

    is_correlated: ClassVar[bool] = False

    solver: Solver
    kernel: Kernel
    X: Array
    residual: Array
    noise: Array
    mask: Array | None

    def _pooled(self, kernel: Kernel) -> Problem:
        """One problem, on the rows in which any output is observed."""
        mask = None if self.mask is None else self.mask.any(axis=1)
        return Problem(kernel, self.X, self.residual, self.noise[:, 0], mask)

    def problem(self) -> Problem:
        """What the solver is handed, if that is one problem."""
        return self._pooled(self.kernel.for_output(0))

    def prepared(self) -> Solver:
        """The solver with what it takes from the data, in the form that a model can keep."""
        return self.solver.prepare(self._pooled(self.kernel.for_output(0)))

    def solver_for(self, problem: Problem) -> Solver:
        """The solver, ready for one of the problems."""
        return self.solver.prepare(problem)

    def each(self, function: Callable, *shares: Any) -> Any:
        """`function(problem, *shares)` for each problem. Shares come from `each`, or `keys`."""
        return function(self.problem(), *shares)

    def keys(self, key: Array) -> Array:
        """A random key for each problem."""
        return key

    def shares(self, means: Array, spreads: Array) -> Moments:
        """Those of `each`, from a mean and a spread for each column of `problem`."""
        return means, spreads[0]

    def points(self, X: Array) -> Array:
        """Test points as the problems have them."""
        return X

    def gather(self, values: Array, *leading: int) -> Array:
        """A result of `each`, with these leading axes and then the outputs."""
        return values.reshape(*leading, -1 if values.size else self.residual.shape[1])

    def extended(self, state: State, start: Array, count: int) -> State:
        """`condition`, given its result without the `count` rows from `start`."""
        problem = self.problem()
        rows = start * problem.stacked, count * problem.stacked
        return protocols.extended(self.solver_for(problem), problem, state, *rows)

    @property
    def has_curvature(self) -> bool:
        """Whether it has a `score`."""
        return isinstance(self.solver_for(self.problem()), protocols.Curvature)

    def score(
        self, family: Callable[[Array], "Layout"], point: Array
    ) -> tuple[Array, Array, Array]:
        """`Curvature.score`, for a family of regressions like this one."""
        solver = self.solver_for(self.problem())
        assert isinstance(solver, protocols.Curvature)
        return solver.score(lambda point: family(point).problem(), point)

    def given(self, residual: Array, noise: Array) -> Self:
        """The same regression on other observations."""
        return evolve(self, residual=residual, noise=noise)

    def solve(self, method: Callable[[Solver, Problem], Any]) -> Any:
        """`method(solver, problem)` for each problem."""
        return self.each(lambda problem: method(self.solver_for(problem), problem))

    def evidence(self) -> Array:
        """The log marginal likelihood."""
        return self.solve(lambda solver, problem: solver.evidence(problem)).sum()

    def condition(self) -> State:
        """The state of each problem."""
        return self.solve(lambda solver, problem: solver.condition(problem))

    def marginals(self) -> Callable[[Array, Array], Moments]:
        """From any residual and noise to the posterior's means and variances at the rows."""
        pooled = self.problem()
        shared = protocols.marginals(self.solver_for(pooled), pooled)

        def alone(problem: Problem) -> Moments:
            return protocols.marginals(self.solver_for(problem), problem)(problem)

        of_problem = alone if count_own_outputs(self.kernel) else shared
        return lambda residual, noise: self.by_row(self.given(residual, noise).each(of_problem))

    def covariances(self) -> Callable[[Array, Array], tuple[Array, Array, Array]] | None:
        """`marginals`, with the covariance of each problem's rows, if the solver has those."""
        pooled = self.problem()
        solver, rows = self.solver_for(pooled), len(pooled.X)
        if count_own_outputs(self.kernel) or not isinstance(solver, protocols.Covariances):
            return None
        of_problem = solver.covariances(pooled)

        def run(residual: Array, noise: Array) -> tuple[Array, Array, Array]:
            moments, covariance = self.given(residual, noise).each(of_problem)
            return *self.by_row(moments), covariance.reshape(-1, rows, rows)

        return run

    def solved(self, state: State) -> tuple[dict[str, Any], Array]:
        """`protocols.solved` for each problem, with A⁻¹ residual as `(n, p)`."""
        fields, weights = self.each(lambda p, s: protocols.solved(self.solver_for(p), p, s), state)
        return fields, self.gather(weights, len(self.X))

    def moved(self, state: State, change: Array) -> State:
        """`protocols.moved` for each problem."""
        changes = self.given(change, self.noise).each(lambda problem: problem.residual)
        return self.each(
            lambda p, *rest: protocols.moved(self.solver_for(p), p, *rest), state, changes
        )

    def by_row(self, results: Moments) -> Moments:
        """Gathers a pair of results that have a row for each of the data's."""
        return self.gather(results[0], len(self.X)), self.gather(results[1], len(self.X))

    def predict(self, state: State, query: Query) -> Moments:
        """The mean `(m, p)`, with the variances or the covariance."""
        asked = query._replace(X=self.points(query.X))
        m = len(query.X if query.weights is None else query.weights)
        mean, spread = self.each(lambda problem, state: state.predict(problem, asked), state)
        return self.gather(mean, m), self.gather(spread, *[m] * (1 + query.full_cov))


class Separate(Layout):
    """Independent outputs with kernels, noises or masks of their own, and so a problem each."""

    def each(self, function: Callable, *shares: Any) -> Any:
        def of_output(item: tuple) -> Any:
            return function(self._problem(*item[:4]), *item[4:])

        outputs = jnp.arange(self.residual.shape[1], dtype=jnp.int32)
        return lax.map(of_output, (outputs, *jax.tree.map(jnp.transpose, _entries(self)), *shares))

    def _problem(self, output: Array, residual: Array, noise: Array, mask: Array | None) -> Problem:
        return Problem(self.kernel.for_output(output), self.X, residual[:, None], noise, mask)

    def score(self, family: Callable[[Array], Layout], point: Array) -> tuple[Array, Array, Array]:
        solver = self.solver_for(self.problem())
        assert isinstance(solver, protocols.Curvature)

        def add(totals: tuple, output: Array) -> tuple[tuple, None]:
            def problem(point: Array) -> Problem:
                layout: Any = family(point)
                return layout._problem(
                    output, *jax.tree.map(lambda a: a[:, output], _entries(layout))
                )

            return jax.tree.map(jnp.add, totals, solver.score(problem, point)), None

        zeros = jax.tree.map(jnp.zeros_like, (point[0], point, jnp.diag(point)))
        return lax.scan(add, zeros, jnp.arange(self.residual.shape[1], dtype=jnp.int32))[0]

    def keys(self, key: Array) -> Array:
        return jax.random.split(key, self.residual.shape[1])

    def shares(self, means: Array, spreads: Array) -> Moments:
        return means[:, None], spreads

    def gather(self, values: Array, *leading: int) -> Array:
        return jnp.moveaxis(values, 0, -1).reshape(*leading, len(values))

    def extended(self, state: State, start: Array, count: int) -> State:
        return self.condition()


class Stacked(Layout):
    """Correlated outputs, as one output on n · p rows whose last column is the output's number."""

    is_correlated: ClassVar[bool] = True

    is_isotopic: bool = eqx.field(static=True)

    def problem(self) -> Problem:
        residual, noise, mask = jax.tree.map(jnp.ravel, _entries(self))
        rows = residual[:, None], noise, mask
        outputs = self.residual.shape[1]
        return Problem(*stacked(self.kernel, self.X), *rows, outputs, self.is_isotopic)

    def prepared(self) -> Solver:
        """What is chosen for the first output serves them all."""
        return self.solver.prepare(self._pooled(FirstOutput(stacked(self.kernel, self.X)[0])))

    def solver_for(self, problem: Problem) -> Solver:
        return map_points(self.points, self.prepared()).prepare(problem)

    def points(self, X: Array) -> Array:
        return stack_rows(X, self.residual.shape[1])

    def predict(self, state: State, query: Query) -> Moments:
        asked, count = query._replace(X=self.points(query.X)), len(query.X)
        if query.weights is not None:  # Each set gives a sum for each output.
            (count, size), outputs = query.weights.shape, self.residual.shape[1]
            rows = asked.X.reshape(count, size, outputs, -1).swapaxes(1, 2).reshape(asked.X.shape)
            asked = asked._replace(X=rows, weights=query.weights.repeat(outputs, axis=0))
        mean, spread = state.predict(self.problem(), asked)
        mean = self.gather(mean, count)
        return mean, spread.reshape(mean.shape * (1 + query.full_cov))


def _entries(layout: Layout) -> tuple:
    """The residual, the noise and any mask, each of shape `(n, p)`."""
    arrays = layout.residual, layout.noise, layout.mask
    return jax.tree.map(partial(jnp.broadcast_to, shape=layout.residual.shape), arrays)
