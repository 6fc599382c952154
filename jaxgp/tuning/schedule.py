"""Which starts run, on which rows, with which solver. Every size threshold of a fit is here."""

from typing import Any, NamedTuple

import numpy as np

from jaxgp.data import padded_size
from jaxgp.data.scales import Guess
from jaxgp.functions import Function
from jaxgp.kernels.columns import columns_seen
from jaxgp.kernels.outputs import count_outputs
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import slots
from jaxgp.solvers.protocols import Local

# In order of preference. Short lengthscales with little noise come first: from there the optimiser
# drops structure as it proves useless, whereas from "smooth and noisy" it cannot find any.
GUESSES = (
    Guess(detail=0.75, noise=0.01),
    Guess(detail=0.25, noise=0.003, reverse=1),
    Guess(),
    Guess(detail=0.5, peak=1),
    Guess(detail=1.0, reverse=1, peak=2),
    Guess(detail=-0.5, noise=0.01, harmonic=2.0),
)
USUAL = GUESSES.index(Guess())
# Starts are numbered: the last stage's winner, the given values, each guess, and then each restart.
WINNER, GIVEN, FIRST_GUESS = range(3)
FIRST_RESTART = FIRST_GUESS + len(GUESSES)

# To this many rows, every start runs on them all.
_FEW_ROWS = 640
# To this many, a stage takes longer to compile than to run: in general, and if it is linear.
_BRIEF_ROWS = 1024, 8192
# A sample of this many rows is trusted to tell which columns matter.
_TRUSTED_ROWS = 2048
# A local solver compares its starts on this many terms for each scale, and then takes more.
_TERMS_FOR_EACH_SCALE, _MORE_TERMS, _ALL = 1024, 8192, 2**31 - 1
# With minibatches, starts and inducing points come from at least this many rows.
_SAMPLED_ROWS = 1024
# A fit has default priors with fewer rows than this for each tuned value; or, if they are labels or
# counts, than this for each of several lengthscales.
ROWS_FOR_EACH_VALUE, ROWS_FOR_EACH_SCALE = 10, 50
# Past this many tunable values, the curvature costs more than it saves.
_MOST_CURVED = 600
# Past this many, a fit has no derivative, which takes their Hessian.
MOST_DIFFERENTIATED = 2048


class Options(NamedTuple):
    """What the caller asked for. It is static.

    Attributes:
        optimizer: The user's `Optimizer`, or None for quasi-Newton steps.
        has_objective: Whether the user's objective stands in for the evidence.
        max_steps: The most evaluations that one start may have.
        restarts: How many random starts there are. They are never dropped.
        is_stochastic: Whether the objective takes a key.
        has_tasks: Whether the data is a batch of tasks, whose objectives are summed.
        batch_size: How many rows each step takes, or None for all.
        weak: The names of the hyperparameters that get a default prior if there are few rows.
        has_one_start: Whether the given values are the only start, but for restarts.
        least_rows: How many rows are surely observed.
    """

    optimizer: Any = None
    has_objective: bool = False
    max_steps: int = 100
    restarts: int = 0
    is_stochastic: bool = False
    has_tasks: bool = False
    batch_size: int | None = None
    weak: tuple[str, ...] = ()
    has_one_start: bool = False
    least_rows: int = 0

    def plain(self) -> "Options":
        """Those of a default fit to the same data."""
        return Options(weak=self.weak, least_rows=self.least_rows)

    @property
    def is_default(self) -> bool:
        """Whether both the objective and the optimiser are ours."""
        return self.optimizer is None and not (self.has_objective or self.is_stochastic)


class Stage(NamedTuple):
    """One run of the minimiser, in which weaker starts are dropped by successive halving.

    Attributes:
        options: What is optimised, and how.
        starts: The numbers of its starts, with any restarts last.
        rounds: Pairs of how many starts stay in, and how many evaluations each has had by the end.
            The best one then runs on.
        rows: The size of the sample that it runs on, or None for all.
        warm_rows: In a warm start, the size of the sample that stands for the data. `Dense` then
            stands for the solver.
        has_favourite: Whether the first start runs to its end, and others only if they then lead.
        merges: Whether a start is dropped once it enters the basin of a better one.
        only_picks: Whether the winner is a start as it began, and not where it ended.
        stands_in: Whether it is a warm start by the solver's own stand-in, on all the rows.
        refines: Whether it only carries on the last stage's winner, with fresh neighbours.
        budget: For a local solver, how many rows' terms stand for them all.
    """

    options: Options
    starts: tuple[int, ...]
    rounds: tuple[tuple[int, int], ...] = ()
    rows: int | None = None
    warm_rows: int | None = None
    has_favourite: bool = False
    merges: bool = False
    only_picks: bool = False
    stands_in: bool = False
    refines: bool = False
    budget: int = _ALL

    @property
    def is_warm_start(self) -> bool:
        """Whether another solver stands for the model's."""
        return self.stands_in or self.warm_rows is not None


def schedule(gp: GP, rows: int, columns: int, options: Options) -> list[Stage]:
    """The stages of a fit to data of this shape. It reads no value, only shapes and marks."""
    if options.has_one_start:
        return [Stage(options, (GIVEN, *_restarts(options)))]
    if options.has_tasks:
        return _multistart(gp, rows, columns, options, False)
    if not gp.solver.cost.is_approximate:
        return _multistart(gp, rows, columns, options, gp.solver.cost.order >= 3)
    is_local = isinstance(gp.solver, Local)
    if is_local and gp.is_gaussian and wants_curvature(gp, options):
        return _thinned(gp, rows, columns, options)
    size = _warm_rows(gp, rows, columns)
    can_move = any(not s.mark.fixed and not s.name.startswith("solver.") for s in slots(gp))
    # Minibatches soon find one kernel's scales in several columns, where there is little to pick.
    if options.batch_size and _count_scales(gp) == 1 and columns > 3:
        return [Stage(options, (GIVEN, *_restarts(options)))]
    if (quick := gp.solver.cost.stand_in) and can_move and gp.is_gaussian and size < rows:
        stages = _thinned(evolve(gp, solver=quick), rows, columns, options.plain())
        warm = [stage._replace(stands_in=True) for stage in stages]
        return [*warm, Stage(options, (GIVEN, *_restarts(options)))]
    exact = _multistart(gp, size, columns, options.plain(), True) if can_move else []
    warm, first = (
        [stage._replace(warm_rows=size) for stage in exact],
        WINNER if size < rows else GIVEN,
    )
    if options.batch_size:
        # With little noise the bound has a narrow ridge, along which batches would hardly move.
        on_sample = Stage(options.plain(), (first,))
        return [*warm, on_sample, Stage(options, (WINNER, *_restarts(options)))]
    last = Stage(options, (first, *_restarts(options)))
    is_refined = is_local and options.is_default and columns > 1 and size < rows
    return [*warm, last, *[last._replace(refines=True)] * is_refined]


def _thinned(gp: GP, rows: int, columns: int, options: Options) -> list[Stage]:
    """The stages of a local solver. They share one program, and take ever more of the terms."""
    stage = _multistart(gp, rows, columns, options, False)[0]._replace(merges=False)
    few = _TERMS_FOR_EACH_SCALE * max(_count_scales(gp) * -(-columns // 4), 1)
    more = [_MORE_TERMS * 8**k for k in range(3) if few < _MORE_TERMS * 8**k < rows / 4]
    more = more or [_ALL] * (columns > 1)  # The first neighbours knew nothing of the lengthscales.
    later = (stage._replace(refines=True, budget=budget) for budget in (*more, _ALL))
    return [stage._replace(budget=few), *later]


def padded_rows(gp: GP, rows: int, options: Options) -> int | None:
    """The size that nearby ones share, with its programs, unless spare rows could alter the fit."""
    keeps_size = options.has_objective or options.has_tasks or gp.solver.cost.is_approximate
    return None if keeps_size else padded_size(rows)


def is_brief(gp: GP, rows: int) -> bool:
    """Whether a stage on this many rows should compile quickly, and not run as fast as it can."""
    return rows <= _BRIEF_ROWS[gp.solver.cost.order < 2]


def least_rows(rows: int) -> int:
    """A bound below this many rows, which is the same for all that share a padded size."""
    return max(padded_size(rows) * 7 // 8 - 64, 0)


def wants_curvature(start: GP, options: Options) -> bool:
    """Whether Newton steps would pay, if the solver offers them. For a network's they never do."""
    size = sum(slot.value.size for slot in slots(start) if not slot.mark.fixed)
    has_weights = any(
        slot.mark.role == "weight" and not slot.mark.fixed and isinstance(slot.owner, Function)
        for slot in slots(start.kernel)
    )
    return options.is_default and size <= _MOST_CURVED and not has_weights


def has_held_scales(gp: GP, options: Options) -> bool:
    """Whether a prior keeps a sample of labels or counts from dropping columns."""
    return bool(options.weak) and not gp.likelihood.has_noise


def has_given(gp: GP) -> bool:
    """Whether the user gave any starting value."""
    return any(not (slot.mark.unset or slot.mark.fixed) for slot in slots(gp))


def sampled_rows(gp: GP, rows: int) -> int:
    """How many rows stand for the data while a fit by minibatches is set up.

    Inducing points chosen from many more would be mostly outliers, which batches move only slowly.
    """
    return min(rows, max(_SAMPLED_ROWS, 2 * (gp.solver.cost.rank or 0)))


def _count_scales(gp: GP) -> int:
    return sum(slot.mark.role in ("length", "period") for slot in slots(gp))


def _restarts(options: Options) -> range:
    return range(FIRST_RESTART, FIRST_RESTART + options.restarts)


def _warm_rows(gp: GP, rows: int, columns: int) -> int:
    """How many rows an exact fit should take, to give an approximate one its start."""
    if rank := gp.solver.cost.rank:
        size = int(np.clip(4 * rank, 512, _TRUSTED_ROWS))
    else:
        size = _TRUSTED_ROWS if rows < 16_384 else 4096
    outputs = count_outputs(gp.kernel, columns) or gp.likelihood.latents  # Each multiplies a row.
    return min(rows, size, max(4096 // outputs, 16))


def _is_ard(gp: GP, columns: int) -> bool:
    """Whether some tunable lengthscale has, or will get, a value for each of several columns."""
    seen = columns_seen(gp, ("",) * columns)
    return any(
        value.size > 1 or mark.unset and name in seen and seen[name] != ("",)
        for name, value, mark, _ in slots(gp)
        if mark.role == "length" and not mark.fixed
    )


def _multistart(gp: GP, rows: int, columns: int, options: Options, is_cubic: bool) -> list[Stage]:
    """The stages of an exact solver. If it is cubic, starts are compared on a sample."""
    given, restarts = (GIVEN,) * has_given(gp), _restarts(options)
    starts = (*given, *range(FIRST_GUESS, FIRST_RESTART))
    if not gp.likelihood.has_noise and _count_scales(gp) == 1 and columns > 3:
        starts = (*given, FIRST_GUESS, FIRST_GUESS + USUAL)  # The others differ mostly in noise.
    if all(slot.mark.role in ("variance", "noise", "level") for slot in slots(gp)):
        starts = (*given, FIRST_GUESS, FIRST_GUESS + USUAL)  # The others would be the same.
    # Early values say little of where a start will end, so all get some steps.
    rounds = (
        ((len(starts), 6), (len(starts) * 2 // 3, 15))
        if options.optimizer is None
        else ((len(starts), 1),)
    )
    merges = _count_scales(gp) == 1  # The terms of a sum can trade places, so its optima lie close.
    if rows <= _FEW_ROWS or not (is_cubic and options.is_default):
        return [Stage(options, (*starts, *restarts), rounds, merges=merges)]

    size = int(np.clip(2 ** round(np.log2(rows / 4)), 256, _TRUSTED_ROWS))
    on_sample = Stage(options._replace(restarts=0), starts, rounds, size, merges=merges)
    on_all = Stage(options, (WINNER, *given, *restarts), ((2, 1),))
    if size >= _TRUSTED_ROWS or has_held_scales(gp, options) or not _is_ard(gp, columns):
        return [on_sample, on_all]

    # A fit to so small a sample would drop, for good, columns that all the rows would keep.
    if _count_scales(gp) == 1:
        # With one scale there is little to pick from, so the preferred guess simply runs.
        starts = (FIRST_GUESS, *given, FIRST_GUESS + USUAL, *restarts)
        return [Stage(options, starts, ((3, 1),), has_favourite=True)]
    brief = on_sample.options._replace(max_steps=min(options.max_steps, 6))
    return [on_sample._replace(options=brief, only_picks=True), on_all]
