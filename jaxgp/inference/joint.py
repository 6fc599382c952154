"""The joint density of whitened latent values and the data, for sampling the former exactly."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.arrays import beside
from jaxgp.data import Data, log_exposure
from jaxgp.inference.evidence import pose, prepare, require_success
from jaxgp.kernels.outputs import stacked
from jaxgp.linalg import gaussian
from jaxgp.linalg.primitives import matmul
from jaxgp.model import GP, squeezed
from jaxgp.modules import evolve
from jaxgp.solvers import Dense
from jaxgp.solvers.problem import Covariance


class LogJointDensity(eqx.Module):
    """A function of v, which has the shape of y and gives f = m(X) + L v. It is a pytree."""

    gp: GP
    data: Data
    cholesky: Array

    def _framed(self, white: Array) -> Array:
        data = self.data.cleaned()
        if squeezed(data.y).shape != jnp.shape(white):
            raise ValueError(
                f"v must have y's shape, {squeezed(data.y).shape}, not {jnp.shape(white)}."
            )
        draws = matmul(self.cholesky.T, white.reshape(len(self.cholesky), -1)).reshape(data.y.shape)
        return draws + self.gp.framed(data).mean_at(data.X, data.y.shape[1])

    @jax.jit
    def latent(self, white: Array) -> Array:
        """f at the data's points."""
        return squeezed(self._framed(white) + (0 if self.data.level is None else self.data.level))

    @jax.jit
    def __call__(self, white: Array) -> Float[Array, ""]:
        data = self.data.cleaned()
        f = self._framed(white) + log_exposure(data.exposure)
        noise = pose(self.gp, data)[1].noise.reshape(len(f), -1)
        terms = self.gp.framed(data).likelihood.log_density(data.y, f, noise)
        return jnp.sum(terms, where=data.observed()) + jax.scipy.stats.norm.logpdf(white).sum()


@jax.jit
def _factor(gp: GP, data: Data) -> Array:
    kernel, X = stacked(gp.framed(data).kernel, data.cleaned().X)
    return gaussian.cholesky(Covariance(kernel, X, jnp.zeros_like(X[:, 0]), None))[0]


def log_joint_density(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> LogJointDensity:
    """log N(v; 0, I) + log p(y | f) as a function of v, where f = m(X) + L v and L Lᵀ = K.

    A sampler's draws of v go through the result's `latent`. K is factorised densely here, once,
    whatever the solver. It is differentiable in `gp`, so hyperparameters can be sampled too. It
    takes the arguments of `log_marginal_likelihood`.
    """
    gp = evolve(gp, solver=Dense()) if isinstance(gp, GP) else gp
    data = beside(prepare(gp, X, y, y_var, mask), X, y)
    factor = _factor(gp, data)
    require_success(gp, factor)
    return LogJointDensity(gp, data, factor)
