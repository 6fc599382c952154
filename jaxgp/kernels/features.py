"""Kernels with finitely many basis functions, for `solvers.WeightSpace`."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.scales import Scales
from jaxgp.functions import Function
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.expansions import signed_sums
from jaxgp.linalg.primitives import inner, matmul
from jaxgp.linalg.rows import moments
from jaxgp.linalg.streaming import map_rows
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Point, prefixed
from jaxgp.precision import as_dtype, cast_floats


class Finite(Kernel):
    """A kernel that is defined by its `features`."""

    @abc.abstractmethod
    def features(self, X: Array) -> tuple[Array, Array]:
        """The basis functions, and the variances of their weights."""

    def cross(self, X: Array, Z: Array) -> Array:
        values, variances = self.features(X)
        return inner(values * variances, self.features(Z)[0])

    def diagonal(self, X: Array) -> Array:
        def of_rows(rows: Array) -> Array:
            values, variances = self.features(rows)
            return matmul(values**2, variances)

        return map_rows(of_rows, X, 256)

    def white(self, X: Array) -> Array:
        return jnp.zeros(len(X), X.dtype)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return signed_sums(key, *self.features(X), count)


class Features(Finite):
    """variance · φ(x) · φ(z): a sum of basis functions whose weights are N(0, variance).

    Args:
        f: φ, a function or an Equinox module from one point, of shape `(d,)`, to a vector.
        variance: One for all the weights, or one for each.
        **parameters: Tunable values that `f` takes by keyword.

    >>> kernels.Features(lambda x: x ** jnp.arange(3), variance=2.0)(1.0, 2.0).item()
    14.0
    """

    function: Function
    variance: Array = hyperparameter("variance")

    def __init__(self, f: Callable[..., Any], variance: Any = None, **parameters: Any):
        self.function, self.variance = Function(f, parameters), variance

    def features(self, X: Array) -> tuple[Array, Array]:
        values = jax.vmap(self.function)(X).reshape(len(X), -1)
        if self.variance.ndim > 1 or self.variance.size not in (1, values.shape[1]):
            raise ValueError(
                f"variance has shape {self.variance.shape}, but there are {values.shape[1]} "
                "features. Give one value, or one for each."
            )
        return values, jnp.broadcast_to(self.variance, values.shape[1:])

    def traced(self, point: Point) -> Self:
        return evolve(self, function=self.function.traced(point))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        """Each feature explains an equal share, if each has a variance of its own."""
        sizes = jnp.hypot(*moments(self.features(scales.X)[0], scales.observed[:, None])) ** 2
        total = sizes * len(sizes) if self.variance.size > 1 else sizes.sum()
        return {"variance": scales.variance / jnp.where(total > 0, total, 1)}


class RandomFeatures(Finite):
    """A kernel approximated by `count` random Fourier features, to about 1 / √count.

    Attributes:
        kernel: What to approximate. Its hyperparameters stay tunable.
        count: How many features.
        seed: Fixes their frequencies and phases.
        dtype: What they are drawn and evaluated in, since a seed gives other numbers in float32
            than in float64. None is the model's.

    >>> round(float(kernels.RandomFeatures(kernels.RBF(), 4096)(0, 1)), 1)  # exp(-½)
    0.6
    """

    kernel: Kernel
    count: int = eqx.field(static=True, default=1024)
    seed: int = eqx.field(static=True, default=0)
    dtype: Any = eqx.field(static=True, default=None, kw_only=True, converter=as_dtype)

    def __check_init__(self) -> None:
        are_whole = all(isinstance(n, int | np.integer) for n in (self.count, self.seed))
        if not (isinstance(self.kernel, Kernel) and are_whole and self.count > 0):
            raise TypeError("RandomFeatures takes a kernel, a positive count, and a whole seed.")

    def features(self, X: Array) -> tuple[Array, Array]:
        kernel, points = cast_floats((self.kernel, X), self.dtype or X.dtype)
        values = kernel.random_features(jax.random.key(self.seed), points, self.count)
        return values.astype(X.dtype), jnp.full(self.count, 1 / self.count, X.dtype)

    def traced(self, point: Point) -> Self:
        return evolve(self, kernel=self.kernel.traced(point))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return prefixed("kernel", self.kernel.starting_values(scales))
