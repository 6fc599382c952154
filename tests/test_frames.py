"""pandas and Polars objects as inputs."""

import datetime
import zoneinfo

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close, model, problem

import jaxgp
from jaxgp import fixed
from jaxgp import kernels as k
from jaxgp.data.arrays import as_real

X, Y = problem(8)
libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])

# The clocks in Paris go forward between these two.
TIMES = [datetime.datetime(2024, 3, 31, hour) for hour in (0, 6)]
DAYS = np.array([19813, 19813.25])
PARIS = [
    t.replace(tzinfo=datetime.UTC).astimezone(zoneinfo.ZoneInfo("Europe/Paris")) for t in TIMES
]
SPANS = [datetime.timedelta(days=days) for days in DAYS]


@pytest.mark.parametrize("values", [TIMES, PARIS, SPANS], ids=["naive", "zoned", "durations"])
@pytest.mark.parametrize(
    "hold",
    [
        list,
        pd.Index,
        pd.Series,
        lambda values: pd.Series(values).dt.as_unit("s"),
        lambda values: pd.Series(values).dt.as_unit("ns"),
        lambda values: pd.Series(values).astype(object),
        lambda values: pd.DataFrame({"time": values, "depth": np.float32([1, 2])}),
        pl.Series,
        lambda values: pl.Series(values).dt.cast_time_unit("ms"),
        lambda values: pl.DataFrame({"time": values, "depth": np.float32([1, 2])}),
    ],
)
def test_times_are_days_since_1970_in_utc(hold, values):
    np.testing.assert_array_equal(as_real(hold(values), "X").reshape(2, -1)[:, 0], DAYS)


@libraries
def test_dates_are_midnights(library):
    assert as_real(library.Series([TIMES[1].date()]), "X") == 19813


@libraries
def test_a_model_of_times_predicts_in_any_zone(library, dtype):
    gp = jaxgp.GP(k.RBF(0.2), 0.1)
    posterior = jaxgp.posterior(gp, library.DataFrame({"time": TIMES}), library.Series([1, 2]))
    expected = jaxgp.posterior(gp, [0, 0.25], [1, 2]).mean([0, 0.25])
    assert_close(posterior.mean(library.DataFrame({"time": PARIS})), expected, 1e-6)


@libraries
@pytest.mark.parametrize("values", [[1, None], [True, None], [PARIS[0], None], [SPANS[0], None]])
def test_a_missing_value_is_refused_with_its_row(library, values):
    with pytest.raises(ValueError, match="X is nan in row 1"):
        jaxgp.posterior(model(1), library.DataFrame({"a": values}), [1, 2])


def test_nullable_and_decimal_columns_are_numbers():
    for column in (
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pl.Series([1, None], dtype=pl.Decimal(5, 2)),
    ):
        np.testing.assert_array_equal(as_real(column, "y"), [1, np.nan])


@libraries
def test_every_method_matches_columns_by_name(library):
    frame, key = library.DataFrame({"a": X[:, 0], "b": X[:, 1]}), jax.random.key(0)
    posterior = jaxgp.posterior(model(), frame, library.Series(Y))
    shuffled = library.DataFrame({"b": X[:, 1], "town": list("abcdefgh"), "a": X[:, 0]})
    for call in (
        posterior.mean,
        posterior.predict,
        posterior.components,
        lambda points: posterior.sample(key, points),
        lambda points: posterior.update(points, Y).data.X,
    ):
        assert_close(call(shuffled), call(X), 0)
        with pytest.raises(ValueError, match="fitted on .'a', 'b'."):
            call(shuffled[["b", "town"]])


@libraries
def test_the_summary_names_the_columns_that_each_term_sees(library):
    frame = library.DataFrame({"east": X[:, 0], "north": X[:, 1], "depth": Y})
    kernel = k.RBF(fixed([3, 4]), fixed(1)).on([2, 0])
    summary = str(jaxgp.optimize_hyperparams(jaxgp.GP(kernel, fixed(1), fixed(0)), frame, Y))
    rows = [line.split()[:2] for line in summary.splitlines()]
    assert ["RBF.lengthscale[depth]", "3"] in rows
    assert ["RBF.lengthscale[east]", "4"] in rows


def test_repeated_names_and_lazy_frames_are_refused():
    with pytest.raises(ValueError, match="repeated column names"):
        jaxgp.posterior(model(), pd.DataFrame(X, columns=["a", "a"]), Y)
    with pytest.raises(TypeError, match="LazyFrame.*collect"):
        jaxgp.posterior(model(), pl.DataFrame(X).lazy(), Y)


def test_gram_and_single_rows_are_matched_by_name_too():
    frame = pd.DataFrame({"a": [0.0, 1.0, 3.0], "b": [5.0, 2.0, 4.0]})
    swapped, kernel = frame[["b", "a"]], k.RBF([1, 2])
    assert_close(kernel.gram(frame, swapped), kernel.gram(frame.to_numpy()), 1e-15)
    posterior = jaxgp.posterior(jaxgp.GP(kernel), frame[:2], [1, 2])
    assert_close(*(posterior.update(each.iloc[2], 3).mean(frame) for each in (swapped, frame)), 0)
