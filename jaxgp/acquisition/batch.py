"""The log expected improvement of a set of points, by quasi-Monte Carlo (Ament et al. 2023).

Each draw of the outcomes at a set gives a gain over the best feasible reference point in that same
draw. The references are any pending points and, in the noisy form, the leading rows of the data.
Maxima and steps are smoothed, with heavy tails, so that a hopeless set still has a gradient.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike

from jaxgp import Posterior
from jaxgp.acquisition.box import is_any
from jaxgp.acquisition.outcomes import Constraints, Outcomes
from jaxgp.acquisition.scores import LEADERS, Score, as_best, log_mean
from jaxgp.extend import Module, Program, einsum, locate, require_count, sobol_normals

# The widths of a gain's bend and of a constraint's step, over the point's standard deviation.
_BEND, _STEP = 1e-5, 0.05
# Sets are predicted together until they have this many points.
_TOGETHER = 32


class _References(NamedTuple):
    """What a set has to beat. With b points and o outcomes, the shapes are in the comments."""

    ceiling: Array  # What counts as the best value where no reference is feasible and better.
    points: Array  # (b, d)
    means: Array  # (o, b)
    factors: Array  # (o, b, 2b): U and U⁻ᵀ side by side, where UᵀU is their covariance.


class _Setting(Module):
    references: _References
    samples: int = eqx.field(static=True)


def _eliminated(rows: Array) -> Array:
    """From a batch of [C, B], with C = UᵀU, to [U, U⁻ᵀB]. A repeated point's row becomes 0."""
    least = jnp.finfo(rows.dtype).eps ** 0.6 * jnp.diagonal(rows, axis1=-2, axis2=-1)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        pivot = rest[..., j, j]
        is_new = pivot > least[..., j]
        row = rest[..., j, :] * (is_new * lax.rsqrt(jnp.where(is_new, pivot, 1)))[..., None]
        return rest - row[..., : rows.shape[-2], None] * row[..., None, :], row

    if not rows.shape[-2]:
        return rows
    return jnp.moveaxis(lax.scan(eliminate, rows, jnp.arange(rows.shape[-2]))[1], 0, -2)


def _smooth_plus(x: Array, width: Array) -> Array:
    """max(x, 0). Below 0 it falls as width² / |x|, and is found with no cancellation."""
    far = (jnp.sqrt((x / width) ** 2 + 4) + jnp.abs(x / width)) / 2
    return width * jnp.where(x > 0, far, 1 / far)


def _smooth_step(z: Array) -> Array:
    """Whether z ≤ 0, with a slight tail that falls as 1 / z²."""
    return jax.nn.sigmoid(-z) + 1e-9 / (1 + z**2)


def _smooth_max(gains: Array) -> Array:
    """Over the second axis: the 128-norm, and a little of the sum for points that never lead."""
    if gains.shape[1] == 1:
        return gains[:, 0]
    top = lax.stop_gradient(gains.max(axis=1, keepdims=True)) + jnp.finfo(gains.dtype).tiny
    norm = jnp.sum((gains / top) ** 128, axis=1)
    for _ in range(7):  # XLA vectorises these, and not a power.
        norm = jnp.sqrt(norm)
    return top[:, 0] * norm + 1e-4 * gains.sum(axis=1)


def _of_sets(draw: Outcomes, references: _References, samples: int, X: Array) -> Array:
    """The score of a few `(m, q, d)` sets, from one joint prediction."""
    (m, q, d), (o, b) = X.shape, references.means.shape
    normals = sobol_normals((q + b) * o, samples).astype(X.dtype).reshape(q + b, o, -1)
    U, whitener = references.factors[..., :b], references.factors[..., b:]
    known = references.means[..., None] + einsum("oab,aos->obs", U, normals[q:])
    rivals = jnp.where(jnp.all(known[1:] <= 0, axis=0), known[0], references.ceiling)
    best = jnp.minimum(rivals.min(axis=0, initial=jnp.inf), references.ceiling)

    means, C = draw.predict(jnp.vstack([references.points, X.reshape(-1, d)]), full_cov=True)
    own = jnp.moveaxis(jnp.diagonal(C[:, b:, b:].reshape(o, m, q, m, q), axis1=1, axis2=3), -1, 1)
    shared = einsum("oab,obi->oai", whitener, C[:, :b, b:]).reshape(o, b, m, q).swapaxes(1, 2)
    rest = _eliminated(own - jnp.sum(shared[..., None] * shared[..., None, :], axis=2))
    loadings = jnp.concatenate([rest, shared], axis=2)
    values = means[:, b:].reshape(o, m, q, 1) + einsum("omaq,aos->omqs", loadings, normals)

    tiny = jnp.finfo(X.dtype).tiny
    deviations = jnp.sqrt(jnp.diagonal(own, axis1=2, axis2=3) + tiny**0.7)[..., None]
    gains = _smooth_plus(best - values[0], _BEND * deviations[0])
    for value, deviation in zip(values[1:], deviations[1:], strict=True):
        gains *= _smooth_step(value / (_STEP * deviation))
    return jnp.log(_smooth_max(gains + tiny).mean(axis=1))


@Program
def _log_improvement(outcomes: Outcomes, setting: _Setting, X: Array) -> Array:
    def of_sets(X: Array) -> Array:
        def of_draw(draw: Outcomes, references: _References) -> Array:
            return _of_sets(draw, references, setting.samples, X)

        return log_mean(outcomes.each_draw(of_draw, setting.references))

    size = max(_TOGETHER // X.shape[1], 1)
    if len(X) <= size:
        return of_sets(X)
    padded = jnp.pad(X, ((0, -len(X) % size), (0, 0), (0, 0)), "edge")
    return lax.map(of_sets, padded.reshape(-1, size, *X.shape[1:])).ravel()[: len(X)]


@partial(Program, static=(3,))
def _references(outcomes: Outcomes, best: Any, pending: Any, baseline: int) -> tuple:
    """Each draw's, and the best points so far. With no `baseline` rows, the incumbent is known."""

    def of_draw(draw: Outcomes) -> tuple[_References, Array]:
        incumbent, worst, rows = draw.standings(max(baseline, LEADERS))
        ceiling = worst if baseline else incumbent if best is None else draw.sign * best
        points = rows[:baseline] if pending is None else jnp.vstack([rows[:baseline], pending])
        means, C = draw.predict(points, full_cov=True)
        eye = jnp.broadcast_to(jnp.eye(len(points), dtype=C.dtype), C.shape)
        factors = _eliminated(jnp.concatenate([C, eye], axis=2))
        return _References(jnp.asarray(ceiling, C.dtype), points, means, factors), rows[:LEADERS]

    references, around = outcomes.each_draw(of_draw)
    return references, around[0]


def _score(
    posterior: Posterior, outcomes: Outcomes, best: Any, pending: Any, baseline: int, samples: int
) -> Score:
    pending = (
        locate(pending, posterior.data.pooled(), posterior.schema) if is_any(pending) else None
    )
    dtype = posterior.prior.compute_dtype
    references, around = _references(dtype, outcomes, best, pending, baseline)
    setting = _Setting(references, require_count(samples, "samples"))
    return Score(outcomes, setting, around, _log_improvement, posterior.schema, takes_sets=True)


def batch_log_expected_improvement(
    posterior: Posterior,
    best: ArrayLike | None = None,
    *,
    constraints: Constraints = (),
    pending: ArrayLike | None = None,
    samples: int = 256,
    minimize: bool = True,
) -> Score:
    """qLogEI: log E[maxⱼ max(best - f(xⱼ), 0)], from `(m, q, d)` sets to `(m,)` values.

    A set costs O(q n² + q² samples).

    Args:
        posterior: Of one output. A batch, for draws of the hyperparameters, is averaged over.
        best: The value to beat. By default the best posterior mean at feasible data.
        constraints: Posteriors of outcomes that must be at most 0 for a point to count.
        pending: Points that are being evaluated. The score is then the gain beyond theirs.
        samples: The least number of quasi-random draws. They are the same at every call.
        minimize: Whether less is better.

    >>> posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(), noise_variance=1.0), [0.0], [0.0])
    >>> score = jaxgp.acquisition.batch_log_expected_improvement(posterior)
    >>> np.exp(score([[[50.0], [50.0]], [[50.0], [99.0]]])).round(1).tolist()
    [0.4, 0.7]
    """
    outcomes = Outcomes(posterior, constraints, minimize)
    return _score(posterior, outcomes, as_best(best), pending, 0, samples)


def batch_log_noisy_expected_improvement(
    posterior: Posterior,
    *,
    constraints: Constraints = (),
    pending: ArrayLike | None = None,
    baseline: int = 32,
    samples: int = 256,
    minimize: bool = True,
) -> Score:
    """qLogNEI: log E[maxⱼ max(minᵢ f(xᵢ) - f(xⱼ), 0)], where the xᵢ are the data's rows.

    The value to beat is uncertain, and is drawn jointly with each set's. Only the `baseline` rows
    that are likeliest to be the best take part. The rest is as in `batch_log_expected_improvement`.

    >>> posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(), noise_variance=1.0), [0.0], [0.0])
    >>> score = jaxgp.acquisition.batch_log_noisy_expected_improvement(posterior)
    >>> np.exp(score([0.0, 50.0])).round(1).tolist()  # The same point again can gain nothing.
    [0.0, 0.5]
    """
    outcomes = Outcomes(posterior, constraints, minimize)
    return _score(posterior, outcomes, None, pending, require_count(baseline, "baseline"), samples)
