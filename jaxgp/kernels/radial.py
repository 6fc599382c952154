"""Kernels of the scaled Euclidean distance r, where r² = Σₖ ((xₖ - zₖ) / lengthscaleₖ)²."""

import abc
import math
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.kernels.base import Stationary, per_column, scalar
from jaxgp.kernels.distances import squared_distances
from jaxgp.kernels.elementary import log1p
from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.linalg.primitives import matmul
from jaxgp.marks import hyperparameter


class Radial(Stationary):
    """variance · profile(r²), with one lengthscale or one for each column."""

    lengthscale: Array = hyperparameter("length", per_column=True)
    variance: Array = hyperparameter("variance")

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """The correlation at squared distance r²."""

    def correlation(self, X: Array, Z: Array) -> Array:
        return self.profile(squared_distances(X, Z, per_column(self.lengthscale, X, "lengthscale")))

    def with_indicators(self, X: Array, Z: Array, counts: tuple[int, ...]) -> Array:
        lengthscale, numbers = per_column(self.lengthscale, X, "lengthscale"), np.equal(counts, 0)
        squared: Any = sum(
            (jnp.round(X[:, c, None]) != jnp.round(Z[:, c])) * lengthscale[c] ** -2
            for c in np.flatnonzero(counts)
        )
        if numbers.any():
            squared += squared_distances(X[:, numbers], Z[:, numbers], lengthscale[numbers])
        return scalar(self.variance, "variance") * self.profile(squared)

    def mixture(self, uniform: Array) -> tuple[Array, Array] | None:
        """The profile as a mixture of RBFs: weighted draws of their inverse lengthscales."""
        return None

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        keys, width = jax.random.split(key, 3), X.shape[1]
        mixture = self.mixture(1 - jax.random.uniform(keys[0], (count,), X.dtype))
        if mixture is None:
            return super().random_features(key, X, count)
        # High frequencies are rare, yet they are what the data leaves uncertain: draw extra.
        normal, extra = jax.random.normal(keys[1], (width, count), X.dtype), 3 / width
        weight = mixture[1] * jnp.exp(-0.5 * extra * jnp.sum(normal**2, axis=0))
        scaled = X / per_column(self.lengthscale, X, "lengthscale")
        angle = matmul(scaled, normal * mixture[0] * math.sqrt(1 + extra))
        return self.wave(keys[2], angle, weight)


def gamma_draws(uniform: Array, shape: Array | float) -> tuple[Array, Array]:
    """Weighted draws from the gamma distribution of mean 1, with extra ones near 0."""
    root = jnp.sqrt(shape)
    log_draw = jnp.log(1 + 6 / root + 8 / shape) + jnp.maximum(3 / shape, 4 / root) * jnp.log(
        uniform
    )
    return jnp.exp(log_draw), jnp.exp(shape * (1 + log_draw - jnp.exp(log_draw))) / uniform


class RBF(Radial):
    """The squared exponential: variance · exp(-r²/2).

    >>> round(float(kernels.RBF(lengthscale=2.0)(0.0, 2.0)), 4)
    0.6065
    """

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-0.5 * squared)

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(column,) for column in columns]

    def mixture(self, uniform: Array) -> tuple[Array, Array]:
        return jnp.ones_like(uniform), jnp.ones_like(uniform)


class RationalQuadratic(Radial):
    """A mixture of RBFs of many lengthscales: variance · (1 + r² / (2 alpha))^-alpha.

    >>> round(float(kernels.RationalQuadratic(alpha=0.5)(0, 1)), 4)
    0.7071
    """

    alpha: Array = hyperparameter("shape")

    def profile(self, squared: Array) -> Array:
        alpha = scalar(self.alpha, "alpha")
        return jnp.exp(-alpha * log1p(squared * (0.5 / alpha)))

    def mixture(self, uniform: Array) -> tuple[Array, Array]:
        precision, weight = gamma_draws(uniform, scalar(self.alpha, "alpha"))
        return jnp.sqrt(precision), weight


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


def matern_mixture(uniform: Array, smoothness: Array | float) -> tuple[Array, Array]:
    """`Radial.mixture` for a Matérn kernel."""
    squared_length, weight = gamma_draws(uniform, smoothness)
    return jax.lax.rsqrt(squared_length + jnp.finfo(uniform.dtype).eps ** 2), weight


class HalfInteger(Radial):
    """A Matérn kernel whose samples have `order` derivatives."""

    order: eqx.AbstractClassVar[int]

    def profile(self, squared: Array) -> Array:
        return _matern(self.order, (2 * self.order + 1) * squared)

    def mixture(self, uniform: Array) -> tuple[Array, Array]:
        return matern_mixture(uniform, self.order + 0.5)

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        # The states are the value and its derivatives, orthonormalised. Dense data fixes each far
        # better than the next, and in any other basis the small variances would be rounded away.
        size = self.order + 1
        lengthscale = per_column(self.lengthscale, lag[:, None], "lengthscale")
        t = math.sqrt(2 * size - 1) * lag / lengthscale
        couplings = np.diag(np.sqrt(((), (1,), (1 / 3, 8 / 3))[self.order]), 1)
        F = couplings - couplings.T - np.diag([0] * self.order + [size])

        # F + I is nilpotent, so exp(Ft) = Σₖ Fᵏ tᵏ/k! · exp(-t) Σⱼ tʲ/j!, over j + k < size.
        terms = [t**k / math.factorial(k) for k in range(size)]
        decay, short = jnp.exp(-t), jnp.minimum(t, 1 / 16)
        lost = -jnp.expm1(-t) - decay * sum(terms[1:])
        if self.order:
            # That difference cancels for a short step, where the rest of the series does not.
            series = sum(short**k * (1 / math.factorial(k)) for k in range(size, size + 8))
            lost = jnp.where(t < 1 / 16, decay * series, lost)
        D = -lost * np.eye(size, dtype=lag.dtype)[..., None]
        for k in range(1, size):
            power = np.linalg.matrix_power(F, k).astype(lag.dtype)[..., None]
            D += power * (decay * terms[k] * sum(terms[: size - k]))
        return [StateSpaceModel(D[None], self.deviation * np.eye(1, size, dtype=lag.dtype))]


class Matern12(HalfInteger):
    """Continuous but rough: variance · exp(-r).

    >>> round(float(kernels.Matern12(lengthscale=2)(0, 2)), 4)
    0.3679
    """

    order: ClassVar[int] = 0


class Matern32(HalfInteger):
    """Once differentiable: variance · (1 + √3 r) exp(-√3 r).

    >>> round(float(kernels.Matern32(lengthscale=2)(0, 2)), 4)
    0.4834
    """

    order: ClassVar[int] = 1


class Matern52(HalfInteger):
    """Twice differentiable: variance · (1 + √5 r + 5r²/3) exp(-√5 r).

    >>> round(float(kernels.Matern52(lengthscale=2)(0, 2)), 4)
    0.524
    """

    order: ClassVar[int] = 2
