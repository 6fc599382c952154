"""One step of a search as a pure function: fit a model of each outcome, and maximise a score."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxgp import GP, Posterior, kernels, optimize_hyperparams, param
from jaxgp.acquisition.batch import batch_log_noisy_expected_improvement
from jaxgp.acquisition.box import Box, is_any
from jaxgp.acquisition.maximiser import maximize
from jaxgp.acquisition.scores import log_expected_improvement
from jaxgp.extend import Program, as_real, cast, default_dtype, is_traced, require_count

# Below this share of an outcome's variance as noise, its values are taken as they were told.
_EXACT = 1e-4
# Values are drawn in from this many times their usual distance to the best one, or to 0.
_FENCE = 5
# The least noise variance of the labels of success and failure, as a share of their variance.
# With less, a short lengthscale would fit their step, and promise success between failures.
_LABEL_NOISE = 0.3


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


def _log_normal(centre: Any, deviation: float, value: Array) -> Array:
    return -0.5 * ((jnp.log(value) - centre) / deviation) ** 2


def _widths(box: Box) -> Array:
    """The unit of each column's lengthscale. Different labels are 1 apart."""
    return jnp.where(box.is_category, 1, box.span)


def _model(box: Box, level: Array, start: Array) -> GP:
    """A Matérn 5/2 model with weak priors, for an outcome of unit variance about this level."""
    width = len(box.lower)
    usual, quiet = math.log(0.2 * math.sqrt(width)), -6.0
    centres = np.array([*[math.exp(usual)] * width, 1, math.exp(quiet), 0], start.dtype)
    start = jnp.where(jnp.isnan(start), centres, start)
    lengths, (variance, noise, shift) = start[:width] * _widths(box), start[width:]
    kernel = kernels.Matern52(
        param(lengths, prior=partial(_log_normal, usual + jnp.log(_widths(box)), 1.4)),
        param(variance, prior=partial(_log_normal, 0.0, 1.0)),
    )
    # It only asks whether two labels are equal, so it need not know how many there are.
    return GP(
        kernel.with_levels(tuple(np.where(box.is_category, 2, 0).tolist())),
        param(noise, bounds=(1e-8, 2), prior=partial(_log_normal, quiet, 2.5)),
        param(level + shift, prior=lambda mean: -0.5 * ((mean - level) / 2) ** 2),
    )


def _tamed(y: Array, centre: Array, isolation: Array) -> Array:
    """Values drawn in smoothly from far beyond the usual distance to the centre, as a penalty is.

    That distance is taken at the most isolated points, since the rest crowd round the optimum.
    """
    distance = jnp.minimum(jnp.abs(y - centre), jnp.finfo(y.dtype).max ** 0.9)
    seen = ~jnp.isnan(y)
    rows = lax.top_k(jnp.where(seen, isolation, -1), min(10, len(y)))[1]
    fence = _FENCE * jnp.nanquantile(distance[rows], 0.4, method="lower")
    far = jnp.where(fence > 0, fence * (2 - fence / distance), distance)
    return jnp.where(distance > fence, centre + jnp.sign(y - centre) * far, y)


def _surrogate(
    box: Box, X: Array, y: Array, start: Array, blur: Array
) -> tuple[Posterior, Array, Array]:
    """The posterior of one outcome over its deviation, its believed values, and the tuned ones."""
    seen = jnp.isfinite(y)
    size = jnp.max(jnp.abs(y), where=seen, initial=jnp.finfo(y.dtype).tiny)
    spread = jnp.std(y / size, where=seen)
    scale = size * jnp.where(spread > 0, spread, 1)
    level = jnp.mean(y / scale, where=seen)
    X = jnp.where(seen[:, None], X, box.lower)
    fit = optimize_hyperparams(
        _model(box, level, start),
        X,
        y / scale,
        y_var=blur,
        mask=seen,
        warm_start=True,
        max_steps=30,
    )
    gp = fit.gp
    kernel: Any = getattr(gp.kernel, "kernel", gp.kernel)
    believed = jnp.where(seen & (gp.noise_variance > _EXACT), scale * fit.posterior.mean(X), y)
    tuned = jnp.hstack(
        [kernel.lengthscale / _widths(box), kernel.variance, gp.noise_variance, gp.mean - level]
    )
    return fit.posterior, believed, tuned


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
    Y = Y.at[:, 0].set(jnp.where(jnp.isinf(Y[:, 0]), jnp.nan, Y[:, 0]))
    count, blurs = Y.shape[1], jnp.zeros_like(start[:, 0])
    if failed is not None:  # One more constraint, which holds where under 40% of points fail.
        labels = jnp.where(failed, 1.5, jnp.where(jnp.isnan(Y[:, 0]), jnp.nan, -1))
        Y, blurs = jnp.c_[Y, labels], blurs.at[-1].set(_LABEL_NOISE)
    centres = jnp.zeros_like(Y[0]).at[0].set((jnp.nanmin if minimize else jnp.nanmax)(Y[:, 0]))
    gaps = jnp.sum(((X[:, None] - X) / box.span) ** 2, axis=2)
    isolation = jnp.min(gaps, axis=1, where=gaps > 0, initial=len(box.lower))

    def fitted(own: tuple[Array, ...]) -> tuple:
        return _surrogate(box, X, _tamed(own[0], own[1], isolation), *own[2:])

    batch, believed, tuned = lax.map(fitted, (Y.T, centres, start, blurs))
    posterior, *constraints = (jax.tree.map(itemgetter(i), batch) for i in range(len(start)))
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
    return Proposal(points, believed[:count].T, tuned)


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
