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
