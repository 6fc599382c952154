"""Labelled data: names, categories, dates, units and masks; and sums over sets of points."""

import io

import astropy.units as u
import jax
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
from astropy.table import QTable
from astropy.utils.masked import Masked
from helpers import assert_close, model, problem

import jaxgp
from jaxgp import GP, means, solvers, testing
from jaxgp import kernels as k
from jaxgp.inference.trend import marked
from jaxgp.sklearn import GPRegressor

X, Y = problem(24)
SOIL = np.array(["clay", "sand", "löss"])[np.arange(24) % 3]
TABLE = pd.DataFrame({"a": X[:, 0], "soil": SOIL, "b": X[:, 1]})
ONE_HOT = np.c_[X[:, 0], (SOIL[:, None] == np.unique(SOIL)) / 2**0.5, X[:, 1]]
DATES = pd.date_range("1959-01-01", periods=24, freq="MS")
evidence = jaxgp.log_marginal_likelihood


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: table,
        lambda table: table.astype({"soil": "category"}),
        lambda table: table.assign(soil=pd.Categorical(np.arange(24) % 3 * 10)),
        lambda table: table.assign(soil=table.soil.str.normalize("NFD") + " "),
        pl.from_pandas,
        lambda table: pl.from_pandas(table).cast({"soil": pl.Categorical}),
        pa.table,
        lambda table: pa.table(table.astype({"soil": "category"})),
        lambda table: table.to_dict("list"),
        lambda table: table.to_numpy().tolist(),
    ],
)
def test_a_category_is_indicators_with_one_lengthscale(hold):
    ours = jaxgp.posterior(GP(k.Matern32([1, 2, 3]) + k.Linear(0.5), 0.1), hold(TABLE), Y)
    plain = jaxgp.posterior(GP(k.Matern32([1, 2, 2, 2, 3]) + k.Linear(0.5), 0.1), ONE_HOT, Y)
    assert_close(ours.predict(hold(TABLE)), plain.predict(ONE_HOT), 1e-12)


def test_a_fit_to_a_category_does_not_depend_on_its_labels_and_is_saved(tmp_path, compilations):
    y, gp = Y + (SOIL == "sand"), GP(k.Matern52(), mean=means.Linear())
    fit = jaxgp.optimize_hyperparams(gp, TABLE, y)
    other = TABLE.rename(columns={"a": "z"}).replace({"clay": "till"})
    with compilations() as compiled:
        again = jaxgp.optimize_hyperparams(gp, other, y)
    assert not compiled and fit.gp.kernel.lengthscale.shape == (3,)
    assert_close(again.posterior.predict(other), fit.posterior.predict(TABLE), 1e-6)
    jaxgp.save(tmp_path / "fit", fit)
    loaded, swapped = jaxgp.load(tmp_path / "fit"), TABLE[["b", "soil", "a"]]
    assert loaded.posterior.schema == fit.posterior.schema
    assert_close(
        jaxgp.posterior(loaded.gp, swapped, y).mean(TABLE), fit.posterior.mean(swapped), 1e-9
    )


def test_an_unseen_level_is_refused_unless_it_was_declared():
    gp, new = GP(k.RBF(0.01).on("soil"), 0.1), TABLE[:1].assign(soil="peat")
    with pytest.raises(ValueError, match="level 'peat' in row 0.*'clay', 'löss', 'sand'"):
        jaxgp.posterior(gp, TABLE, Y).predict(new)
    declared = TABLE.assign(soil=pd.Categorical(SOIL, ["clay", "peat", "sand", "löss"]))
    assert np.ravel(jaxgp.posterior(gp, declared, Y).predict(new)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="level 0 in row 0.*encoded"):
        jaxgp.posterior(gp, TABLE, Y).predict(np.zeros((1, 3)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,5", "2,25", "3"], "numbers as text.*'1,5'"),
        (["1.5", "2", "n.d."], "numbers as text.*'n.d.'"),
        (["1 200", "$3,000.50", "12%"], "numbers as text"),
        (["03.01.2020", "04.01.2020", "05.01.2020"], "dates as text"),
        (["Jan 5, 2020", "Feb 6, 2020", "Mar 7, 2020"], "dates as text"),
        (["3 févr. 2020", "4 août 2020", "5 déc. 2020"], "dates as text"),
        (["2020Q1", "2020Q2", "2020Q3"], "dates as text"),
        (["1.234,5", "EUR 12,50", "1.0D+03"], "numbers as text"),
        (["1 de enero de 2020", "10h30", "1/2/20"], "dates as text"),
        (["n.d.", "<0.2", "1.5"], "numbers as text.*'<0.2'"),
        (["oak", "", "ash"], "nan in row 1.*'v'"),
    ],
)
def test_text_from_a_csv_never_becomes_a_category_by_mistake(cells, message):
    table = pd.read_csv(io.StringIO("w;v\n" + "\n".join(f"1;{c}" for c in cells)), sep=";")
    with pytest.raises((TypeError, ValueError), match=message):
        evidence(GP(k.RBF()), table, [1, 2, 3])


def test_one_row_is_matched_by_name_and_groups_keep_their_declared_order():
    posterior = jaxgp.posterior(GP(k.RBF(), 0.1), TABLE, Y)
    for row in (TABLE.iloc[3][::-1], TABLE.iloc[3].to_dict()):
        assert_close(posterior.mean(row), posterior.mean(TABLE[3:4]), 0)
        assert_close(posterior.update(row, 1.0).data.X[24], posterior.data.X[3], 0)
    bins = pd.cut(10 * np.abs(TABLE.a), [0, 5, 10, 100])
    expected = pd.Series(posterior.mean(TABLE)).groupby(bins, observed=True).mean().values
    assert_close(posterior.average(TABLE, groups=bins).mean, expected, 1e-12)


def test_a_summary_shows_dates_and_the_names_of_outputs():
    gp = GP(k.ChangePoint(location=jaxgp.fixed(pd.Timestamp("1960-02-03")), width=jaxgp.fixed(9)))
    summary = str(jaxgp.optimize_hyperparams(gp, DATES, pd.DataFrame({"zinc": Y, "lead": Y**2})))
    assert "1960-02-03" in summary and "noise_variance[lead]" in summary


def test_units_that_would_be_dropped_are_refused():
    with pytest.raises(TypeError, match="period is in h.*plain number"):
        k.Periodic(period=24 * u.h)
    for table in ({"lon": Y * u.rad, "lat": Y * u.rad}, {"lat": Y, "lon": Y}):
        with pytest.raises(ValueError, match="longitude and then latitude, in degrees"):
            evidence(GP(k.Sphere(k.RBF())), table, Y)


def test_a_file_read_with_the_wrong_separator_is_named():
    table = pd.read_csv(io.StringIO("a;b\n1;2\n3;4"))
    with pytest.raises(ValueError, match="no columns.*separator"):
        evidence(GP(k.RBF()), table.iloc[:, :-1], table.iloc[:, -1])


def test_columns_by_name():
    def named(a, b):
        return GP(
            k.RBF([1, 2]).on([b, a]),
            jaxgp.noise.Interpolated(2, b, [0.1, 0.2]),
            means.Linear(0.3, columns=a),
        )

    assert_close(evidence(named("a", "b"), TABLE, Y), evidence(named(0, 1), X, Y), 1e-13)
    with pytest.raises(ValueError, match="column 'c'.*'a', 'soil', 'b'"):
        evidence(named("c", "b"), TABLE, Y)
    with pytest.raises(ValueError, match="column '.'.*not a table"):
        evidence(named("a", "b"), X, Y)
    with pytest.raises(ValueError, match="category has no slope"):
        evidence(named("soil", "b"), TABLE, Y)


def test_shuffled_indexes_are_refused():
    table, y = pd.DataFrame(X).sample(frac=1, random_state=0), pd.Series(Y)
    for call in (lambda: evidence(model(), table, y), lambda: GPRegressor().fit(table, y)):
        with pytest.raises(ValueError, match=r"different orders.*y.loc\[X.index\]"):
            call()
    with pytest.raises(ValueError, match="different orders"):
        evidence(model(), {"a": y, "b": table[1]}, Y)
    assert_close(evidence(model(), table, y.loc[table.index]), evidence(model(), X, Y), 1e-12)


def test_outputs_are_matched_by_name():
    y = pd.DataFrame({"p": Y, "q": 5 - Y})
    posterior, y_var = jaxgp.posterior(model(), X, y), pd.DataFrame({"q": Y**2, "p": 0 * Y})
    found = posterior.log_predictive_density(X, y[["q", "p"]], y_var=y_var)
    assert_close(
        found, posterior.log_predictive_density(X, y.values, y_var=y_var.values[:, ::-1]), 0
    )
    assert_close(posterior.update(X, y[["q", "p"]]).data.y[24:48], y.values, 0)


@pytest.mark.parametrize(
    "hold",
    [
        lambda d: d.to_period("M"),
        lambda d: pd.Series(d.to_period("M")),
        lambda d: pa.table({"t": d}),
    ],
)
def test_dates_refuse_plain_numbers(hold):
    posterior, days = (
        jaxgp.posterior(GP(k.RBF(90.0), 0.1), hold(DATES), Y),
        DATES.to_julian_date() - 2440587.5,
    )
    expected = jaxgp.posterior(GP(k.RBF(90.0), 0.1), days.values, Y).mean(days.values)
    assert_close(posterior.mean(DATES), expected, 1e-12)
    assert_close(posterior.mean(jaxgp.encoded(days)), expected, 1e-12)
    assert_close(jax.jit(posterior.mean)(days.values), expected, 1e-12)
    with pytest.raises(TypeError, match="plain numbers.*jaxgp.encoded"):
        posterior.predict(1995.5)
    with pytest.raises(TypeError, match="date values, but was plain numbers"):
        jaxgp.posterior(GP(k.RBF()), DATES.year, Y).mean(DATES)


@pytest.mark.parametrize("unit", [u.Unit, pint.UnitRegistry().Unit], ids=["astropy", "pint"])
def test_units_are_converted_or_refused(unit):
    t, gp = X[:, 0], GP(k.RBF(), 0.1)
    posterior = jaxgp.posterior(
        gp, t * unit("day"), Y * unit("m"), y_var=np.full(24, 100.0) * unit("cm") ** 2
    )
    plain = jaxgp.posterior(gp, t, Y, y_var=0.01)
    found = posterior.log_predictive_density(24 * t * unit("hour"), 100 * Y * unit("cm"))
    assert_close(found, plain.log_predictive_density(t, Y), 1e-12)
    for call in (lambda: posterior.mean(t * unit("m")), lambda: plain.mean(t * unit("hour"))):
        with pytest.raises(TypeError, match="when the model was fitted"):
            call()


def test_an_astropy_table_has_a_unit_for_each_column():
    posterior = jaxgp.posterior(model(), QTable({"t": X[:, 0] * u.day, "r": X[:, 1] * u.km}), Y)
    asked = QTable({"r": 1000 * X[:, 1] * u.m, "t": X[:, 0] * u.day})
    assert_close(posterior.mean(asked), jaxgp.posterior(model(), X, Y).mean(X), 1e-12)


@pytest.mark.parametrize("masked", [np.ma.array, Masked])
def test_a_masked_y_is_honoured(masked):
    hidden = np.arange(24) % 5 == 0
    y, expected = (
        masked(np.where(hidden, 1e3, Y), mask=hidden),
        jaxgp.posterior(model(), X[~hidden], Y[~hidden]).mean(X),
    )
    estimator = GPRegressor(model().kernel, noise_variance=0.1, mean=0.2, optimize=False)
    assert_close(estimator.fit(X, y).predict(X), expected, 1e-12)
    for mask in (None, np.isfinite(y)):
        assert_close(jaxgp.posterior(model(), X, y, mask=mask).mean(X), expected, 1e-12)


def test_an_estimator_takes_categories_and_names():
    kernel = k.RBF([1, 2], 1).on(["soil", "b"])
    estimator = GPRegressor(kernel, noise_variance=0.1, mean=0.0, optimize=False).fit(TABLE, Y)
    assert_close(
        estimator.predict(TABLE), jaxgp.posterior(GP(kernel, 0.1), TABLE, Y).mean(TABLE), 1e-12
    )


def test_state_space_with_covariates_keeps_the_contract():
    kernel = k.Matern32().on(1) * (1 + k.Linear(0.5).on(0)) + k.Cosine(3.0).on(1) + k.White(0.01)
    testing.check_solver(solvers.StateSpace(), kernel, X)


def test_state_space_takes_a_covariate_for_the_mean_alone_and_correlated_bands(rng):
    (t, y), Z = problem(60), problem(5, seed=1)[0]
    y, mask = np.c_[y, -2 * y, y**2], rng.random((60, 3)) < 0.5
    bands = k.Coregion(3, mixing=[[1], [-2], [0.5]], variance=0.3) * k.Matern32().on(0)

    @jax.jit
    def answers(gp):
        posterior = jaxgp.posterior(gp, t, y, mask=mask)
        return jax.value_and_grad(evidence)(gp, t, y, mask=mask), posterior.predict(Z)

    for kernel in (k.Matern32().on(0), bands + k.Matern12(3.0).on(0)):
        gps = [
            GP(kernel, 0.1, means.Linear(0.3, columns=1), solver=s)
            for s in (solvers.StateSpace(), solvers.Dense())
        ]
        assert_close(*map(answers, gps), 1e-9)


SOLVERS = {
    "Dense": solvers.Dense,
    "StateSpace": solvers.StateSpace,
    "Inducing": lambda: solvers.Inducing(12),
    "Iterative": lambda: solvers.Iterative(1e-10, 1e-12),
    "Vecchia": lambda: solvers.Vecchia(2),
    "outputs": solvers.Dense,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_sums_are_those_of_the_joint_prediction(name, rng):
    kernel, y = k.Matern32() + k.White(0.05), Y
    if name == "outputs":
        kernel, y = k.Coregion(2, mixing=[[1], [-1]], variance=0.5) * k.Matern32(), np.c_[Y, Y**2]
    posterior = jaxgp.posterior(
        marked(GP(kernel, 0.1, means.Linear(), solver=SOLVERS[name]())), X[:, 0], y
    )
    Z, groups, weights = rng.normal(size=40), rng.choice(["c", "a", "b"], 40), rng.random(40)
    W = (groups == np.array([*"abc"])[:, None]) * weights
    mean, covariance = posterior.predict(Z, full_cov=True)
    pattern = "gm,mpnp,gn->gp" if name == "outputs" else "gm,mn,gn->g"
    expected = W @ mean, np.einsum(pattern, W, covariance, W)
    assert_close(posterior.total(Z, groups=groups, weights=weights), expected, 1e-9)
    if name == "Dense":
        assert_close(posterior.average(Z), (mean.mean(), covariance.mean()), 1e-12)
