"""Scores for where to evaluate next: what one is, and those of a single point."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, logsumexp
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import ArrayLike

from jaxgp import Posterior
from jaxgp.acquisition.outcomes import Constraints, Outcomes
from jaxgp.extend import Module, Program, Schema, as_real, is_traced, locate

# How many of the best rows `maximize` looks around.
LEADERS = 4


class Score(Module):
    """A function from `(m, d)` points to `(m,)` values, where higher is better. It is a pytree.

    It computes in the posterior's dtype, since a gain may be far smaller than the mean.

    Attributes:
        outcomes: The posteriors.
        setting: What else the formula takes.
        around: The best points so far, if it knows them, near which `maximize` also starts.
        formula: From `outcomes`, `setting` and checked points to their values.
        schema: The columns that the posterior was given.
        takes_sets: Whether it also scores `(m, q, d)` sets of points, with one value for each set.
    """

    outcomes: Outcomes
    setting: Any
    around: Array | None
    formula: Program = eqx.field(static=True)
    schema: Schema | None = eqx.field(static=True)
    takes_sets: bool = eqx.field(static=True, default=False)

    def __call__(self, X: ArrayLike) -> Array:
        data = self.outcomes.posteriors[0].data
        data = data.pooled() if data.X.ndim > 2 else data
        sets = as_real(X, "X") if _is_sets(X) and not data.shape else None
        if sets is not None and not self.takes_sets:
            raise ValueError(
                "This score takes single points, of shape (m, d). For q at a time, use "
                "batch_log_expected_improvement or batch_log_noisy_expected_improvement."
            )
        points = locate(X if sets is None else sets.reshape(-1, sets.shape[2]), data, self.schema)
        if self.takes_sets:
            points = points[:, None] if sets is None else points.reshape(sets.shape)
        return self.formula(points.dtype, self.outcomes, self.setting, points, given=(X,))


def _is_sets(X: Any) -> bool:
    return (np.ndim(X) if isinstance(X, list | tuple) else getattr(X, "ndim", 0)) == 3


def log_mean(log_values: Array) -> Array:
    """The logarithm of the mean over the draws, from that of each."""
    count = len(log_values)
    return log_values[0] if count == 1 else logsumexp(log_values, axis=0) - math.log(count)


def as_best(best: ArrayLike | None) -> Any:
    """Checks a value to beat."""
    if best is None:
        return None
    value = as_real(best, "best")
    if value.size != 1 or not (is_traced(value) or np.isfinite(value).all()):
        raise ValueError(f"best must be one finite number, but is {best!r}.")
    return value.reshape(())


@jax.jit
def log_improvement(z: Array) -> Array:
    """log E[max(z + ε, 0)] for a standard normal ε, accurate however negative z is.

    >>> round(float(jnp.exp(jaxgp.acquisition.log_improvement(0.0))), 4)
    0.3989
    """
    near, far = jnp.where(z > -3, z, -3), jnp.where(z > -3, 3, -z)
    direct = jnp.log(norm.pdf(near) + near * lax.erfc(-near / math.sqrt(2)) / 2)
    # Laplace's continued fraction for the normal tail, rearranged so that nothing cancels.
    rest = lax.scan(lambda r, k: (k / (far + r), None), 0 * far, jnp.arange(60, 0, -1, z.dtype))[0]
    return jnp.where(z > -3, direct, norm.logpdf(far) + jnp.log(rest / (far + rest)))


@Program
def _log_expected_improvement(outcomes: Outcomes, best: Array, X: Array) -> Array:
    def of_draw(draw: Outcomes, best: Array) -> Array:
        means, deviations = draw.moments(X)
        gain = jnp.log(deviations[0]) + log_improvement((best - means[0]) / deviations[0])
        return gain + log_ndtr(-means[1:] / deviations[1:]).sum(axis=0)

    return log_mean(outcomes.each_draw(of_draw, best))


@Program
def _incumbents(outcomes: Outcomes, best: Any) -> tuple[Array, Array]:
    """The value to beat in each draw, and the best points so far."""
    found, _, rows = outcomes.each_draw(lambda draw: draw.standings(LEADERS))
    return found if best is None else jnp.full_like(found, outcomes.sign * best), rows[0]


def log_expected_improvement(
    posterior: Posterior,
    best: ArrayLike | None = None,
    *,
    constraints: Constraints = (),
    minimize: bool = True,
) -> Score:
    """LogEI: log E[max(best - f(x), 0)], which keeps a gradient where the expectation underflows.

    It costs O(n²) a point.

    Args:
        posterior: Of one output. A batch, for draws of the hyperparameters, is averaged over.
        best: The value to beat. By default the best posterior mean at feasible data, so that a
            lucky noisy value cannot mislead.
        constraints: Posteriors of outcomes that must be at most 0. The gain is multiplied by the
            probability that they are.
        minimize: Whether less is better.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> score = jaxgp.acquisition.log_expected_improvement(jaxgp.posterior(gp, [0.0], [0.0]))
    >>> round(np.exp(score([50.0])).item(), 4)  # 1 / √(2π)
    0.3989
    """
    outcomes = Outcomes(posterior, constraints, minimize)
    best, around = _incumbents(posterior.prior.compute_dtype, outcomes, as_best(best))
    return Score(outcomes, best, around, _log_expected_improvement, posterior.schema)


@Program
def _confidence_bound(outcomes: Outcomes, width: float, X: Array) -> Array:
    means, deviations = outcomes.each_draw(lambda draw: draw.moments(X))
    return jnp.mean(width * deviations[:, 0] - means[:, 0], axis=0)


def confidence_bound(posterior: Posterior, width: float = 2.0, *, minimize: bool = True) -> Score:
    """UCB: the mean, moved `width` standard deviations in the hopeful direction, and signed.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> jaxgp.acquisition.confidence_bound(jaxgp.posterior(gp, [0.0], [0.0]))([50.0]).item()
    2.0
    """
    return Score(
        Outcomes(posterior, (), minimize), width, None, _confidence_bound, posterior.schema
    )


def _thompson(path: Callable, sign: float, X: Any) -> Array:
    return -sign * path(X)[0]


def thompson(posterior: Posterior, key: Array, *, minimize: bool = True) -> Callable[[Any], Array]:
    """Thompson sampling: one sample path, signed, as a score and a pytree.

    >>> posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(), noise_variance=1.0), [0.0], [0.0])
    >>> jaxgp.acquisition.thompson(posterior, jax.random.key(0))([1.0, 2.0]).shape
    (2,)
    """
    sign = Outcomes(posterior, (), minimize).sign
    if posterior.data.X.ndim > 2:
        raise ValueError("This is a batch of posteriors. A path is drawn from one of them.")
    return Partial(_thompson, posterior.sample_paths(key, 1), sign)
