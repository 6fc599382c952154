"""`Vecchia`, `Grid`, and what `Iterative` takes from the first."""

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_moments, matern52, model, problem
from jax.flatten_util import ravel_pytree
from scipy import stats
from scipy.spatial.distance import cdist

import jaxgp
from jaxgp import GP, likelihoods, solvers
from jaxgp import kernels as k
from jaxgp.solvers.iterative import control
from jaxgp.solvers.vecchia import search
from jaxgp.solvers.vecchia.trees import Neighbourhoods

KEY = jax.random.key(0)
evidence = jaxgp.log_marginal_likelihood


def by(solver, gp=None):
    return (gp or model()).with_solver(solver)


def field(n, lengthscale=0.2, seed=0):
    """Points in the unit square, and an exact draw of an exponential field with noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((n, 2))
    K = np.exp(-cdist(X / lengthscale, X / lengthscale)) + 0.01 * np.eye(n)
    return X, np.linalg.cholesky(K) @ rng.normal(size=n)


def lattice(*shape, seed=0):
    """A fifth of its nodes are missing, and the rest are shuffled."""
    rng = np.random.default_rng(seed)
    nodes = np.argwhere(np.ones(shape)) * [0.3, 0.5, 0.7][: len(shape)] + 1
    nodes = rng.permutation(nodes)
    seen = len(nodes) * 4 // 5
    return nodes[:seen], np.sin(nodes[:seen].sum(1)) + 0.1 * rng.normal(size=seen), nodes


@pytest.mark.parametrize("seed", range(4))
def test_neighbours_are_the_nearest_earlier_rows(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 12, (300, seed + 1)).astype(float)  # With many ties and repeats.
    observed = rng.random(300) < 0.9
    rows = Neighbourhoods(X, observed, np.ones(seed + 1))
    assert sorted(rows.order) == list(np.flatnonzero(observed))
    distances = cdist(rows.points, rows.points)
    for place, found in enumerate(rows.earlier(np.arange(len(rows.order)), 7)):
        assert set(found) - {-1} == set(rows.order[np.argsort(distances[place, :place])[:7]])
    for found in rows.around(X[:20] + 0.5, 8, 8):
        assert len(set(found)) == 16 and observed[found].all()


def test_the_evidence_is_the_product_of_its_conditionals():
    (X, y), gp = problem(150), jaxgp.initialize(by(solvers.Vecchia(5)), *problem(150))
    rows = Neighbourhoods(X, np.ones(150, bool), np.asarray(gp.solver.lengthscale))
    A, total = np.asarray(matern52(X, X, gp.kernel.lengthscale, 1.3)) + 0.1 * np.eye(150), 0
    for i, near in zip(rows.order, rows.earlier(np.arange(150), 5), strict=True):
        near = near[near >= 0]
        b = np.linalg.solve(A[np.ix_(near, near)], A[near, i])
        total += stats.norm.logpdf(
            y[i], 0.2 + b @ (y[near] - 0.2), (A[i, i] - b @ A[near, i]) ** 0.5
        )
    assert gp.solver.lengthscale[1] / gp.solver.lengthscale[0] == pytest.approx(2, rel=0.05)
    assert_close(evidence(gp, X, y), total, 1e-12)
    order = np.random.default_rng(0).permutation(150)
    assert_close(evidence(gp, X[order], y[order]), total, 1e-12)


def test_the_score_has_the_gradient_and_nearly_fishers_information():
    X, y = field(400)
    solver = solvers.Vecchia(10)

    def family(u):
        kernel = k.Matern12(0.2 * jax.numpy.exp(u[0]), jax.numpy.exp(u[1]))
        noise = 0.01 * jax.numpy.exp(u[2]) * np.ones(400)
        return solvers.Problem(kernel, jax.numpy.asarray(X), (y - u[3])[:, None], noise, None)

    @jax.jit
    def both(u):
        ready = solver.prepare(family(0 * u))
        return ready.score(family, u), jax.value_and_grad(lambda u: ready.evidence(family(u)))(u)

    (*found, information), expected = both(np.zeros(4))
    assert_close(found, expected, 1e-10)
    A, dA = family(np.zeros(4)).matrix(), jax.jacfwd(lambda u: family(u).matrix())(np.zeros(4))
    ratios = np.linalg.solve(A, np.moveaxis(dA, 2, 0))
    fisher = np.einsum("iab,iba->i", ratios, ratios) / 2 + [0, 0, 0, np.linalg.inv(A).sum()]
    np.testing.assert_allclose(np.diag(information), fisher, rtol=0.2)


def test_predictions_in_a_large_gap_are_near_the_exact_ones_and_never_surer():
    X, y = field(2500)
    is_seen = np.linalg.norm(X - 0.5, axis=1) > 0.3
    gp, Z = GP(k.Matern12(0.5), 0.01), X[~is_seen][:64]
    ours, exact = (
        jaxgp.posterior(each, X[is_seen], y[is_seen]).predict(Z)
        for each in (by(solvers.Vecchia(), gp), gp)
    )
    # The 120 nearest rows alone give 1.053 and 0.2².
    assert (
        np.all(exact.variance <= ours.variance) and np.mean(ours.variance / exact.variance) < 1.03
    )
    assert np.mean((ours.mean - exact.mean) ** 2 / exact.variance) < 0.15**2


def test_draws_have_the_stated_covariance_and_a_prior_draw_is_a_field():
    (X, y), Z = field(300), field(6, seed=1)[0] / 3
    gp = GP(k.Matern12(0.2) + k.White(0.05), 0.1, solver=solvers.Vecchia(10))
    posterior = jaxgp.posterior(gp, X, y)
    assert_moments(posterior.sample(KEY, Z, 3000), *posterior.predict(Z, full_cov=True), slack=0.02)
    draws = gp.sample(KEY, X, 3000)
    assert_moments(draws[:, :12], 0, gp.kernel.gram(X[:12]), slack=0.02)


def test_a_fit_finds_its_neighbours_in_the_tuned_lengthscales(tmp_path):
    X, y = field(1500, np.array([0.05, 1.5]))
    X = X * [1e3, 1e-2] + [5e5, 0]
    fit = jaxgp.optimize_hyperparams(GP(k.Matern12(), solver=solvers.Vecchia(10)), X, y)
    ratios = np.asarray(fit.gp.solver.lengthscale / fit.gp.kernel.lengthscale)
    assert fit.converged and ratios[0] == pytest.approx(ratios[1], rel=0.3)
    truth = GP(k.Matern12([50, 0.015]), 0.01)
    assert evidence(by(solvers.Dense(), fit.gp), X, y) > evidence(truth, X, y) - 0.5
    misses = search._pattern.cache_info().misses
    assert_close(evidence(fit.gp, X, y), fit.log_marginal_likelihood, 1e-12)
    assert search._pattern.cache_info().misses == misses
    jaxgp.save(tmp_path / "fit", fit)
    assert_close(
        jaxgp.load(tmp_path / "fit").posterior.mean(X[:9]), fit.posterior.mean(X[:9]), 1e-12
    )


@pytest.mark.parametrize("inference", [jaxgp.Variational, jaxgp.Laplace])
@pytest.mark.parametrize(
    "solver", [solvers.Vecchia, lambda: solvers.Grid(rank=16)], ids=["Vecchia", "Grid"]
)
def test_counts_are_near_the_dense_ones(solver, inference, rng):
    X, f, _ = lattice(25, 20)
    y = rng.poisson(np.exp(1 + f))
    gp = GP(k.Matern12(2.0), likelihood=likelihoods.Poisson(), inference=inference())
    ours, exact = (
        jaxgp.posterior(each, X, y).predict(X[:32] + 0.1) for each in (by(solver(), gp), gp)
    )
    assert np.max((ours.mean - exact.mean) ** 2 / exact.variance) < 0.1**2
    np.testing.assert_allclose(ours.variance, exact.variance, rtol=0.01)


def test_correlated_outputs_and_noise_free_repeats():
    (X, y), Z = problem(12), problem(3, seed=1)[0]
    gp = GP(k.Coregion(2, mixing=[[1], [-1]], variance=0.5) * k.Matern32(), 0.1)
    found = [jaxgp.posterior(each, X, np.c_[y, -y]) for each in (by(solvers.Vecchia(23), gp), gp)]
    assert_close(*((p.log_marginal_likelihood, p.predict(Z)) for p in found), 1e-10)
    x = np.linspace(0, 1, 100).repeat(2)
    posterior = jaxgp.posterior(GP(k.RBF(0.3), 0.0, solver=solvers.Vecchia()), x, np.sin(6 * x))
    assert posterior.jitter > 0
    assert_close(posterior.mean(x + 0.003), np.sin(6 * x + 0.018), 1e-5)


def test_neighbours_cut_the_iterations_and_leave_the_gradient_right():
    (X, y), gp = field(1500), GP(k.Matern12(0.2), 0.01)
    low_rank, both = (by(solvers.Iterative(rank=32, neighbours=m), gp) for m in (0, 30))
    counts = [jaxgp.posterior(each, X, y).diagnostics["iterations"] for each in (low_rank, both)]
    assert counts[1] <= 8 and counts[0] > 50
    found, expected = (ravel_pytree(jax.grad(evidence)(each, X, y))[0] for each in (both, gp))
    assert np.abs((found - expected) * ravel_pytree(gp)[0]).max() < 0.1  # Nats, for a factor of e.


def test_the_gradients_leaner_control_is_exact_where_the_low_rank_is(monkeypatch):
    monkeypatch.setattr(control, "MOST_ENTRIES", 0)
    x, y, mask = np.linspace(0, 4, 701), problem(701)[1], np.arange(701) % 7 > 0
    gp = GP(k.RBF(0.7) + k.White(0.01), 0.05)
    gradient = jax.jit(jax.grad(lambda gp: evidence(gp, x, y, mask=mask)))
    assert_close(gradient(by(solvers.Iterative(1e-9, rank=64), gp)), gradient(gp), 1e-5)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((150,), lambda: k.Matern52(2.0) * k.Cosine(3.0)),
        ((7, 5, 6), lambda: k.Matern12([1, 2, 3]) + k.Cosine([3, 4, 5]).on([2, 0, 1])),
    ],
    ids=["one axis", "three axes"],
)
def test_grid_means_on_and_off_the_nodes(shape, kernel):
    X, y, nodes = lattice(*shape)
    X, y = np.r_[X, X[:3]], np.r_[y, y[:3] + 0.1]  # Repeats
    gp, Z = GP(kernel(), 0.05), np.r_[nodes, nodes[:64] + 0.01, nodes[:64] + 30]
    ours = jaxgp.posterior(by(solvers.Grid(1e-10, rank=8, neighbours=4), gp), X, y)
    assert_close(ours.mean(Z), jaxgp.posterior(gp, X, y).mean(Z), 1e-8)


def test_a_grid_is_kept_for_traced_rows_grows_with_updates_and_is_saved(tmp_path):
    X, y, _ = lattice(8, 6)
    X = np.c_[X.round(6), np.random.default_rng(0).random(len(X))]  # Only the mean sees the last.
    gp = GP(k.Matern32(1, 1).on([0, 1]), 0.1, jaxgp.means.Linear(0.1, 0, 0))
    grid, more = by(solvers.Grid(1e-10), gp), (X[:2] + [3, 0, 0], y[:2])
    with pytest.raises(ValueError, match="traced X.*initialize"):
        jax.jit(evidence)(grid, X, y)
    ready = jaxgp.initialize(grid, X, y)
    assert_close(jax.jit(evidence)(ready, X, y), evidence(gp, X, y), 1e-8)
    assert np.isnan(jax.jit(evidence)(ready, X + 0.1 * np.eye(len(X), 3), y))
    with pytest.raises(TypeError, match="no derivative in X"):
        jax.grad(evidence, 1)(ready, X, y)
    jaxgp.save(tmp_path / "grid", jaxgp.posterior(grid, X, y).update(*more))
    expected = jaxgp.posterior(gp, X, y).update(*more).mean(X)
    assert_close(jaxgp.load(tmp_path / "grid").mean(X), expected, 1e-8)


def test_a_large_grids_fit_and_variances():
    nodes = np.argwhere(np.ones((120, 110)))
    truth = GP(k.Matern12([10, 20], 4), 0.04, solver=solvers.Vecchia())
    rng = np.random.default_rng(0)
    f, is_seen = np.asarray(truth.sample(KEY, nodes)[0]), rng.random(len(nodes)) < 0.8
    y = f[is_seen] + 0.2 * rng.normal(size=is_seen.sum())
    fit = jaxgp.optimize_hyperparams(GP(k.Matern12(), solver=solvers.Grid()), nodes[is_seen], y)
    mean, variance = fit.posterior.predict(nodes[~is_seen])
    assert fit.converged and fit.gp.noise_variance == pytest.approx(0.04, rel=0.3)
    assert np.mean((mean - f[~is_seen]) ** 2 / variance) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("decimals", [3, 4])
def test_rounded_coordinates_give_what_exact_ones_do(decimals, rng):
    x = np.arange(241) / 12
    gp, y = GP(k.RBF(0.5), 1e-4), np.sin(x) + 0.01 * rng.normal(size=241)
    found = jaxgp.posterior(by(solvers.Grid(1e-9, 1e-10), gp), x.round(decimals), y)
    assert_close(found.predict(x.round(decimals)), jaxgp.posterior(gp, x, y).predict(x), 1e-5)


STRAY = lattice(8, 6)[0]
STRAY[17, 1] += 0.137


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (k.Matern32, STRAY, "in row 17, column 1.*steps of about 0.5"),
        (k.RBF, problem(50)[0], "on a lattice.*Vecchia"),
        (k.Matern32, lattice(8, 6)[0] ** 2, "Uneven axes.*product"),
        (k.Linear, lattice(8, 6)[0], "cannot use Linear"),
        (k.RBF, np.eye(4), "up to three axes"),
        (
            k.Matern32,
            np.array([[0, 0], [1, 1], [2, 2], [900, 900]]),
            "too few for its 811,801.*row 3",
        ),
        (lambda: k.Coregion(2) * k.RBF(), np.arange(5), "no correlated outputs"),
    ],
)
def test_grid_refusals(kernel, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evidence(GP(kernel(), solver=solvers.Grid()), X, np.zeros(len(X)))


@pytest.mark.parametrize("count", [0, 2.5, True])
def test_neighbours_are_counted(count):
    with pytest.raises(ValueError, match="neighbours must be a whole number"):
        solvers.Vecchia(count)
