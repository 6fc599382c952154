"""What a scientist takes from a default fit: error bars, standard errors, periods, a summary."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy import optimize, signal, stats

import jaxgp
from jaxgp import GP, means, solvers
from jaxgp import kernels as k
from jaxgp import optimize_hyperparams as tune
from jaxgp.sklearn import GPRegressor

T = np.linspace(0, 30, 128)


def drawn(rng):
    """Data from a Matérn 3/2 of lengthscale 1.5 and variance 4, with noise 0.25 and mean 10."""
    r = np.sqrt(3) * np.abs(T[:, None] - T) / 1.5
    return rng.multivariate_normal(10 + 0 * T, 4 * (1 + r) * np.exp(-r) + 0.25 * np.eye(128))


def test_standard_errors_are_those_of_the_curvature_and_cover(rng):
    fits = [tune(GP(k.Matern32()), T, y) for y in (drawn(rng) for _ in range(80))]
    fit, y = fits[0], np.asarray(fits[0].posterior.data.y)[:, 0]

    def loss(p):
        r = np.sqrt(3) * np.abs(T[:, None] - T) / p[0]
        return -stats.multivariate_normal(
            p[3] + 0 * T, p[1] * (1 + r) * np.exp(-r) + p[2] * np.eye(128)
        ).logpdf(y)

    best = np.array(jax.tree.leaves(fit.gp), float)
    H = optimize.approx_fprime(best, lambda p: optimize.approx_fprime(p, loss, 1e-4), 1e-4)
    assert list(fit.standard_errors) == list(jaxgp.unconstrain(fit.gp)[0])
    np.testing.assert_allclose(
        list(fit.standard_errors.values()), np.diag(np.linalg.inv(H)) ** 0.5, rtol=0.01
    )
    scores = [
        (np.array(jax.tree.leaves(f.gp)) - [1.5, 4, 0.25, 10]) / list(f.standard_errors.values())
        for f in fits
    ]
    assert (
        np.all(np.mean(np.abs(scores) < 1.96, axis=0) > 0.75)
        and 0.55 < np.mean(np.abs(scores) < 1) < 0.8
    )


def test_the_summary_doubts_what_it_should_and_nothing_else(rng):
    def summary(y):
        return str(tune(GP(k.Matern32()), T, y))

    assert len(summary(drawn(rng)).splitlines()) == 6
    assert "too wide" in summary(np.sin(T) + 0.1 * rng.standard_cauchy(128))
    assert "above the data's range" in summary(T + 1e-3 * rng.normal(size=128))
    short = GP(k.Matern32(jaxgp.param(bounds=(1e-3, 1e-2))), jaxgp.fixed(0.1))
    assert "below the rows' spacing" in str(tune(short, T, rng.normal(size=128)))


def test_the_summary_has_readable_names_and_keeps_markup_as_text(rng):
    frame = pd.DataFrame({"<b>t</b>": T, "$x$": rng.random(128)})
    fit = tune(GP(k.RBF() + k.RBF().on(0) * k.Matern32().on(1)), frame, drawn(rng))
    table, page = fit.to_frame(), fit._repr_html_()
    assert {"RBF(1).lengthscale[<b>t</b>]", "RBF(2).variance", "Matern32.lengthscale"} <= set(
        table.index
    )
    assert table.loc["mean", "standard_error"] == fit.standard_errors["mean"]
    mean, noise = table.loc["mean"], table.loc["noise_variance"]
    assert mean.upper - mean.lower == pytest.approx(3.92 * mean.standard_error)
    assert np.log(noise.upper / noise.lower) == pytest.approx(
        3.92 * noise.standard_error / noise.value
    )
    assert "&lt;b&gt;t" in page and "<b>" not in page and "parts" not in page + str(fit)


def test_too_few_inducing_points_are_named(rng):
    t = rng.uniform(0, 30, 600)
    for rate, is_named in ((0.2, False), (6, True)):
        y = np.sin(t / 3) + 0.5 * np.sin(rate * t) + 0.1 * rng.normal(size=600)
        gp = GP(k.Matern52(), solver=solvers.Inducing(20))
        assert ("points are too few" in str(tune(gp, t, y))) == is_named


def test_few_rows_in_many_columns_cover(rng):
    X = rng.random((562, 50))
    y = ((X - 0.3) ** 2).sum(axis=1)

    def coverage(**options):
        fit = tune(GP(k.Matern52()), X[:50], y[:50], **options)
        mean, variance = fit.posterior.predict(X[50:], include_noise=True)
        assert bool(fit.has_default_priors) == (not options)
        return np.mean((mean - y[50:]) ** 2 < 3.84 * variance)

    assert coverage() > 0.85 > 0.7 > coverage(default_priors=False)


def test_each_output_has_its_own_scale_and_on_request_its_own_lengthscale(rng, tmp_path):
    x, noise = T[:, None], rng.normal(size=(128, 2))
    y = np.c_[np.sin(x / 3), np.cos(2 * x)] * [0.01, 800] + noise * [0.001, 30]
    apart = [tune(GP(k.RBF()), x, column).posterior for column in y.T]
    expected = [np.stack(a, axis=1) for a in zip(*(p.predict([5, 90]) for p in apart), strict=True)]
    own = GPRegressor(k.RBF(), shared_lengthscales=False).fit(x, y).result_
    np.testing.assert_allclose(own.posterior.predict([5, 90]).variance, expected[1], rtol=0.02)
    jaxgp.save(tmp_path / "fit", own)
    assert_close(jaxgp.load(tmp_path / "fit").posterior.predict(x), own.posterior.predict(x), 1e-10)
    shared = tune(GP(k.RBF()), x, y).gp
    np.testing.assert_allclose(shared.noise_variance**0.5, [0.001, 30], rtol=0.3)
    spreads = shared.sample(jax.random.key(0), x, 20).std(axis=(0, 1))
    np.testing.assert_allclose(
        spreads, [shared.kernel.for_output(j).variance ** 0.5 for j in (0, 1)], rtol=0.2
    )


def test_periods_that_lomb_scargle_finds_past_the_average_nyquist_limit(rng):
    frequencies, found = np.arange(0.02, 1.5, 5e-4), []
    for frequency in rng.uniform(0.05, 1.4, 20):
        t = rng.uniform(0, 100, 60)
        y = np.sin(2 * np.pi * frequency * t + rng.random()) + 0.3 * rng.normal(size=60)
        peak = frequencies[signal.lombscargle(t, y - y.mean(), 2 * np.pi * frequencies).argmax()]
        assert abs(peak - frequency) < 5e-3
        found.append(abs(1 / tune(GP(k.Periodic()), t, y).gp.kernel.period - frequency) < 5e-3)
    assert np.mean(found) >= 0.95


def test_a_period_is_sought_in_what_the_mean_leaves(rng):
    wave = means.from_function(
        lambda x, size, period: size * jnp.sin(2 * np.pi * x[0] / period), size=5.0, period=7.0
    )
    for _ in range(4):
        t = rng.uniform(0, 200, 120)
        y = 5 * np.sin(2 * np.pi * t / 7) + np.sin(2 * np.pi * t / 23) + 0.1 * rng.normal(size=120)
        fit = tune(GP(k.RBF() * k.Periodic(), mean=wave), t, y)
        assert fit.gp.kernel.parts[1].period == pytest.approx(23, rel=0.02)


def test_an_epoch_far_from_0_fits_as_one_near_it(rng):
    t = np.sort(rng.uniform(-3, 3, 250))
    y = 1e-3 * (np.sin(t) + rng.normal(size=250) - 10 * np.exp(-(((t - 0.3) / 0.06) ** 2)))

    def transit(x, epoch, depth):
        return -depth * jnp.exp(-(((x[0] - epoch) / 0.06) ** 2))

    def fitted(origin):
        mean = means.from_function(transit, epoch=origin + 0.34, depth=0.008)
        fit = tune(GP(k.Matern32(), mean=mean, solver=solvers.StateSpace()), origin + t, y)
        return fit.log_marginal_likelihood, fit.gp.mean.parameters["epoch"] - origin

    assert_close(fitted(2_456_210.0), fitted(0.0), 1e-4)


def test_a_guessed_sign_does_not_bind_silently(rng):
    def metric(x, z, M):
        return jnp.exp(-0.5 * jnp.sum((M @ (x - z)) ** 2))

    X = rng.normal(size=(80, 2))
    y = np.sin(2 * X @ [1, -0.8]) + 0.05 * rng.normal(size=80)
    fit = tune(GP(k.from_function(metric, M=np.array([[1, 0.5], [0.5, 1]]))), X, y)
    assert "Held positive only because it started so, and now not told from 0: kernel.M[" in str(
        fit
    )
