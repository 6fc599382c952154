"""The joint density of whitened latent values and the data, for sampling the former exactly."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import Data
from jaxgp.inference.evidence import require_success
from jaxgp.inference.problems import build_problem, observations_of
from jaxgp.kernels.outputs import stacked
from jaxgp.linalg.cholesky import cholesky
from jaxgp.linalg.primitives import einsum
from jaxgp.model import GP, admit, squeezed
from jaxgp.modules import Module, evolve
from jaxgp.parameters import count_own_outputs
from jaxgp.precision import Program, program
from jaxgp.solvers import Dense
from jaxgp.solvers.problem import Problem


class LogJointDensity(Module):
    """A function of v, which has the shape of f and gives f = m(X) + L v. It is a pytree."""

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
    mean = observations_of(joint.gp, data).mean
    shape = squeezed(build_problem(joint.gp, data).residual).shape
    if shape != jnp.shape(white):
        raise ValueError(f"v must have f's shape, {shape}, not {jnp.shape(white)}.")
    columns = white.reshape(U.shape[1], len(U), -1)
    return einsum("kij,ikc->jkc", U, columns).reshape(len(mean), -1) + mean


@Program
def _density(joint: LogJointDensity, white: Array) -> Array:
    observations = observations_of(joint.gp, joint.data)
    f = _latent(joint.data.X.dtype, joint, white) - observations.mean
    return observations.log_densities(f).sum() + jax.scipy.stats.norm.logpdf(white).sum()


@program(advise=lambda *_: "It is dense whatever the solver, so use fewer rows.")
def _factorised(gp: GP, data: Data) -> LogJointDensity:
    def factor(output: Array) -> Array:
        kernel, X = stacked(gp.full_kernel.for_output(output), data.cleaned().X)
        prior = Problem(kernel, X, X[:, :0], jnp.zeros_like(X[:, 0]), None)
        return cholesky(prior.covariance(unwrap=False))[0]

    return LogJointDensity(
        gp, data, jax.lax.map(factor, jnp.arange(count_own_outputs(gp.kernel) or 1))
    )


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

    >>> gp = jaxgp.GP(kernels.RBF(), likelihood=jaxgp.likelihoods.Bernoulli())
    >>> round(float(jaxgp.log_joint_density(gp, [0.0], [1])(np.zeros(1))), 3)
    -1.612
    """
    gp, data = admit(gp, X, y, y_var, mask)
    gp = evolve(gp, solver=Dense())
    joint = _factorised(data.X.dtype, gp, data)
    require_success(gp, joint.cholesky)
    return joint
