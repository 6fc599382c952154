"""How observations arise from the latent function. Pass one as `GP(kernel, likelihood=...)`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from jaxgp.arrays import require
from jaxgp.linalg.quadrature import log_expectation
from jaxgp.parameters import Function, Parameterized, fixed, hyperparameter


class Likelihood(Parameterized):
    """p(y | f), the same for each observation. Its methods work entry by entry.

    Attributes:
        has_noise: Whether y is f plus an error whose scale is the model's `noise_variance`.
        is_concave: Whether the log density is concave in f, which makes the mode quicker to find.
        has_outliers: Whether a few y may lie far from f, and so must not set a fit's scales.
    """

    has_noise: ClassVar[bool] = False
    is_concave: ClassVar[bool] = False
    has_outliers: ClassVar[bool] = True

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        """log p(y | f)."""

    def check(self, y: np.ndarray) -> None:
        """Refuses observations that cannot occur. Those under a false mask are 0."""

    def latent(self, y: Array) -> Array:
        """A rough f for each y, from which starting values are taken."""
        return y

    def safe_curvature(self, y: Array, f: Array, noise: Array, curvature: Array) -> Array:
        """A positive stand-in for minus the log density's second derivative, far from the mode."""
        return jnp.abs(curvature)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """The mean and variance of y, where f is N(mean, variance)."""
        raise TypeError(
            f"{self!r} does not know the mean and variance of y. Subclass Likelihood and define "
            "`moments`, or use log_predictive_density."
        )

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """log ∫ p(y | f) N(f; mean, variance) df, however narrow either is beside the other."""
        y, mean, variance, noise = (
            a[..., None] for a in jnp.broadcast_arrays(y, mean, variance, noise)
        )
        eps = jnp.finfo(mean.dtype).eps
        deviation = jnp.sqrt(variance + eps**2 * (noise + eps))
        return log_expectation(
            lambda z: self.log_density(y, mean + deviation * z, noise),
            (self.latent(y) - mean) / deviation,
        )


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
        # Written so that slopes of every order keep their digits in both tails.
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

    exposure: Array = hyperparameter("positive")

    def __init__(self, exposure: Any = 1.0):
        self.exposure = fixed(exposure)

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        # About f = log y, since y f and log y! cancel for large counts.
        count = jnp.maximum(y, 1)
        excess, big = f - jnp.log(count), jnp.maximum(y, 30)
        series = (
            0.5 * jnp.log(2 * jnp.pi * big)
            + (1 / 12 - (1 / 360 - 1 / (1260 * big**2)) / big**2) / big
        )
        rest = jnp.where(y > 30, series, lax.lgamma(y + 1) - y * jnp.log(count) + count)
        return y * excess - count * jnp.expm1(excess.clip(max=60)) - rest

    def check(self, y: np.ndarray) -> None:
        require((y >= 0) & (y % 1 == 0), y, "y", "Poisson takes whole counts, from 0 up.")

    def latent(self, y: Array) -> Array:
        return jnp.log(y + 0.5)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rate = jnp.exp(mean + variance / 2)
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

    def safe_curvature(self, y: Array, f: Array, noise: Array, curvature: Array) -> Array:
        """That of a parabola under the log density, so that no step can overshoot."""
        return (self.df + 1) / (self.df * noise + (y - f) ** 2)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        return mean, variance + noise * jnp.where(self.df > 2, self.df / (self.df - 2), jnp.inf)


class FromFunction(Likelihood):
    """A user's log density."""

    function: Function

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return jnp.vectorize(self.function)(y, f)

    def latent(self, y: Array) -> Array:
        """The peak of the density, on a grid that spans every scale."""
        steps = jnp.sinh(jnp.linspace(-12, 12, 97, dtype=y.dtype))
        grid = jnp.concatenate([y[..., None], jnp.broadcast_to(steps, (*y.shape, 97))], axis=-1)
        logs = self.log_density(y[..., None], grid, y)
        # A density that only levels off, as a label's does, peaks where it is nearly level.
        scores = jnp.where(jnp.isnan(logs), -jnp.inf, logs)
        near = scores >= scores.max(axis=-1, keepdims=True) - 0.1
        pick = jnp.argmin(jnp.where(near, jnp.abs(grid - y[..., None]), jnp.inf), axis=-1)
        return jnp.take_along_axis(grid, pick[..., None], axis=-1)[..., 0]

    def __repr__(self) -> str:
        return f"from_function({self.function!r})"


def from_function(log_density: Callable[..., Any], /, **hyperparameters: Any) -> Likelihood:
    """A likelihood from `log_density(y, f, **hyperparameters)`, where y and f are numbers.

    Hyperparameters behave as in `kernels.from_function`.

    >>> def exponential(y, f):
    ...     return -f - y * jnp.exp(-f)
    >>> jaxgp.GP(kernels.RBF(), likelihood=jaxgp.likelihoods.from_function(exponential)).likelihood
    from_function(exponential)
    """
    return FromFunction(Function(log_density, hyperparameters, positive=True))
