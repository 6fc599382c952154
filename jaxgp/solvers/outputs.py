"""Several outputs through any solver. Problems here have a noise and a mask for each entry."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels.outputs import stack_rows, stacked
from jaxgp.modules import evolve
from jaxgp.solvers.base import Pose, Solver
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import Moments, Relay, State


def _each(function: Callable, problem: Problem, *batches: Any) -> Any:
    """`function(one output's problem, its share of each batch)`, with the outputs first."""

    def of_output(item: tuple) -> Any:
        residual, noise, mask, *rest = item
        return function(evolve(problem, residual=residual[:, None], noise=noise, mask=mask), *rest)

    columns = jax.tree.map(jnp.transpose, (problem.residual, problem.noise, problem.mask))
    return lax.map(of_output, (*columns, *batches))


def _columns(answers: Moments, problem: Problem) -> Moments:
    return jax.tree.map(lambda a: a.reshape(problem.residual.shape[::-1]).T, answers)


class SeparateState(Relay):
    """A state for each output, as one batch."""

    def ask(self, problem: Problem, question: Callable, X: Array, key: Array | None = None) -> Any:
        keys = None if key is None else jax.random.split(key, problem.residual.shape[1])
        return _each(
            lambda one, state, key: question(state, one, X, key), problem, self.inner, keys
        )

    def gather(self, answer: Array, *leading: int) -> Array:
        return jnp.moveaxis(answer, 0, -1).reshape(*leading, len(answer))

    def weight_posterior(self, problem: Problem) -> Moments:
        mean, covariance = super().weight_posterior(problem)
        return mean[..., 0].T, jnp.moveaxis(covariance, 0, -1)


class Separate(Solver):
    """Independent outputs whose noises or masks differ, so that each needs its own solve."""

    inner: Solver

    def evidence(self, problem: Problem) -> Array:
        return _each(self.inner.evidence, problem).sum()

    def condition(self, problem: Problem) -> State:
        states = _each(self.inner.condition, problem)
        return SeparateState(states.evidence.sum(), states.jitter.max(), states)

    def leave_one_out(self, problem: Problem) -> Moments:
        return _columns(_each(self.inner.leave_one_out, problem), problem)

    def fitted(self, problem: Problem) -> Moments:
        return _columns(_each(self.inner.fitted, problem), problem)

    def placed(self, problem: Problem) -> Solver:
        live = problem.live.any(axis=1)
        return self.inner.placed(evolve(problem, noise=problem.noise[:, 0], mask=live))


def _stacked(problem: Problem) -> Problem:
    return Problem(
        *stacked(problem.kernel, problem.X),
        problem.residual.reshape(-1, 1),
        problem.noise.ravel(),
        None if problem.mask is None else problem.mask.ravel(),
    )


def _entries(answers: Moments, problem: Problem) -> Moments:
    return jax.tree.map(lambda a: a.reshape(problem.residual.shape), answers)


class StackedState(Relay):
    """The state of the stacked problem."""

    def ask(self, problem: Problem, question: Callable, X: Array, key: Array | None = None) -> Any:
        return question(
            self.inner, _stacked(problem), stack_rows(X, problem.residual.shape[1]), key
        )

    def gather(self, answer: Array, *leading: int) -> Array:
        return answer.reshape(*leading, -1)

    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> Moments:
        mean, spread = super().predict(problem, X, full_cov=full_cov, term=term)
        return mean, spread.reshape(mean.shape * (1 + full_cov))

    def extended(self, problem: Problem, start: Array, count: int) -> State | None:
        outputs = problem.residual.shape[1]
        inner = self.inner.extended(_stacked(problem), start * outputs, count * outputs)
        return None if inner is None else StackedState(inner.evidence, inner.jitter, inner)


class Stacked(Solver):
    """Correlated outputs, as one output on n · p rows."""

    inner: Solver

    def _ready(self, problem: Problem) -> Solver:
        """The inner solver, with any points of its own stacked too."""
        return self.placed(problem).moved(partial(stack_rows, outputs=problem.residual.shape[1]))

    def evidence(self, problem: Problem) -> Array:
        return self._ready(problem).evidence(_stacked(problem))

    def condition(self, problem: Problem) -> State:
        inner = self._ready(problem).condition(_stacked(problem))
        return StackedState(inner.evidence, inner.jitter, inner)

    def leave_one_out(self, problem: Problem) -> Moments:
        return _entries(self._ready(problem).leave_one_out(_stacked(problem)), problem)

    def fitted(self, problem: Problem) -> Moments:
        return _entries(self._ready(problem).fitted(_stacked(problem)), problem)

    @property
    def has_curvature(self) -> bool:
        return self.inner.has_curvature

    def score(self, pose: Pose, free: Array) -> tuple[Array, Array, Array]:
        return self.inner.score(lambda free: _stacked(pose(free)), free)

    def placed(self, problem: Problem) -> Solver:
        """Points are chosen for the first output, and serve them all."""
        label = partial(stack_rows, outputs=1)
        first = evolve(_stacked(problem), X=label(problem.X), mask=problem.live.any(axis=1))
        return self.inner.moved(label).placed(first).moved(lambda Z: Z[:, :-1])
