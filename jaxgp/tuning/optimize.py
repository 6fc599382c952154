"""`optimize_hyperparams`: from a model and raw data to a fit."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import ArrayLike
from tqdm import tqdm

from jaxgp import arrays
from jaxgp.arrays import beside
from jaxgp.data import Data, bucket
from jaxgp.inference.evidence import log_marginal_likelihood, prepare, require_success
from jaxgp.inference.posterior import condition
from jaxgp.kernels.outputs import count_outputs
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import slots
from jaxgp.precision import enabled, is_bare, program
from jaxgp.rounding import USE_FLOAT64
from jaxgp.solvers import Dense
from jaxgp.tuning import heats
from jaxgp.tuning.fit import Fit
from jaxgp.tuning.floor import floored, on_floor
from jaxgp.tuning.optimizers import CONVERGED, INTERRUPTED, NON_FINITE, STALLED
from jaxgp.tuning.race import Course, Rules, Runner, advance, leader
from jaxgp.tuning.starts import place

# The seconds between returns to Python, where Ctrl-C and the progress bar are served.
_PAUSE = 0.2


@jax.jit
def _result(course: Course, runners: Runner) -> tuple:
    """The tuned model, and the rest of a `Fit`."""
    best = leader(runners)
    gp, sides = course.space.decode(best.search.best), course.space.at_bounds(best.search.best)
    held = on_floor(gp, course.data)
    sides |= {k: jnp.where(held[k], -1, sides[k]) for k in held.keys() & sides.keys()}
    limited = jnp.array([where.any() for where in held.values()], bool).any()
    tuned = floored(gp, course.data, fixed_too=False)
    return tuned, best.search.status, best.steps, best.history, sides, limited


def _run(course: Course, runners: Runner, bar: tqdm | None) -> tuple[Runner, bool]:
    """Runs a race to its end, or until Ctrl-C; the flag says which."""
    if arrays.is_traced(course, runners):
        return advance(course, runners, np.iinfo(np.int32).max)[0], False
    budget = max(1, min(64, int(2e9 / len(course.data.X) ** 3)))
    try:
        while True:
            began = time.perf_counter()
            ahead, is_on = advance(course, runners, np.int32(budget))
            is_on, runners = bool(is_on), ahead
            if not is_on:
                return runners, False
            if bar is not None and not bar.disable:
                bar.set_postfix(best=f"{-np.min(runners.search.loss):.2f}", refresh=False)
                bar.update(budget)
            if jax.process_count() == 1:  # Hosts must take the same steps, whatever their clocks.
                pace = _PAUSE / (time.perf_counter() - began)
                budget = int(np.clip(budget * pace, 1, 4 * budget))
    except KeyboardInterrupt:
        return runners, True


def _race(gp: GP, data: Data, key: Any, rules: Rules, bar: tqdm | None) -> tuple[tuple, bool]:
    """The `_result` of all the heats, and whether Ctrl-C cut them short."""
    points, interrupted = None, False
    if size := gp.solver.pilot_rows(len(data.X)):
        if outputs := count_outputs(gp.kernel, data.X.shape[1]):  # Each row is that many to Dense.
            size = min(size, max(4096 // outputs, 16))
        pilot, sampled = evolve(gp, solver=Dense()), size < len(data.X)
        if not all(slot.mark.fixed for slot in slots(pilot)):
            sample = heats.sample_rows(data, size) if sampled else data
            (pilot, *_), interrupted = _race(pilot, sample, None, Rules(None, None, 100, 0), bar)
        pilot = evolve(pilot, solver=gp.solver)
        course, runners = heats.after_pilot(data.X.dtype, pilot, data, key, rules, sampled)
    else:
        is_default = rules.optimizer is None and rules.objective is None
        size = heats.sample_size(len(data.X)) if is_default and gp.solver.is_cubic else None
        course, runners, points = heats.first_race(data.X.dtype, gp, data, key, rules, size)
    if not interrupted:
        runners, interrupted = _run(course, runners, bar)
    if points is not None and not interrupted:
        course, runners = heats.final(gp, data, course, runners, points, rules)
        runners, interrupted = _run(course, runners, bar)
    return _result(course, runners), interrupted


@program(static=(3,))
def _traced_race(gp: GP, data: Data, key: Any, rules: Rules) -> tuple:
    return _race(*jax.lax.stop_gradient((gp, data)), key, rules, None)[0]


def _bare_race(gp: GP, data: Data, key: Any, rules: Rules, progress: bool | None) -> tuple:
    shown = progress if progress is not None else "ipykernel" in sys.modules or sys.stderr.isatty()
    delay = 0 if progress else 2
    with (
        tqdm(desc="Tuning", unit=" steps", leave=False, delay=delay, disable=not shown) as bar,
        enabled(data.X.dtype),
    ):
        return _race(gp, data, key, rules, bar)


def _check_request(data: Data, rules: Rules) -> None:
    for name, least in (("max_steps", 1), ("restarts", 0)):
        value = getattr(rules, name)
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, but is {value!r}.")
    if rules.optimizer is not None and not hasattr(rules.optimizer, "update"):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.adam(0.05), "
            f"but is {rules.optimizer!r}."
        )
    if arrays.is_traced(data.y, data.mask):
        return
    values = data.y if data.mask is None else data.y[np.broadcast_to(data.mask, data.y.shape)]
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
    max_steps: int = 500,
    restarts: int = 0,
    key: Array | None = None,
    progress: bool | None = None,
) -> Fit:
    """Tunes a model's hyperparameters on data in its raw units.

    Several starts are taken from the data and raced, on a sample of the rows if there are many. The
    winner runs until it converges. It all works under `jit` and `vmap`; under `grad`, the tuned
    values count as constants. Ctrl-C returns the best fit so far.

    Args:
        gp: The model. Given values are one of the starts, and fixed ones never move.
        X: The inputs, of shape `(n,)` or `(n, d)`.
        y: The outputs, of shape `(n,)` or `(n, p)`.
        y_var: Known noise variances, added to the model's own.
        mask: True where y is observed.
        optimizer: Any optax transformation, in place of damped quasi-Newton steps.
        objective: What to maximise, called as `log_marginal_likelihood` is. Log priors are added.
        max_steps: The most evaluations that any one start may have.
        restarts: How many random starts to add. Each runs to its end on all the rows.
        key: The random key for the restarts.
        progress: Whether to show a bar. By default, for a long fit in a terminal or notebook.

    >>> X = np.linspace(0, 6, 40)
    >>> fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF()), X, np.sin(X))
    >>> round(fit.posterior.mean([np.pi / 2]).item(), 3)
    1.0
    """
    data, used = prepare(gp, X, y, y_var, mask), None
    objective = None if objective is log_marginal_likelihood else objective
    rules = Rules(optimizer, objective, max_steps, restarts)
    _check_request(data, rules)
    # Nearby sizes share their compiled programs, unless padding would change a solver's choices.
    if is_bare() and objective is None and not gp.solver.pilot_rows(len(data.X)):
        data, used = data.padded(bucket(len(data.X))), len(data.X)
    data, columns = beside(data, X, y), arrays.column_names(X)

    if all(slot.mark.fixed for slot in slots(gp)):
        gp = place(gp, data)
    if all(slot.mark.fixed for slot in slots(gp)):
        result = condition(gp, data, used, None, columns, (X, y))
        require_success(gp, result.state.evidence)
        return Fit(result, jnp.int32(CONVERGED), jnp.int32(0), jnp.zeros(0), {})

    key = jax.random.key(0) if restarts and key is None else key
    if is_bare():
        (tuned, status, *record), interrupted = _bare_race(gp, data, key, rules, progress)
    else:
        tuned, status, *record = _traced_race(data.X.dtype, gp, data, key, rules)
        interrupted = False

    has_stalled = not (arrays.is_traced(status) or interrupted) and int(status) == STALLED
    finer = tuned.solver.suited_to(tuned.kernel) if has_stalled else tuned.solver
    if has_stalled and not eqx.tree_equal(finer, tuned.solver):
        # The fit ran into what the solver's settings can represent, so it goes on with finer ones.
        return optimize_hyperparams(
            evolve(tuned, solver=finer),
            X,
            y,
            y_var=y_var,
            mask=mask,
            optimizer=optimizer,
            objective=objective,
            max_steps=max_steps,
            progress=progress,
        )
    if interrupted:
        warnings.warn("Interrupted: returning the best fit so far.", stacklevel=2)
        status = jnp.int32(INTERRUPTED)
    result = condition(tuned, data, used, None, columns, (X, y))
    require_success(gp, result.state.evidence)
    if not arrays.is_traced(status) and int(status) == NON_FINITE:
        raise ValueError(
            "The objective, a prior or their gradient is not finite at any starting point. In a "
            "kernel of your own, a square root of a zero distance has no gradient."
        )
    return Fit(result, status, *record)
