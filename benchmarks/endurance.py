"""Whether a long-running process stays flat: fits with rebuilt lambdas, and ever new test sizes."""

import argparse
import resource
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp import kernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fits", type=int, default=2000)
parser.add_argument("--sizes", type=int, default=5000)
options = parser.parse_args()

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 5, 30), rng.uniform(0, 5, options.sizes)
y = np.sin(X) + 0.1 * rng.normal(size=30)


def report(job, began):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    maps = Path("/proc/self/maps").read_text().count("\n")
    print(f"{job}: {time.perf_counter() - began:.0f} s, peak {peak:.0f} MB, {maps} memory maps")


began = time.perf_counter()
for rate in np.linspace(0.1, 0.3, options.fits):
    lengthscale = jaxgp.param(prior=lambda value, rate=rate: -rate * value)
    kernel = kernels.Warp(lambda x, rate=rate: jnp.tanh(rate * x), kernels.RBF(lengthscale))
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernel), X, y)
report(f"{options.fits} fits", began)

began = time.perf_counter()
for size in range(1, options.sizes + 1):
    fit.posterior.predict(Z[:size])
report(f"{options.sizes} sizes", began)
