"""What only some solvers and states offer, each with what is done for those that do not."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from jax import Array

from jaxgp.kernels import Kernel
from jaxgp.linalg.cholesky import draw
from jaxgp.modules import evolve
from jaxgp.solvers.base import Solver
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import Moments, Query, State, with_own_share

# From a vector of hyperparameters to the problem that it describes.
Family = Callable[[Array], Problem]


@runtime_checkable
class Curvature(Protocol):
    """A solver with which a fit takes Newton steps, in place of L-BFGS's."""

    def score(self, family: Family, point: Array) -> tuple[Array, Array, Array]:
        """The evidence of `family(point)`, its gradient, and a stand-in for minus its Hessian."""


@runtime_checkable
class Covariances(Protocol):
    """A solver that finds the posterior's whole covariance at the rows along with its diagonal."""

    def covariances(self, problem: Problem) -> Callable[[Problem], tuple[Moments, Array]]:
        """`marginals`, with that covariance in float32. It has no derivative."""


@runtime_checkable
class Minibatches(Protocol):
    """A solver whose posterior is that of m weights, a priori N(0, I), whatever the rows are."""

    def order(self, problem: Problem) -> Array:
        """What else fixes the meaning of the weights, while the hyperparameters move."""

    def features(self, problem: Problem, order: Array) -> Callable[[Array], Array]:
        """From t points to what the weights multiply there, of shape `(m, t)`."""

    def state(self, problem: Problem, order: Array, mean: Array, precision: Array) -> State:
        """The state whose weights have this mean, with a row for each output, and precision."""


@runtime_checkable
class Local(Protocol):
    """A solver whose evidence is a sum over neighbourhoods, which depend on the kernel."""

    def refreshed(self) -> Solver:
        """The solver without what it has prepared, so that it follows the kernel again."""

    def thinned(self, budget: Array) -> Solver:
        """The solver whose `score` is estimated from this many terms, with the same program."""


@runtime_checkable
class _Fits(Protocol):
    def fitted(self, problem: Problem) -> tuple[Array, Array]: ...


@runtime_checkable
class _HasMarginals(Protocol):
    def marginals(self, problem: Problem) -> Callable[[Problem], Moments]: ...


@runtime_checkable
class _CrossValidates(Protocol):
    def leave_one_out(self, problem: Problem) -> Moments: ...


@runtime_checkable
class _SamplesPrior(Protocol):
    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array: ...


@runtime_checkable
class _Adapts(Protocol):
    def suited_to(self, kernel: Kernel) -> Solver: ...


@runtime_checkable
class _Extends(Protocol):
    def extended(self, problem: Problem, start: Array, count: int) -> State: ...


@runtime_checkable
class _Reusable(Protocol):
    def solved(self, problem: Problem) -> tuple[dict[str, Array], Array]: ...


@runtime_checkable
class _Misses(Protocol):
    def missed(self, problem: Problem) -> Array: ...


@runtime_checkable
class _HasWeights(Protocol):
    def weight_posterior(self, problem: Problem) -> Moments: ...


def fitted(solver: Solver, problem: Problem) -> tuple[Array, Array]:
    """K α and α, for α = (K + diag(noise))⁻¹ residual: the step that a search for sites repeats."""
    if isinstance(solver, _Fits):
        return solver.fitted(problem)
    mean = solver.condition(problem).mean(problem, problem.X)
    white = problem.kernel.white(problem.X)[:, None]
    weights = (problem.residual - mean) / (problem.noise[:, None] + white)
    return mean + white * weights, problem.masked(weights.T).T


def marginals(solver: Solver, problem: Problem) -> Callable[[Problem], Moments]:
    """A function that gives the posterior's means and variances at the rows, `White` included.

    It takes any problem with this one's kernel and X, so what depends on those is done only once.
    """
    if isinstance(solver, _HasMarginals):
        return solver.marginals(problem)

    def at_rows(problem: Problem) -> Moments:
        mean, variance = solver.condition(problem).predict(problem, Query(problem.X))
        return with_own_share(problem, mean, variance, problem.kernel.white(problem.X))

    return at_rows


def leave_one_out(solver: Solver, problem: Problem) -> Moments:
    """`State.leave_one_out`, where it is to be differentiated and no state is at hand."""
    source = solver if isinstance(solver, _CrossValidates) else solver.condition(problem)
    return source.leave_one_out(problem)


def sample_prior(solver: Solver, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
    """Draws from the zero-mean prior, of shape `(num, m)`."""
    if isinstance(solver, _SamplesPrior):
        return solver.sample_prior(kernel, key, X, num)
    return draw(key, kernel.square(X), kernel.diagonal(X), num)


def suited_to(solver: Solver, kernel: Kernel) -> Solver:
    """The solver, with the settings that the kernel's present values call for."""
    return solver.suited_to(kernel) if isinstance(solver, _Adapts) else solver


def extended(solver: Solver, problem: Problem, state: State, start: Array, count: int) -> State:
    """The state of a problem, given the state without its `count` rows from `start`."""
    if isinstance(state, _Extends):
        return state.extended(problem, start, count)
    return solver.condition(problem)


def solved(solver: Solver, problem: Problem, state: State) -> tuple[dict[str, Any], Array]:
    """The fields of a state that change with this new residual, and A⁻¹ residual.

    Where the state can reuse its factorisation, those fields are linear in the residual.
    """
    if isinstance(state, _Reusable):
        return state.solved(problem)
    new = solver.condition(problem)
    mean, variance = new.leave_one_out(problem)
    fields = [f.name for f in dataclasses.fields(new) if not f.metadata.get("static")]
    return {name: getattr(new, name) for name in fields}, problem.masked(
        (problem.residual - mean).T / variance
    ).T


def moved(solver: Solver, problem: Problem, state: State, change: Array) -> State:
    """The state of a problem, once its residual has had this added."""
    if not isinstance(state, _Reusable):
        return solver.condition(evolve(problem, residual=problem.residual + change))
    parts = state.solved(evolve(problem, residual=change))[0]
    return evolve(state, **{name: getattr(state, name) + part for name, part in parts.items()})


def missed(problem: Problem, state: State) -> Array:
    """The part of each row's prior variance, besides `White`'s, that no data can reduce."""
    return state.missed(problem) if isinstance(state, _Misses) else 0 * problem.noise


def weight_posterior(problem: Problem, state: State) -> Moments:
    """The mean `(h, p)` and covariance `(h, h)` of the weights of the kernel's features."""
    if isinstance(state, _HasWeights):
        return state.weight_posterior(problem)
    raise TypeError("Only a posterior with solver=solvers.WeightSpace() has weights.")
