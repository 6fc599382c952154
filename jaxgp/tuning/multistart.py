"""Setting a stage up: its rows, and the point that each of its starts stands for."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import Data
from jaxgp.inference.problems import prepared
from jaxgp.linalg.rows import scattered
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import Slot, slots
from jaxgp.precision import Program, always, cast_floats, program
from jaxgp.solvers import Dense
from jaxgp.tuning.batches import BatchObjective
from jaxgp.tuning.callbacks import Callbacks
from jaxgp.tuning.effects import with_units
from jaxgp.tuning.minimize import OptimizerState, init, leader
from jaxgp.tuning.objective import Objective
from jaxgp.tuning.schedule import GUESSES, USUAL, WINNER, Options, Stage, has_given, has_held_scales
from jaxgp.tuning.space import Space
from jaxgp.tuning.starts import filled, own_typical, require_solvable, typical_values


class Candidates(NamedTuple):
    """What stages with one solver share: the data, and the point of each numbered start."""

    data: Data
    points: Array


def _sample(data: Data, size: int | None) -> Data:
    """A scattered sample of the rows, which does not depend on their order or units."""
    if size is None or size >= len(data.X):
        return data
    data = data.cleaned()
    rows, found = scattered(jnp.hstack([data.X, data.y]), data.observed().any(axis=1), size)
    sample = jax.tree.map(lambda array: array[rows], data)
    return evolve(sample, mask=sample.observed() & found[:, None])


def _is_scale(slot: Slot) -> bool:
    """Periods are left on their peaks, since a small error in one already fits nothing."""
    return slot.mark.positive and slot.mark.role != "period"


def _recalled(space: Space, point: Array) -> Array:
    """A point from a fit to a sample, with dropped columns back within reach of the gradient."""
    is_ard = space.by_coordinate(lambda slot: slot.mark.role == "length" and slot.value.size > 1)
    return jnp.where(is_ard, point.clip(max=jnp.maximum(space.lower, 1)), point)


def _points(gp: GP, data: Data, key: Array, options: Options) -> tuple[Space, Array]:
    """The space to search, and the starts in it. Until a stage has run, the given one is winner."""
    dtype = data.X.dtype
    guesses = cast_floats(jax.tree.map(lambda *values: np.array(values), *GUESSES), dtype)
    ideas = jax.vmap(partial(typical_values, gp, data))(guesses)
    usual = jax.tree.map(lambda values: values[USUAL], ideas)
    start, unset = filled(gp, data, usual), {slot.name for slot in slots(gp) if slot.mark.unset}
    tunable = [slot for slot in slots(start) if not slot.mark.fixed]
    typical = {slot.name: usual.get(slot.name) or own_typical(slot, data) for slot in tunable}
    space = Space(start, with_units(start, data, typical), dtype)

    def guessed(slot: Slot) -> Array:
        values = ideas[slot.name].value
        if slot.name in unset or (options.optimizer is None and slot.mark.role != "period"):
            return values
        # A given period is kept. So is any start for a user's optimiser, unless it is far out.
        is_far = _is_scale(slot) & (jnp.abs(jnp.log(slot.value / values[USUAL])) > np.log(100))
        return jnp.where(is_far, values, slot.value)

    values = {slot.name: guessed(slot) for slot in tunable if slot.name in ideas}
    given, ours = space.encode({}), jax.vmap(space.encode, axis_size=len(GUESSES))(values)
    points = [_recalled(space, given), given, ours]
    if options.restarts:
        around = jnp.vstack([given, ours]) if has_given(gp) else ours
        noise = jax.random.normal(key, (options.restarts, len(given)), dtype)
        moved = around[np.arange(options.restarts) % len(around)]
        moved += 1.5 * noise * space.by_coordinate(_is_scale)
        points.append(jnp.clip(moved, space.lower, space.upper))
    return space, jax.lax.stop_gradient(jnp.vstack(points))


def _set_up(
    space: Space, candidates: Candidates, callbacks: Callbacks, key: Array | None, stage: Stage
) -> tuple:
    kind = BatchObjective if stage.options.batch_size else Objective
    sample = _sample(candidates.data, stage.rows)
    judged = candidates.data if space.template.likelihood.has_noise else sample
    objective = kind(space, sample, judged.entries(), callbacks, key, stage)
    return objective, init(objective, candidates.points[np.array(stage.starts)])


@program(static=(4, 5), is_brief=always)
def first_stage(
    gp: GP, data: Data, callbacks: Callbacks, key: Array, stage: Stage, options: Options
) -> tuple:
    """The objective and the states of a solver's first stage, and later ones' `Candidates`."""
    require_solvable(gp, data.pooled())
    if stage.warm_rows:
        gp, data = evolve(gp, solver=Dense()), _sample(data, stage.warm_rows)
    if stage.stands_in:
        gp = evolve(gp, solver=gp.solver.cost.stand_in)
    space, points = _points(gp, data.pooled(), key, options)
    candidates = Candidates(data, points)
    return *_set_up(space, candidates, callbacks, key, stage), candidates


@Program
def refined_stage(last: Objective, states: OptimizerState) -> tuple:
    """The same objective with the winner's neighbours, and states of which only the first runs."""
    winner, space = leader(states).progress.best, last.space
    gp = space.decode(winner)
    solver = prepared(evolve(gp, solver=gp.solver.refreshed()), last.data).solver  # type: ignore[attr-defined]
    objective = evolve(last, space=evolve(space, template=evolve(space.template, solver=solver)))
    return objective, init(objective, jnp.broadcast_to(winner, states.point.shape))


@program(static=(3,), is_brief=always)
def next_stage(
    last: Objective, states: OptimizerState, candidates: Candidates, stage: Stage
) -> tuple:
    """The objective and the states of a stage that follows one on a sample."""
    loss, points = states.progress.loss, candidates.points
    if last.stage.only_picks:  # The preferred start among those that do nearly as well as any.
        is_good = loss <= loss.min() + 0.1 * len(last.data.X)
        winner = points[np.array(last.stage.starts)][jnp.argmax(is_good)]
    elif has_held_scales(last.space.template, stage.options):
        winner = leader(states).progress.best
    else:
        winner = _recalled(last.space, leader(states).progress.best)
    candidates = candidates._replace(points=points.at[WINNER].set(winner))
    return _set_up(last.space, candidates, last.callbacks, last.key, stage)
