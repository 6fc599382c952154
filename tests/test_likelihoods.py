"""Laplace's approximation, against scikit-learn, SciPy, finite differences and exact sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, problem
from jax.flatten_util import ravel_pytree
from scipy import integrate, optimize, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import fixed, likelihoods, solvers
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
        solver=solver or solvers.Dense(),
    )


def test_bernoulli_is_scikit_learns(dtype):
    X, y = problem(90)
    gp = jaxgp.GP(k.RBF([0.8, 1.6], 9), mean=fixed(0), likelihood=Bernoulli())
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
        gp, y = jaxgp.GP(k.Matern32(2.0), 0.05, 0.2, likelihood=StudentT(3.0)), WILD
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


def test_updates_and_leaving_out():
    first = evolve(counting(), likelihood=Poisson(EXPOSURE[:39]))
    before, after = (
        jaxgp.posterior(first, T[:39], COUNTS[:39]),
        jaxgp.posterior(counting(), T, COUNTS),
    )
    updated = before.update(T[39], COUNTS[39], exposure=EXPOSURE[39])
    assert_close(updated.log_marginal_likelihood, after.log_marginal_likelihood, 1e-9)
    with pytest.raises(ValueError, match="pass exposure="):
        before.update(T[39], COUNTS[39])
    # Taking a pseudo-observation out does not move the others, so this is only close.
    expected = before.predict_observation(T[39:], exposure=EXPOSURE[39])
    assert_close([a[39:] for a in after.loo()], expected, 0.05)


def test_each_output_has_its_own_mode():
    labels, gp = np.c_[T > 5, WILD > 0], jaxgp.GP(k.RBF(), likelihood=Bernoulli())
    apart = [jaxgp.log_marginal_likelihood(gp, T, column) for column in labels.T]
    assert_close(jaxgp.log_marginal_likelihood(gp, T, labels), sum(apart), 1e-8)
    joined = evolve(gp, kernel=k.Coregion(2, 0) * gp.kernel)
    assert_close(jaxgp.log_marginal_likelihood(joined, T, labels), sum(apart), 1e-8)


def poisson(y, f):
    return y * f - jnp.exp(f) - jax.scipy.special.gammaln(y + 1)


@pytest.mark.parametrize(
    ("likelihood", "logs", "ys"),
    [
        (Bernoulli, lambda y, f: special.log_expit((2 * y - 1) * f), [0, 1]),
        (Poisson, lambda y, f: stats.poisson.logpmf(y, np.exp(np.minimum(f, 99))), [0, 3, 4000]),
        (StudentT, lambda y, f: stats.t.logpdf(y, 4, f, 0.03), [0.1, 40]),
        (
            lambda: likelihoods.from_function(poisson),
            lambda y, f: stats.poisson.logpmf(y, np.exp(np.minimum(f, 99))),
            [0, 3, 4000],
        ),
    ],
    ids=["Bernoulli", "Poisson", "StudentT", "user's"],
)
def test_predictive_densities_at_any_width(likelihood, logs, ys):
    cases = np.array([(y, m, s) for y in ys for m in (-2, 7) for s in (0.03, 1, 30)], float)

    def exact(y, mean, deviation):
        f = np.unique([np.linspace(-300, 300, 300_001), np.linspace(-3, 12, 300_001)])
        terms = logs(y, f) + stats.norm.logpdf(f, mean, deviation)
        return terms.max() + np.log(integrate.trapezoid(np.exp(terms - terms.max()), f))

    y, mean, deviation = cases.T
    found = jax.jit(lambda *args: likelihood().log_predictive(*args))(
        y, mean, deviation**2, 0.03**2 + 0 * y
    )
    np.testing.assert_allclose(found, [exact(*case) for case in cases], rtol=1e-5, atol=1e-5)


def test_observations_have_the_moments_of_their_density():
    posterior, counts = jaxgp.posterior(counting(), T, COUNTS), np.arange(400)
    mass = np.exp(posterior.log_predictive_density(3 + 0 * counts, counts, exposure=7))
    mean = mass @ counts
    expected = mean[None], (mass @ (counts - mean) ** 2)[None]
    assert_close(posterior.predict_observation([3], exposure=7), expected, 1e-8)
    assert_close(mass.sum(), 1.0, 1e-8)
    gaussian = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1), T, WILD)
    mean, variance = gaussian.predict(T, include_noise=True)
    assert_close(gaussian.predict_observation(T), (mean, variance), 1e-12)
    assert_close(
        gaussian.log_predictive_density(T, WILD),
        stats.norm.logpdf(WILD, mean, variance**0.5),
        1e-12,
    )


def test_a_users_density_and_huge_counts(dtype):
    counts = np.round(1e5 * np.exp(np.sin(T)))
    gp = jaxgp.GP(k.Matern32(2.0), likelihood=Poisson())
    assert_close(jaxgp.posterior(gp, T, counts).mean(), np.log(counts), 1e-3)
    own = evolve(gp, likelihood=likelihoods.from_function(poisson))
    values = [jaxgp.log_marginal_likelihood(each, T, COUNTS) for each in (own, gp)]
    assert_close(*values, 1e-4 if dtype == np.float32 else 1e-9)


def test_student_t_stays_near_the_clean_fit_in_raw_units(dtype):
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(0, 10, 120), np.linspace(0.2, 9.8, 50)
    clean = 3e4 + 1e3 * (np.sin(x) + 0.1 * rng.normal(size=120))
    dirty = clean + (np.arange(120) < 6) * rng.choice([-1e3, 1e3], 120) * rng.uniform(3, 50, 120)
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF(), likelihood=StudentT()), x, dirty)
    expected = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), x, clean).posterior.mean(grid)
    assert fit.converged
    assert np.abs(fit.posterior.mean(grid) - expected).max() < 60  # The noise's deviation is 100.


def test_a_search_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(laplace, "MAX_STEPS", 2)
    gp = jaxgp.GP(k.RBF(), 0.01, likelihood=StudentT())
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


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Bernoulli, [0, 1, -1], "y is -1 in row 2.*labels 0 and 1"),
        (Poisson, [0, -1, 2], "y is -1 in row 1"),
        (Poisson, [0.5, 1, 2], "y is 0.5 in row 0.*whole"),
        (lambda: Poisson([1, 0, 1]), [0, 1, 2], "exposure is 0 in row 1"),
        (lambda: Poisson([1, 2]), [0, 1, 2], "exposure has shape"),
        (lambda: Bernoulli, [0, 1, 1], r"likelihoods.Bernoulli\(\)"),
    ],
)
def test_refusals(likelihood, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgp.posterior(jaxgp.GP(k.RBF(), likelihood=likelihood()), [0, 1, 2], y)


def test_labels_have_no_noise():
    with pytest.raises(ValueError, match="no noise_variance"):
        jaxgp.GP(k.RBF(), 0.1, likelihood=Bernoulli())
    with pytest.raises(ValueError, match="no y_var"):
        jaxgp.posterior(jaxgp.GP(k.RBF(), likelihood=Bernoulli()), [0], [1], y_var=0.1)


def test_a_knot_with_few_rows_does_not_collapse(rng):
    gp = jaxgp.GP(k.RBF(), jaxgp.noise.Interpolated())
    for _ in range(12):
        x = rng.uniform(0, 6, 30)
        fit = jaxgp.optimize_hyperparams(gp, x, np.sin(x) + 0.2 * rng.normal(size=30))
        assert fit.gp.noise_variance.variance.min() > 0.2**2 / 100
