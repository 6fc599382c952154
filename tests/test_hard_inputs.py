"""Awkward inputs with default options, in float32, and in float64 with x64 on and off."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close, problem
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxgp
from jaxgp import kernels as k
from jaxgp.modules import evolve

GRID = 0.01 * np.arange(60)
WAVE = np.sin(12 * GRID) + 0.1 * np.random.default_rng(0).normal(size=60)
BETWEEN = GRID[::7] + 0.004


@pytest.fixture(params=["float32", "x64 on", "x64 off"])
def mode(request):
    return request.param


def refused_in_float32(dtype, is_far=True):
    """Data far from 0 for its detail needs float64."""
    if dtype == np.float32 and is_far:
        return pytest.raises(ValueError, match="float32 cannot.*dtype=np.float64")
    return contextlib.nullcontext()


def fit(X, y, **options):
    return jaxgp.optimize_hyperparams(jaxgp.GP(k.Matern52()), X, y, **options)


def same_fit(dtype):
    """How closely two runs of the optimiser agree, once rounding has sent them different ways."""
    return 1e-2 if dtype == np.float32 else 1e-5


@pytest.mark.parametrize(("shift", "scale"), [(2_460_000, 1), (1.7e9, 3600), (3e5, 10), (0, 1e-9)])
def test_shifted_and_scaled_inputs(shift, scale, dtype):
    with refused_in_float32(dtype, shift > 0) as refusal:
        plain, moved = fit(GRID, WAVE), fit(shift + scale * GRID, WAVE)
    if refusal:
        return
    assert moved.converged
    expected = plain.posterior.predict(BETWEEN)
    assert_close(moved.posterior.predict(shift + scale * BETWEEN), expected, same_fit(dtype))
    again = jaxgp.log_marginal_likelihood(moved.gp, shift + scale * GRID, WAVE)
    assert_close(again, moved.log_marginal_likelihood, 1e-4)


def test_linear_parts_on_unix_times(dtype):
    gp, y = jaxgp.GP(k.RBF() + k.Linear(), mean=jaxgp.means.Linear()), WAVE + 9 * GRID
    with refused_in_float32(dtype):
        moved, plain = (jaxgp.optimize_hyperparams(gp, X, y) for X in (1.7e9 + 3600 * GRID, GRID))
        found = moved.posterior.mean(1.7e9 + 3600 * BETWEEN)
        assert_close(found, plain.posterior.mean(BETWEEN), 1e-3)


def test_columns_of_very_different_scales(dtype):
    (X, y), scales = problem(50), np.array([1e-3, 1e3])
    expected = fit(X, y).posterior.predict(X[:9] + 0.1)
    assert_close(
        fit(X * scales, y).posterior.predict((X[:9] + 0.1) * scales), expected, same_fit(dtype)
    )


@pytest.mark.parametrize(("shift", "scale"), [(300, 1), (0, 1e8), (0, 1e-8), (1e6, 0.01)])
def test_shifted_and_scaled_outputs(shift, scale, dtype):
    y, y_var = shift + scale * WAVE, np.full(60, 1e-3)
    if dtype == np.float32 and shift == 1e6:
        with refused_in_float32(dtype):
            fit(GRID, y)
        return
    mean, variance = fit(GRID, y, y_var=scale**2 * y_var).posterior.predict(BETWEEN)
    expected = fit(GRID, WAVE, y_var=y_var).posterior.predict(BETWEEN)
    found = (np.asarray(mean, float) - shift) / scale, variance / scale**2
    assert_close(found, expected, same_fit(dtype))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 10**6))
def test_shifting_scaling_and_permuting_change_nothing_else(seed):
    rng = np.random.default_rng(seed)
    (X, y), order = problem(50, seed=seed), rng.permutation(50)
    stretch, gain = 10 ** rng.uniform(-6, 6, 2), 10 ** rng.uniform(-6, 6)
    shift, level = stretch * rng.normal(0, 1e3, 2), gain * rng.normal(0, 1e3)
    plain, moved = fit(X, y), fit((X * stretch + shift)[order], (y * gain + level)[order])
    assert_close(
        (moved.posterior.mean(X * stretch + shift) - level) / gain, plain.posterior.mean(X), 1e-5
    )
    assert_close(
        moved.log_marginal_likelihood + 50 * np.log(gain), plain.log_marginal_likelihood, 1e-5
    )


def test_500_columns_start_with_a_usable_gradient(dtype):
    X, y = problem(40, 500)
    gp = jaxgp.initialize(jaxgp.GP(k.RBF()), X, y)
    slope = jax.grad(jaxgp.log_marginal_likelihood)(gp, X, y).kernel.lengthscale
    assert 0.1 < np.median(gp.kernel.gram(X)) / gp.kernel.variance < 0.9
    assert np.abs(slope * gp.kernel.lengthscale).max() > 1e-2


@pytest.mark.parametrize("y", [[5.0] * 20, [0.1] * 3, [0.0] * 4, [-7.0], [1e9] * 3])
def test_constant_outputs_and_a_single_point(y, dtype):
    mean, variance = fit(np.arange(len(y)), y).posterior.predict([0.5, 100])
    np.testing.assert_allclose(mean, y[0], rtol=1e-6, atol=1e-12)
    assert np.all((variance >= 0) & np.isfinite(variance))


def test_a_constant_column(dtype):
    posterior = fit(np.c_[GRID, np.full(60, 3)], WAVE).posterior
    assert_close(posterior.predict([[0.2, 3.001]]), posterior.predict([[0.2, 3]]), 1e-4)


@pytest.mark.parametrize(
    "hold", [np.asarray, np.ndarray.tolist, jnp.asarray, pd.DataFrame, pl.DataFrame]
)
def test_integers_booleans_lists_and_frames(hold, dtype):
    X, y = np.array([[0, 1], [2, 5], [3, 1], [7, 2]]), np.array([[True], [False], [True], [True]])
    expected = jaxgp.posterior(jaxgp.GP(k.RBF(2.0, 1.0), 1.0), X / 1, y[:, 0] / 1).predict(X / 1)
    found = jaxgp.posterior(jaxgp.GP(k.RBF(2, True), 1), hold(X), hold(y)).predict(hold(X))
    assert found.mean.dtype == (jnp.ones(()).dtype if hold is jnp.asarray else dtype)
    assert_close(found, expected, 1e-7)


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_are_matched_by_column_name(library):
    X, y = problem(8)
    posterior = jaxgp.posterior(
        jaxgp.GP(k.RBF([1, 2])), library.DataFrame({"a": X[:, 0], "b": X[:, 1]}), y
    )
    assert_close(
        posterior.mean(library.DataFrame({"b": X[:, 1], "a": X[:, 0]})), posterior.mean(X), 0
    )
    with pytest.raises(ValueError, match="columns .'a', 'c'."):
        posterior.mean(library.DataFrame({"a": X[:, 0], "c": X[:, 1]}))


@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_dates_are_days(mode):
    hours, gp = (
        pd.date_range("2024-03-01", periods=9, freq="h", tz="UTC"),
        jaxgp.GP(k.RBF(0.1), 0.1),
    )
    expected = jaxgp.log_marginal_likelihood(gp, np.arange(9) / 24, WAVE[:9])
    for times in (
        hours,
        hours.tz_localize(None),
        hours.tz_convert("Asia/Tokyo").to_frame(),
        hours - hours[0],
    ):
        assert_close(jaxgp.log_marginal_likelihood(gp, times, WAVE[:9]), expected, 1e-5)


def test_jitter_is_added_only_where_needed_and_reported(dtype):
    X = np.linspace(0, 1, 100)
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(0.5, 100), 1e-6), X, np.sin(3 * X))
    assert (0 < posterior.jitter < 0.1) if dtype == np.float32 else (posterior.jitter == 0)
    assert_close(posterior.mean(X), np.sin(3 * X), 3e-3)


def test_repeated_inputs_average(dtype):
    gp, Z = jaxgp.GP(k.RBF(), 0.3), [0, 0.4, 2]
    merged = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.0), [0, 1], [2, 0], y_var=[0.15, 0.3])
    assert_close(jaxgp.posterior(gp, [0, 0, 1], [1, 3, 0]).predict(Z), merged.predict(Z), 1e-5)


@pytest.mark.parametrize("X", [np.array([0, 0, 0.3, 0.3, 1]), np.linspace(0, 1, 200)], ids=len)
def test_noise_free_data_is_interpolated(X, dtype):
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(0.3), 0.0), X, np.sin(6 * X))
    mean, variance = posterior.predict(X)
    assert_close(mean, np.sin(6 * X), 3e-3 if dtype == np.float32 else 1e-6)
    assert np.all(variance >= 0)
    assert np.isfinite(jax.grad(lambda Z: posterior.predict(Z).variance.sum())(X)).all()


def test_a_noise_free_fit_stays_noise_free(dtype):
    result = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF(), 0.0), GRID, np.sin(12 * GRID))
    assert result.gp.noise_variance == 0
    assert_close(result.posterior.mean(BETWEEN), np.sin(12 * BETWEEN), 3e-3)


def test_tiny_variances_are_accurate():
    X = np.linspace(0, 1, 30)
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(0.5), 1e-10), X, np.sin(X))
    variance = posterior.predict().variance
    assert np.all((variance > 1.5e-11) & (variance < 1e-10))
    assert_close(variance, np.diag(posterior.predict(full_cov=True).variance), 1e-4)


def test_a_fast_wave_is_not_mistaken_for_noise(dtype, rng):
    X = np.linspace(0, 1, 40)
    result = fit(X, np.sin(30 * X) + 0.05 * rng.normal(size=40))
    assert result.gp.noise_variance < 0.02
    assert_close(result.posterior.mean(X[1:] - 0.0128), np.sin(30 * (X[1:] - 0.0128)), 0.2)


def test_an_exact_line(dtype):
    X = np.linspace(0, 1, 20)
    result = fit(X, 2 * X)
    assert_close(result.posterior.mean(X[1:] - 0.02), 2 * (X[1:] - 0.02), 2e-3)
    assert result.converged and np.isfinite(result.history).all()
    result = fit(X, 2 * X, default_priors=False)
    onward = jaxgp.optimize_hyperparams(result.gp, X, 2 * X)
    wide = (evolve(f.gp, dtype=np.dtype(np.float64)) for f in (result, onward))
    first, then = (float(jaxgp.log_marginal_likelihood(gp, X, 2 * X)) for gp in wide)
    assert result.converged and then < first + 1


@pytest.mark.parametrize("start", [(1e-3, 1, 1), (1e3, 1, 1), (1, 1e3, 1), (1, 1e-3, 1e3)])
def test_a_start_a_thousand_times_off(start, dtype):
    lengthscale, variance, noise = np.array([0.2, 1, 0.01]) * start
    result = jaxgp.optimize_hyperparams(
        jaxgp.GP(k.Matern52(lengthscale, variance), noise), GRID, WAVE
    )
    assert result.log_marginal_likelihood == pytest.approx(
        float(fit(GRID, WAVE).log_marginal_likelihood), abs=0.01
    )


X3, Y3 = np.array([[0.0, 1], [1, 2], [2, 0]]), np.array([1.0, 2, 0])
LONG = np.r_[1.7e9 + 0.01 * np.arange(30), 1e9 + 0.01 * np.arange(30)]


@pytest.mark.parametrize(
    "call", [jaxgp.log_marginal_likelihood, jaxgp.posterior, jaxgp.optimize_hyperparams]
)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X3 + [[0], [np.inf], [0]]}, "X is inf in row 1"),
        ({"y": [1, 2, np.nan]}, "y is nan in row 2.*mask"),
        ({"y": [1, None, 2]}, "y is nan in row 1"),
        ({"X": np.ma.masked_equal(Y3, 2)}, "X is nan in row 1"),
        ({"y_var": [0, np.nan, 0]}, "y_var is nan in row 1"),
        ({"y_var": [0, 0, -1]}, "y_var is -1 in row 2"),
        ({"y_var": [1, 2]}, "y_var has shape"),
        ({"mask": [0, 1, 2]}, "mask is 2 in row 2"),
        ({"y": Y3[:2]}, "X has 3 rows but y has 2"),
        ({"X": X3[:0], "y": []}, "no rows"),
        ({"X": X3[..., None]}, "X must have shape"),
        ({"X": [[1, 2], [3], [4, 5]]}, "X has rows of different lengths"),
        ({"X": ["1", "2", "3"]}, "X holds numbers as text"),
        ({"X": pd.DataFrame({"town": ["1", "2", "a"]})}, "town.*'a'"),
        ({"y": Y3 * 1j}, "y must hold real numbers.*complex"),
        ({"gp": k.RBF()}, "gp must be a jaxgp.GP"),
        ({"gp": jaxgp.GP(k.RBF([1, 2, 3]))}, "lengthscale has shape .3,.*2 columns"),
        ({"gp": jaxgp.GP(k.RBF(), [1, 2, 3])}, "noise_variance.*y_var"),
        ({"X": np.arange(10**6), "y": np.zeros(10**6)}, r"needs about [\d,.]+ GB.*StateSpace"),
    ],
)
def test_refusals_name_the_cause(call, changes, message, dtype):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**{"gp": jaxgp.GP(k.RBF()), "X": X3, "y": Y3, **changes})


def test_shapes_are_checked_under_tracing_and_at_prediction():
    gp = jaxgp.GP(k.RBF())
    with pytest.raises(ValueError, match="X has 3 rows but y has 2"):
        jax.jit(jaxgp.log_marginal_likelihood)(gp, X3, Y3[:2])
    with pytest.raises(ValueError, match="X has 3 columns, but the model was fitted on 2"):
        jaxgp.posterior(gp, X3, Y3).predict(X3.T)
    with pytest.raises(ValueError, match="X is nan in row 0"):
        jaxgp.posterior(gp, X3, Y3).predict([[np.nan, 0]])
    with pytest.raises(ValueError, match="noise_variance is -1"):
        jaxgp.GP(k.RBF(), -1)


def test_what_float32_cannot_hold_is_refused():
    own = k.from_function(lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)))
    with jax.enable_x64(False):
        for kernel, X, y in (
            (k.RBF(), LONG, WAVE),
            (own, 2_460_000 + GRID, WAVE),
            (k.RBF(), GRID, 1e20 * WAVE),
        ):
            with refused_in_float32(np.float32):
                jaxgp.optimize_hyperparams(jaxgp.GP(kernel, dtype=np.float32), X, y)


def test_an_indefinite_kernel_is_an_error_bare_and_nan_traced(dtype):
    gp = jaxgp.GP(k.from_function(lambda x, z: 1 + jnp.sum((x - z) ** 2)), 0.01)
    for call in (jaxgp.log_marginal_likelihood, jaxgp.posterior):
        with pytest.raises(ValueError, match="not positive definite"):
            call(gp, X3, Y3)
    value, gradient = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))(gp, X3, Y3)
    assert np.isnan([value, gradient.noise_variance, gradient.mean]).all()
    assert np.isnan(jax.jit(jaxgp.posterior)(gp, X3, Y3).predict(X3)).all()


def test_traced_bad_values_give_nan():
    evidence = jax.jit(
        lambda y, y_var: jaxgp.log_marginal_likelihood(jaxgp.GP(k.RBF()), X3, y, y_var=y_var)
    )
    assert np.isnan(evidence(Y3 * np.nan, 0.0))
    assert np.isnan(evidence(Y3, -0.1))
