"""Minibatches, against the collapsed bound on all the rows, and by held-out scores."""

import jax
import numpy as np
import pytest
from helpers import assert_close, problem
from jax.flatten_util import ravel_pytree
from scipy import special

import jaxgp
from jaxgp import GP, likelihoods, solvers, svgp
from jaxgp import kernels as k
from jaxgp.data import Data

X, Y = problem(120)
Z, POINTS = problem(9, seed=1)[0], problem(15, seed=2)[0]
MODELS = {
    "two outputs": lambda: ({"noise_variance": 0.1}, np.c_[Y, -Y], k.Matern52(1.5)),
    "correlated": lambda: ({"noise_variance": 0.1}, np.c_[Y, -Y], k.Coregion(2) * k.Matern52(1.5)),
    "counts": lambda: ({"likelihood": likelihoods.Poisson()}, np.round(np.exp(Y)), k.Matern52(1.5)),
    "classes": lambda: (
        {"likelihood": likelihoods.Categorical(3)},
        np.digitize(Y, [-0.5, 0.5]),
        k.RBF(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_natural_steps_on_all_rows_reach_the_collapsed_optimum(name):
    options, y, kernel = MODELS[name]()
    gp = GP(kernel, solver=solvers.Inducing(POINTS), **options)
    state = svgp.init(gp, X, y)
    for _ in range(150):
        state = svgp.natural_step(gp, state, X, y, 120, rate=0.7)
    expected = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, X, y)
    value, gradient = jax.value_and_grad(svgp.elbo)(gp, state, X, y, 120)
    assert_close(
        (value, ravel_pytree(gradient)[0]), (expected[0], ravel_pytree(expected[1])[0]), 1e-6
    )
    ours, theirs = svgp.posterior(gp, state, X, y, refine=False), jaxgp.posterior(gp, X, y)
    assert_close((ours.predict(Z), ours.loo()), (theirs.predict(Z), theirs.loo()), 1e-5)
    thirds = [svgp.elbo(gp, state, X[i::3], y[i::3], 120) for i in range(3)]
    assert_close(
        np.array([np.mean(thirds), ours.log_marginal_likelihood]), np.full(2, expected[0]), 1e-8
    )


@pytest.mark.parametrize("n", [1, 2, 10, 97, 1024])
def test_batches_visit_each_row_once_an_epoch(n):
    data, start, seen = Data(*[jax.numpy.arange(n)[:, None]] * 2), 12345, []
    for _ in range(-(-n // 7)):
        batch, start = data.batch(start, 7)
        seen += batch.X.ravel().tolist()
    assert sorted(seen[:n]) == list(range(n))


@pytest.mark.parametrize("mode", ["x64 off"])
def test_a_fit_to_sorted_raw_data_has_honest_error_bars(rng, mode):
    t = np.sort(rng.uniform(0, 1e5, 30_000))
    f = 300 + 20 * np.sin(t / 4000)
    y, gp = f + 5 * rng.normal(size=len(t)), GP(k.Matern52(), solver=solvers.Inducing(48))
    fit = jaxgp.optimize_hyperparams(gp, 1.7e9 + t, y, batch_size=256)
    assert fit.converged and fit.gp.noise_variance == pytest.approx(25, rel=0.05)
    found = fit.posterior.predict(1.7e9 + t[::100])
    assert np.mean((found.mean - f[::100]) ** 2 < 4 * found.variance) > 0.9
    assert np.std(found.mean - f[::100]) < 0.3
    assert_close(found, jaxgp.posterior(fit.gp, 1.7e9 + t, y).predict(1.7e9 + t[::100]), 1e-6)


def test_a_fit_with_little_noise_ends_near_the_one_on_all_rows(rng):
    t, gp = rng.uniform(0, 1000, 3000), GP(k.Matern52(), solver=solvers.Inducing(24))
    y = np.sin(t / 60) + 1e-3 * rng.normal(size=3000)
    whole, batches = (jaxgp.optimize_hyperparams(gp, t, y, batch_size=size) for size in (None, 48))
    assert whole.log_marginal_likelihood - batches.log_marginal_likelihood < 0.1 * len(t)


def test_a_fit_with_per_row_trials_is_saved_as_it_is(dtype, rng, tmp_path):
    X, trials = rng.normal(size=(6000, 4)), rng.integers(1, 9, 6000)
    shares = special.expit(2 * np.sin(2 * X[:, 0]) + X[:, 1])
    gp = GP(k.RBF(), likelihood=likelihoods.Binomial(trials), solver=solvers.Inducing(32))
    fit = jaxgp.optimize_hyperparams(gp, X, rng.binomial(trials, shares), batch_size=200)
    found = fit.posterior.predict_observation(X[:512]).mean
    assert fit.converged and np.abs(found - shares[:512]).mean() < 0.015
    jaxgp.save(tmp_path / "fit", fit)
    again = jaxgp.load(tmp_path / "fit").posterior.predict_observation(X[:512]).mean
    assert_close(again, found, 100 * np.finfo(dtype).eps)


def test_refusals():
    sparse = GP(k.RBF(), solver=solvers.Inducing(POINTS))
    for message, call in {
        "need inducing points": lambda: jaxgp.optimize_hyperparams(GP(k.RBF()), X, Y, batch_size=8),
        "batch_size must be": lambda: jaxgp.optimize_hyperparams(sparse, X, Y, batch_size=0),
        "no points yet": lambda: svgp.init(GP(k.RBF(), solver=solvers.Inducing(5)), X, Y),
        "num_data counts": lambda: svgp.elbo(sparse, None, X, Y, 100),
        "rate must be": lambda: svgp.natural_step(sparse, None, X, Y, 120, rate=2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
