"""Reads the numbers back from what is drawn."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, model, problem
from matplotlib.figure import Figure
from scipy import stats

import jaxgp
from jaxgp import kernels as k
from jaxgp import plot

X, Y = problem(20)
DAYS, HEIGHTS, SEEN = 2_460_000 + X[:, 0], 3000 + Y, np.arange(20) % 5 != 0
# As mathtext, this would fail to draw.
NAME = r"cost in $\nonsense{$"


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture(params=["x64 on", "x64 off"])
def mode(request):
    return request.param


def series():
    """One column with offsets, known variances, masked rows and spare rows."""
    gp = jaxgp.GP(k.Matern52(0.8) + k.Constant(), 0.02, 3000)
    frame, y = pd.DataFrame({NAME: DAYS}), np.where(SEEN, HEIGHTS, np.nan)
    return jaxgp.posterior(gp, frame, y, y_var=0.01, mask=SEEN, capacity=24)


def as_fit(posterior):
    return jaxgp.Fit(posterior, jnp.int32(1), jnp.int32(3), jnp.array([-9, -4, -3, np.nan]), {})


def assert_ribbon(axes, prediction, coverage):
    x, mean = axes.lines[0].get_data()
    half = stats.norm.ppf(0.5 + coverage / 2) * np.sqrt(np.asarray(prediction.variance, float))
    corners = axes.collections[0].get_paths()[0].vertices
    edges = np.array([(e.min(), e.max()) for e in (corners[corners[:, 0] == at, 1] for at in x)])
    assert_close(mean, prediction.mean, 1e-12)
    assert_close(edges, np.stack([mean - half, mean + half], axis=1), 1e-12)


def test_band_is_in_the_callers_units(mode):
    posterior, given = series(), Figure().subplots()
    assert plot.band(posterior, ax=given) is given
    curve, *draws, points = given.lines
    x = curve.get_xdata()
    assert DAYS[SEEN].min() - 1 < x[0] < DAYS[SEEN].min() < DAYS[SEEN].max() < x[-1]
    assert_ribbon(given, posterior.predict(x), 0.95)
    np.testing.assert_allclose(points.get_xydata(), np.c_[DAYS, HEIGHTS][SEEN], rtol=0, atol=1e-6)
    bars = np.ptp(given.collections[1].get_segments(), axis=1)[:, 1]
    np.testing.assert_allclose(bars, 2 * 1.959964 * 0.1, rtol=1e-6)
    expected = posterior.sample(jax.random.key(0), x, 3)
    assert_close(np.array([line.get_ydata() for line in draws]), expected, 0)
    assert given.get_xlabel() == NAME and not plt.get_fignums()
    given.figure.draw_without_rendering()


def test_band_takes_a_fit_points_noise_and_an_output():
    posterior = jaxgp.posterior(model(1), X[:, 0], np.c_[Y, -2 * Y])
    options = {"draws": 0, "coverage": 0.5, "include_noise": True, "output": 1}
    axes = plot.band(as_fit(posterior), [2, 0, 1], **options)
    mean, variance = posterior.predict([0, 1, 2], include_noise=True)
    assert_ribbon(axes, jaxgp.Prediction(mean[:, 1], variance[:, 1]), 0.5)
    assert len(axes.lines) == 2
    assert_close(axes.lines[1].get_xydata(), np.c_[X[:, 0], -2 * Y], 0)


def test_maps_put_each_value_at_its_place():
    posterior = jaxgp.posterior(model(), pd.DataFrame({NAME: DAYS, "north": X[:, 1]}), Y)
    given = Figure().subplots(1, 2)
    assert list(plot.maps(posterior, ax=given, resolution=5)) == list(given)
    corners = np.asarray(given[0].collections[0].get_coordinates())
    mean, variance = posterior.predict((corners[1:, 1:] + corners[:-1, :-1]).reshape(-1, 2) / 2)
    for axes, expected in zip(given, (mean, np.sqrt(variance)), strict=True):
        assert_close(np.ravel(axes.collections[0].get_array()), expected, 1e-8)
        assert_close(np.asarray(axes.collections[1].get_offsets()), np.c_[DAYS, X[:, 1]], 0)
        assert (axes.get_xlabel(), axes.get_ylabel()) == (NAME, "north")
    given[0].figure.draw_without_rendering()


def test_components_have_axes_each():
    posterior = series()
    stack = plot.components(posterior)
    parts = posterior.components(stack[0].lines[0].get_xdata())
    assert [axes.get_ylabel() for axes in stack] == ["0: Matern52", "1: Constant", "mean"]
    for axes, part in zip(stack, parts.values(), strict=True):
        assert_ribbon(axes, part, 0.95)
    assert stack[-1].get_xlabel() == NAME
    stack[0].figure.draw_without_rendering()


def test_trace_shows_the_history():
    fit = as_fit(series())
    axes = plot.trace(fit)
    assert axes.lines[0].get_xydata().tolist() == [[1, -9], [2, -4], [3, -3]]
    assert axes.get_title() == fit.status


def test_calibration_counts_the_observed_rows(mode):
    posterior = series()
    nominal, share = plot.calibration(posterior).lines[0].get_data()
    mean, variance = (np.asarray(values, float)[SEEN] for values in posterior.loo())
    tails = 2 * stats.norm.cdf(np.abs(HEIGHTS[SEEN] - mean) / np.sqrt(variance)) - 1
    np.testing.assert_array_equal(share, np.mean(tails <= nominal[:, None], axis=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: plot.band(p.gp), "must be a Posterior or a Fit"),
        (lambda p: plot.trace(p), "needs the Fit"),
        (lambda p: plot.maps(p), "2-column inputs, but X has 1"),
        (lambda p: plot.band(p, output=1), "output must be from 0 to 0"),
        (lambda p: plot.band(p, coverage=95), "coverage must be between 0 and 1"),
        (lambda p: plot.components(p, ax=Figure().subplots()), "ax must be 3 matplotlib Axes"),
        (lambda p: plot.band(jax.tree.map(lambda a: np.asarray(a)[None], p)), "batch"),
    ],
)
def test_refusals_open_no_figure(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(series())
    assert not plt.get_fignums()


def test_counts_are_drawn_as_rates():
    gp = jaxgp.GP(k.RBF(), likelihood=jaxgp.likelihoods.Poisson(exposure=4))
    posterior = jaxgp.posterior(gp, X[:, 0], np.arange(20))
    axes = plot.band(posterior, draws=0)
    x, curve = axes.lines[0].get_data()
    assert_close(curve, np.exp(posterior.mean(x)), 1e-12)
    assert_close(np.asarray(axes.lines[1].get_ydata(), float), np.arange(20) / 4, 0)
    with pytest.raises(ValueError, match="needs Gaussian noise"):
        plot.calibration(posterior)


def test_effects_dates_levels_and_equal_scales():
    x, soil = np.linspace(0, 3, 30), np.array(["clay", "sand"] * 15)
    table = {"date": pd.date_range("2024-01-01", periods=30), "x": x, "soil": soil}
    kernel = k.Linear(100.0).on("x") + k.Categorical(rank=0, variance=100.0)
    posterior = jaxgp.posterior(jaxgp.GP(kernel, 1e-4), table, 2 * x + (soil == "sand"))
    line = plot.effect(posterior, "x").lines[0]
    np.testing.assert_allclose(line.get_ydata(), 2 * line.get_xdata() + 0.5, atol=1e-3)
    assert [t.get_text() for t in plot.effect(posterior, "soil").get_xticklabels()] == [
        "clay",
        "sand",
    ]
    assert "Date" in type(plot.effect(posterior, "date").xaxis.get_major_formatter()).__name__
    for stretch, aspect in ((2, 1), (1000, "auto")):
        flat = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1), np.c_[x, stretch * x], x)
        assert plot.maps(flat, resolution=4)[0].get_aspect() == aspect
