"""`optimize_hyperparams`: from a model and raw data to a fit."""

import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import ArrayLike
from tqdm import tqdm

from jaxgp.data import Data, arrays
from jaxgp.data.rounding import USE_FLOAT64
from jaxgp.functions import Code, code_of
from jaxgp.inference import minibatch, programs, trend
from jaxgp.inference.evidence import log_marginal_likelihood, require_success
from jaxgp.inference.objectives import restricted_log_likelihood
from jaxgp.inference.posterior import condition, from_values, placed
from jaxgp.linalg import boundary
from jaxgp.linalg.internals import cached
from jaxgp.model import GP, active_rows, admit_table, admit_tasks, smaller
from jaxgp.modules import evolve
from jaxgp.parameters import show, slots
from jaxgp.precision import Program, always, has_x64, is_bare, program, rehearsal, usual
from jaxgp.solvers import protocols
from jaxgp.solvers.limits import require_count
from jaxgp.tuning.callbacks import Callbacks, takes_key, traced_request
from jaxgp.tuning.fit import Fit
from jaxgp.tuning.floor import floored, on_floor
from jaxgp.tuning.implicit import optimum
from jaxgp.tuning.minimize import OptimizerState, leader, minimize
from jaxgp.tuning.multistart import first_stage, next_stage, refined_stage
from jaxgp.tuning.objective import Objective
from jaxgp.tuning.optimizers import CONVERGED, INTERRUPTED, NON_FINITE, STALLED
from jaxgp.tuning.priors import weakly_held
from jaxgp.tuning.schedule import Options, least_rows, padded_rows, sampled_rows, schedule
from jaxgp.tuning.starts import for_outputs, initialized

# For a stochastic objective, unless the caller names another.
_ADAM = optax.adam(0.1)


class _Outcome(NamedTuple):
    """The tuned model, the other fields of a `Fit`, and what its inference last handed on."""

    gp: GP
    status: Any
    steps: Any
    trace: Any
    at_bounds: dict[str, Array]
    at_precision_limit: Any = False
    has_default_priors: Any = False
    sites: Any = None


@program(is_brief=always)
def _outcome(objective: Objective, states: OptimizerState) -> _Outcome:
    space, data, (_, progress, steps, history, sites) = (
        objective.space,
        objective.data,
        leader(states),
    )
    point = progress.best
    if not objective.stage.is_warm_start:
        point = optimum(objective, point, progress.status == CONVERGED)
    gp, sides = space.decode(point), space.at_bounds(point)
    sides |= {name: jnp.where(fell, -1, sides[name]) for name, fell in space.collapsed(gp).items()}
    held = on_floor(gp, data)
    sides |= {k: jnp.where(held[k], -1, sides[k]) for k in held.keys() & sides.keys()}
    limited = jnp.array([where.any() for where in held.values()], bool).any()
    trace = jnp.where(jnp.arange(len(history)) < steps, history, -progress.loss)
    is_weak = objective.has_default_priors()
    tuned = floored(gp, data, fixed_too=False)
    return _Outcome(tuned, progress.status, steps, trace, sides, limited, is_weak, sites)


@program(static=(1,))
def _sampled(data: Data, size: int) -> Data:
    return data.batch(0, size)[0]


def _run_schedule(
    gp: GP, data: Data, key: Any, callbacks: Callbacks, options: Options, bar: tqdm | None = None
) -> _Outcome:
    """Runs each stage in turn. After Ctrl-C, later ones only hand on the best point so far."""
    dtype, (rows, columns), interrupted = data.X.dtype, data.X.shape[-2:], False
    plan = schedule(gp, rows, columns, options)
    everything = data
    if options.batch_size:
        data = _sampled(dtype, data, sampled_rows(gp, rows))
    elif is_bare() and (plan[0].rows or plan[0].is_warm_start):
        # Refuse a size before any stage on a sample.
        programs.condition.require_room(
            dtype, initialized.shapes(dtype, gp, data), data, None, rows
        )
    for _, group in itertools.groupby(plan, lambda stage: stage.is_warm_start):
        stages = list(group)  # They have the same solver, so they share their starting points.
        settings = callbacks, key, stages[0], stages[-1].options
        objective, states, candidates = first_stage(dtype, gp, data, *settings)
        for index, stage in enumerate(stages):
            if stage.refines:
                objective, states = refined_stage(dtype, objective, states)
            elif index:
                objective, states = next_stage(dtype, objective, states, candidates, stage)
            if stage.options.batch_size:
                objective = evolve(
                    objective, everything=everything, entries=np.asarray(everything.y.size, dtype)
                )
            objective = evolve(objective, budget=np.int32(stage.budget))
            if not interrupted:
                states, interrupted = minimize(objective, states, bar)
        outcome = _outcome(dtype, objective, states)
        gp = evolve(outcome.gp, solver=gp.solver)
    return outcome._replace(status=jnp.int32(INTERRUPTED)) if interrupted else outcome


_run_traced = Program(_run_schedule, static=(4,), advise=smaller)


@cached
def _rehearse(structure: Any, types: tuple, options: Options) -> None:
    """Compiles a fit's programs side by side, once for each set of shapes."""
    gp, (active, data, used), key, callbacks = jax.tree.unflatten(structure, types)
    with rehearsal():
        tuned = _run_schedule(gp, active, key, callbacks, options).gp
        if not (options.has_tasks or options.batch_size):
            programs.condition_once(data.X.dtype, trend.marked(tuned), data, used, len(data.X))


def _compile_ahead(gp: GP, rows: tuple, key: Any, request: tuple) -> None:
    leaves, structure = jax.tree.flatten((gp, rows, key, request[0]))
    # Shapes alone would not tell where such programs run.
    if not getattr(gp.solver, "mesh", None) and not any(getattr(a, "committed", 0) for a in leaves):
        types = map(jax.typeof, leaves)
        shapes = (jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)
        _rehearse(structure, tuple(shapes), request[1])


def _tune(
    gp: GP,
    code: Code,
    data: Data,
    used: int | None,
    key: Any,
    objective: Callable | None,
    options: Options,
    bar: tqdm,
) -> _Outcome:
    """A bare fit that runs into the limits of its solver's settings goes on with finer ones."""
    request = traced_request(gp, code, data, key, objective, options)
    if not is_bare():
        return _run_traced(data.X.dtype, gp, data, key, *request)
    active = data if objective else active_rows(gp, data)
    _compile_ahead(gp, (active, data, used and np.int32(used)), key, request)
    first = _run_schedule(gp, active, key, *request, bar)
    if int(first.status) != STALLED or options.batch_size:
        return first
    finer = protocols.suited_to(first.gp.solver, first.gp.kernel)
    if eqx.tree_equal(finer, first.gp.solver):
        return first
    rest = _tune(evolve(first.gp, solver=finer), code, data, used, key, objective, options, bar)
    trace = np.append(np.asarray(first.trace)[: int(first.steps)], rest.trace)
    return rest._replace(
        steps=first.steps + rest.steps, trace=jnp.asarray(np.maximum.accumulate(trace))
    )


@Program
def _for_each_task(gp: GP, X: Array) -> GP:
    return jax.vmap(lambda _: gp)(X)


def _progress_bar(progress: bool | None) -> tqdm:
    is_shown = is_bare() and sys.stderr is not None and progress is not False
    is_shown = is_shown and (progress or "ipykernel" in sys.modules or sys.stderr.isatty())
    delay = 0 if progress else 2
    return tqdm(desc="Tuning", unit=" steps", leave=False, delay=delay, disable=not is_shown)


def _refusal(gp: GP) -> ValueError:
    """Why no start had a finite objective, given one of them."""
    for name, value, mark, _ in slots(gp):
        if mark.prior and not np.isfinite(mark.prior(usual(value))).all():
            return ValueError(
                f"The prior of {name} is not finite at any starting point, such as {show(value)}. "
                "Give its support too, as in param(prior=..., bounds=(lower, upper))."
            )
    return ValueError(
        "The objective, a prior or their gradient is not finite at any starting point. In a "
        "kernel of your own, a square root of a zero distance has no gradient."
    )


def _is_fixed(gp: GP) -> bool:
    return all(slot.mark.fixed for slot in slots(gp))


def _check_request(data: Data, options: Options) -> None:
    batches = [] if options.batch_size is None else [("batch_size", 1)]
    for name, least in [("max_steps", 1), ("restarts", 0), *batches]:
        require_count(getattr(options, name), name, least)
    if batches and (options.has_objective or options.has_tasks):
        raise ValueError("batch_size cannot go with objective or tasks. Use jaxgp.svgp in a loop.")
    if options.optimizer is not None and not hasattr(options.optimizer, "update"):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.adam(0.05), "
            f"but is {options.optimizer!r}."
        )
    if arrays.is_traced(data.y, data.mask):
        return
    y, mask = jax.device_get((data.y, data.mask))
    values = y if mask is None else y[np.broadcast_to(mask, y.shape)]
    if not values.size:
        raise ValueError("mask is false everywhere, so there is nothing to fit.")
    size = np.abs(values).max()
    if values.dtype == np.float32 and size and not 1e-12 < size < 1e15:
        raise ValueError(f"float32 cannot hold the variance of y near {size:.3g}. {USE_FLOAT64}.")


def optimize_hyperparams(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    objective: Callable[..., Array] | None = None,
    batch_size: int | None = None,
    default_priors: bool = True,
    shared_lengthscales: bool = True,
    max_steps: int | None = None,
    warm_start: bool = False,
    restarts: int = 0,
    key: Array | None = None,
    progress: bool | None = None,
    tasks: bool = False,
) -> Fit:
    """Tunes a model's hyperparameters on data in its raw units.

    Several starts are taken from the data and compared, on a sample of the rows if there are many.
    The best runs until it converges. It all works under `jit` and `vmap`; under `grad`, the tuned
    values follow the optimum. Ctrl-C returns the best fit so far.

    Args:
        gp: The model. Given values are one of the starts, and fixed ones never move.
        X: The inputs, of shape `(n,)` or `(n, d)`.
        y: The outputs, of shape `(n,)` or `(n, p)`.
        y_var: Known noise variances, added to the model's own.
        mask: True where y is observed.
        optimizer: Any optax transformation, in place of damped quasi-Newton steps.
        objective: What to maximise, called as `log_marginal_likelihood` is. Log priors are added.
            One that requires a `key` is stochastic: it gets a new key at each step.
        batch_size: With `Inducing`, how many rows each step takes. Memory and a step's time then
            do not grow with n.
        default_priors: Whether unset hyperparameters get weak priors, if the rows are few.
        shared_lengthscales: Whether independent outputs share their unset lengthscales. Each has
            its own unset variances, noise and mean.
        max_steps: The most evaluations that any one start may have: 500, or 10,000 with batches.
        warm_start: Whether to start from the model's own values alone. That is several times
            quicker when they are those of a fit to nearly the same data.
        restarts: How many random starts to add. Each runs to its end on all the rows.
        key: The random key for the restarts, for batches, and for a stochastic objective.
        progress: Whether to show a bar. By default, for a long fit in a terminal or notebook.
        tasks: Whether the data has a leading axis of independent tasks, which share the
            hyperparameters. The fit's `posterior` is then a batch, for `jax.vmap`.

    >>> X = np.linspace(0, 6, 40)
    >>> fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF()), X, np.sin(X))
    >>> round(fit.posterior.mean([np.pi / 2]).item(), 3)
    1.0
    """
    (model, data, schema), used = (
        (admit_tasks if tasks else admit_table)(gp, X, y, y_var, mask),
        None,
    )
    objective = None if objective is log_marginal_likelihood else objective
    is_stochastic = objective is not None and takes_key(objective)
    optimizer = _ADAM if is_stochastic and optimizer is None else optimizer
    is_stochastic |= batch_size is not None
    max_steps = (10_000 if batch_size else 500) if max_steps is None else max_steps
    options = Options(
        optimizer, bool(objective), max_steps, restarts, is_stochastic, bool(tasks), batch_size
    )
    _check_request(data, options)
    options = options._replace(
        weak=weakly_held(gp) if default_priors else (), has_one_start=bool(warm_start)
    )
    if batch_size:
        minibatch.require_support(gp)
        data, options = placed(data), options._replace(batch_size=min(int(batch_size), len(data.X)))
    else:
        model = for_outputs(model, data, shared_lengthscales=shared_lengthscales)
    if data.mask is None:
        options = options._replace(least_rows=least_rows(data.X.shape[-2]))
    if is_bare() and (rows := padded_rows(gp, len(data.X), options)):
        data, used = data.padded(rows), len(data.X)

    dtype, code = data.X.dtype, code_of(gp)
    with _progress_bar(progress) as bar, boundary.settings(has_x64(dtype)):
        key = jax.random.key(0) if key is None and (restarts or is_stochastic) else key
        if _is_fixed(model):  # Its solver may yet take something tunable from the data.
            sample = _sampled(dtype, data, sampled_rows(gp, len(data.X))) if batch_size else data
            model = initialized(dtype, model, sample)
        if _is_fixed(model):
            outcome = _Outcome(model, jnp.int32(CONVERGED), jnp.int32(0), jnp.zeros(0, dtype), {})
            values = programs.first_values(dtype, model, sample) if batch_size else None
        else:
            outcome = _tune(model, code, data, used, key, objective, options, bar)
            values = outcome.sites.values if batch_size else None
        status = None if arrays.is_traced(outcome.status) else int(outcome.status)

    if status == INTERRUPTED:
        warnings.warn("Interrupted: returning the best fit so far.", stacklevel=2)
    tuned = outcome.gp
    if tasks:
        tuned = _for_each_task(dtype, tuned, data.X)
    elif not batch_size:
        tuned = trend.marked(tuned)
    if objective is restricted_log_likelihood and trend.has_trend(tuned):
        tuned = programs.with_estimates(dtype, tuned, data)  # That objective leaves them be.
    form = schema, (X, y)
    if values is None:
        result = condition(tuned, code, data, used, None, *form, programs.condition_once)
    else:
        result = from_values(tuned, code, data, values, *form, refine=status != INTERRUPTED)
    require_success(gp, result.solution.evidence)
    if status == NON_FINITE:
        raise _refusal(result.gp)
    return Fit(result, *outcome[1:-1])
