"""The exact solver for a time series, in O(n): the kernel as a linear state-space model."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.random
import numpy as np
from jax import Array, lax

from jaxgp.data.arrays import is_traced
from jaxgp.kernels import Periodic
from jaxgp.kernels.base import Kernel, terms
from jaxgp.kernels.state_space import StateSpaceModel, merge
from jaxgp.linalg.primitives import matmul, paired
from jaxgp.modules import evolve
from jaxgp.parameters import slots
from jaxgp.solvers import paths
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.limits import float32_limit
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    Moments,
    PathwiseUpdate,
    Query,
    State,
    at_least,
    least_variance,
    left_out,
    variances,
)
from jaxgp.solvers.state_space.chunks import Dynamics, Series
from jaxgp.solvers.state_space.density import log_density
from jaxgp.solvers.state_space.filter import simulate
from jaxgp.solvers.state_space.loadings import Reflected, is_loaded, time_column
from jaxgp.solvers.state_space.smoother import Smoothed, smooth, smoothed_moments

# Each row costs the square of this, and each chunk its cube.
MOST_STATES = 512


class _Dynamics(Dynamics):
    kernel: Kernel
    harmonics: int = eqx.field(static=True)

    def __call__(self, lag: Array, term: int | None = None) -> StateSpaceModel:
        """With `term`, only that term of the sum is observed."""
        groups = [
            group._replace(H=group.H * (term in (None, index)))
            for index, part in enumerate(terms(self.kernel))
            for group in part.modes(lag, self.harmonics)
        ]
        # White noise alone has no state, and gets one that nothing observes.
        return merge(
            groups or [StateSpaceModel(0 * lag[None, None, None], jnp.zeros((1, 1), lag.dtype))]
        )

    def probe(self, term: int | None, dtype: np.dtype) -> Array:
        """The observation row of one term of the sum, or of all."""
        return self(jnp.zeros(1, dtype), term).H


def _times(kernel: Kernel, X: Array) -> Array:
    return X[:, time_column(kernel, X.shape[1])]


def _sorted(times: Array, *rows: Array) -> tuple[Array, ...]:
    """The order of the times, then they and the rows in it. It is quick if they are in order."""
    still, index = lax.stop_gradient(times), jnp.arange(len(times), dtype=jnp.int32)

    def sort() -> tuple[Array, ...]:
        order = lax.sort((still, index), num_keys=1)[1]
        return order, *(array[order] for array in (times, *rows))

    return lax.cond(jnp.all(still[1:] >= still[:-1]), lambda: (index, times, *rows), sort)


def _steps(dynamics: Dynamics, times: Array, X: Array, order: Array) -> tuple[Array, Any]:
    """What the dynamics take for rows in this order, and what each observation is divided by."""
    lags = jnp.diff(times, prepend=times[:1])
    if not isinstance(dynamics, Reflected):
        return lags, 1
    X = X[order]
    return jnp.c_[lags, X, jnp.vstack([X[:1], X[:-1]])], dynamics.rows(X)[1]


def _column(lengths: Any) -> Any:
    return lengths if isinstance(lengths, int) else lengths[:, None]


def _restored(values: Array, order: Array) -> Array:
    """Values in time order, put back in the caller's."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def _varying(kernel: Kernel, X: Array) -> Array:
    """The rows, or only the first if all have the same prior variance."""
    return X if is_loaded(kernel, X.shape[1]) else X[:1]


def _floor(problem: Problem) -> Array:
    """The least noise that the filter can resolve."""
    prior = problem.kernel.diagonal(_varying(problem.kernel, problem.X))
    return 16 * jnp.finfo(problem.X.dtype).eps * prior


def _noise(problem: Problem) -> Array:
    return problem.noise + problem.kernel.white(_varying(problem.kernel, problem.X))


def _jitter(problem: Problem) -> Array:
    """The most that any row's noise is raised by."""
    return problem.masked(jnp.maximum(_floor(problem) - _noise(problem), 0)).max()


def _series(
    dynamics: Dynamics, problem: Problem, X: Array | None = None
) -> tuple[Series, Array, Any]:
    """The rows in time order, with any test points as unobserved ones; that order; and units."""
    times, observed = _times(problem.kernel, problem.X), problem.observed
    rows = [problem.residual, jnp.maximum(_noise(problem), _floor(problem)), observed]
    if problem.mask is not None:
        # A masked row may be at any time. Putting it at the last before it keeps the order.
        times = jnp.where(observed, times, lax.cummax(lax.stop_gradient(times)))
    order, times, *rows = _sorted(times, *rows)
    if X is not None:
        # Two sorted lists merge far faster than one sorts.
        n, (later, points) = len(times), _sorted(_times(problem.kernel, X))
        # A point goes after any rows at its time, where the filter has already seen them.
        places = jnp.searchsorted(times, points, side="right") + jnp.arange(len(points))
        is_point = jnp.zeros(n + len(points), bool).at[places].set(True, mode="drop")
        before = jnp.cumsum(is_point, dtype=jnp.int32)
        source = jnp.where(is_point, n + before - 1, jnp.arange(len(before)) - before)
        order, times = jnp.append(order, n + later)[source], jnp.append(times, points)[source]
        rows = [array.at[source].get(mode="fill", fill_value=0) for array in rows]
    everywhere = problem.X if X is None else jnp.vstack([problem.X, X])
    steps, units = _steps(dynamics, times, everywhere, order)
    return Series(steps, rows[0] / _column(units), rows[1] / units**2, rows[2]), order, units


def _probe(dynamics: Any, term: int | None, series: Series) -> Array | None:
    return None if term is None else dynamics.probe(term, series.y.dtype)


def _smoothed(
    solver: "StateSpace",
    problem: Problem,
    residual: Array,
    X: Array | None = None,
    term: int | None = None,
) -> Smoothed:
    """The smoother's results at X, or else at the data, in the caller's order."""
    dynamics = solver.dynamics(problem.kernel, problem.X)
    series, order, units = _series(dynamics, evolve(problem, residual=residual), X)
    mean, variance, filtered, weights, precision = smooth(
        dynamics, series, _probe(dynamics, term, series)
    )
    found = (
        mean * _column(units),
        variance * units**2,
        filtered * units**2,
        weights / _column(units),
        precision / units**2,
    )
    start = 0 if X is None else len(residual)
    return Smoothed(*(_restored(values, order)[start:] for values in found))


class StateSpaceState(State):
    """Each prediction is a fresh pass of the smoother, so this keeps only what it is about."""

    residual: Array
    solver: "StateSpace"

    def mean(self, problem: Problem, X: Array) -> Array:
        return _smoothed(self.solver, problem, self.residual, X).mean

    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]:
        weights = _smoothed(self.solver, problem, problem.residual).weights
        return {"residual": problem.residual}, problem.masked(weights.T).T

    def _projected(self, problem: Problem, query: Query) -> Moments:
        """The answer to any query, in a pass for each of its points."""

        def moments(cross: Array, prior: Array) -> Moments:
            weights = _smoothed(self.solver, problem, jnp.hstack([cross.T, self.residual])).weights
            solved, weights = jnp.split(weights, [len(cross)], axis=1)
            variance = prior - paired(cross, solved.T, prior.ndim)
            return matmul(cross, weights), at_least(variance, least_variance(variances(prior)))

        return query.project(
            problem, partial(problem.cross, term=query.term), moments, len(problem.X)
        )

    def _joint(self, problem: Problem, X: Array, term: int | None) -> Moments:
        """The mean and the covariance. What the data explains is the mean given k(·, X) as data.

        The smoother finds that without forming K⁻¹k, which is huge if the noise is small.
        """
        columns = jnp.hstack([problem.cross(X, term).T, self.residual])
        means = _smoothed(self.solver, problem, columns, X, term).mean
        explained, mean = jnp.split(means, [len(X)], axis=1)
        prior = problem.term(term).square(X)
        covariance = prior - (explained + explained.T) / 2
        return mean, at_least(covariance, least_variance(variances(prior)))

    def predict(self, problem: Problem, query: Query) -> Moments:
        X, full_cov, term, column, weights = query
        dynamics, rows = self.solver.dynamics(problem.kernel, X), len(problem.X)
        lacks_probe = term is not None and isinstance(dynamics, Reflected)
        if column is not None or weights is not None or lacks_probe:
            return self._projected(problem, query)
        if full_cov:
            return self._joint(problem, X, term)
        series, order, units = _series(dynamics, evolve(problem, residual=self.residual), X)
        found = smoothed_moments(dynamics, series, _probe(dynamics, term, series), order >= rows)
        found = found[0] * _column(units), found[1] * units**2
        mean, variance = (_restored(values, order)[rows:] for values in found)
        # These are no differences from the prior, but the means of undamped waves need this much.
        X = _varying(problem.kernel, X)
        floor = least_variance(problem.term(term).diagonal(X)) / 4
        return mean, jnp.maximum(variance + problem.term(term).white(X), floor)

    def leave_one_out(self, problem: Problem) -> Moments:
        found = _smoothed(self.solver, problem, self.residual)
        return left_out(self.residual, found.weights, problem.masked(found.precision, 1))

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        misfit = paths.random_misfit(problem, self.jitter, key, num)
        return PathwiseUpdate(evolve(self, residual=misfit), key)

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """Exact prior draws at the data and X together, moved onto the data by the smoother."""
        everywhere, columns = jnp.concatenate([problem.X, X]), num * self.residual.shape[1]
        prior = self.solver.sample_prior(
            problem.kernel, jax.random.fold_in(key, 0), everywhere, columns
        )
        at_data, at_points = jnp.split(prior.T, [len(problem.X)])
        misfit = paths.misfit(problem, paths.perturbed(at_data, problem.noise, key))
        return paths.by_draw(at_points + _smoothed(self.solver, problem, misfit, X).mean, num)


class StateSpace(Solver):
    """Exact inference for a time series, in O(n) time and memory.

    It takes the Matérn kernels, `SHO`, `Cosine`, `Periodic`, `Constant`, `White`, and their sums
    and products. Times may be unsorted or repeated. The cost grows with the square of the number of
    states, which add up in a sum and multiply in a product.

    Those kernels see one column. Others may serve the mean and the noise, and terms or factors with
    basis functions, such as `Linear`, `Categorical` and `Coregion`. Those make the cost cubic.

    A noise variance of at least (100 + n / 16) machine epsilons of the prior variance is safe.
    Less often is, and a call is refused if rounding errors are found to rival the error bars.

    Attributes:
        harmonics: The fewest cosines that stand for a `Periodic` kernel; each adds two states. They
            are doubled, up to 64, for a short periodic lengthscale whose value can be read.
        tolerance: The largest share of the variance that they may miss before a call is refused.

    >>> gp = jaxgp.GP(kernels.Matern32(), solver=jaxgp.solvers.StateSpace())
    """

    harmonics: int = eqx.field(static=True, default=16)
    tolerance: float = eqx.field(static=True, default=1e-9)

    def dynamics(self, kernel: Kernel, X: Array) -> Dynamics:
        """The kernel, on rows like these, as a state-space model."""
        return (Reflected if is_loaded(kernel, X.shape[1]) else _Dynamics)(kernel, self.harmonics)

    def suited_to(self, kernel: Kernel) -> Solver:
        harmonics = self.harmonics
        for name, value, _, owner in slots(kernel):
            if (
                isinstance(owner, Periodic)
                and name.endswith("lengthscale")
                and not is_traced(value)
            ):
                # The shares fall off nearly as a Gaussian of width 1 / lengthscale.
                needed = np.sqrt(-2 * np.log(self.tolerance)) / np.min(np.asarray(value)) + 3
                while harmonics < min(needed, 64):
                    harmonics = max(2 * harmonics, 1)
        return evolve(self, harmonics=harmonics)

    @property
    def cost(self) -> Cost:
        return Cost(advice="Use a kernel with fewer states, or solvers.Inducing(512).")

    def resolution(self, rows: Array) -> Resolution:
        noise = (100 + rows / 16) * jnp.finfo(rows.dtype).eps
        return super().resolution(rows)._replace(noise=noise)

    def prepare(self, problem: Problem) -> Solver:
        def observation_row(X: Array) -> Array:
            dynamics = self.dynamics(problem.kernel, X)
            return dynamics(
                _steps(dynamics, _times(problem.kernel, X), X, jnp.zeros(1, int))[0].T
            ).H

        states = jax.eval_shape(observation_row, problem.X[:1]).size
        if states > MOST_STATES:
            raise ValueError(
                f"{problem.kernel!r} has {states:,} states, and StateSpace takes {MOST_STATES} at "
                "most. States multiply in a product, and Periodic has two for each harmonic. Use "
                "Cosine in place of a Periodic factor, or solvers.Dense()."
            )
        return self

    def _truncation(self, kernel: Kernel, point: Array) -> Array:
        """0, or NaN if the harmonics miss too much of any term's variance."""
        kernel, eps = lax.stop_gradient(kernel), jnp.finfo(point.dtype).eps
        held = jnp.array(True)
        for term in terms(kernel):
            dynamics: Any = self.dynamics(term, point)
            varies = isinstance(dynamics, Reflected)
            kept = jnp.sum(
                (dynamics.rows(point)[1] if varies else dynamics.probe(None, point.dtype)) ** 2
            )
            held &= kept >= (1 - self.tolerance - 64 * eps) * term.cross(point, point)[0, 0]
        return jnp.where(held, 0, jnp.nan).astype(point.dtype)

    def evidence(self, problem: Problem) -> Array:
        # The smoother's errors are about three times the filter's, and should be under a tenth of
        # a deviation. With jitter the error bars are arbitrary, and need only cover the errors.
        tolerance = jnp.where(_jitter(problem) > 0, 1, 0.03).astype(problem.X.dtype)
        dynamics = self.dynamics(problem.kernel, problem.X)
        series, _, units = _series(dynamics, problem)
        value = log_density(dynamics, series, tolerance)
        if isinstance(dynamics, Reflected):
            value -= series.y.shape[1] * jnp.sum(jnp.log(units), where=series.mask)
        if (limit := float32_limit(problem)) is not None:
            value *= jnp.where(jnp.isfinite(limit) & (_jitter(problem) > 0), jnp.nan, 1)
        return value * (1 + self._truncation(problem.kernel, lax.stop_gradient(problem.X[:1])))

    def condition(self, problem: Problem) -> State:
        return StateSpaceState(
            self.evidence(problem), problem.residual, self, jitter=_jitter(problem)
        )

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        found = _smoothed(self, problem, problem.residual)
        return found.mean + problem.kernel.white(_varying(problem.kernel, problem.X))[
            :, None
        ] * found.weights, found.weights

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        keys, (order, times) = jax.random.split(key), _sorted(_times(kernel, X))
        dynamics = self.dynamics(kernel, X)
        steps, units = _steps(dynamics, times, X, order)
        draws = simulate(dynamics, steps, keys[0], num) * _column(units)
        white = jnp.sqrt(kernel.white(_varying(kernel, X)))[:, None]
        white = white * jax.random.normal(keys[1], draws.shape, X.dtype)
        return (_restored(draws, order) + white).T + self._truncation(kernel, X[:1])

    def failure(self) -> str:
        return (
            "StateSpace gave NaN. The noise may be too small a share of the kernel's variance for "
            "this precision: use float64, or raise the noise. If the kernel is Periodic, its "
            f"lengthscale may need more than {self.harmonics} harmonics: use "
            "StateSpace(harmonics=h), with h about 6.5 / lengthscale + 3. Otherwise check that the "
            "mean and the noise are finite."
        )
