"""A differentiable Gaussian-process engine on JAX."""

import importlib
import types

from jaxgp import kernels, likelihoods, means, noise, solvers, svgp
from jaxgp.caching import use_disk_cache
from jaxgp.data.schema import encoded
from jaxgp.inference.evidence import log_marginal_likelihood
from jaxgp.inference.joint import log_joint_density
from jaxgp.inference.laplace import Laplace
from jaxgp.inference.objectives import (
    log_posterior_density,
    loo_log_density,
    restricted_log_likelihood,
)
from jaxgp.inference.posterior import Posterior, Prediction, posterior
from jaxgp.inference.variational import Variational
from jaxgp.marks import fixed, hyperparameter, param
from jaxgp.model import GP
from jaxgp.transforms import log_prior, unconstrain
from jaxgp.tuning.fit import Fit
from jaxgp.tuning.optimize import optimize_hyperparams
from jaxgp.tuning.starts import initialize

# isort: split
# The edges import the names above.
from jaxgp import acquisition, extend
from jaxgp.storage import load, save

__version__ = "0.1.0"

__all__ = [
    "GP",
    "Fit",
    "Laplace",
    "Posterior",
    "Prediction",
    "Variational",
    "acquisition",
    "encoded",
    "extend",
    "fixed",
    "hyperparameter",
    "initialize",
    "kernels",
    "likelihoods",
    "load",
    "log_joint_density",
    "log_marginal_likelihood",
    "log_posterior_density",
    "log_prior",
    "loo_log_density",
    "means",
    "noise",
    "optimize_hyperparams",
    "param",
    "posterior",
    "restricted_log_likelihood",
    "save",
    "solvers",
    "svgp",
    "unconstrain",
    "use_disk_cache",
]


def __getattr__(name: str) -> types.ModuleType:
    # These are imported on first use, since two of them need optional packages.
    if name in ("plot", "sklearn", "testing"):
        return importlib.import_module(f"jaxgp.{name}")
    raise AttributeError(f"module 'jaxgp' has no attribute {name!r}")
