"""Laplace's approximation, against scikit-learn, SciPy, finite differences and exact sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, problem
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import fixed, solvers
from jaxgp import kernels as k
from jaxgp.inference import laplace
from jaxgp.likelihoods import Bernoulli, Poisson, StudentT
from jaxgp.modules import evolve

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 10, 40)
EXPOSURE, MASK = RNG.uniform(0.5, 20, 40), RNG.random(40) > 0.2
COUNTS = RNG.poisson(EXPOSURE * np.exp(np.sin(T)))
WILD = np.sin(T) + 0.2 * RNG.normal(size=40) + 8 * (np.arange(40) % 13 == 0)

both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))


def counting(solver=None):
    return jaxgp.GP(
        k.Matern32(2.0) + k.White(0.05),
        mean=0.2,
        likelihood=Poisson(EXPOSURE),
        inference=jaxgp.Laplace(),
        solver=solver or solvers.Dense(),
    )


def test_bernoulli_is_scikit_learns(dtype):
    X, y = problem(90)
    gp = jaxgp.GP(
        k.RBF([0.8, 1.6], 9), mean=fixed(0), likelihood=Bernoulli(), inference=jaxgp.Laplace()
    )
    theirs = GaussianProcessClassifier(9 * sk.RBF([0.8, 1.6]), optimizer=None).fit(X, y > 0)
    expected, slopes = theirs.log_marginal_likelihood(theirs.kernel_.theta, eval_gradient=True)
    value, gradient = both(gp, X, y > 0)
    tolerance = 1e-4 if dtype == np.float32 else 1e-8
    assert_close(value, expected, tolerance)
    found = np.r_[9 * gradient.kernel.variance, gradient.kernel.lengthscale * np.array([0.8, 1.6])]
    assert_close(found, slopes, 10 * tolerance)
    posterior = jaxgp.posterior(gp, X, y > 0)
    assert_close(
        posterior.predict(X + 0.1), theirs.latent_mean_and_variance(X + 0.1), 10 * tolerance
    )


@pytest.mark.parametrize("name", ["Poisson", "StudentT"])
def test_the_evidence_is_laplaces_with_two_derivatives(name):
    if name == "Poisson":
        gp, y = counting(), COUNTS
        logs = lambda f: stats.poisson.logpmf(y, EXPOSURE * np.exp(f))  # noqa: E731
    else:
        gp, y = (
            jaxgp.GP(
                k.Matern32(2.0), 0.05, 0.2, likelihood=StudentT(3.0), inference=jaxgp.Laplace()
            ),
            WILD,
        )
        logs = lambda f: stats.t.logpdf(y, 3, f, 0.05**0.5)  # noqa: E731
    L = np.linalg.cholesky(gp.kernel.gram(T))
    best = optimize.minimize(
        lambda v: v @ v / 2 - logs(0.2 + L @ v).sum(), np.zeros(40), jac="3-point", tol=1e-12
    )
    f, h = 0.2 + L @ best.x, 1e-4
    W = np.maximum((2 * logs(f) - logs(f + h) - logs(f - h)) / h**2, 0)
    expected = -best.fun - np.linalg.slogdet(np.eye(40) + L.T * W @ L)[1] / 2
    assert (W == 0).any() == (name == "StudentT")

    free, build = jaxgp.unconstrain(gp)
    flat, unravel = ravel_pytree(free)
    way = np.random.default_rng(1).normal(size=flat.shape)
    value = jax.value_and_grad(lambda u: jaxgp.log_marginal_likelihood(build(unravel(u)), T, y))
    at = jax.jit(lambda step: jax.jvp(value, (flat + step * way,), (way,)))
    (value, gradient), (_, bend) = at(0.0)
    ahead, behind = at(1e-5)[0], at(-1e-5)[0]
    assert_close(value, expected, 1e-6)
    assert_close(
        (gradient @ way, bend), [(a - b) / 2e-5 for a, b in zip(ahead, behind, strict=True)], 1e-4
    )


def answers(gp):
    y = np.where(MASK, COUNTS, np.nan)
    posterior = jaxgp.posterior(gp, T, y, mask=MASK)
    value, gradient = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, T, y, mask=MASK)
    loo = [a[MASK] for a in posterior.loo()]
    return value, gradient.kernel, gradient.mean, posterior.predict(T[:5] + 0.3), loo


@pytest.mark.parametrize(
    "solver", [solvers.StateSpace, lambda: solvers.Inducing(np.r_[T, T[:5] + 0.3])]
)
def test_other_solvers_gain_it(solver):
    compiled = jax.jit(answers)
    assert_close(compiled(counting(solver())), compiled(counting()), 1e-6)


def test_a_search_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(laplace, "MAX_STEPS", 2)
    gp = jaxgp.GP(k.RBF(), 0.01, likelihood=StudentT(), inference=jaxgp.Laplace())
    with pytest.raises(ValueError, match="mode did not converge"):
        jaxgp.posterior(gp, T[:21], WILD[:21])
    traced = jax.jit(jaxgp.posterior)(gp, T[:21], WILD[:21])
    assert not traced.diagnostics["converged"]
    assert np.isnan(traced.mean()).all()


def test_laplace_is_close_to_exact_sampling():
    blackjax = pytest.importorskip("blackjax")
    gp = evolve(counting(), kernel=k.Matern32(2.0))
    density = jaxgp.log_joint_density(gp, T, COUNTS)
    sampler = blackjax.hmc(density, 0.02, jnp.ones(40), 70)

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, density.latent(state.position)

    keys = jax.random.split(jax.random.key(0), 6000)
    draws = np.asarray(jax.lax.scan(step, sampler.init(jnp.zeros(40)), keys)[1])[500:]
    mean, variance = jaxgp.posterior(gp, T, COUNTS).predict()
    assert np.abs((draws.mean(axis=0) - mean) / variance**0.5).max() < 0.2
    np.testing.assert_allclose(draws.std(axis=0), variance**0.5, rtol=0.1)
