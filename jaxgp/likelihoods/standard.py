"""The built-in likelihoods."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from jaxgp.data.arrays import require
from jaxgp.data.scales import Scales
from jaxgp.likelihoods.base import Likelihood, per_row
from jaxgp.parameters import fixed, hyperparameter


class Gaussian(Likelihood):
    """y = f + ε, with ε ~ N(0, noise_variance). The default, for which inference is exact."""

    has_noise: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return norm.logpdf(y, f, jnp.sqrt(noise))

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean, variance + noise)


class Bernoulli(Likelihood):
    """Labels 0 and 1, with P(y = 1) = 1 / (1 + exp(-f))."""

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        # Written so that derivatives of every order keep their digits in both tails.
        margin = (2 * y - 1) * f
        right = margin > 0
        return jnp.where(right, 0, margin) - jnp.log1p(jnp.exp(jnp.where(right, -margin, margin)))

    def check(self, y: np.ndarray) -> None:
        require((y == 0) | (y == 1), y, "y", "Bernoulli takes the labels 0 and 1.")

    def latent(self, y: Array) -> Array:
        return 4 * y - 2

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rarer = jnp.exp(
            self.log_predictive(
                jnp.ones_like(mean), jnp.where(mean > 0, -mean, mean), variance, noise
            )
        )
        return jnp.where(mean > 0, 1 - rarer, rarer), rarer * (1 - rarer)


class Poisson(Likelihood):
    """Counts with mean exposure · exp(f).

    Attributes:
        exposure: One number, or one for each row of the data. It is never tuned.
    """

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    exposure: Array = per_row("positive", 1.0)

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        # About f = log y, since y f and log y! cancel for large counts.
        count = jnp.maximum(y, 1)
        excess, big = f + jnp.log(self.exposure) - jnp.log(count), jnp.maximum(y, 30)
        series = (
            0.5 * jnp.log(2 * jnp.pi * big)
            + (1 / 12 - (1 / 360 - 1 / (1260 * big**2)) / big**2) / big
        )
        rest = jnp.where(y > 30, series, lax.lgamma(y + 1) - y * jnp.log(count) + count)
        return y * excess - count * jnp.expm1(excess.clip(max=60)) - rest

    def check(self, y: np.ndarray) -> None:
        require((y >= 0) & (y % 1 == 0), y, "y", "Poisson takes whole counts, from 0 up.")

    def latent(self, y: Array) -> Array:
        return jnp.log(y + 0.5) - jnp.log(self.exposure)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate = self.exposure * jnp.exp(mean + variance / 2)
        return rate, rate + rate**2 * jnp.expm1(variance)


class StudentT(Likelihood):
    """y = f + √noise_variance · t, where t has Student's distribution. It shrugs off outliers.

    Attributes:
        df: The degrees of freedom. By default they are fixed at 4; a plain number is tuned.
    """

    has_noise: ClassVar[bool] = True

    df: Array = hyperparameter("shape")

    def __init__(self, df: Any = fixed(4.0)):  # noqa: B008
        self.df = df

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return jax.scipy.stats.t.logpdf(y, self.df, f, jnp.sqrt(noise))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return {}  # The data's scales say nothing of df.

    def safe_curvature(self, y: Array, f: Array, noise: Array, curvature: Array) -> Array:
        """That of a parabola under the log density, so that no step can overshoot."""
        return (self.df + 1) / (self.df * noise + (y - f) ** 2)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise * jnp.where(self.df > 2, self.df / (self.df - 2), jnp.inf)
