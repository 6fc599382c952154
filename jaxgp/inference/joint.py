"""The joint density of whitened latent values and the data, for sampling the former exactly."""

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
from jaxgp.modules import Module, evolve
from jaxgp.precision import Program
from jaxgp.solvers import Dense
from jaxgp.solvers.problem import Covariance


class LogJointDensity(Module):
    """A function of v, which has the shape of y and gives f = m(X) + L v. It is a pytree."""

    gp: GP
    data: Data
    cholesky: Array

    def latent(self, white: Array) -> Array:
        """f at the data's points."""
        return squeezed(_latent(self.gp.compute_dtype, self, white, given=(white,)))

    def __call__(self, white: Array) -> Float[Array, ""]:
        return _density(self.gp.compute_dtype, self, white, given=(white,))


@Program
def _latent(joint: LogJointDensity, white: Array) -> Array:
    data, U = joint.data.cleaned(), joint.cholesky
    if squeezed(data.y).shape != jnp.shape(white):
        raise ValueError(
            f"v must have y's shape, {squeezed(data.y).shape}, not {jnp.shape(white)}."
        )
    draws = matmul(U.T, white.reshape(len(U), -1)).reshape(data.y.shape)
    return draws + joint.gp.mean_at(data.X, data.y.shape[1])


@Program
def _density(joint: LogJointDensity, white: Array) -> Array:
    gp, data = joint.gp, joint.data.cleaned()
    f = _latent(data.X.dtype, joint, white) + log_exposure(data.exposure)
    noise = pose(gp, data)[1].noise.reshape(len(f), -1)
    terms = gp.likelihood.log_density(data.y, f, noise)
    return jnp.sum(terms, where=data.observed()) + jax.scipy.stats.norm.logpdf(white).sum()


@Program
def _factorised(gp: GP, data: Data) -> LogJointDensity:
    kernel, X = stacked(gp.kernel, data.cleaned().X)
    U, _ = gaussian.cholesky(Covariance(kernel, X, jnp.zeros_like(X[:, 0]), None))
    return LogJointDensity(gp, data, U)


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
    joint = _factorised(data.X.dtype, gp, data)
    require_success(gp, joint.cholesky)
    return joint
