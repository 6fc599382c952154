"""Likelihoods of class labels."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import require
from jaxgp.likelihoods.base import PREDICTIVE_DRAWS, Likelihood
from jaxgp.likelihoods.quadrature import normal_draws


def log_sigmoid(x: Array) -> Array:
    """Written so that derivatives of every order keep their digits in both tails."""
    right = x > 0
    return jnp.where(right, 0, x) - jnp.log1p(jnp.exp(jnp.where(right, -x, x)))


def _absent(y: np.ndarray, classes: int) -> list[str]:
    absent = np.setdiff1d(np.arange(classes), y).tolist()
    return [f"No row has the labels {absent}, so their probabilities are too small."] * bool(absent)


class Bernoulli(Likelihood):
    """Labels 0 and 1, with P(y = 1) = 1 / (1 + exp(-f)).

    >>> likelihood = jaxgp.likelihoods.Bernoulli()
    >>> round(float(jnp.exp(likelihood.log_density(1.0, 0.0, 0.0))), 4)
    0.5
    """

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        return log_sigmoid((2 * y - 1) * f)

    def check(self, y: np.ndarray) -> None:
        require((y == 0) | (y == 1), y, "y", "Bernoulli takes the labels 0 and 1.")

    def doubts(self, y: np.ndarray) -> list[str]:
        return _absent(y, 2)

    def latent(self, y: Array) -> Array:
        return 4 * y - 2

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        rarer = jnp.exp(
            self.log_predictive(
                jnp.ones_like(mean), jnp.where(mean > 0, -mean, mean), variance, noise
            )
        )
        return jnp.where(mean > 0, 1 - rarer, rarer), rarer * (1 - rarer)


class Categorical(Likelihood):
    """Labels from 0 to `classes` - 1, with probabilities softmax(f). Each class has its own f.

    y has the shape `(n,)`, and predictions `(m, classes)`.

    >>> likelihood = jaxgp.likelihoods.Categorical(4)
    >>> round(float(jnp.exp(likelihood.log_density(2.0, jnp.zeros(4), 0.0))), 4)
    0.25
    """

    is_concave: ClassVar[bool] = True
    has_outliers: ClassVar[bool] = False

    classes: int = eqx.field(static=True)

    def __init__(self, classes: int):
        if not isinstance(classes, int | np.integer) or classes < 2:
            raise ValueError(f"classes must be a whole number, at least 2, but is {classes!r}.")
        self.classes = int(classes)

    @property
    def latents(self) -> int:  # type: ignore[override]
        return self.classes

    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        is_label = jnp.arange(self.classes) == y
        return jnp.sum(f, where=is_label) - jnp.where(is_label.any(), jax.nn.logsumexp(f), jnp.nan)

    def check(self, y: np.ndarray) -> None:
        advice = f"Categorical takes whole labels from 0 to {self.classes - 1}."
        require(np.isin(y, np.arange(self.classes)), y, "y", advice)

    def doubts(self, y: np.ndarray) -> list[str]:
        return _absent(y, self.classes)

    def latent(self, y: Array) -> Array:
        return (2 + np.log(self.classes).item()) * (jnp.arange(self.classes) == y).astype(y.dtype)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Those of each class's indicator, so the means are the probabilities."""
        shares = jax.nn.softmax(normal_draws(mean, variance, PREDICTIVE_DRAWS), axis=0).mean(axis=1)
        return shares, shares * (1 - shares)
