"""Default fits to data with little or no noise, judged by their held-out errors and error bars."""

import jax
import numpy as np
import pytest

import jaxgp
from jaxgp import GP, fixed, solvers
from jaxgp import kernels as k

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture
def mode():
    return "x64 off"


def f(x):
    return np.sin(x) + 0.3 * x


def branin(unit):
    a, b = 15 * unit[:, 0] - 5, 15 * unit[:, 1]
    bowl = (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
    return bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def assert_covers(fits, points, truth, most_error):
    """Errors are small, and 95% intervals hold them. One noisy fit says little, so pool several."""
    fits = fits if isinstance(fits, list) else [fits]
    mean, variance = np.swapaxes([fit.posterior.predict(points) for fit in fits], 0, 1)
    assert all(fit.converged for fit in fits) and variance.min() > 0
    assert np.mean(np.abs(mean - truth) < 1.96 * np.sqrt(variance)) > 0.85
    assert np.sqrt(np.mean((mean - truth) ** 2)) < most_error


def test_the_readmes_example():
    X = 1.7e9 + 3600 * np.arange(100)
    fit = jaxgp.optimize_hyperparams(GP(k.Matern52()), X, 300 + np.sin(X / 40_000))
    assert_covers(fit, X + 1800, 300 + np.sin((X + 1800) / 40_000), 1e-4)


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_one_percent_of_noise_on_a_thousand_rows(dtype, rng):
    x, grid = rng.uniform(0, 10, 1000), np.linspace(0, 10, 200)
    ys = f(x) + 0.01 * rng.normal(size=(4, 1000))
    fit, *_ = fits = [jaxgp.optimize_hyperparams(GP(k.RBF(), dtype=dtype), x, y) for y in ys]
    assert_covers(fits, grid, f(grid), 3e-3)
    draws = np.asarray(fit.posterior.sample(jax.random.key(0), grid, 2000), float)
    np.testing.assert_allclose(draws.std(0) ** 2, fit.posterior.predict(grid).variance, rtol=0.2)
    # float32 cannot go as far as the evidence asks, and says so.
    is_held = dtype is np.float32
    assert fit.at_precision_limit == is_held == -fit.at_bounds["noise_variance"]
    assert ("least that float32 can resolve. Compute in float64" in str(fit)) == is_held
    assert is_held or fit.gp.noise_variance == pytest.approx(1e-4, rel=0.15)


@pytest.mark.parametrize("noise", [None, 0.0, fixed(1e-10)], ids=["tuned", "none", "tiny"])
@pytest.mark.parametrize("name", ["square", "branin"])
def test_noise_free_fits_stay_where_float64_holds(name, noise, rng):
    function, shape, error = {
        "square": (lambda x: x**2, (20,), 1e-4),
        "branin": (branin, (200, 2), 0.1),
    }[name]
    X, new = rng.random(shape), rng.random((500, *shape[1:]))
    for default_priors in (True, False):  # With few rows, they stop a fit short of the limit.
        gp = GP(k.Matern52(), noise)
        fit = jaxgp.optimize_hyperparams(gp, X, function(X), default_priors=default_priors)
        assert_covers(fit, new, function(new), error)
    assert fit.at_precision_limit and fit.steps < 100
    if noise is None:
        assert len(X) * fit.gp.kernel.variance / fit.gp.noise_variance < 0.11 / np.finfo(float).eps


@pytest.mark.parametrize(
    ("kernel", "solver"),
    [
        (k.Matern52, solvers.StateSpace),
        (k.RBF, lambda: solvers.Inducing(fixed(30))),
        (lambda: k.RandomFeatures(k.RBF(), 64), solvers.WeightSpace),
        (k.RBF, solvers.Iterative),
    ],
    ids=["StateSpace", "Inducing", "WeightSpace", "Iterative"],
)
def test_every_solvers_noise_free_fit_covers_its_error(kernel, solver, rng):
    x, grid = rng.uniform(0, 10, 300), np.linspace(0.2, 9.8, 200)
    fit = jaxgp.optimize_hyperparams(GP(kernel(), solver=solver()), x, f(x))
    assert_covers(fit, grid, f(grid), 1e-4)


def test_sentinel_values_do_not_set_a_robust_fits_scales(rng):
    x, gp = np.linspace(0, 6, 60), GP(k.Matern52(), likelihood=jaxgp.likelihoods.StudentT())
    ys = np.sin(x) + 0.1 * rng.normal(size=(8, 60))
    ys[:, [7, 30, 44]] = -9999
    assert_covers([jaxgp.optimize_hyperparams(gp, x, y) for y in ys], x, np.sin(x), 0.06)


def test_a_steep_trend_does_not_set_the_least_noise(rng):
    x, gp = np.linspace(0, 10, 60), GP(k.RBF(), mean=jaxgp.means.Linear())
    ys = 1e6 * x + np.sin(x) + 0.01 * rng.normal(size=(8, 60))
    assert_covers([jaxgp.optimize_hyperparams(gp, x, y) for y in ys], x, 1e6 * x + np.sin(x), 0.01)
