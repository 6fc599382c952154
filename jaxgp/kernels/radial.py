"""Kernels of the scaled Euclidean distance r, where r² = Σₖ ((xₖ - zₖ) / lengthscaleₖ)²."""

import abc
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.kernels.base import Stationary, per_column, scalar
from jaxgp.linalg.distances import squared_distances
from jaxgp.parameters import hyperparameter


class Radial(Stationary):
    """variance · profile(r²), with one lengthscale or one for each column."""

    lengthscale: Array = hyperparameter("length", per_column=True)
    variance: Array = hyperparameter("variance")

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """The correlation at squared distance r²."""

    def correlation(self, X: Array, Z: Array) -> Array:
        return self.profile(squared_distances(X, Z, per_column(self.lengthscale, X, "lengthscale")))


class RBF(Radial):
    """The squared exponential: variance · exp(-r²/2).

    >>> round(float(kernels.RBF(lengthscale=2.0)(0.0, 2.0)), 4)
    0.6065
    """

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-0.5 * squared)


class RationalQuadratic(Radial):
    """A mixture of RBFs of many lengthscales: variance · (1 + r² / (2 alpha))^-alpha."""

    alpha: Array = hyperparameter("shape")

    def profile(self, squared: Array) -> Array:
        alpha = scalar(self.alpha, "alpha")
        return jnp.exp(-alpha * jnp.log1p(squared * (0.5 / alpha)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(order: int, t: Array) -> Array:
    """The Matérn correlation with ν = order + ½, at t = 2νr²."""
    root = jnp.sqrt(t)
    return (1, 1 + root, 1 + root + t / 3)[order] * jnp.exp(-root)


@_matern.defjvp
def _matern_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Each order's slope in t is the order below, so no square root is differentiated at 0.
    (t,), (change,) = primals, tangents
    if order:
        slope = _matern(order - 1, t) / (2 - 4 * order)
    else:
        apart = t > jnp.finfo(t.dtype).eps
        root = jnp.sqrt(jnp.where(apart, t, 1))
        slope = jnp.where(apart, -0.5 * jnp.exp(-root) / root, 0)
    return _matern(order, t), slope * change


class Matern(Radial):
    """A Matérn kernel whose samples have `order` derivatives."""

    order: eqx.AbstractClassVar[int]

    def profile(self, squared: Array) -> Array:
        return _matern(self.order, (2 * self.order + 1) * squared)


class Matern12(Matern):
    """Continuous but rough: variance · exp(-r)."""

    order: ClassVar[int] = 0


class Matern32(Matern):
    """Once differentiable: variance · (1 + √3 r) exp(-√3 r)."""

    order: ClassVar[int] = 1


class Matern52(Matern):
    """Twice differentiable: variance · (1 + √5 r + 5r²/3) exp(-√5 r)."""

    order: ClassVar[int] = 2
