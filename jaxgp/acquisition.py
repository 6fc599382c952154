"""Bayesian optimisation: scores for where to evaluate next, and a maximiser for them.

Each score is a function from `(m, d)` points to `(m,)` values, where higher is better. It is also a
pytree. `maximize` compiles once however often the posterior changes. All seek the minimum of the
modelled function, unless given `minimize=False`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import ArrayLike, Float

from jaxgp import Posterior
from jaxgp.extend import (
    Program,
    Traced,
    as_real,
    cast,
    default_dtype,
    evolve,
    is_traced,
    locate,
    on_device,
    result_dtype,
    trace,
)

Score = Callable[[Any], Array]


def _sign(posterior: Posterior, minimize: bool) -> float:
    if not isinstance(posterior, Posterior):
        raise TypeError(f"Expected a Posterior, such as fit.posterior, but got {type(posterior)}.")
    if posterior.data.y.shape[-1] != 1:
        raise ValueError("An acquisition function needs a posterior of one output.")
    return -1.0 if minimize else 1.0


def _plain(posterior: Posterior) -> Posterior:
    """Without the user's function objects, by whose identity programs would be told apart."""
    return evolve(posterior, code=(), schema=None)


def _score(formula: Program, posterior: Posterior, sign: float, setting: Any, X: Any) -> Array:
    """A score's formula in the posterior's dtype, since a gain may be far smaller than the mean."""
    points = locate(X, posterior.data, posterior.schema)
    return formula(points.dtype, _plain(posterior), sign, setting, points, given=(X,))


def _moments(posterior: Posterior, sign: float, X: Any) -> tuple[Array, Array]:
    mean, variance = posterior.predict(X)
    return sign * mean, jnp.sqrt(variance + jnp.finfo(variance.dtype).tiny ** 0.7)


@jax.jit
def log_improvement(z: Array) -> Array:
    """log E[max(z + ε, 0)] for a standard normal ε, accurate however negative z is."""
    near, far = jnp.where(z > -3, z, -3), jnp.where(z > -3, 3, -z)
    direct = jnp.log(norm.pdf(near) + near * lax.erfc(-near / math.sqrt(2)) / 2)
    # Laplace's continued fraction for the normal tail, rearranged so that nothing cancels.
    rest = lax.scan(lambda r, k: (k / (far + r), None), 0 * far, jnp.arange(60, 0, -1, z.dtype))[0]
    return jnp.where(z > -3, direct, norm.logpdf(far) + jnp.log(rest / (far + rest)))


@Program
def _log_expected_improvement(posterior: Posterior, sign: float, best: Any, X: Any) -> Array:
    mean, deviation = _moments(posterior, sign, X)
    return jnp.log(deviation) + log_improvement((mean - sign * best) / deviation)


_score_improvement = partial(_score, _log_expected_improvement)


@Program
def _incumbent(posterior: Posterior, sign: float) -> Array:
    observed = posterior.data.observed()[:, 0]
    return sign * jnp.max(sign * posterior.mean(), where=observed, initial=-jnp.inf)


def log_expected_improvement(
    posterior: Posterior, best: ArrayLike | None = None, *, minimize: bool = True
) -> Score:
    """The logarithm of the expected gain over `best`, which keeps a gradient where that underflows.

    By default `best` is the best posterior mean at the data, so a lucky noisy value cannot mislead.
    """
    sign = _sign(posterior, minimize)
    dtype = posterior.prior.compute_dtype
    best = _incumbent(dtype, _plain(posterior), sign) if best is None else on_device(best, dtype)
    return Partial(_score_improvement, posterior, sign, best)


@Program
def _confidence_bound(posterior: Posterior, sign: float, width: float, X: Any) -> Array:
    mean, deviation = _moments(posterior, sign, X)
    return mean + width * deviation


_score_bound = partial(_score, _confidence_bound)


def confidence_bound(posterior: Posterior, width: float = 2.0, *, minimize: bool = True) -> Score:
    """The mean, moved `width` standard deviations in the hopeful direction."""
    return Partial(_score_bound, posterior, _sign(posterior, minimize), width)


def _thompson(path: Score, sign: float, X: Any) -> Array:
    return sign * path(X)[0]


def thompson(posterior: Posterior, key: Array, *, minimize: bool = True) -> Score:
    """One sample path."""
    sign = _sign(posterior, minimize)
    return Partial(_thompson, posterior.sample_paths(key, 1), sign)


@partial(Program, static=(4,))
def _maximize(
    scores: tuple[Traced, Traced], lower: Array, upper: Array, key: Array, counts: tuple
) -> Array:
    """`scores` are one function, on as many points as there are candidates and then starts."""
    candidates, starts, steps = counts

    def evaluate(unit: Array) -> tuple[Array, Array]:
        values = scores[len(unit) == starts](lower + unit * (upper - lower))
        if values.shape != (len(unit),):
            raise ValueError(f"score must give one value a point, but gave shape {values.shape}.")
        return values.sum(), jnp.where(jnp.isnan(values), -jnp.inf, values)

    rprop = optax.rprop(0.01, min_step_size=0, max_step_size=0.1)

    def climb(carry: tuple, _: None) -> tuple[tuple, tuple]:
        unit, state = carry
        gradient, height = jax.grad(evaluate, has_aux=True)(unit)
        state = rprop.update(jnp.sign(jnp.nan_to_num(gradient)), state)[1]
        # The update that optax 0.2.9 returns is a step late. Its state holds the present one.
        step = optax.tree.get(state, "prev_updates")
        return (jnp.clip(unit + step, 0, 1), state), (unit, height)

    unit = jax.random.uniform(key, (candidates, len(lower)), lower.dtype)
    unit = unit[lax.top_k(evaluate(unit)[1], starts)[1]]
    visited, height = lax.scan(climb, (unit, rprop.init(unit)), length=steps)[1]
    best = visited.reshape(-1, len(lower))
    point = jnp.clip(lower + best[jnp.argmax(height)] * (upper - lower), lower, upper)
    return jnp.where(height.max() > -jnp.inf, point, jnp.nan)


def maximize(
    score: Score,
    lower: ArrayLike,
    upper: ArrayLike,
    key: Array,
    *,
    candidates: int = 1024,
    starts: int = 8,
    steps: int = 60,
) -> Float[Array, " d"]:
    """The point in a box with the highest score, by gradient ascent from the best random points.

    >>> score = lambda X: -((X[:, 0] - 0.25) ** 2)
    >>> round(jaxgp.acquisition.maximize(score, 0, 1, jax.random.key(0)).item(), 3)
    0.25
    """
    dtype = default_dtype()
    low, high = (
        cast(as_real(side, name).reshape(-1), dtype)
        for side, name in ((lower, "lower"), (upper, "upper"))
    )
    if low.shape != high.shape:
        raise ValueError(f"lower has {len(low)} entries and upper {len(high)}; they must match.")
    if not is_traced(low, high) and not np.all((low < high) & np.isfinite(high - low)):
        raise ValueError(f"lower {low} must be finite and below upper {high} in {low.dtype}.")
    is_narrow = not is_traced(low, high) and result_dtype(dtype, lower, upper) == np.float32
    if is_narrow and np.any(np.spacing(np.abs(low).astype(np.float32)) > 1e-3 * (high - low)):
        raise ValueError(
            f"The point would be float32, which cannot resolve the box from {low} to {high}. "
            "Subtract a round number, or call maximize outside jit with NumPy bounds."
        )
    counts = candidates, min(starts, candidates), steps
    shapes = (jax.ShapeDtypeStruct((count, len(low)), dtype) for count in counts[:2])
    scores = tuple(trace(score, "", dtype, points) for points in shapes)
    return _maximize(dtype, scores, low, high, key, counts, given=(lower, upper))
