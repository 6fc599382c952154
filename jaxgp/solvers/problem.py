"""What a solver is handed."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxgp.kernels.base import Kernel, Mapped, terms
from jaxgp.linalg.matrices import Index, Symmetric
from jaxgp.modules import Module, evolve


class Problem(Module):
    """Zero-mean regression with Gaussian noise: each column of `residual` is N(0, K + diag(noise)).

    Attributes:
        kernel: Gives K.
        X: The inputs, of shape `(n, d)`. Masked rows hold harmless values.
        residual: The outputs less the prior mean, of shape `(n, p)`. Masked rows hold 0.
        noise: The noise variances, of shape `(n,)`.
        mask: Which rows are observed, of shape `(n,)`, or None for all.
        stacked: How many rows each point has. Several are its correlated outputs, in turn.
        is_isotopic: Whether every such point has all of its rows or none, with the same noises.
    """

    kernel: Kernel
    X: Array
    residual: Array
    noise: Array
    mask: Array | None
    stacked: int = eqx.field(static=True, default=1)
    is_isotopic: bool = eqx.field(static=True, default=False)

    @property
    def observed(self) -> Array:
        """The mask, which is all true if there is none."""
        return jnp.ones(self.noise.shape, bool) if self.mask is None else self.mask

    def masked(self, values: Array, fill: float = 0) -> Array:
        """An array whose last axis runs over the rows, with `fill` in the masked ones."""
        return values if self.mask is None else jnp.where(self.mask, values, fill)

    def term(self, index: int | None) -> Kernel:
        """One term of the kernel's sum, or the whole kernel."""
        return self.kernel if index is None else terms(self.kernel)[index]

    def cross(self, X: Array, term: int | None = None) -> Array:
        """The covariances of other points with the rows, as `(m, n)`; 0 with masked ones."""
        values = self.term(term).cross(X, self.X)
        return values if self.mask is None else values * self.mask

    def matrix(self) -> Array:
        """K + diag(noise) in memory, with rows of the identity in place of masked ones."""
        return self.covariance().dense(jnp.zeros((), self.X.dtype))

    def covariance(self, *, unwrap: bool = True, limit: Array | None = None) -> "Covariance":
        """K + diag(noise). With `unwrap`, a network runs once a row here, and not once a tile."""
        kernel, X = self.kernel, self.X
        while unwrap and isinstance(kernel, Mapped):
            X, kernel = kernel.transform(X), kernel.kernel
        return Covariance(kernel, X, self.noise, self.mask, limit)

    def jitters(self, jitter: Array) -> Array:
        """What was added to each row, in proportion to its prior variance, if that was the most."""
        scale = self.covariance().scale()
        return jitter * scale / self.masked(scale).max().clip(jnp.finfo(scale.dtype).tiny)

    def is_noise_free(self, below: float = 0.0) -> Array:
        """Whether some row's noise is no more than this share of its prior variance."""
        noise = self.noise + self.kernel.white(self.X)
        return jnp.any(self.observed & (noise <= below * self.kernel.diagonal(self.X)))


class Covariance(Symmetric):
    """K + diag(noise), computed a block at a time."""

    kernel: Kernel
    X: Array
    noise: Array
    mask: Array | None
    most_rounding: Array | None = None

    def block(self, rows: Index, columns: Index) -> Array:
        return self.kernel.cross(self.X[rows], self.X[columns])

    def diagonal(self) -> Array:
        return self.kernel.diagonal(self.X) + self.noise

    def mean_variance(self) -> Array:
        """The mean of K's diagonal."""
        variances = self.kernel.diagonal(self.X)
        if self.mask is None:
            return jnp.mean(variances)
        return jnp.sum(variances, where=self.mask) / self.mask.sum(dtype=self.X.dtype).clip(1)

    def scale(self) -> Array:
        # Rows may be outputs or derivatives, in units of their own.
        variances = self.kernel.diagonal(self.X)
        return jnp.where(variances > 0, variances, self.mean_variance())

    def floored(self, share: float) -> tuple["Covariance", Array]:
        """The matrix with a noise of at least this share of its scale, and the most that added."""
        lacking = jnp.maximum(share * self.scale() - self.noise - self.kernel.white(self.X), 0)
        lacking = lacking if self.mask is None else jnp.where(self.mask, lacking, 0)
        return evolve(self, noise=self.noise + lacking), lacking.max()

    def observed(self) -> Array | None:
        return self.mask

    def limit(self) -> Array | None:
        return self.most_rounding
