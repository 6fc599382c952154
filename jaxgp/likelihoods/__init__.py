"""How observations arise from the latent function. Pass one as `GP(kernel, likelihood=...)`."""

from jaxgp.likelihoods.base import Likelihood, per_row
from jaxgp.likelihoods.continuous import Censored, Gamma, Gaussian, StudentT
from jaxgp.likelihoods.counts import Binomial, NegativeBinomial, Poisson
from jaxgp.likelihoods.custom import FromFunction, from_function
from jaxgp.likelihoods.labels import Bernoulli, Categorical

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Censored",
    "FromFunction",
    "Gamma",
    "Gaussian",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "from_function",
    "per_row",
]
