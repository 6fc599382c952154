import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers import assert_close, model, problem
from scipy import stats

import jaxgp
from jaxgp import acquisition

KEY = jax.random.key(0)


def test_log_improvement_and_its_slope_match_mpmath(dtype):
    def exact(z):
        return mpmath.log(mpmath.npdf(z) + z * mpmath.ncdf(z))

    z = np.array([-1e5, -300, -40, -8, -3.01, -3, -2.99, -1, 0, 2, 50], dtype)
    value, slope = jax.vmap(jax.value_and_grad(acquisition.log_improvement))(z)
    with mpmath.workdps(60):
        expected = [(exact(a), mpmath.diff(exact, a)) for a in map(mpmath.mpf, z.tolist())]
    np.testing.assert_allclose(
        np.c_[value, slope], np.array(expected, float), 1e3 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("minimize", [True, False])
def test_scores_match_their_formulas(minimize):
    posterior, Z = jaxgp.posterior(model(), *problem(12), capacity=16), problem(5, seed=1)[0]
    sign, (mean, variance) = -1 if minimize else 1, posterior.predict(Z)
    gain, deviation = sign * mean - np.max(sign * posterior.mean()), np.sqrt(variance)
    expected = gain * stats.norm.cdf(gain / deviation) + deviation * stats.norm.pdf(
        gain / deviation
    )
    assert_close(
        acquisition.log_expected_improvement(posterior, minimize=minimize)(Z),
        np.log(expected),
        1e-9,
    )
    assert_close(
        acquisition.confidence_bound(posterior, 3, minimize=minimize)(Z),
        sign * mean + 3 * deviation,
        1e-12,
    )
    assert_close(
        acquisition.thompson(posterior, KEY, minimize=minimize)(Z),
        sign * posterior.sample_paths(KEY)(Z)[0],
        1e-12,
    )


def test_maximize_finds_the_highest_of_many_peaks_and_stays_in_the_box():
    def score(X):
        return jnp.cos(5 * (X[:, 0] - 1)) - 0.1 * (X[:, 0] - 1) ** 2 + X[:, 1] / 1000

    assert_close(acquisition.maximize(score, [-5, 0], [5, 700], KEY), np.array([1, 700]), 1e-6)


def test_maximize_compiles_once_for_changing_posteriors(compilations):
    def propose(seed):
        score = acquisition.log_expected_improvement(
            jaxgp.posterior(model(), *problem(9, seed=seed))
        )
        return acquisition.maximize(score, [-1, -1], [1, 1], KEY)

    first = propose(0)
    with compilations() as compiled:
        second = propose(1)
    assert not compiled
    assert not np.allclose(first, second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: acquisition.maximize(jnp.sum, [0], [1], KEY), "one value a point"),
        (lambda: acquisition.maximize(jnp.sum, [1], [0], KEY), "below upper"),
        (lambda: acquisition.maximize(jnp.sum, [0, 0], [1], KEY), "must match"),
        (lambda: acquisition.confidence_bound(model()), "Posterior"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("mode", ["float32"])
def test_a_box_that_float32_cannot_resolve_is_refused(dtype):
    with pytest.raises(ValueError, match="cannot resolve the box"):
        acquisition.maximize(lambda X: X[:, 0], 2_460_000, 2_460_001, KEY)


def joint_draws(posterior, points, seed, count=400_000):
    mean, covariance = posterior.predict(points, full_cov=True)
    return np.random.default_rng(seed).multivariate_normal(mean, covariance, count, method="eigh")


@pytest.fixture
def outcomes():
    X, y = problem(12)
    return X, jaxgp.posterior(model(), X, y), jaxgp.posterior(model(), X, X[:, 1] - 0.2)


@pytest.mark.parametrize(
    ("is_noisy", "is_constrained", "minimize"),
    [(False, False, True), (True, False, False), (True, True, True)],
)
def test_batch_scores_match_plain_monte_carlo(outcomes, is_noisy, is_constrained, minimize):
    (X, posterior, limit), sign = outcomes, 1 if minimize else -1
    sets, pending = 2 * problem(6, seed=1)[0].reshape(2, 3, 2), np.array([[-1.0, -1.0]] * 2)
    options = {"pending": pending, "minimize": minimize, "samples": 2**17}
    options["constraints"] = [limit] * is_constrained
    if is_noisy:
        score = acquisition.batch_log_noisy_expected_improvement(posterior, **options)
    else:
        score = acquisition.batch_log_expected_improvement(posterior, -0.5, **options)
    for points, found in zip(sets, np.exp(score(sets)), strict=True):
        everything = np.vstack([points, pending, X[: 12 * is_noisy]])
        f = sign * joint_draws(posterior, everything, 0)
        if is_constrained:
            f = np.where(joint_draws(limit, everything, 1) <= 0, f, 1e3)
        best = np.minimum(f[:, 3:].min(axis=1), np.inf if is_noisy else -0.5)
        assert found == pytest.approx(np.maximum(best - f[:, :3].min(axis=1), 0).mean(), rel=0.04)


def test_a_batch_of_one_is_the_analytic_score_with_constraints(outcomes):
    (_, posterior, limit), Z = outcomes, 2 * problem(40, seed=1)[0]
    (mean, variance), (level, doubt) = posterior.predict(Z), limit.predict(Z)
    z = (posterior.mean()[limit.mean() <= 0].min() - mean) / np.sqrt(variance)
    expected = np.sqrt(variance) * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
    expected *= stats.norm.cdf(-level / np.sqrt(doubt))
    analytic = acquisition.log_expected_improvement(posterior, constraints=limit)
    batch = acquisition.batch_log_expected_improvement(posterior, constraints=limit, samples=8192)
    assert_close(analytic(Z), np.log(expected), 1e-9)
    assert_close(np.exp(batch(Z)), expected, 0.02)


def test_a_hopeless_or_repeated_set_has_a_true_gradient(dtype):
    X, y = problem(12)
    score = acquisition.batch_log_expected_improvement(jaxgp.posterior(model(), X, y), -50.0)
    sets = jnp.array([[[0.3, 0.1], [1.0, -2.0]], [[0.5, 0.5], [0.5, 0.5]]], dtype)
    gradient = jax.jit(jax.grad(lambda sets: score(sets).sum()))(sets)
    assert np.isfinite(gradient).all() and np.all(gradient[0] != 0)
    way = jnp.zeros_like(sets).at[0].set(0.01)
    difference = (score(sets + way) - score(sets - way)).sum() / 2
    np.testing.assert_allclose(np.sum(gradient * way), difference, rtol=0.05)


@pytest.mark.parametrize(
    "make", [acquisition.log_expected_improvement, acquisition.batch_log_noisy_expected_improvement]
)
def test_draws_of_the_hyperparameters_are_averaged(outcomes, make):
    (X, y), limit, Z = problem(12), outcomes[2], problem(3, seed=1)[0]

    def conditioned(lengthscale):
        return jaxgp.posterior(jaxgp.GP(jaxgp.kernels.RBF(lengthscale, 1.0), 0.1), X, y)

    draws = jnp.array([0.4, 1.5])
    each = [np.exp(make(conditioned(value), constraints=limit)(Z)) for value in draws]
    found = make(jax.vmap(conditioned)(draws), constraints=limit)(Z)
    assert_close(found, np.log(np.mean(each, axis=0)), 1e-8)


def test_maximize_takes_sets_with_fixed_integer_and_categorical_columns():
    targets = jnp.array([[0.2, 0.0, 731.0], [0.7, 0.0, -4.0]])

    def score(X):
        reward = jnp.array([0, 1, 0, 0, 3, 0, 2.0])[X[..., 3].astype(int) - 10]
        return jnp.sum(reward - jnp.sum(((X[..., :3] - targets) / 10) ** 2, axis=2), axis=1)

    kinds = {"q": 2, "fixed": {1: 0.5}, "integers": [2], "categories": [3]}
    found = acquisition.maximize(score, [0, 0, 0, 10], [1, 1, 999, 16], KEY, **kinds)
    np.testing.assert_array_equal(found[:, 1:], [[0.5, 731, 14], [0.5, 0, 14]])
    np.testing.assert_allclose(found[:, 0], [0.2, 0.7], atol=1e-3)


def test_maximize_avoids_excluded_points_and_repeats():
    options = {"q": 2, "integers": [0], "exclude": [9, 7]}
    found = acquisition.maximize(lambda X: X.sum(axis=(1, 2)), 0, 9, KEY, **options)
    assert sorted(found[:, 0]) == [6, 8]


def test_in_many_dimensions_maximize_starts_near_the_best_points():
    rng = np.random.default_rng(0)
    X, y = rng.random((20, 100)), -1.0 * (np.arange(20) == 3)
    gp = jaxgp.GP(jaxgp.kernels.Cosine(1e9, 1e-9) + jaxgp.kernels.RBF(0.05, 0.01), 1e-6, 0.0)
    score = acquisition.log_expected_improvement(jaxgp.posterior(gp, X, y))
    found = acquisition.maximize(score, [0] * 100, [1] * 100, KEY)
    assert np.linalg.norm(found - X[3]) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integers": [2]}, "from 0 to 1"),
        ({"integers": [0], "categories": [0]}, "both"),
        ({"integers": [1]}, "whole numbers"),
        ({"fixed": {0: 7}}, "cannot hold"),
        ({"q": 2}, "single points"),
        ({"exclude": [[1, 2, 3]]}, "shape"),
    ],
)
def test_a_bad_space_is_named(outcomes, options, message):
    with pytest.raises(ValueError, match=message):
        acquisition.maximize(
            acquisition.confidence_bound(outcomes[1]), [0, 0], [3, 1.5], KEY, **options
        )
