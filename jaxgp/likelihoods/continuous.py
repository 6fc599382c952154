"""Likelihoods of measurements."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

from jaxgp.data.arrays import is_traced, require
from jaxgp.data.scales import Scales
from jaxgp.likelihoods.base import Likelihood, per_row
from jaxgp.likelihoods.counts import lognormal_moments, stirling_remainder, tamed_expm1
from jaxgp.marks import fixed, hyperparameter


class Gaussian(Likelihood):
    """y = f + ε, with ε ~ N(0, noise_variance). The default, for which inference is exact.

    >>> likelihood = jaxgp.likelihoods.Gaussian()
    >>> round(float(jnp.exp(likelihood.log_density(0.0, 0.0, 1.0))), 4)
    0.3989
    """

    has_noise: ClassVar[bool] = True
    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return norm.logpdf(y, f, jnp.sqrt(noise))

    def expected_log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean, noise) - variance / (2 * noise)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean, variance + noise)


class StudentT(Likelihood):
    """y = f + √noise_variance · t, where t has Student's distribution. It shrugs off outliers.

    Attributes:
        df: The degrees of freedom. By default they are fixed at 4; a plain number is tuned.

    >>> likelihood = jaxgp.likelihoods.StudentT(df=4)
    >>> round(float(jnp.exp(likelihood.log_density(0.0, 0.0, 1.0))), 4)
    0.375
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


class Gamma(Likelihood):
    """Positive values with mean μ = exp(f), and variance μ² / shape.

    Attributes:
        shape: It is tuned unless it is fixed. At 1, y is exponential.

    >>> likelihood = jaxgp.likelihoods.Gamma(shape=1)
    >>> round(float(jnp.exp(likelihood.log_density(1.0, 0.0, 0.0))), 4)
    0.3679
    """

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    shape: Array = hyperparameter("positive")

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return {"shape": 1 / scales.typical("noise").value}

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        excess, constant = jnp.log(y) - f, jnp.log(self.shape / y) - stirling_remainder(self.shape)
        return self.shape * (excess - tamed_expm1(excess)) + constant

    def expected_log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean - variance / 2, noise) - self.shape * variance / 2

    def check(self, y: np.ndarray) -> None:
        require(y > 0, y, "y", "Gamma takes positive values.")

    def latent(self, y: Array) -> Array:
        return jnp.log(y)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        level, spread = lognormal_moments(mean, variance)
        return level, spread + (level**2 + spread) / self.shape


class Censored(Likelihood):
    """f plus Gaussian noise, of which a y at or past a limit says only that it lay past that limit.

    Attributes:
        lower: One number, or one for each row of the data. None and -inf are no limit.
        upper: Likewise.

    >>> likelihood = jaxgp.likelihoods.Censored(upper=0)
    >>> round(float(jnp.exp(likelihood.log_density(jnp.zeros(()), 0.0, 1.0))), 4)
    0.5
    """

    has_noise: ClassVar[bool] = True
    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    lower: Array = per_row("limit", -np.inf)
    upper: Array = per_row("limit", np.inf)

    def __init__(self, lower: Any = None, upper: Any = None):
        limits: Any = -np.inf if lower is None else lower, np.inf if upper is None else upper
        self.lower, self.upper = limits

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        z = (self.latent(y) - f) / jnp.sqrt(noise)
        tail = jax.scipy.special.log_ndtr(jnp.where(y <= self.lower, z, -z))
        is_seen = (y > self.lower) & (y < self.upper)
        return jnp.where(is_seen, norm.logpdf(z) - jnp.log(noise) / 2, tail)

    def check(self, y: np.ndarray) -> None:
        if not is_traced(self.lower, self.upper):
            lower, upper = np.broadcast_arrays(self.lower, self.upper)
            require(lower < upper, lower, "lower", "It must be below upper.")

    def doubts(self, y: np.ndarray) -> list[str]:
        is_bound = np.all(y <= self.lower) or np.all(y >= self.upper)
        return ["Every row is censored on one side, so the level of f is arbitrary."] * bool(
            is_bound
        )

    def latent(self, y: Array) -> Array:
        return y.clip(self.lower, self.upper)

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        return self.log_density(y, mean, variance + noise)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Those of y as it would be recorded, held within the limits."""
        deviation, centre = jnp.sqrt(variance + noise), self.latent(mean)
        ends = jnp.stack([self.lower, self.upper]).clip(
            centre - 40 * deviation, centre + 40 * deviation
        )
        z, ends, offset = (ends - mean) / deviation, ends - centre, mean - centre
        tails, sides = norm.cdf(jnp.stack([z[0], -z[1]])), jnp.array([1, -1], z.dtype)
        inside = jnp.where(z[0] > 0, norm.cdf(-z[0]) - tails[1], norm.cdf(z[1]) - tails[0])
        edges = deviation * sides * norm.pdf(z)
        first = jnp.sum(ends * tails + edges) + offset * inside
        second = (
            jnp.sum(ends**2 * tails + (ends + offset) * edges) + (offset**2 + deviation**2) * inside
        )
        return centre + first, jnp.maximum(second - first**2, 0)
