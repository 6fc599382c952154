"""The minimiser: all the starts of a stage in one compiled loop, which drops the weaker ones."""

import math
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from jaxgp.linalg import platforms
from jaxgp.linalg.primitives import einsum
from jaxgp.model import smaller
from jaxgp.precision import is_bare, is_rehearsal, program
from jaxgp.tuning.floor import least_real_gain
from jaxgp.tuning.objective import Objective
from jaxgp.tuning.optimizers import RUNNING, Progress, pace
from jaxgp.tuning.schedule import Stage, is_brief

# The seconds between returns to Python, where Ctrl-C and the progress bar are served.
_PAUSE = 0.2
# Two starts are in one basin if the curvature puts them within this many nats of each other.
_NEAR = 10.0


class OptimizerState(NamedTuple):
    """One start's state.

    Attributes:
        point: The next to evaluate.
        progress: How far it has come.
        steps: How many evaluations it has had.
        history: Its best objective after each.
        sites: The latest from near its best point. The next evaluation starts from them.
    """

    point: Array
    progress: Progress
    steps: Array
    history: Array
    sites: Any


def init(objective: Objective, points: Array) -> OptimizerState:
    """A batch of states at these points. One that repeats an earlier point never runs."""
    max_steps = objective.stage.options.max_steps
    repeats = jnp.tril(jnp.all(points[:, None] == points, axis=2), -1).any(axis=1)
    steps = jnp.where(repeats, max_steps, 0).astype(jnp.int32)
    history = jnp.full((len(points), max_steps), jnp.nan, points.dtype)
    progress, sites = jax.vmap(lambda p: (objective.optimizer().init(p), objective.first_sites(p)))(
        points
    )
    return OptimizerState(points, progress, steps, history, sites)


def _step(objective: Objective, state: OptimizerState) -> OptimizerState:
    """One evaluation, and the optimiser's answer to it."""
    space, is_stochastic = objective.space, objective.stage.options.is_stochastic
    now = pace(state.progress) if is_stochastic else 1
    value, gradient, curvature, sites = objective.evaluate(
        state.point, state.steps, state.sites, now
    )
    updates, progress = objective.optimizer().update(
        gradient,
        state.progress,
        state.point,
        value=value,
        curvature=curvature,
        value_fn=lambda point: objective.loss(point, state.steps),
        resolution=least_real_gain(space.decode(state.point), objective.data),
    )
    assert isinstance(progress, Progress)
    point = jnp.clip(state.point + updates, space.lower, space.upper)
    history = state.history.at[state.steps].set(-progress.loss)
    is_near = jnp.isfinite(value) if is_stochastic else value < progress.loss + 1
    sites = jax.tree.map(partial(jnp.where, is_near), sites, state.sites)
    return OptimizerState(point, progress, state.steps + 1, history, sites)


def _is_shadowed(states: OptimizerState) -> Array:
    """Which starts are heading for where a better one has been, by the curvature at both."""
    progress = states.progress
    if (curvature := getattr(progress.memory, "curvature", None)) is None:
        return jnp.zeros(len(states.point), bool)
    gaps = states.point[:, None] - progress.best
    nats = sum(einsum(f"ija,{at}ab,ijb->ij", gaps, curvature, gaps) for at in "ij") / 4
    is_better = progress.loss < progress.loss[:, None]
    return jnp.any(is_better & (nats < _NEAR), axis=1) & (states.steps > 0)


def _due(stage: Stage, states: OptimizerState) -> Array:
    """Which starts have a step coming, in the earliest round in which any has."""
    index, max_steps = np.arange(len(states.point)), stage.options.max_steps
    is_restart = index >= len(index) - stage.options.restarts
    loss = jnp.where(is_restart, jnp.inf, states.progress.loss)
    rank = jnp.sum((loss < loss[:, None]) | (loss == loss[:, None]) & (index < index[:, None]), 1)
    kept, allowed = np.array([*stage.rounds, (1, max_steps)], np.int32).T[..., None]
    protected = is_restart | (index == 0) & stage.has_favourite
    due = (protected | (rank < kept)) & (states.steps < np.minimum(allowed, max_steps))
    due &= states.progress.status == RUNNING
    if stage.merges:
        due &= protected | ~_is_shadowed(states)
    return due[jnp.argmax(due.any(axis=1))]


def _in_turn(objective: Objective, states: OptimizerState, due: Array) -> OptimizerState:
    """Steps the first start that is due."""
    chosen = jnp.argmax(due)
    state = _step(objective, jax.tree.map(lambda leaf: leaf[chosen], states))
    return jax.tree.map(
        partial(lax.dynamic_update_index_in_dim, index=chosen, axis=0), states, state
    )


def _side_by_side(objective: Objective, states: OptimizerState, due: Array) -> OptimizerState:
    """Steps them all, since one small problem leaves an accelerator idle."""
    stepped = jax.vmap(partial(_step, objective))(states)
    return jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: due, states), stepped, states)


@program(
    advise=lambda objective, *_: smaller(objective.space.template),
    is_brief=lambda objective, *_: is_brief(objective.space.template, objective.data.y.size),
)
def advance(
    objective: Objective, states: OptimizerState, budget: Any
) -> tuple[OptimizerState, Array]:
    """Takes at most `budget` steps, and says whether any are left to take."""

    def run(is_side_by_side: bool) -> tuple[OptimizerState, Array]:
        def body(carry: tuple) -> tuple:
            states = (_side_by_side if is_side_by_side else _in_turn)(objective, *carry[:2])
            return states, _due(objective.stage, states), carry[2] + 1

        start = (states, _due(objective.stage, states), jnp.int32(0))
        last, due, _ = lax.while_loop(lambda c: c[1].any() & (c[2] < budget), body, start)
        return last, due.any()

    # A traced fit is usually one of a batch, which fills the device already.
    rows, is_alone = math.prod(objective.data.y.shape), platforms.is_targeted()
    return platforms.per_platform(
        run, lambda plan: is_alone and len(states.point) > 1 and rows <= plan.batch
    )


def minimize(
    objective: Objective, states: OptimizerState, bar: tqdm | None
) -> tuple[OptimizerState, bool]:
    """Runs a stage to its end, or until Ctrl-C; the flag is true for the latter."""
    X = objective.data.X
    if not is_bare():
        held = lax.stop_gradient((objective, states))
        return advance(X.dtype, *held, np.int32(2**31 - 1))[0], False
    if is_rehearsal():
        return advance(X.dtype, objective, states, np.int32(1))[0], False
    budget = max(1, min(64, int(2e9 / math.prod(X.shape[:-1]) / X.shape[-2] ** 2)))
    try:
        while True:
            began = time.perf_counter()
            ahead, is_open = advance(X.dtype, objective, states, np.int32(budget))
            is_open, states = bool(is_open), ahead
            if not is_open:
                return states, False
            if bar is not None and not bar.disable:
                bar.set_postfix(best=f"{-np.min(states.progress.loss):.2f}", refresh=False)
                bar.update(budget)
            if jax.process_count() == 1:  # Hosts must take the same steps, whatever their clocks.
                speed = _PAUSE / (time.perf_counter() - began)
                budget = int(np.clip(budget * speed, 1, 4 * budget))
    except KeyboardInterrupt:
        return states, True


def leader(states: OptimizerState) -> OptimizerState:
    """The state with the lowest loss."""
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(states.progress.loss)], states)
