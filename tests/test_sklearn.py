import jax
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close, assert_moments, problem
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import jaxgp
from jaxgp import kernels as k
from jaxgp.sklearn import GPClassifier, GPRegressor

X, Y = problem(40)
NEW = problem(7, seed=1)[0]


@pytest.fixture(autouse=True)
def x64():
    """The estimator has to work in float64 with JAX as it comes."""
    with jax.enable_x64(False):
        yield


def untuned():
    return GPRegressor(k.Matern52([0.5, 2], 1.5), noise_variance=0.1, mean=0, optimize=False)


@parametrize_with_checks([GPRegressor(), GPClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("y", [Y, np.c_[Y, Y**2]], ids=["one output", "two outputs"])
def test_it_agrees_with_scikit_learns_own(y):
    ours = untuned().fit(X, y, y_var=np.linspace(0, 1, 40))
    kernel, alpha = 1.5 * sk.Matern([0.5, 2], nu=2.5), 0.1 + np.linspace(0, 1, 40)
    theirs = GaussianProcessRegressor(kernel, alpha=alpha, optimizer=None).fit(X, y)
    for options in ({}, {"return_std": True}, {"return_cov": True}):
        found = ours.predict(NEW, **options)
        assert_close(found, theirs.predict(NEW, **options), 1e-12)
        assert all(type(a) is np.ndarray and a.flags.writeable for a in jax.tree.leaves(found))
    assert_close(ours.log_marginal_likelihood_value_, theirs.log_marginal_likelihood_value_, 1e-12)
    assert ours.sample_y(NEW, 3).shape == theirs.sample_y(NEW, 3).shape
    assert not jax.config.jax_enable_x64


def test_noise_and_draws():
    regressor = untuned().fit(X, Y, y_var=0.0)
    mean, deviation = regressor.predict(NEW, return_std=True)
    noisy = regressor.predict(NEW, return_std=True, include_noise=True)[1]
    assert_close(noisy**2, deviation**2 + 0.1, 1e-12)
    draws = regressor.sample_y(NEW, 4000, random_state=1)
    assert_moments(draws.T, mean, regressor.predict(NEW, return_cov=True)[1])
    assert np.array_equal(draws, regressor.sample_y(NEW, 4000, random_state=1))
    assert not np.array_equal(draws, regressor.sample_y(NEW, 4000, random_state=2))
    with pytest.raises(ValueError, match="at most one"):
        regressor.predict(NEW, return_std=True, return_cov=True)


def test_it_needs_no_scaler():
    scale, shift = np.array([1e-3, 1e4]), np.array([2_460_000, 0])
    raw = GPRegressor().fit(X * scale + shift, 1e6 + 0.01 * Y).predict(NEW * scale + shift)
    scaled = make_pipeline(StandardScaler(), GPRegressor()).fit(X, Y)
    assert_close((raw - 1e6) / 0.01, scaled.predict(NEW), 1e-4)
    assert scaled.score(*problem(50, seed=2)) > 0.9


def test_without_tuning_unset_values_come_from_the_data():
    regressor = GPRegressor(optimize=False).fit(1000 * X, Y)
    with jax.enable_x64(True):
        expected = jaxgp.initialize(jaxgp.GP(k.Matern52()), 1000 * X, Y)
    assert_close(*jax.device_get((regressor.posterior_.gp, expected)), 1e-12)


def test_grid_search_over_kernels():
    grid = {"gpregressor__kernel": [k.Matern52([0.01, 0.01], 1), k.Matern52([1, 2], 1)]}
    search = GridSearchCV(make_pipeline(clone(untuned())), grid, cv=3, error_score="raise")
    assert search.fit(X, Y).best_index_ == 1
    assert search.best_score_ > 0.5


def test_joblib_keeps_float64(tmp_path):
    regressor = GPRegressor().fit(X, Y)
    joblib.dump(regressor, tmp_path / "regressor")
    copy = joblib.load(tmp_path / "regressor", mmap_mode="r")
    assert_close(copy.predict(NEW, return_std=True), regressor.predict(NEW, return_std=True), 0)
    assert copy.kernel_.lengthscale.dtype == np.float64


def test_nearby_sizes_compile_nothing(compilations):
    GPRegressor().fit(X, Y).predict(NEW, return_std=True)
    with compilations() as seen:
        GPRegressor().fit(X[:31], Y[:31]).predict(X[:23], return_std=True)
    assert not seen


@pytest.mark.parametrize("library", [pd, pl])
def test_feature_names_and_dates(library):
    hours = np.arange(40) * np.timedelta64(1, "h") + np.datetime64("2024-01-01", "ms")
    frame = library.DataFrame({"time": hours, "depth": X[:, 1]})
    regressor = GPRegressor().fit(frame, Y)
    assert regressor.feature_names_in_.tolist() == ["time", "depth"]
    assert "lengthscale[depth]" in str(regressor.result_)
    days = np.c_[(19723 * 24 + np.arange(40)) / 24, X[:, 1]]
    finer = library.DataFrame({"time": hours.astype("M8[ns]"), "depth": X[:, 1]})
    assert_close(regressor.predict(finer), GPRegressor().fit(days, Y).predict(days), 1e-6)
    with pytest.raises(ValueError, match="same order"):
        regressor.predict(frame[["depth", "time"]])


def test_scikit_learns_check_of_feature_names():
    check_dataframe_column_names_consistency("GPRegressor", GPRegressor(optimize=False))


def test_restarts_and_the_solver_are_passed_on_and_an_early_stop_warns():
    regressor = GPRegressor(max_steps=1)
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        regressor.fit(X, Y)
    with pytest.raises(ValueError, match="restarts must be"):
        GPRegressor(restarts=-1).fit(X, Y)
    with pytest.raises(ValueError, match="StateSpace takes one column"):
        GPRegressor(solver=jaxgp.solvers.StateSpace(), optimize=False).fit(X, Y)


def test_the_classifier_agrees_with_scikit_learns_own():
    labels = np.where(Y > 0, "high", "low")
    ours = GPClassifier(k.RBF([0.5, 2], 4), mean=0, inference=jaxgp.Laplace(), optimize=False).fit(
        X, labels
    )
    theirs = GaussianProcessClassifier(4 * sk.RBF([0.5, 2]), optimizer=None).fit(X, labels)
    assert_close(ours.log_marginal_likelihood_value_, theirs.log_marginal_likelihood_value_, 1e-8)
    # scikit-learn approximates the logistic by error functions, to about 1e-4.
    assert_close(ours.predict_proba(NEW), theirs.predict_proba(NEW), 1e-3)
    assert ours.predict(NEW).tolist() == theirs.predict(NEW).tolist()


def test_the_classifier_needs_no_scaler_and_survives_joblib(tmp_path):
    scale, shift = np.array([1e-3, 1e4]), np.array([2_460_000, 0])
    joblib.dump(GPClassifier().fit(X * scale + shift, Y > 0), tmp_path / "classifier")
    raw = joblib.load(tmp_path / "classifier").predict_proba(NEW * scale + shift)
    scaled = make_pipeline(StandardScaler(), GPClassifier()).fit(X, Y > 0)
    assert_close(raw, scaled.predict_proba(NEW), 1e-4)


def test_its_posterior_works_while_x64_is_off():
    regressor = untuned().fit(X, Y)
    assert_close(regressor.posterior_.mean(NEW), regressor.predict(NEW), 1e-14)
