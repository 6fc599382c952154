"""An estimated mean, against the limit of a vague prior on its coefficients."""

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_moments
from scipy import stats

import jaxgp
from jaxgp import GP, means, solvers
from jaxgp import kernels as k
from jaxgp.inference.trend import marked

RNG = np.random.default_rng(0)
X, Z = RNG.uniform(0, 10, (30, 1)), np.array([[-6.0], [3.3], [12.0], [25.0]])
Y, MASK = 4 + 0.5 * X[:, 0] + np.sin(X[:, 0]) + 0.2 * RNG.normal(size=30), RNG.random(30) > 0.2
VAGUE = 1e7


def answers(gp, y, mask):
    posterior = jaxgp.posterior(gp, X, y, mask=mask)
    more = jaxgp.posterior(gp, X[:-2], y[:-2], mask=mask[:-2]).update(
        X[-2:], y[-2:], mask=mask[-2:]
    )
    loo = [np.where(mask, a, 0) for a in posterior.loo()]
    return (
        posterior.mean(Z),
        posterior.predict(Z, full_cov=True),
        posterior.gradient(Z),
        more.predict(Z),
        loo,
    )


SOLVERS = {
    "Dense": lambda: (k.Matern52(2.0), solvers.Dense()),
    "StateSpace": lambda: (k.Matern52(2.0), solvers.StateSpace()),
    "WeightSpace": lambda: (k.RandomFeatures(k.RBF(2.0), 16), solvers.WeightSpace()),
    "Inducing": lambda: (k.Matern52(2.0), solvers.Inducing(np.r_[X, Z])),
    "Iterative": lambda: (k.Matern52(2.0), solvers.Iterative(1e-9, 1e-12)),
    "Vecchia": lambda: (k.Matern52(2.0), solvers.Vecchia(len(X))),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_linear_trend_on_every_solver(name):
    kernel, solver = SOLVERS[name]()
    ours = marked(GP(kernel, 0.04, means.Linear(0.1, 1.0, 5.0), solver=solver))
    vague = GP(kernel + k.Linear(VAGUE, 5.0) + k.Constant(VAGUE), 0.04, 0.0)
    assert_close(answers(ours, Y, MASK), answers(vague, Y, MASK), 1e-4)


@pytest.mark.parametrize("name", ["shared", "separate", "correlated"])
def test_each_output_has_its_own_constant(name):
    y, mask = np.c_[Y, -2 * Y], np.c_[MASK, MASK[::-1] if name == "separate" else MASK]
    kernel, constant = k.Matern52(2.0), k.Constant(VAGUE)
    if name == "correlated":
        kernel, constant = (
            k.Coregion(2, mixing=[[1], [-1]], variance=0.5) * kernel,
            k.Coregion(2, 0) * constant,
        )

    def results(gp):
        posterior = jaxgp.posterior(gp, X, y, mask=mask if name == "separate" else MASK)
        return (
            posterior.predict(Z),
            posterior.predict(Z, full_cov=True),
            np.nan_to_num(posterior.loo()),
        )

    assert_close(
        results(marked(GP(kernel, 0.04, [1.0, 2.0]))),
        results(GP(kernel + constant, 0.04, 0.0)),
        1e-4,
    )


def test_a_fit_counts_its_trend_and_a_given_mean_does_not(tmp_path):
    fit = jaxgp.optimize_hyperparams(GP(k.Matern52(), mean=means.Linear()), X, Y)
    kernel, noise, line = fit.gp.kernel, fit.gp.noise_variance, fit.gp.mean
    A, cross = kernel.gram(X) + noise * np.eye(30), kernel.gram(Z, X)
    H, h = np.c_[X**0, X], np.c_[Z**0, Z]
    known = kernel.gram(Z) - cross @ np.linalg.solve(A, cross.T)
    R = h - cross @ np.linalg.solve(A, H)
    expected = known + R @ np.linalg.solve(H.T @ np.linalg.solve(A, H), R.T)
    jaxgp.save(tmp_path / "fit", fit)
    for posterior in (
        fit.posterior,
        jaxgp.posterior(fit.gp, X, Y),
        jaxgp.load(tmp_path / "fit").posterior,
    ):
        assert_close(posterior.predict(Z, full_cov=True).variance, expected, 1e-7)
    given = GP(kernel, noise, means.Linear(line.slope, line.intercept, line.center))
    assert_close(jaxgp.posterior(given, X, Y).predict(Z).variance, np.diag(known), 1e-9)
    assert expected[-1, -1] > 2 * known[-1, -1]

    key, mean = jax.random.key(0), fit.posterior.mean(Z)
    assert_moments(fit.posterior.sample(key, Z, 4000), mean, expected)
    assert_moments(fit.posterior.sample_paths(key, 2000)(Z), mean, expected, slack=0.05)
    assert_close(sum(part.mean for part in fit.posterior.components(Z).values()), mean, 1e-10)


def test_the_restricted_likelihood_is_that_of_a_vague_prior():
    gp = GP(k.Matern52(2.0), 0.04, means.Linear(0.1, 1.0, 5.0))
    H = np.c_[X**0, X - 5]
    A = gp.kernel.gram(X) + 0.04 * np.eye(30) + 1e6 * H @ H.T
    vague = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(np.linalg.cholesky(A)))
    expected = vague.logpdf(Y) + np.log(2 * np.pi * 1e6)
    assert_close(jaxgp.restricted_log_likelihood(gp, X, Y), expected, 1e-5)


def test_a_restricted_fit_of_white_noise_is_least_squares(rng):
    X = rng.normal(size=(12, 3)) * [1, 1e3, 1]
    y, H = 2 * X[:, 0] + rng.normal(size=12), np.c_[np.ones(12), X[:, :2]]
    gp = GP(k.Constant(0.0), mean=means.Linear(center=0.0, columns=[0, 1]))
    fit = jaxgp.optimize_hyperparams(
        gp, X, y, objective=jaxgp.restricted_log_likelihood, default_priors=False
    )
    coefficients, squares = np.linalg.lstsq(H, y)[:2]
    np.testing.assert_allclose(
        np.r_[fit.gp.mean.intercept, fit.gp.mean.slope], coefficients, rtol=1e-6
    )
    assert fit.gp.noise_variance == pytest.approx(squares[0] / 9, rel=2e-3)
