"""How observations arise from the latent function. Pass one as `GP(kernel, likelihood=...)`."""

from jaxgp.likelihoods.base import Likelihood, per_row
from jaxgp.likelihoods.custom import FromFunction, from_function
from jaxgp.likelihoods.standard import Bernoulli, Gaussian, Poisson, StudentT

__all__ = [
    "Bernoulli",
    "FromFunction",
    "Gaussian",
    "Likelihood",
    "Poisson",
    "StudentT",
    "from_function",
    "per_row",
]
