"""Densities besides the evidence: restricted, leave-one-out, and of the hyperparameters."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import Data
from jaxgp.inference import trend
from jaxgp.inference.evidence import evidence, require_success
from jaxgp.inference.problems import approximate, build_problem, observations_of
from jaxgp.inference.sites import cavities
from jaxgp.likelihoods import Gaussian
from jaxgp.model import GP, admit, smaller
from jaxgp.modules import Module
from jaxgp.parameters import slots
from jaxgp.precision import on_device, program
from jaxgp.solvers import protocols
from jaxgp.tracing import Traced
from jaxgp.transforms import Builder, traced_priors, withheld_log_prior


@program(advise=smaller)
def _loo_log_density(gp: GP, data: Data) -> Array:
    (regression, sites), observed = approximate(gp, data), data.observed()
    if sites is None:
        mean, variance = regression.by_row(regression.solve(protocols.leave_one_out))
    else:
        mean, variance = cavities(regression, regression.condition())
    mean, variance = jnp.where(observed, mean, 0), jnp.where(observed, variance, 1)
    if sites is None:
        return jnp.sum(Gaussian().log_density(regression.residual, mean, variance), where=observed)
    observations = observations_of(gp, data)
    terms = observations.apply("log_predictive", mean, variance, observations.noise)
    return jnp.sum(terms, where=observed) * jnp.where(sites.diagnostics["converged"], 1, jnp.nan)


def loo_log_density(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """Σᵢ log p(yᵢ | all other y), in closed form. It can be `optimize_hyperparams`'s `objective`.

    It takes the arguments of `log_marginal_likelihood`.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> round(float(jaxgp.loo_log_density(gp, [0.0, 99.0], [0.0, 0.0])), 3)  # Twice log N(0; 0, 2)
    -2.531
    """
    model, data = admit(gp, X, y, y_var, mask)
    value = _loo_log_density(data.X.dtype, model, data, given=(X, y))
    require_success(gp, value)
    return value


@program(advise=smaller)
def _restricted(gp: GP, data: Data) -> Array:
    regression = build_problem(gp, data)
    return regression.evidence() + (
        trend.integrated_out(gp, regression) if trend.has_trend(gp) else 0
    )


def restricted_log_likelihood(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The evidence, integrated over the free coefficients of a constant or linear mean (REML).

    For q coefficients with basis functions H, it is the evidence at their best values, plus
    ½ q log 2π - ½ log |HᵀA⁻¹H|. As `optimize_hyperparams`'s `objective`, it takes away the downward
    bias of the variances. It needs Gaussian noise, and takes the arguments of
    `log_marginal_likelihood`.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> round(float(jaxgp.restricted_log_likelihood(gp, [0.0, 99.0], [7.0, 7.0])), 3)
    -1.612
    """
    model, data = admit(gp, X, y, y_var, mask)
    if not gp.is_gaussian:
        raise ValueError(
            f"restricted_log_likelihood needs Gaussian noise, and not {gp.likelihood!r}."
        )
    value = _restricted(data.X.dtype, trend.marked(model), data, given=(X, y))
    require_success(gp, value)
    return value


@program(advise=lambda density, _: smaller(density.build.template))
def _log_posterior_density(density: "LogPosteriorDensity", free: dict[str, Array]) -> Array:
    gp = density.build.natural(free)
    prior = withheld_log_prior(gp, density.priors) + density.build.log_jacobian(free)
    return evidence(gp, density.data) + prior


class LogPosteriorDensity(Module):
    """A function of `unconstrain`'s free values, and a pytree."""

    build: Builder
    data: Data
    priors: dict[str, Traced]

    def __call__(self, free: dict[str, Array]) -> Float[Array, ""]:
        dtype, given = self.build.template.compute_dtype, tuple(jax.tree.leaves(free))
        return _log_posterior_density(dtype, self, free, given=given)


def log_posterior_density(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> LogPosteriorDensity:
    """The unnormalised log posterior of `unconstrain(gp)`'s free values, for a sampler.

    It is the evidence, plus the log priors, plus the log Jacobian of the way back to natural
    values. A signed value without a prior has a flat one. It takes the arguments of
    `log_marginal_likelihood`.

    >>> one, prior = jaxgp.fixed(1.0), lambda mean: -(mean**2) / 2
    >>> gp = jaxgp.GP(kernels.RBF(one, one), one, mean=jaxgp.param(0.0, prior=prior))
    >>> density = jaxgp.log_posterior_density(gp, [0.0], [0.0])
    >>> round(float(density(jaxgp.unconstrain(gp)[0])), 4)
    -1.2655
    """
    model, data = admit(gp, X, y, y_var, mask)
    for name, _, mark, _ in slots(gp):
        is_bounded = mark.bounds is not None and np.isfinite(mark.bounds[1]).all()
        if mark.positive and not (mark.fixed or mark.prior or is_bounded):
            raise ValueError(
                f"{name} has no prior, so its posterior may be improper. Give it "
                "param(value, prior=...) or an upper bound, or make it fixed(value)."
            )
    priors = traced_priors(gp, data.X.dtype)
    return on_device(LogPosteriorDensity(Builder(model), data, priors), data.X.dtype)
