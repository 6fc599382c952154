"""The exact solver for one column, in O(n): the kernel as a linear state-space model."""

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


def _times(X: Array) -> Array:
    if X.shape[1] != 1:
        raise ValueError(
            f"StateSpace takes one column, but X has {X.shape[1]}. Use solvers.Dense()."
        )
    return X[:, 0]


def _sorted(times: Array, *rows: Array) -> tuple[Array, ...]:
    """The order of the times, then they and the rows in it. It is quick if they are in order."""
    still, index = lax.stop_gradient(times), jnp.arange(len(times), dtype=jnp.int32)

    def sort() -> tuple[Array, ...]:
        order = lax.sort((still, index), num_keys=1)[1]
        return order, *(array[order] for array in (times, *rows))

    return lax.cond(jnp.all(still[1:] >= still[:-1]), lambda: (index, times, *rows), sort)


def _lags(times: Array) -> Array:
    return jnp.diff(times, prepend=times[:1])


def _restored(values: Array, order: Array) -> Array:
    """Values in time order, put back in the caller's."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def _floor(problem: Problem) -> Array:
    """The least noise that the filter can resolve."""
    return 16 * jnp.finfo(problem.X.dtype).eps * problem.kernel.diagonal(problem.X[:1])[0]


def _noise(problem: Problem) -> Array:
    return problem.noise + problem.kernel.white(problem.X[:1])


def _jitter(problem: Problem) -> Array:
    """The most that any row's noise is raised by."""
    return problem.masked(jnp.maximum(_floor(problem) - _noise(problem), 0)).max()


def _series(problem: Problem, X: Array | None = None) -> tuple[Series, Array]:
    """The rows in time order, with any test points merged in as unobserved rows, and that order."""
    times, observed = _times(problem.X), problem.observed
    rows = [problem.residual, jnp.maximum(_noise(problem), _floor(problem)), observed]
    if problem.mask is not None:
        # A masked row may be at any time. Putting it at the last before it keeps the order.
        times = jnp.where(observed, times, lax.cummax(lax.stop_gradient(times)))
    order, times, *rows = _sorted(times, *rows)
    if X is not None:
        # Two sorted lists merge far faster than one sorts.
        n, (later, points) = len(times), _sorted(X[:, 0])
        # A point goes after any rows at its time, where the filter has already seen them.
        places = jnp.searchsorted(times, points, side="right") + jnp.arange(len(points))
        is_point = jnp.zeros(n + len(points), bool).at[places].set(True, mode="drop")
        before = jnp.cumsum(is_point, dtype=jnp.int32)
        source = jnp.where(is_point, n + before - 1, jnp.arange(len(before)) - before)
        order, times = jnp.append(order, n + later)[source], jnp.append(times, points)[source]
        rows = [array.at[source].get(mode="fill", fill_value=0) for array in rows]
    return Series(_lags(times), *rows), order


def _smoothed(
    solver: "StateSpace",
    problem: Problem,
    residual: Array,
    X: Array | None = None,
    term: int | None = None,
) -> Smoothed:
    """The smoother's results at X, or else at the data, in the caller's order."""
    series, order = _series(evolve(problem, residual=residual), X)
    dynamics = solver.dynamics(problem.kernel)
    probe = None if term is None else dynamics.probe(term, residual.dtype)
    found = smooth(dynamics, series, probe)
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

    def _derivative(self, problem: Problem, query: Query) -> Moments:
        def moments(cross: Array, prior: Array) -> Moments:
            weights = _smoothed(self.solver, problem, jnp.hstack([cross.T, self.residual])).weights
            solved, weights = jnp.split(weights, [len(cross)], axis=1)
            variance = prior - paired(cross, solved.T, 1)
            return matmul(cross, weights), at_least(variance, least_variance(prior))

        return query.project(problem, problem.cross, moments, len(problem.X))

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
        X, full_cov, term, column = query
        if column is not None:
            return self._derivative(problem, query)
        if full_cov:
            return self._joint(problem, X, term)
        series, order = _series(evolve(problem, residual=self.residual), X)
        dynamics, rows = self.solver.dynamics(problem.kernel), len(problem.X)
        probe = None if term is None else dynamics.probe(term, X.dtype)
        found = smoothed_moments(dynamics, series, probe, wanted=order >= rows)
        mean, variance = (_restored(values, order)[rows:] for values in found)
        # These are no differences from the prior, but the means of undamped waves need this much.
        floor = least_variance(problem.term(term).diagonal(X[:1])) / 4
        return mean, jnp.maximum(variance + problem.term(term).white(X[:1]), floor)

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
    """Exact inference for inputs of one column, in O(n) time and memory.

    It takes the Matérn kernels, `SHO`, `Cosine`, `Periodic`, `Constant`, `White`, and their sums
    and products. Times may be unsorted or repeated. The cost grows with the square of the number of
    states, which add up in a sum and multiply in a product.

    A noise variance of at least (100 + n / 16) machine epsilons of the prior variance is safe.
    Less often is, and a call is refused if rounding errors are found to rival the error bars.

    Attributes:
        harmonics: The fewest cosines that stand for a `Periodic` kernel; each adds two states. They
            are doubled, up to 64, for a short periodic lengthscale whose value can be read.
        tolerance: The largest share of the variance that they may miss before a call is refused.
    """

    harmonics: int = eqx.field(static=True, default=16)
    tolerance: float = eqx.field(static=True, default=1e-9)

    def dynamics(self, kernel: Kernel) -> _Dynamics:
        """The kernel as a state-space model."""
        return _Dynamics(kernel, self.harmonics)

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
        if problem.stacked > 1:
            raise TypeError("StateSpace cannot use Coregion or Derivatives. Use another solver.")
        _times(problem.X)
        states = jax.eval_shape(
            lambda: self.dynamics(problem.kernel).probe(None, problem.X.dtype)
        ).size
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
        dynamics, held = self.dynamics(kernel), jnp.array(True)
        for index, term in enumerate(terms(kernel)):
            kept = jnp.sum(dynamics.probe(index, point.dtype) ** 2)
            held &= kept >= (1 - self.tolerance - 64 * eps) * term.cross(point, point)[0, 0]
        return jnp.where(held, 0, jnp.nan).astype(point.dtype)

    def evidence(self, problem: Problem) -> Array:
        # The smoother's errors are about three times the filter's, and should be under a tenth of
        # a deviation. With jitter the error bars are arbitrary, and need only cover the errors.
        tolerance = jnp.where(_jitter(problem) > 0, 1, 0.03).astype(problem.X.dtype)
        value = log_density(self.dynamics(problem.kernel), _series(problem)[0], tolerance)
        if (limit := float32_limit(problem)) is not None:
            value *= jnp.where(jnp.isfinite(limit) & (_jitter(problem) > 0), jnp.nan, 1)
        return value * (1 + self._truncation(problem.kernel, lax.stop_gradient(problem.X[:1])))

    def condition(self, problem: Problem) -> State:
        return StateSpaceState(
            self.evidence(problem), problem.residual, self, jitter=_jitter(problem)
        )

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        found = _smoothed(self, problem, problem.residual)
        return found.mean + problem.kernel.white(problem.X[:1]) * found.weights, found.weights

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        keys, (order, times) = jax.random.split(key), _sorted(_times(X))
        draws = simulate(self.dynamics(kernel), _lags(times), keys[0], num)
        white = jnp.sqrt(kernel.white(X[:1])) * jax.random.normal(keys[1], draws.shape, X.dtype)
        return (_restored(draws, order) + white).T + self._truncation(kernel, X[:1])

    def failure(self) -> str:
        return (
            "StateSpace gave NaN. The noise may be too small a share of the kernel's variance for "
            "this precision: use float64, or raise the noise. If the kernel is Periodic, its "
            f"lengthscale may need more than {self.harmonics} harmonics: use "
            "StateSpace(harmonics=h), with h about 6.5 / lengthscale + 3. Otherwise check that the "
            "mean and the noise are finite."
        )
