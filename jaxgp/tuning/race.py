"""Several starts in one compiled loop, with the weaker ones dropped as it goes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxgp.data import Data
from jaxgp.inference.evidence import pose
from jaxgp.kernels.base import walk
from jaxgp.model import GP, squeezed
from jaxgp.transforms import log_prior
from jaxgp.tuning.floor import floored, least_real_gain
from jaxgp.tuning.optimizers import RUNNING, Search, guarded, quasi_newton
from jaxgp.tuning.space import Space

# Past this many coordinates, or with a network's weights, the curvature costs more than it saves.
_MOST_CURVED = 600


class Rules(NamedTuple):
    """What a race optimises, and how. It is static.

    Attributes:
        optimizer: The user's optimiser, or None for ours.
        objective: The user's objective, or None for the evidence.
        max_steps: The most evaluations that one start may have.
        restarts: How many of the last starts are never dropped.
        rounds: Pairs of how many starts stay in, and how many evaluations each has had by the end.
        favourite: Whether the first start runs to its end, and the others only if they then lead.
    """

    optimizer: optax.GradientTransformation | None
    objective: Callable[..., Array] | None
    max_steps: int
    restarts: int
    rounds: tuple[tuple[int, int], ...] = ()
    favourite: bool = False


class Runner(NamedTuple):
    """One start's next point, its optimiser's state, and its best objective after each step."""

    point: Array
    search: Search
    steps: Array
    history: Array


class Course(eqx.Module):
    """A loss to minimise over a space, and whether steps use the solver's curvature."""

    space: Space
    data: Data
    rules: Rules = eqx.field(static=True)
    curved: bool = eqx.field(static=True)

    def __init__(self, space: Space, data: Data, rules: Rules):
        self.space, self.data, self.rules = space, data, rules
        gp, is_default = space.template, rules.optimizer is None and rules.objective is None
        functions = [part.function for part in walk(gp.kernel) if hasattr(part, "function")]
        has_weights = jax.tree.leaves([function.weights for function in functions])
        fits = len(space.lower) <= _MOST_CURVED and not has_weights
        self.curved = is_default and fits and pose(gp, data)[0].has_curvature

    def model(self, point: Array) -> GP:
        """The model that is evaluated at a point."""
        return floored(self.space.decode(point), self.data, fixed_too=True)

    def _objective(self, gp: GP) -> Array:
        if self.rules.objective is None:
            solver, problem = pose(gp, self.data)
            return solver.evidence(problem)
        data, optional = self.data, {"y_var": self.data.y_var, "mask": self.data.mask}
        given = {k: squeezed(a) for k, a in optional.items() if a is not None}
        y = squeezed(data.y)
        value = jnp.asarray(self.rules.objective(gp, data.X, y, **given), y.dtype)
        if value.ndim:
            raise ValueError(f"objective must return one number, but returned shape {value.shape}.")
        return value

    def _prior(self, point: Array) -> Array:
        return jnp.asarray(log_prior(self.model(point)), point.dtype)

    def loss(self, point: Array) -> Array:
        """Minus the objective and the log prior."""
        return -self._objective(self.model(point)) - self._prior(point)

    def evaluate(self, point: Array) -> tuple[Array, Array, Array | None]:
        """The loss, its gradient, and its curvature if that is used."""
        if not self.curved:
            return *jax.value_and_grad(self.loss)(point), None
        value, gradient, curvature = pose(self.space.template, self.data)[0].score(
            lambda point: pose(self.model(point), self.data)[1], point
        )
        prior, slope = jax.value_and_grad(self._prior)(point)
        bend = jax.grad(lambda point: jax.grad(self._prior)(point).sum())(point)
        return -value - prior, -gradient - slope, curvature + jnp.diag(jnp.maximum(-bend, 0))

    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        """The transformation that each start follows."""
        space, dtype = self.space, self.data.X.dtype
        tolerance = space.template.solver.least_gain(self.data.observed().sum(dtype=dtype))
        if self.rules.optimizer is None:
            return quasi_newton(
                space.lower, space.upper, tolerance, space.strides, curved=self.curved
            )
        return guarded(self.rules.optimizer, space.lower, space.upper, tolerance, space.unravel)

    def line_up(self, points: Array) -> Runner:
        """A batch of runners at these points. One that repeats an earlier point never runs."""
        repeats = jnp.tril(jnp.all(points[:, None] == points, axis=2), -1).any(axis=1)
        steps = jnp.where(repeats, self.rules.max_steps, 0).astype(jnp.int32)
        history = jnp.full((len(points), self.rules.max_steps), jnp.nan, points.dtype)
        return Runner(points, jax.vmap(self.optimizer().init)(points), steps, history)

    def next_up(self, runners: Runner) -> tuple[Array, Array]:
        """Whether any runner has a step coming, and which. Earlier rounds go first."""
        rules, index = self.rules, np.arange(len(runners.point))
        is_restart = index >= len(index) - rules.restarts
        loss = jnp.where(is_restart, jnp.inf, runners.search.loss)
        rank = jnp.sum(
            (loss < loss[:, None]) | (loss == loss[:, None]) & (index < index[:, None]), 1
        )
        kept, allowed = np.array([*rules.rounds, (1, rules.max_steps)], np.int32).T[..., None]
        protected = is_restart | (index == 0) & rules.favourite
        due = (protected | (rank < kept)) & (runners.steps < np.minimum(allowed, rules.max_steps))
        due &= runners.search.status == RUNNING
        return due.any(), jnp.argmax(due.ravel()) % len(index)

    def step(self, runner: Runner) -> Runner:
        """One evaluation, and the optimiser's answer to it."""
        value, gradient, curvature = self.evaluate(runner.point)
        updates, search = self.optimizer().update(
            gradient,
            runner.search,
            runner.point,
            value=value,
            curvature=curvature,
            value_fn=self.loss,
            resolution=least_real_gain(self.space.decode(runner.point), self.data),
        )
        point = jnp.clip(runner.point + updates, self.space.lower, self.space.upper)
        assert isinstance(search, Search)
        history = runner.history.at[runner.steps].set(-search.loss)
        return Runner(point, search, runner.steps + 1, history)


@jax.jit
def advance(course: Course, runners: Runner, budget: Any) -> tuple[Runner, Array]:
    """Runs for at most `budget` evaluations, and says whether the race is still on."""

    def body(carry: tuple) -> tuple:
        runners, spent, _, chosen = carry
        runner = course.step(jax.tree.map(lambda leaf: leaf[chosen], runners))
        runners = jax.tree.map(
            lambda batch, leaf: lax.dynamic_update_index_in_dim(batch, leaf, chosen, 0),
            runners,
            runner,
        )
        return runners, spent + 1, *course.next_up(runners)

    start = (runners, jnp.int32(0), *course.next_up(runners))
    runners, _, is_on, _ = lax.while_loop(lambda c: c[2] & (c[1] < budget), body, start)
    return runners, is_on


def leader(runners: Runner) -> Runner:
    """The runner with the lowest loss."""
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(runners.search.loss)], runners)
