"""`maximize`: gradient ascent in the continuous columns, in turn with local search in the rest."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxgp.acquisition.box import Box, as_columns, is_any
from jaxgp.acquisition.scores import Score
from jaxgp.extend import (
    Program,
    Traced,
    as_real,
    default_dtype,
    evolve,
    is_traced,
    require_count,
    trace,
)

# With whole columns, how many times local search and ascent take turns.
_ROUNDS = 4
# Near a good point, up to this many columns move. In many dimensions the rest then stay good.
_MOST_MOVED = 20


class _Effort(NamedTuple):
    """Each start is the best of its own `pool` of candidates, which are sets of `q` points."""

    starts: int
    pool: int
    steps: int
    q: int | None


def _moved(box: Box, unit: Array, uniform: Array, columns: np.ndarray, most: int) -> Array:
    """Neighbours at every scale, in which some of `columns` have moved: from one to about `most`.

    `uniform` has 2d + 2 random numbers for each point.
    """
    order, way, (share, size) = (
        *jnp.split(uniform[..., :-2], 2, -1),
        jnp.split(uniform[..., -2:], 2, -1),
    )
    order = jnp.where(columns, order, 2)
    is_moved = order <= jnp.maximum(
        order.min(-1, keepdims=True), share * min(most / columns.sum(), 1)
    )
    step = (2 * way - 1) * jnp.exp(-4.5 * size) / 2
    step += box.is_whole * jnp.sign(step) / (box.span + (box.span == 0))
    return jnp.where(is_moved, jnp.where(box.is_category, way, (unit + step).clip(0, 1)), unit)


def _first_pools(box: Box, around: Array | None, uniform: Array) -> Array:
    """Random points. From the first start to the last, ever more lie near the points `around`."""
    anywhere = uniform[..., : len(box.lower)]
    if around is None:
        return anywhere
    share = np.linspace(-0.5, 1.5, len(uniform), dtype=uniform.dtype)[:, None, None]
    centres = box.to_unit(around).clip(0, 1)[
        (uniform[..., -1] ** 2 * len(around)).astype(jnp.int32)
    ]
    near = _moved(box, centres, uniform[..., :-2], np.ones(len(box.lower), bool), _MOST_MOVED)
    return jnp.where((uniform[..., -2] < share)[..., None], near, anywhere)


def _climbed(heights: Callable[[Array], Array], unit: Array, steps: int) -> tuple[Array, Array]:
    """The sets that Rprop visits from each start, and their heights, with the starts first."""
    rprop = optax.rprop(0.01, min_step_size=0, max_step_size=0.1)

    def climb(carry: tuple, _: None) -> tuple[tuple, tuple]:
        unit, state = carry
        height, back = jax.vjp(heights, unit)
        state = rprop.update(jnp.sign(jnp.nan_to_num(back(jnp.ones_like(height))[0])), state)[1]
        # The update that optax 0.2.9 returns is a step late. Its state holds the present one.
        step = optax.tree.get(state, "prev_updates")
        return (jnp.clip(unit + step, 0, 1), state), (unit, height)

    visited, height = lax.scan(climb, (unit, rprop.init(unit)), length=steps)[1]
    return visited.swapaxes(0, 1), height.T


@partial(Program, static=(5,))
def _maximize(
    scores: tuple[Traced, Traced], box: Box, key: Array, around: Any, exclude: Any, effort: _Effort
) -> Array:
    """`scores` are one function, on all the candidates and then on the starts."""
    (starts, pool, steps, _), q, width = effort, effort.q or 1, len(box.lower)
    rounds = _ROUNDS if box.is_whole.any() else 1

    def heights(score: Traced, unit: Array) -> Array:
        points = box.from_unit(unit).reshape(-1, q, width)
        points = jnp.where(box.is_whole, box.clipped(points), points)
        values = score(points)
        if values.shape != (len(points),):
            raise ValueError(f"score must give one value a point, but gave shape {values.shape}.")
        return values.reshape(unit.shape[:-2])

    def best_of(unit: Array, height: Array) -> tuple[Array, Array]:
        """For each start, the highest of its sets that are allowed."""
        is_barred = jnp.isnan(height)
        if exclude is not None:
            points = box.clipped(box.from_unit(unit))
            is_barred |= box.are_same(points, exclude).any(axis=(-2, -1))
            is_barred |= (box.are_same(points, points) & np.tri(q, k=-1, dtype=bool)).any((-2, -1))
        height = jnp.where(is_barred, -jnp.inf, height)
        return unit[jnp.arange(starts), height.argmax(axis=1)], height.max(axis=1)

    def improve(pools: Array, uniform: Array) -> tuple[Array, tuple]:
        unit, height = best_of(pools, heights(scores[0], pools))
        if not box.is_whole.all():
            share = -(-steps * 2 // (rounds + 1))
            unit, height = best_of(*_climbed(partial(heights, scores[1]), unit, share))
        if rounds > 1:  # In a set, about one point moves. The first of each pool stays as it is.
            moves = (uniform[..., -1:] * q < 1) & (np.arange(pool) > 0)[:, None, None]
            moved = _moved(box, unit[:, None], uniform[..., :-2], box.is_whole, 3)
            pools = jnp.where(moves, moved, unit[:, None])
        return pools, (unit, height)

    uniform = jax.random.uniform(key, (rounds, starts, pool, q, 2 * width + 4), box.lower.dtype)
    pools = _first_pools(box, around, uniform[-1])
    unit, height = (found[-1] for found in lax.scan(improve, pools, uniform)[1])
    best = box.clipped(box.from_unit(unit[jnp.argmax(height)]))
    return jnp.where(height.max() > -jnp.inf, best if effort.q else best[0], jnp.nan)


@partial(Program, static=(2,))
def _with_values(box: Box, values: list, columns: tuple[int, ...]) -> Box:
    held, index = jnp.stack(values).astype(box.lower.dtype), np.array(columns)
    return evolve(box, lower=box.lower.at[index].set(held), upper=box.upper.at[index].set(held))


def _held(box: Box, fixed: Mapping[int, Any]) -> Box:
    """The box with no width in the fixed columns."""
    if not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must map columns to values, as in {{0: 1.5}}, but is {fixed!r}.")
    columns = as_columns(fixed, "fixed", len(box.lower))
    values = [as_real(value, "fixed").reshape(()) for value in fixed.values()]
    for column, value in zip(columns, values, strict=True):
        if is_traced(box, value):
            continue
        if (
            not box.lower[column] <= value <= box.upper[column]
            or box.is_whole[column]
            and value % 1
        ):
            raise ValueError(
                f"fixed gives column {column} the value {value}, which it cannot hold."
            )
    return _with_values(box.lower.dtype, box, values, columns)


def maximize(
    score: Callable[[Any], Array],
    lower: ArrayLike,
    upper: ArrayLike,
    key: Array,
    *,
    q: int | None = None,
    fixed: Mapping[int, Any] | None = None,
    integers: Sequence[int] = (),
    categories: Sequence[int] = (),
    around: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    candidates: int = 1024,
    starts: int = 8,
    steps: int = 60,
) -> Array:
    """The point `(d,)` in a box with the highest score, or the set `(q, d)`.

    It climbs from the best of some random candidates. The result is NaN if no candidate was allowed
    and had a score above -inf. It compiles once, however often the score's posterior changes.

    Args:
        score: From `(m, d)` points, or with `q` from `(m, q, d)` sets, to `(m,)` values.
        lower: The least value of each column.
        upper: The greatest.
        key: The random key for the candidates.
        q: How many points to choose together.
        fixed: Columns that are held, with their values.
        integers: The columns that hold whole numbers.
        categories: The columns whose whole numbers are labels, in no order.
        around: Points near which half of the candidates lie. An expected improvement supplies the
            best points so far.
        exclude: Points that may not be returned. The q points then also differ from each other.
        candidates: How many are scored at first, and again in each round of local search.
        starts: How many of them climb.
        steps: How many steps each climb takes.

    >>> score = lambda X: -((X[:, 0] - 0.25) ** 2) - (X[:, 1] - 2.7) ** 2
    >>> key = jax.random.key(0)
    >>> jaxgp.acquisition.maximize(score, [0, 0], [1, 9], key, integers=[1]).round(3).tolist()
    [0.25, 3.0]
    """
    dtype = default_dtype()
    box = Box(lower, upper, integers, categories, dtype)
    box.require_resolved(lower, upper)
    starts = min(require_count(starts, "starts"), require_count(candidates, "candidates"))
    q = None if q is None else require_count(q, "q")
    effort = _Effort(starts, -(-candidates // starts), require_count(steps, "steps"), q)
    around, exclude = (
        box.rows(X, name) if is_any(X) else None
        for X, name in ((around, "around"), (exclude, "exclude"))
    )
    around = score.around if around is None and isinstance(score, Score) else around

    # A score of single points also serves for sets of one.
    def of_sets(X: Array) -> Array:
        return score(X[:, 0] if q is None or q == 1 and isinstance(score, Score) else X)

    shapes = ((count, q or 1, len(box.lower)) for count in (starts * effort.pool, starts))
    scores = tuple(trace(of_sets, "", dtype, jax.ShapeDtypeStruct(s, dtype)) for s in shapes)
    box = _held(box, fixed) if fixed else box
    return _maximize(dtype, scores, box, key, around, exclude, effort, given=(lower, upper))
