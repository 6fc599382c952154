"""Variational inference, against a direct optimum and exact sampling, and in default fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax.flatten_util import ravel_pytree
from scipy import optimize, special
from sklearn import datasets, metrics, model_selection

import jaxgp
from jaxgp import GP, likelihoods, solvers
from jaxgp import kernels as k
from jaxgp.inference import look_ahead, natural_gradient
from jaxgp.likelihoods import Bernoulli, Categorical, Poisson, StudentT
from jaxgp.modules import evolve
from jaxgp.sklearn import GPClassifier

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 10, 24)
COUNTS, MASK = RNG.poisson(3 * np.exp(np.sin(T))), RNG.random(24) > 0.2
WILD = np.sin(T) + 0.2 * RNG.normal(size=24) + 2 * (np.arange(24) % 9 == 0)
CLASSES = np.digitize(np.sin(T) + 0.3 * RNG.normal(size=24), [-0.4, 0.4])
KERNEL = k.Matern32(2.0, 4.0)


@pytest.mark.parametrize(
    ("likelihood", "y"), [(Bernoulli, WILD > 0), (Poisson, COUNTS)], ids=["labels", "counts"]
)
def test_it_finds_the_best_of_all_gaussians(likelihood, y):
    L, lower = np.linalg.cholesky(KERNEL.gram(T)), np.tril_indices(24)
    z, weights = np.polynomial.hermite_e.hermegauss(120)

    def moments(p):
        root = jnp.zeros((24, 24)).at[lower].set(p[24:])
        return 0.2 + L @ p[:24], jnp.sum((L @ root) ** 2, axis=1), root

    def loss(p):
        mean, variance, root = moments(p)
        f = mean + jnp.sqrt(variance) * z[:, None]
        logs = y * f - (
            jax.nn.softplus(f) if y.dtype == bool else jnp.exp(f) + special.gammaln(y + 1)
        )
        divergence = (p @ p - 24 - jnp.log(jnp.diag(root) ** 2).sum()) / 2
        return divergence - weights @ logs.sum(axis=1) / weights.sum()

    start, options = np.r_[np.zeros(24), 0.1 * np.eye(24)[lower]], {"ftol": 0, "gtol": 1e-9}
    both = jax.jit(jax.value_and_grad(loss))
    best = optimize.minimize(both, start, jac=True, method="L-BFGS-B", options=options)
    posterior = jaxgp.posterior(GP(KERNEL, mean=0.2, likelihood=likelihood()), T, y)
    assert_close(posterior.log_marginal_likelihood, -best.fun, 1e-7)
    assert_close(posterior.predict(), moments(best.x)[:2], 1e-5)


@pytest.mark.parametrize(
    ("options", "y"),
    [
        (lambda: {"likelihood": likelihoods.NegativeBinomial(1.0, 0.2)}, COUNTS),
        (lambda: {"likelihood": StudentT(3.0), "noise_variance": 0.05}, WILD),
        (lambda: {"likelihood": Categorical(3)}, CLASSES),
    ],
    ids=["NegativeBinomial", "StudentT", "Categorical"],
)
def test_derivatives_follow_the_sites(options, y):
    free, build = jaxgp.unconstrain(GP(KERNEL, mean=0.2, **options()))
    flat, unravel = ravel_pytree(free)
    way = np.random.default_rng(1).normal(size=flat.shape)

    def results(step):
        posterior = jaxgp.posterior(build(unravel(flat + step * way)), T, y, mask=MASK)
        return posterior.log_marginal_likelihood, posterior.predict(T[:3] + 0.3)

    at = jax.jit(lambda step: jax.jvp(results, (step,), (1.0,)))
    expected = jax.tree.map(lambda a, b: (a - b) / 2e-3, at(1e-3)[0], at(-1e-3)[0])
    assert_close(at(0.0)[1], expected, 1e-4)


@jax.jit
def answers(gp):
    y = np.where(MASK, COUNTS, np.nan)
    posterior = jaxgp.posterior(gp, T, y, mask=MASK)
    value, gradient = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, T, y, mask=MASK)
    loo = [a[MASK] for a in posterior.loo()]
    return value, gradient.kernel, gradient.mean, posterior.predict(T[:5] + 0.3), loo


@pytest.mark.parametrize("name", ["StateSpace", "Inducing", "WeightSpace"])
def test_other_solvers_agree_with_dense(name):
    kernel = k.Polynomial(2, 0.01) if name == "WeightSpace" else k.Matern32(2.0)
    gp = GP(kernel + k.White(0.05), mean=0.2, likelihood=Poisson())
    solver = getattr(solvers, name)(*[np.r_[T, T[:5] + 0.3]] * (name == "Inducing"))
    assert_close(answers(evolve(gp, solver=solver)), answers(gp), 1e-5)


@pytest.mark.parametrize("name", ["zeros", "outliers", "classes", "correlated"])
def test_looking_ahead_ends_as_the_plain_search_does_in_fewer_regressions(name, dtype, monkeypatch):
    t, rng = np.linspace(0, 10, 70), np.random.default_rng(1)
    wave, kernel = np.sin(t) + 0.3 * rng.normal(size=70), k.Matern32(2.0, 40.0)
    options, y = {
        "zeros": lambda: ({"likelihood": Poisson()}, rng.poisson(50 * (t > 5))),
        "outliers": lambda: (
            {"likelihood": StudentT(), "noise_variance": 0.1},
            wave + 20 * (t % 3 < 0.1),
        ),
        "classes": lambda: ({"likelihood": Categorical(3)}, np.digitize(wave, [-0.4, 0.4])),
        "correlated": lambda: ({"likelihood": Bernoulli()}, np.c_[wave > 0, wave > 0.5]),
    }[name]()
    gp, found = GP(k.Coregion(2) * kernel if y.ndim > 1 else kernel, **options), []
    for least in (0, 1000):
        monkeypatch.setattr(look_ahead, "LEAST_ROWS", least)
        jax.clear_caches()
        found.append(jaxgp.posterior(gp, t, y, mask=np.arange(70) % 9 > 0))

    def results(posterior):
        mean, variance = posterior.predict()
        mean = mean - mean[:, :1] if name == "classes" else mean  # A softmax sees only differences.
        return posterior.log_marginal_likelihood, mean, variance

    assert_close(*map(results, found), np.finfo(dtype).eps ** 0.3)
    steps = [p.diagnostics["natural_gradient_steps"] for p in found]
    assert steps[0] < steps[1]


def test_estimated_variances_leave_iterative_close_to_dense(rng):
    X, Z = rng.uniform(0, 6, (2, 400, 2))
    y = rng.random(400) < special.expit(3 * np.sin(X[:, 0]) * np.cos(X[:, 1]))
    exact, rough = (
        jaxgp.posterior(GP(k.Matern32(1.0, 4.0), likelihood=Bernoulli(), solver=solver), X, y)
        for solver in (solvers.Dense(), solvers.Iterative(rank=80))
    )
    gap = exact.predict_observation(Z).mean - rough.predict_observation(Z).mean
    assert np.abs(gap).max() < 0.02
    assert abs(exact.log_marginal_likelihood - rough.log_marginal_likelihood) < 2


def test_three_classes_are_close_to_exact_sampling():
    blackjax = pytest.importorskip("blackjax")
    gp = GP(KERNEL, likelihood=Categorical(3))
    density = jaxgp.log_joint_density(gp, T, CLASSES)
    sampler = blackjax.nuts(density, 0.12, jnp.ones(72))

    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, jax.nn.softmax(density.latent(state.position))

    keys = jax.random.split(jax.random.key(0), 5000)
    shares = jax.lax.scan(step, sampler.init(jnp.zeros((24, 3))), keys)[1][200:].mean(axis=0)
    posterior = jaxgp.posterior(gp, T, CLASSES)
    found = posterior.predict_observation().mean
    assert np.abs(found - shares).max() < 0.05
    assert_close(
        np.exp(posterior.log_predictive_density(T, CLASSES)), found[np.arange(24), CLASSES], 1e-10
    )


def test_a_search_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(natural_gradient, "MAX_STEPS", 2)
    gp = GP(KERNEL, likelihood=Bernoulli())
    with pytest.raises(ValueError, match="search did not converge"):
        jaxgp.posterior(gp, T[:21], WILD[:21] > 0)
    traced = jax.jit(jaxgp.posterior)(gp, T[:21], WILD[:21] > 0)
    assert not traced.diagnostics["converged"]
    assert np.isnan(traced.predict_observation().mean).all()


def fitted(likelihood, X, y):
    fit = jaxgp.optimize_hyperparams(GP(k.Matern52(), likelihood=likelihood), X, y)
    assert fit.converged
    return fit


def test_rare_and_separable_classes_get_fair_probabilities(dtype, rng):
    fit = fitted(Bernoulli(), rng.normal(size=(60, 2)), np.arange(60) < 3)
    assert 0.03 < fit.posterior.predict_observation(rng.normal(size=(64, 2))).mean.mean() < 0.08
    clusters = np.repeat([[0], [6]], 10, axis=0) + rng.normal(0, 0.5, (20, 2))
    fit = fitted(Bernoulli(), clusters, np.arange(20) >= 10)
    assert_close(fit.posterior.predict_observation([[0, 0], [6, 6]]).mean, np.array([0, 1]), 0.015)


def test_hundreds_of_separable_rows_and_of_zeros_converge(rng):
    x = np.linspace(0, 1, 256)
    shares = fitted(Bernoulli(), x, x > 0.5).posterior.predict_observation([0.4, 0.6]).mean
    assert_close(shares, np.array([0, 1]), 1e-3)
    gp = GP(k.Matern52(0.05, 300.0), likelihood=Poisson())
    none, many = (
        jaxgp.posterior(gp, x, rng.poisson(100 * (x > 0.6))).predict_observation([0.3, 0.8]).mean
    )
    assert none < 0.05 and 90 < many < 110


def test_a_run_of_zeros_expects_nearly_none_and_overdispersion_is_named(dtype, rng):
    fit = fitted(Poisson(), np.arange(60), np.r_[np.zeros(30), rng.poisson(50, 30)])
    none, many = fit.posterior.predict_observation([15, 45]).mean
    assert none < 0.1 and 40 < many < 60
    assert "overdispersed" not in str(fit)
    assert "overdispersed" in str(
        fitted(Poisson(), np.arange(60), rng.negative_binomial(2, 0.05, 60))
    )


X = RNG.uniform(0, 6, 250)
F = 2 + np.sin(X)


@pytest.mark.parametrize(
    ("likelihood", "y", "tuned", "truth"),
    [
        (
            likelihoods.NegativeBinomial,
            RNG.poisson(RNG.gamma(4, np.exp(F) / 4)),
            "likelihood.dispersion",
            0.25,
        ),
        (likelihoods.Gamma, RNG.gamma(5, np.exp(F) / 5), "likelihood.shape", 5),
        (
            lambda: likelihoods.Censored(upper=2.6),
            (F + 0.3 * RNG.normal(size=250)).clip(max=2.6),
            "noise_variance",
            0.09,
        ),
    ],
    ids=["NegativeBinomial", "Gamma", "Censored"],
)
def test_fits_recover_the_function_and_the_scatter(likelihood, y, tuned, truth):
    fit = fitted(likelihood(), X, y)
    assert np.exp(jaxgp.unconstrain(fit.gp)[0][tuned]) == pytest.approx(truth, rel=0.3)
    mean, variance = fit.posterior.predict(X)
    assert np.mean((mean - F) ** 2 < 4 * variance) > 0.8 and variance.max() < 0.05


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
def test_the_default_classifier_is_calibrated(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = model_selection.StratifiedKFold(3, shuffle=True, random_state=0)
    shares = model_selection.cross_val_predict(
        GPClassifier(), X, y, cv=folds, method="predict_proba"
    )
    assert metrics.log_loss(y, shares) < 0.1
