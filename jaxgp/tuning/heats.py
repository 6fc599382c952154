"""Which starts are raced, on which rows, and which go on to the final."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.data import Data
from jaxgp.linalg.rows import scattered
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import Slot, slots
from jaxgp.precision import cast_floats, program
from jaxgp.tuning.race import Course, Rules, Runner
from jaxgp.tuning.scales import GUESSES, Guess, Typical
from jaxgp.tuning.space import Space
from jaxgp.tuning.starts import fill, place, typical_values

# A sample of this many rows is trusted to tell which columns matter.
_TRUSTED = 2048
_USUAL = GUESSES.index(Guess())


def sample_size(rows: int) -> int | None:
    """How many rows the starts are raced on, if not on all."""
    return None if rows <= 640 else int(np.clip(2 ** round(np.log2(rows / 4)), 256, _TRUSTED))


def _has_start(gp: GP) -> bool:
    return any(not (slot.mark.unset or slot.mark.fixed) for slot in slots(gp))


def _where(gp: GP, chosen: Callable[[Slot], bool]) -> Array:
    """Which coordinates belong to chosen hyperparameters."""
    flags = {s.name: jnp.full(s.value.shape, chosen(s)) for s in slots(gp) if not s.mark.fixed}
    return ravel_pytree(flags)[0]


def _is_per_column(slot: Slot) -> bool:
    return slot.mark.role == "length" and slot.value.size > 1 and not slot.mark.fixed


def _starts(gp: GP, data: Data, key: Array, rules: Rules) -> tuple[Space, Array]:
    """The space to search, and the points to start from: the user's, our guesses, then restarts."""
    dtype = data.X.dtype
    guesses = cast_floats(jax.tree.map(lambda *values: np.array(values), *GUESSES), dtype)
    ideas = jax.vmap(lambda guess: [(t.value, t.unit) for t in typical_values(gp, data, guess)])(
        guesses
    )
    typical = [Typical(value[_USUAL], unit[_USUAL]) for value, unit in ideas]
    start = fill(gp, typical)
    space = Space(start, typical, dtype)

    def choose(slot: Slot, given: Slot, values: Array) -> Array:
        if slot.mark.unset or (rules.optimizer is None and slot.mark.role != "period"):
            return values
        # A given period is kept. So is any start for a user's optimiser, unless it is far out.
        scaled = slot.mark.positive and slot.mark.role != "period"
        far = scaled & (jnp.abs(jnp.log(given.value / values[_USUAL])) > np.log(100))
        return jnp.where(far, values, given.value)

    leaves = map(choose, slots(gp), slots(start), (value for value, _ in ideas))
    points = jax.vmap(space.encode)(jax.tree.unflatten(jax.tree.structure(start), leaves))
    if _has_start(gp):
        points = jnp.concatenate([space.encode(start)[None], points])
    if rules.restarts:
        # Periods stay on their peaks, since a small error in one already fits nothing.
        reach = 1.5 * _where(start, lambda s: s.mark.positive and s.mark.role != "period")
        noise = jax.random.normal(key, (rules.restarts, points.shape[1]), dtype)
        moved = points[np.arange(rules.restarts) % len(points)] + noise * reach.astype(dtype)
        points = jnp.concatenate([points, jnp.clip(moved, space.lower, space.upper)])
    return space, points


@partial(jax.jit, static_argnums=1)
def sample_rows(data: Data, size: int) -> Data:
    """A scattered sample of the rows, which does not depend on their order or units."""
    data = data.cleaned()
    rows, found = scattered(jnp.hstack([data.X, data.y]), data.observed().any(axis=1), size)
    sample = data.map_rows(lambda array: array[rows])
    return evolve(sample, mask=sample.observed() & found[:, None])


@program(static=(3, 4))
def first_race(gp: GP, data: Data, key: Array, rules: Rules, sample: int | None) -> tuple:
    """The course and the runners of the first race and, if it is only a heat, every start."""
    space, points = _starts(gp, data, key, rules)
    ours, regular = int(_has_start(gp)), len(points) - rules.restarts
    # Early values say little of where a start will end, so all get some steps.
    rounds = ((regular, 6), (4, 15)) if rules.optimizer is None else ((regular, 1),)
    if sample and _only_picks_a_start(space.template, sample):
        if sum(slot.mark.role in ("length", "period") for slot in slots(gp)) == 1:
            # With one scale there is little to pick from, so the preferred guess simply runs.
            entrants = [ours, *range(ours), ours + _USUAL, *range(regular, len(points))]
            course = Course(space, data, rules._replace(rounds=((3, 1),), favourite=True))
            return course, course.line_up(points[np.array(entrants)]), None
        rules = rules._replace(max_steps=min(rules.max_steps, 6))
    if sample is None:
        course = Course(space, data, rules._replace(rounds=rounds))
        return course, course.line_up(points), None
    course = Course(space, sample_rows(data, sample), rules._replace(rounds=rounds, restarts=0))
    return course, course.line_up(points[:regular]), points


def _only_picks_a_start(gp: GP, sample: int) -> bool:
    """A fit to a small sample drops columns that all the rows would keep, for good."""
    return sample < _TRUSTED and any(map(_is_per_column, slots(gp)))


def _recalled(space: Space, point: Array) -> Array:
    """A point from a fit to a sample, with dropped columns back within reach of the gradient."""
    reach = jnp.maximum(space.lower, 1)
    return jnp.where(_where(space.template, _is_per_column), point.clip(max=reach), point)


@partial(jax.jit, static_argnums=5)
def final(gp: GP, data: Data, heat: Course, runners: Runner, points: Array, rules: Rules) -> tuple:
    """The course and the runners of the race on all the rows, after a heat on a sample."""
    space, loss, sample = heat.space, runners.search.loss, len(heat.data.X)
    if _only_picks_a_start(space.template, sample):
        winner = points[jnp.argmax(loss <= loss.min() + 0.1 * sample)]
    else:
        winner = _recalled(space, runners.search.best[jnp.argmin(loss)])
    entrants = [winner[None], points[: int(_has_start(gp))], points[len(loss) :]]
    course = Course(space, data, rules._replace(rounds=((2, 1),)))
    return course, course.line_up(jnp.concatenate(entrants))


@program(static=(3, 4))
def after_pilot(pilot: GP, data: Data, key: Array, rules: Rules, sampled: bool) -> tuple:
    """The course and the runners of a race that starts from where an exact fit ended."""
    space, points = _starts(place(pilot, data), data, key, rules)
    first = space.encode(space.template)
    first = _recalled(space, first) if sampled else first
    course = Course(space, data, rules)
    return course, course.line_up(jnp.vstack([first, points[len(points) - rules.restarts :]]))
