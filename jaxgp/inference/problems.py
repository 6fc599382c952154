"""From a model and its data to the Gaussian regression that a solver is handed."""

import jax.numpy as jnp
from jax import Array

from jaxgp.data import Data
from jaxgp.inference.outputs import Layout, Separate, Stacked
from jaxgp.inference.sites import Inference, Observations, Sites
from jaxgp.inference.variational import Variational
from jaxgp.kernels.outputs import count_outputs
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import count_own_outputs


def count_latents(gp: GP, data: Data) -> int:
    """p, the number of latent functions: one for each column of y, unless the likelihood says."""
    columns, latents = data.y.shape[1], gp.likelihood.latents
    if latents > 1 and columns > 1:
        raise ValueError(f"{gp.likelihood!r} takes one y for each row, but y has {columns}.")
    return max(columns, latents)


def _noise(gp: GP, data: Data) -> Array:
    noise = gp.noise_at(data.X, data.y.shape[1])
    # A traced negative variance cannot be refused, and must not give a plausible answer.
    for part in (noise, *([] if data.y_var is None else [data.y_var])):
        noise = jnp.where(part < 0, jnp.nan, noise)
    return noise if data.y_var is None else noise + data.y_var


def build_problem(gp: GP, data: Data) -> Layout:
    """Subtracts the mean and gathers the noise. Another likelihood's sites later replace both."""
    data, outputs = data.cleaned(), count_latents(gp, data)
    described = count_outputs(gp.kernel, data.X.shape[1])
    own = count_own_outputs(gp.kernel)
    if (expected := described or own) not in (None, outputs):
        raise ValueError(
            f"The kernel describes {expected} outputs, but each row of y has {outputs}. Give y "
            f"the shape (n, {expected}), and mask what was not observed."
        )
    noise, residual = _noise(gp, data), data.y - gp.mean_at(data.X, outputs)
    residual = residual if data.mask is None else jnp.where(data.mask, residual, 0)
    residual = jnp.broadcast_to(residual, (len(residual), outputs))
    fields = gp.solver, gp.full_kernel, data.X, residual, noise, data.mask
    share_rows = gp.is_gaussian and data.observed().shape[1] == 1
    if described:
        is_even = data.y_var is None and not callable(gp.noise_variance)
        return Stacked(*fields, is_isotopic=share_rows and is_even)
    is_shared = share_rows and noise.shape[1] == 1 and not own
    return (Layout if outputs == 1 or is_shared else Separate)(*fields)


def prepared(gp: GP, data: Data) -> GP:
    """The model with what its solver takes from the data, such as inducing points."""
    return evolve(gp, solver=build_problem(gp, data).prepared())


def observations_of(gp: GP, data: Data) -> Observations:
    """The data's likelihood under the model."""
    data = data.cleaned()
    mean = gp.mean_at(data.X, count_latents(gp, data))
    return Observations(gp.likelihood, data, mean, jnp.where(data.observed(), _noise(gp, data), 1))


def inference_of(gp: GP) -> Inference:
    """The model's inference method, or the default."""
    return gp.inference or Variational()


def approximate(gp: GP, data: Data) -> tuple[Layout, Sites | None]:
    """The regression that gives the posterior, and the sites in it unless the noise is Gaussian."""
    regression = build_problem(gp, data)
    if gp.is_gaussian:
        return regression, None
    sites = inference_of(gp).sites(regression, observations_of(gp, data))
    return regression.given(sites.residual, sites.noise), sites
