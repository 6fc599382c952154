"""White noise, and the kernels of dot products."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data.scales import Scales
from jaxgp.kernels.base import Kernel, Stationary, per_column, scalar
from jaxgp.kernels.expansions import multiplied, signed_sums
from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.linalg.primitives import einsum, inner, lengths
from jaxgp.marks import hyperparameter


class White(Stationary):
    """Independent values: `variance` on the diagonal of `gram(X)`, and 0 in `gram(X, Z)`.

    Repeated rows get a value each, as they do from the noise.

    >>> kernels.White(2.0).gram([5, 5]).tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """

    is_white: ClassVar[bool] = True

    variance: Array = hyperparameter("noise")

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return []

    def pair(self, x: Array, z: Array) -> Array:
        return scalar(self.variance, "variance") * jnp.all(x == z)

    def correlation(self, X: Array, Z: Array) -> Array:
        return jnp.zeros((len(X), len(Z)), X.dtype)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return jnp.zeros((len(X), count), X.dtype)

    def features(self, X: Array) -> tuple[Array, Array]:
        return X[:, :0], X[0, :0]

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return []


class DotProduct(Kernel):
    """A function of Σₖ varianceₖ (xₖ - centerₖ)(zₖ - centerₖ)."""

    variance: eqx.AbstractVar[Array]
    center: eqx.AbstractVar[Array]

    def profile(self, product: Array) -> Array:
        """The covariance at that product."""
        return product

    def cross(self, X: Array, Z: Array) -> Array:
        offsets, variances = DotProduct.features(self, X)
        return self.profile(inner(offsets * variances, DotProduct.features(self, Z)[0]))

    def diagonal(self, X: Array) -> Array:
        offsets, variances = DotProduct.features(self, X)
        return self.profile(inner(offsets**2, variances[None])[:, 0])

    def features(self, X: Array) -> tuple[Array, Array]:
        return X - per_column(self.center, X, "center"), per_column(self.variance, X, "variance")

    def _planes(self, key: Array, X: Array, count: int) -> Array:
        """Random features of the product itself."""
        return signed_sums(key, *DotProduct.features(self, X), count)


class Linear(DotProduct):
    """Planes through `center`, with random slopes: Σₖ varianceₖ (xₖ - centerₖ)(zₖ - centerₖ).

    >>> round(float(kernels.Linear(center=1)(3, 4)), 4)
    6.0
    """

    variance: Array = hyperparameter("slope_variance", per_column=True)
    center: Array = hyperparameter("center", per_column=True)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return self._planes(key, X, count)


class Polynomial(DotProduct):
    """(offset + Σₖ varianceₖ (xₖ - centerₖ)(zₖ - centerₖ))^degree.

    >>> round(float(kernels.Polynomial(degree=2, offset=1)(2, 3)), 4)
    49.0
    """

    degree: int = eqx.field(static=True, default=2)
    variance: Array = hyperparameter("slope_variance", per_column=True)
    offset: Array = hyperparameter("variance")
    center: Array = hyperparameter("center", per_column=True)

    def __check_init__(self) -> None:
        if not (self.degree >= 1 and self.degree == int(self.degree)):
            raise ValueError(f"degree must be a positive whole number, but is {self.degree!r}.")

    def profile(self, product: Array) -> Array:
        return (scalar(self.offset, "offset") + product) ** int(self.degree)

    def features(self, X: Array) -> tuple[Array, Array]:
        values, variances = super().features(X)
        factor = jnp.c_[values, jnp.ones_like(X[:, 0])], jnp.append(variances, self.offset)
        return multiplied([factor] * int(self.degree))

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        keys, shape = jax.random.split(key), (int(self.degree), count)
        levels = jnp.sqrt(scalar(self.offset, "offset")) * jax.random.rademacher(
            keys[0], shape, X.dtype
        )
        planes = self._planes(keys[1], X, levels.size).reshape(len(X), *shape)
        return jnp.prod(levels + planes, axis=1)

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        root = scales.variance ** (1 / self.degree)
        return super().starting_values(scales._replace(variance=root / 2))


class Tanimoto(Kernel):
    """variance · x·z / (x·x + z·z - x·z), for molecular fingerprints and other bits or counts.

    For bits it is the share, of those that either has, that both have. Two rows of 0 are alike.

    >>> float(kernels.Tanimoto()([1, 1, 0, 0], [0, 1, 1, 1]))
    0.25
    """

    takes_indicators: ClassVar[bool] = True

    variance: Array = hyperparameter("variance")

    def cross(self, X: Array, Z: Array) -> Array:
        both = einsum(
            "nd,md->nm", X, Z
        )  # Unlike `inner`, it stays a product for rows under `vmap`.
        either = lengths(X, 1)[:, None] + lengths(Z, 1) - both
        share = jnp.where(either == 0, 1, both / jnp.where(either == 0, 1, either))
        return scalar(self.variance, "variance") * share

    def diagonal(self, X: Array) -> Array:
        return jnp.full(len(X), scalar(self.variance, "variance"))
