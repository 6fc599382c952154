"""Likelihoods of counts."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.data.arrays import is_traced, require
from jaxgp.data.scales import Scales
from jaxgp.likelihoods.base import Likelihood, per_row
from jaxgp.likelihoods.labels import log_sigmoid
from jaxgp.marks import hyperparameter


def tamed_expm1(x: Array) -> Array:
    """exp(x) - 1, continued as a straight line from where a search might overflow."""
    return jnp.expm1(x.clip(max=30)) + np.exp(30).item() * jax.nn.relu(x - 30)


def lognormal_moments(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The mean and variance of exp(f)."""
    rate = jnp.exp(mean + variance / 2)
    return rate, rate**2 * jnp.expm1(variance)


def stirling_remainder(x: Array) -> Array:
    """log Γ(x + 1) - x log x + x, whose terms cancel for a large x."""
    big = jnp.maximum(x, 30)
    series = (
        0.5 * jnp.log(2 * jnp.pi * big) + (1 / 12 - (1 / 360 - 1 / (1260 * big**2)) / big**2) / big
    )
    return jnp.where(x > 30, series, lax.lgamma(x + 1) - x * jnp.log(jnp.where(x > 0, x, 1)) + x)


def _log_binomial(successes: Array, failures: Array, logit: Array) -> Array:
    """The binomial log density, for counts that need not be whole."""
    total = successes + failures

    def side(count: Array, logit: Array) -> Array:
        share = jnp.where(count > 0, count, 1) / jnp.where(total > 0, total, 1)
        return count * (log_sigmoid(logit) - jnp.log(share)) - stirling_remainder(count)

    return stirling_remainder(total) + side(successes, logit) + side(failures, -logit)


def _require_counts(y: np.ndarray, likelihood: Likelihood) -> None:
    advice = f"{type(likelihood).__name__} takes whole counts, from 0 up."
    require((y >= 0) & (y % 1 == 0), y, "y", advice)


class _Rate(Likelihood):
    """Counts with mean exposure · exp(f)."""

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    exposure: Array = per_row("positive", 1.0)

    def check(self, y: np.ndarray) -> None:
        _require_counts(y, self)

    def latent(self, y: Array) -> Array:
        return jnp.log(y + 0.5) - jnp.log(self.exposure)


class Poisson(_Rate):
    """Counts with mean exposure · exp(f), and as much variance.

    Attributes:
        exposure: One number, or one for each row of the data. It is never tuned.

    >>> likelihood = jaxgp.likelihoods.Poisson(exposure=2)
    >>> round(float(jnp.exp(likelihood.log_density(0.0, 0.0, 0.0))), 4)
    0.1353
    """

    overdispersion: ClassVar[str] = "Use NegativeBinomial(), or add kernels.White()."

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        # About f = log y, since y f and log y! cancel for large counts.
        count = jnp.maximum(y, 1)
        excess = f + jnp.log(self.exposure) - jnp.log(count)
        return y * excess - count * tamed_expm1(excess) - stirling_remainder(y) - (count - y)

    def expected_log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean + variance / 2, noise) - y * variance / 2

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate, spread = lognormal_moments(mean + jnp.log(self.exposure), variance)
        return rate, rate + spread


class NegativeBinomial(_Rate):
    """Counts with mean μ = exposure · exp(f), and variance μ + dispersion · μ².

    Attributes:
        exposure: As for `Poisson`.
        dispersion: It is tuned unless it is fixed. Towards 0, the counts are Poisson's.

    >>> likelihood = jaxgp.likelihoods.NegativeBinomial(dispersion=1)
    >>> round(float(jnp.exp(likelihood.log_density(0.0, 0.0, 0.0))), 4)
    0.5
    """

    dispersion: Array = hyperparameter("shape")

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return {"dispersion": 3 * scales.guess.noise}

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        logit = f + jnp.log(self.exposure * self.dispersion)
        return _log_binomial(y, 1 / self.dispersion, logit) - jnp.log1p(y * self.dispersion)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate, spread = lognormal_moments(mean + jnp.log(self.exposure), variance)
        return rate, rate + spread + self.dispersion * (rate**2 + spread)


class Binomial(Likelihood):
    """The successes in some trials, each with probability 1 / (1 + exp(-f)).

    Attributes:
        trials: One number, or one for each row of the data.

    >>> likelihood = jaxgp.likelihoods.Binomial(trials=3)
    >>> round(float(jnp.exp(likelihood.log_density(1.0, 0.0, 0.0))), 4)
    0.375
    """

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False
    overdispersion: ClassVar[str] = "Add kernels.White()."

    trials: Array = per_row("count", 1.0)

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return _log_binomial(y, self.trials - y, f)

    def check(self, y: np.ndarray) -> None:
        _require_counts(y, self)
        if not is_traced(self.trials):
            y, trials = np.broadcast_arrays(y, self.trials)
            require(y <= trials, y, "y", "There cannot be more successes than trials.")

    def latent(self, y: Array) -> Array:
        return jnp.log(y + 0.25) - jnp.log(jnp.maximum(self.trials - y, 0) + 0.25)

    def conditional_moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        mean = self.trials * jax.nn.sigmoid(f)
        return mean, mean * jax.nn.sigmoid(-f)
