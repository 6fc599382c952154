"""One step of a search as a pure function: fit a model of each outcome, and maximise a score."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxgp.acquisition.batch import batch_log_noisy_expected_improvement
from jaxgp.acquisition.box import Box, is_any
from jaxgp.acquisition.maximiser import maximize
from jaxgp.acquisition.scores import log_expected_improvement
from jaxgp.acquisition.surrogates import surrogates
from jaxgp.extend import Program, as_real, cast, default_dtype, is_traced, require_count


class Proposal(NamedTuple):
    """What `propose` found.

    Attributes:
        points: The next to evaluate, of shape `(q, d)`. They are NaN if none new was found.
        believed: The objective and each constraint at the given rows, less their noise, of shape
            `(n, 1 + c)`. It is NaN where they were, and far values are drawn in.
        hyperparameters: Each outcome's, as the next step's `start`.
    """

    points: Array
    believed: Array
    hyperparameters: Array


@partial(Program, static=(7, 8, 9), is_brief=lambda *_: True)
def _propose(
    key: Array,
    box: Box,
    X: Array,
    Y: Array,
    failed: Array | None,
    pending: Array | None,
    start: Array,
    q: int,
    minimize: bool,
    noisy: bool,
) -> Proposal:
    (posterior, *constraints), believed, tuned = surrogates(box, X, Y, failed, start, minimize)
    goal: dict[str, Any] = {"constraints": constraints, "minimize": minimize}
    if q == 1 and pending is None:
        score = log_expected_improvement(posterior, **goal)
    else:
        score = batch_log_noisy_expected_improvement(
            posterior, pending=pending, baseline=16, samples=128, **goal
        )
    taken = X if pending is None else jnp.vstack([X, pending])
    points = maximize(
        score,
        box.lower,
        box.upper,
        key,
        q=q,
        integers=box.integers,
        categories=box.categories,
        exclude=None if noisy else taken,
        candidates=512,
        steps=40,
    )
    return Proposal(points, believed, tuned)


def propose(
    key: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    q: int = 1,
    constraints: ArrayLike | None = None,
    failed: ArrayLike | None = None,
    pending: ArrayLike | None = None,
    start: ArrayLike | None = None,
    integers: Sequence[int] = (),
    categories: Sequence[int] = (),
    minimize: bool = True,
    noisy: bool = False,
) -> Proposal:
    """One step of Bayesian optimisation, as one program that works under `jit`, `vmap` and `scan`.

    It fits a Matérn 5/2 model to each outcome. It then maximises LogEI for a single point, or
    qLogNEI if there are several or any are pending. It costs O(n³) for each outcome.

    Args:
        key: The random key.
        X: The points so far, of shape `(n, d)`. Spare rows may be NaN.
        y: Their values `(n,)`: NaN where there is none. At least one must be finite.
        lower: The least value of each column.
        upper: The greatest.
        q: How many points to propose.
        constraints: Outcomes `(n, c)` that must be at most 0: NaN where they are not known.
        failed: True for each point whose evaluation failed. It then learns where that happens.
        pending: Points `(p, d)` that are being evaluated.
        start: The last step's `hyperparameters`, of shape `(1 + c, d + 3)`, with one more row if
            `failed` is given. NaN is a cold start.
        integers: The columns that hold whole numbers.
        categories: The columns whose whole numbers are labels, in no order.
        minimize: Whether less is better.
        noisy: Whether a point may be proposed again. The noise is learned either way.

    >>> X = np.linspace(0, 1, 6)[:, None]
    >>> step = jaxgp.acquisition.propose(jax.random.key(0), X, (X[:, 0] - 0.3) ** 2, [0], [1])
    >>> round(step.points.item(), 1)
    0.3
    """
    dtype = default_dtype()
    box = Box(lower, upper, integers, categories, dtype)
    box.require_resolved(X, y, lower, upper)
    points = box.rows(X, "X")
    Y = as_outcomes(y, constraints, len(points), dtype)
    if not is_traced(Y) and not (np.isfinite(Y[:, 0]).any() and (Y == Y).any(axis=0).all()):
        raise ValueError("y, and each constraint, needs at least one value.")
    failed = None if failed is None else as_real(failed, "failed")
    if failed is not None and np.shape(failed) != (len(Y),):
        raise ValueError(f"failed must have shape {(len(Y),)}, but has {np.shape(failed)}.")
    shape = Y.shape[1] + (failed is not None), len(box.lower) + 3
    start = cast(np.full(shape, np.nan) if start is None else as_real(start, "start"), dtype)
    if start.shape != shape:
        raise ValueError(f"start must have shape {shape}, but has {start.shape}.")
    pending = box.rows(pending, "pending") if is_any(pending) else None
    settings = require_count(q, "q"), bool(minimize), bool(noisy)
    return _propose(dtype, key, box, points, Y, failed, pending, start, *settings, given=(X, y))


def as_outcomes(y: Any, constraints: Any, rows: int, dtype: np.dtype) -> Any:
    """The objective and then each constraint, as checked columns."""
    values = as_real(y, "y")
    if values.shape not in ((rows,), (rows, 1)) and (values.shape, rows) != ((), 1):
        raise ValueError(
            f"y must have one value for each of the {rows} points, but has shape {values.shape}."
        )
    columns = [cast(values.reshape(rows, 1), dtype)]
    if constraints is not None:
        others = as_real(constraints, "constraints")
        if others.ndim > 2 or others.shape[:1] != (rows,) and (rows > 1 or others.ndim == 2):
            raise ValueError(
                f"constraints must have a row for each of the {rows} points, but has shape "
                f"{others.shape}."
            )
        columns.append(cast(others.reshape(rows, -1), dtype))
    with jax.enable_x64(dtype == np.float64):
        return (jnp if is_traced(columns) else np).hstack(columns)
