"""The models that a search fits: one for the objective, for each constraint, and for failures."""

import math
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import GP, Posterior, kernels, optimize_hyperparams, param
from jaxgp.acquisition.box import Box

# Below this share of an outcome's variance as noise, its values are taken as they were told.
_EXACT = 1e-4
# Values are drawn in from this many times their usual distance to the best one, or to 0.
_FENCE = 5
# The least noise variance of the labels of success and failure, as a share of their variance.
# With less, a short lengthscale would fit their step, and promise success between failures.
_LABEL_NOISE = 0.3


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


def surrogates(
    box: Box, X: Array, Y: Array, failed: Array | None, start: Array, minimize: bool
) -> tuple[list[Posterior], Array, Array]:
    """Their posteriors, and a `Proposal`'s `believed` and `hyperparameters`."""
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
    return (
        [jax.tree.map(itemgetter(i), batch) for i in range(len(start))],
        believed[:count].T,
        tuned,
    )
