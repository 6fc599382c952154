"""The kernels for maps, molecules, change points and categories, beside independent references."""

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import assert_close, problem
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import jaxgp
from jaxgp import GP, solvers, testing
from jaxgp import kernels as k
from jaxgp import optimize_hyperparams as tune


def drawn(kernel, X, noise, seed=0):
    root = np.linalg.cholesky(np.asarray(kernel.gram(X)) + noise * np.eye(len(X)))
    return root @ np.random.default_rng(seed).normal(size=len(X))


def test_matern_is_scipys_at_any_smoothness(rng):
    r = np.r_[np.geomspace(1e-9, 30, 500), rng.uniform(0, 4, 500)]
    for nu in [0.02, 0.1, 0.5, 1, 1 + 1e-9, 2, 2.5, 5.99, 6.01, 20, *rng.uniform(0, 12, 10)]:
        x = np.sqrt(2 * nu) * r
        expected = 2 ** (1 - nu) / special.gamma(nu) * x**nu * special.kv(nu, x)
        np.testing.assert_allclose(k.Matern(smoothness=nu).gram([0.0], r)[0], expected, rtol=1e-9)
    assert k.Matern(smoothness=0.02)(1.0, 1.0) == 1
    with pytest.raises(ValueError, match="smoothness.*within"):
        k.Matern(smoothness=1e4)


@pytest.mark.parametrize("nu", [0.3, 1.0, 3.7, 300.0])
def test_materns_derivatives_are_mpmaths(nu):
    def exact(r, nu):
        x = mpmath.sqrt(2 * nu) * r
        return 2 ** (1 - nu) / mpmath.gamma(nu) * x**nu * mpmath.besselk(nu, x)

    def ours(u):
        return k.Matern(smoothness=u[1])(0.0, u[0])

    with mpmath.workdps(30):
        found = [float(mpmath.diff(exact, (0.8, nu), n)) for n in [(1, 0), (0, 1), (2, 0), (1, 1)]]
    u = np.array([0.8, nu])
    assert_close(
        np.r_[jax.jit(jax.grad(ours))(u), jax.jit(jax.hessian(ours))(u)[0]], [np.array(found)], 1e-8
    )


def test_a_fit_finds_the_smoothness(rng):
    x = rng.uniform(0, 10, 384)
    fit = tune(GP(k.Matern()), x, drawn(k.Matern(0.7, smoothness=0.9), x, 1e-4))
    error = fit.standard_errors["kernel.smoothness"]
    assert fit.converged and error < 0.15 and abs(fit.gp.kernel.smoothness - 0.9) < 2.5 * error


def test_anisotropic_is_a_mahalanobis_distance(rng):
    X, angle = rng.normal(size=(9, 2)), np.radians(35)
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    expected = np.exp(-cdist(X, X, "mahalanobis", VI=axes.T @ np.diag([1 / 9, 4]) @ axes))
    assert_close(k.Anisotropic(k.Matern12([3, 0.5]), 35).gram(X), expected, 1e-12)
    testing.check_kernel(k.Anisotropic(k.RBF([1, 2, 3]), [10, 20, 30]), rng.normal(size=(20, 3)))


@pytest.mark.parametrize("angle", [45.0, 160.0])
def test_a_fit_finds_the_angle_and_the_ranges(angle, rng):
    X = rng.uniform(0, 1000, (256, 2)) + [5e5, 4e6]
    y = drawn(k.Anisotropic(k.Matern32([400, 80]), angle), X, 0.01)
    fit = tune(GP(k.Anisotropic(k.Matern32(100.0))), X, y)
    found, longer, shorter = fit.gp.kernel.ellipse()
    assert found == pytest.approx(angle, abs=5) and longer / shorter == pytest.approx(5, rel=0.3)
    assert f"along {found:.1f}°" in str(fit)


def test_sphere_is_right_across_the_date_line_and_at_the_poles(rng):
    X = np.r_[
        rng.uniform([-180, -90], [360, 90], (9, 2)), [[179.9, 5], [-179.9, 5], [0, 90], [77, 90]]
    ]
    arc = haversine_distances(np.radians(X[:, ::-1]))
    expected = np.exp(-2 * 6371.0088 * np.sin(arc / 2) / 3000)
    assert_close(k.Sphere(k.Matern12(3000.0)).gram(X), expected, 1e-9)
    with pytest.raises(ValueError, match="latitude is 120.* in row 1.*longitude and then"):
        jaxgp.posterior(GP(k.Sphere(k.RBF())), X, X[:, 0]).predict([[0, 0], [40, 120]])


def test_vecchia_finds_neighbours_across_the_date_line(rng):
    X = rng.uniform([-180, -40], [180, 40], (1000, 2))
    gp, Z = GP(k.Sphere(k.Matern12(2000.0)), 0.01), np.array([[179.9, 0], [200, 10]])
    y = drawn(gp.kernel, X, 0.01)
    ours = jaxgp.posterior(GP(gp.kernel, 0.01, solver=solvers.Vecchia(10)), X, y).predict(Z)
    assert_close(ours, jaxgp.posterior(gp, X, y).predict(Z), 0.03)


def test_a_change_point_finds_the_niles_1898():
    nile = sm.datasets.nile.load_pandas().data
    fit = tune(GP(k.ChangePoint(column="year")), nile[["year"]], nile.volume)
    assert 1897.5 < fit.gp.kernel.location < 1899.5
    assert_close(fit.posterior.mean([1880, 1950]), [np.array([1097.75, 849.97])], 0.01)


def test_a_change_point_is_its_formula(rng):
    X = rng.normal(size=(7, 2))
    s, before, after = special.expit((X[:, 1] - 0.2) / 0.5), k.RBF(), k.Linear()
    expected = np.outer(1 - s, 1 - s) * before.gram(X) + np.outer(s, s) * after.gram(X)
    assert_close(k.ChangePoint(before, after, 0.2, 0.5, column=1).gram(X), expected, 1e-13)


def test_tanimoto_is_jaccards_on_bits_and_takes_other_numbers(rng):
    bits = rng.random((70, 40)) < 0.2
    bits[:2] = False
    assert_close(k.Tanimoto(2.0).gram(bits), 2 * (1 - cdist(bits, bits, "jaccard")), 1e-15)
    X = 300 * rng.random((70, 4))
    G = X @ X.T
    assert_close(k.Tanimoto().gram(X), G / (np.diag(G)[:, None] + np.diag(G) - G), 1e-13)
    testing.check_kernel(k.Tanimoto(), bits[1:20])


def test_categorical_tasks_are_coregions_outputs(rng):
    (x, y), task = problem(30, 1), rng.integers(0, 3, 30)
    values = {"mixing": rng.normal(size=(3, 1)), "variance": np.array([0.1, 0.2, 0.3])}
    table = pd.DataFrame({"task": np.array(["oak", "ash", "elm"])[task], "x": x[:, 0]})
    tasks = k.Categorical(["oak", "ash", "elm"], **values).on("task") * k.RBF().on("x")
    wide = y[:, None] * np.ones(3), task[:, None] == np.arange(3)
    expected = jaxgp.log_marginal_likelihood(
        GP(k.Coregion(3, **values) * k.RBF(), 0.1), x, wide[0], mask=wide[1]
    )
    assert_close(jaxgp.log_marginal_likelihood(GP(tasks, 0.1), table, y), expected, 1e-12)
    numbered = GP(k.Categorical(**values).on(0) * k.RBF().on(1), 0.1)
    assert_close(jaxgp.log_marginal_likelihood(numbered, np.c_[task, x], y), expected, 1e-12)
    with pytest.raises(ValueError, match="X is 3.0 in row 0.*0 to 2"):
        jaxgp.posterior(numbered, np.c_[task, x], y).mean([[3, 0]])
    testing.check_kernel(k.Categorical(**values), np.arange(3))


def test_a_fit_learns_which_levels_are_opposed(rng, tmp_path):
    table = pd.DataFrame({"x": rng.uniform(0, 10, 128), "site": rng.choice(list("abc"), 128)})
    y = np.sin(table.x) * table.site.map({"a": 1, "b": -1, "c": 1}) + 0.05 * rng.normal(size=128)
    fit = tune(GP(k.Categorical() * k.RBF().on("x")), table, y)
    B = np.asarray(fit.gp.kernel.parts[0].matrix)
    assert_close(B / np.sqrt(np.outer(np.diag(B), np.diag(B))), np.outer(*[[1.0, -1, 1]] * 2), 0.05)
    assert "Categorical.variance[b]" in str(fit)
    jaxgp.save(tmp_path / "fit", fit)
    assert_close(
        jaxgp.load(tmp_path / "fit").posterior.mean(table), fit.posterior.mean(table), 1e-9
    )
    some = table.site != "a"  # The levels keep their meaning on data that lacks one.
    part = jaxgp.posterior(GP(fit.gp.kernel, 0.01), table[some], y[some]).mean(table[some])
    assert np.abs(part - y[some]).max() < 0.2
