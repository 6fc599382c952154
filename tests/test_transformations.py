"""Public operations under nested transformations, beside finite differences of bare calls.

Every combination is a case. A seeded sample runs, or all with `make test-transformations`.
"""

import functools
import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import jaxgp
from jaxgp import acquisition, likelihoods, solvers
from jaxgp import kernels as k

KEY = jax.random.key(0)
X, Z = np.random.default_rng(0).uniform(0, 5, 12), np.array([0.7, 2.1, 5.3])
WAVE = np.sin(2 * X) + 0.3 * np.cos(17 * X)

SOLVERS = {
    "Dense": lambda length: (k.Matern52(length), solvers.Dense()),
    "StateSpace": lambda length: (k.Matern52(length), solvers.StateSpace()),
    "WeightSpace": lambda length: (k.RandomFeatures(k.RBF(length), 8), solvers.WeightSpace()),
    "Inducing": lambda length: (k.Matern52(length), solvers.Inducing(np.linspace(0, 5, 6))),
    "Vecchia": lambda length: (k.Matern52(length), solvers.Vecchia(15)),
    "Iterative": lambda length: (
        k.Matern52(length),
        solvers.Iterative(tolerance=1e-11, variance_tolerance=1e-20),
    ),
}
LIKELIHOODS = {
    "Gaussian": (lambda: {"noise_variance": 0.1}, WAVE),
    "Bernoulli": (lambda: {"likelihood": likelihoods.Bernoulli()}, WAVE > 0),
    "Poisson": (lambda: {"likelihood": likelihoods.Poisson(2.0)}, np.round(2 * np.exp(WAVE))),
    "StudentT": (lambda: {"likelihood": likelihoods.StudentT(), "noise_variance": 0.5}, WAVE),
    "Categorical": (
        lambda: {"likelihood": likelihoods.Categorical(3)},
        np.round(WAVE.clip(-1, 1)) + 1,
    ),
    "Laplace": (
        lambda: {"likelihood": likelihoods.Bernoulli(), "inference": jaxgp.Laplace()},
        WAVE > 0,
    ),
}


def of_posterior(method):
    return lambda gp, y, Z: method(jaxgp.posterior(gp, X, y), y[:3], Z)


OPERATIONS = {
    "gram": lambda gp, y, Z: gp.kernel.gram(np.c_[X, X**2], np.c_[X, X][:3] + Z[:, None]),
    "prior draws": lambda gp, y, Z: gp.sample(KEY, Z),
    "evidence": lambda gp, y, Z: jaxgp.log_marginal_likelihood(gp, X, y),
    "loo density": lambda gp, y, Z: jaxgp.loo_log_density(gp, X, y),
    "joint density": lambda gp, y, Z: jaxgp.log_joint_density(gp, X, y)(WAVE),
    "mean": of_posterior(lambda p, y, Z: p.mean(Z)),
    "predict": of_posterior(lambda p, y, Z: p.predict(Z)),
    "covariance": of_posterior(lambda p, y, Z: p.predict(Z, full_cov=True)),
    "observation": of_posterior(lambda p, y, Z: p.predict_observation(Z)),
    "density": of_posterior(lambda p, y, Z: p.log_predictive_density(Z, y)),
    "gradient": of_posterior(lambda p, y, Z: p.gradient(Z).mean),
    "components": of_posterior(lambda p, y, Z: p.components(Z)),
    "loo": of_posterior(lambda p, y, Z: p.loo()),
    "draws": of_posterior(lambda p, y, Z: p.sample(KEY, Z)),
    "paths": of_posterior(lambda p, y, Z: p.sample_paths(KEY)(Z)),
    "update": of_posterior(lambda p, y, Z: p.update(Z, y).mean(Z + 0.1)),
    "score": of_posterior(lambda p, y, Z: acquisition.log_expected_improvement(p)(Z)),
}


def function(operation, solver, likelihood):
    """An operation's total, from a lengthscale, a mean and a shift of the test points."""
    options, y = LIKELIHOODS[likelihood]

    def total(u):
        kernel, method = SOLVERS[solver](u[0])
        gp = jaxgp.GP(kernel, mean=u[1], solver=method, **options())
        results = OPERATIONS[operation](gp, y, Z + u[2])
        return sum(leaf.sum() for leaf in jax.tree.leaves(results))

    return total


POINTS, WAY = np.array([[1.0, 0.25, 0.0], [0.75, -0.125, 0.25]]), np.array([0.5, -1.0, 0.25])


@functools.cache
def differences(*case):
    """The gradient at each point and the Hessian at the first, by fourth-order stencils."""

    def along(f, u, way, h=2e-3):
        return (8 * (f(u + h * way) - f(u - h * way)) - f(u + 2 * h * way) + f(u - 2 * h * way)) / (
            12 * h
        )

    def gradient(u, h=2e-3):
        return np.array([along(lambda u: float(f(u)), u, way, h) for way in np.eye(3)])

    with jax.enable_x64(True):
        f = function(*case)
        return np.array([gradient(u, 5e-4) for u in POINTS]), along(gradient, POINTS[0], WAY)


def scanned(f, points):
    return jax.lax.scan(lambda total, u: (total + f(u), None), jnp.zeros(()), points)[0]


# Each gives what it finds, and what the gradients and the Hessian times WAY say that should be.
TRANSFORMATIONS = {
    "grad of vmap": lambda f, U, g, h: (jax.grad(lambda U: jax.vmap(f)(U).sum())(U), g),
    "vmap of grad": lambda f, U, g, h: (jax.jit(jax.vmap(jax.grad(f)))(U), g),
    "jvp": lambda f, U, g, h: (jax.jit(jax.jacfwd(f))(U[0]), g[0]),
    "hessian": lambda f, U, g, h: (jax.jit(jax.hessian(f))(U[0]) @ WAY, h),
    "scan": lambda f, U, g, h: (jax.jit(jax.grad(functools.partial(scanned, f)))(U), g),
    "remat": lambda f, U, g, h: (jax.jit(jax.grad(jax.checkpoint(f)))(U[0]), g[0]),
}
AXES = OPERATIONS, SOLVERS, LIKELIHOODS, TRANSFORMATIONS, ["x64 on", "x64 off"]


def cases():
    """All of them; or as many as given, by default the fewest in which every name appears."""
    count = os.environ.get("TRANSFORMATION_CASES", str(len(OPERATIONS)))
    if count == "all":
        return list(itertools.product(*AXES))
    rng = random.Random(int(count))

    def shuffled(axis):
        while True:
            yield from rng.sample(list(axis), len(axis))

    return list(itertools.islice(zip(*map(shuffled, AXES), strict=False), int(count)))


@pytest.mark.parametrize(("operation", "solver", "likelihood", "transformation", "mode"), cases())
def test_derivatives_match_finite_differences(operation, solver, likelihood, transformation, mode):
    case = operation, solver, likelihood
    run = TRANSFORMATIONS[transformation]
    found, expected = run(function(*case), jnp.asarray(POINTS), *differences(*case))
    assert_close(
        found, expected, 1e-4 if mode == "x64 off" or transformation == "hessian" else 1e-5
    )
