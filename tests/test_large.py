"""What is particular to `Inducing`, `WeightSpace` and `Iterative`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_close, matern52, model, problem
from jax.flatten_util import ravel_pytree
from sklearn.linear_model import Ridge

import jaxgp
from jaxgp import fixed, solvers
from jaxgp import kernels as k
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.products import product
from jaxgp.modules import evolve
from jaxgp.solvers.iterative.conjugate_gradients import conjugate_gradients
from jaxgp.tuning import schedule

both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))


def titsias(gp, X, y):
    """The bound from its definition, with n x n matrices."""
    Z, args = gp.solver.points, (gp.kernel.lengthscale, gp.kernel.variance)
    Q = matern52(X, Z, *args) @ jnp.linalg.solve(matern52(Z, Z, *args), matern52(Z, X, *args))
    A = Q + gp.noise_variance * jnp.eye(len(X))
    density = jax.scipy.stats.multivariate_normal.logpdf(y, gp.mean + 0 * y, A)
    return density - jnp.sum(gp.kernel.variance - jnp.diagonal(Q)) / (2 * gp.noise_variance)


def test_the_bound_has_its_value_gradient_and_curvature():
    (X, y), Z = problem(1031), problem(130, seed=1)[0]  # Two chunks, the second with padding.
    flat, unravel = ravel_pytree((evolve(model(), solver=solvers.Inducing(Z)), X, y))
    way = np.random.default_rng(0).normal(size=flat.shape)

    def derivatives(bound):
        value = jax.value_and_grad(lambda u: bound(*unravel(u)))
        (value, gradient), (_, bend) = jax.jit(lambda u: jax.jvp(value, (u,), (way,)))(flat)
        return value, unravel(gradient), bend

    assert_close(derivatives(jaxgp.log_marginal_likelihood), derivatives(titsias), 1e-7)


def test_far_more_points_than_needed_leave_the_gradient_exact():
    (X, y), kernel = problem(150, 1), k.RBF(0.7) + 0.5
    crowded = jaxgp.GP(kernel, 0.05, solver=solvers.Inducing(np.linspace(-4, 4, 150)))
    ours, dense = (both(gp, X, y) for gp in (crowded, jaxgp.GP(kernel, 0.05)))
    assert_close((ours[0], ours[1].kernel), (dense[0], dense[1].kernel), 1e-6)


def test_the_bounds_close_in_on_the_evidence():
    X, y = problem(2500, 1)
    exact = jaxgp.log_marginal_likelihood(jaxgp.GP(k.RBF(0.5), 0.05), X, y)
    few, many = (
        jaxgp.posterior(jaxgp.GP(k.RBF(0.5), 0.05, solver=solvers.Inducing(m)), X, y)
        for m in (10, 30)
    )
    for posterior in (few, many):
        bound = posterior.log_marginal_likelihood
        assert bound < exact < bound + posterior.diagnostics["gap"]
    assert many.diagnostics["gap"] < 0.1 < 100 < few.diagnostics["gap"]


def test_chosen_points_are_lapacks_pivots_in_any_row_order():
    (X, y), kernel = problem(90), k.RBF() + k.Linear()
    gp = jaxgp.GP(k.RBF(1, 1) + k.Linear(1, 0), 0.1, solver=solvers.Inducing(12))
    pivots = scipy.linalg.lapack.dpstrf(np.asarray(kernel.gram(X)))[1][:12] - 1
    for rows in (slice(None), slice(None, None, -1)):
        assert_close(jaxgp.initialize(gp, X[rows], y[rows]).solver.points, X[pivots], 0)


def test_inducing_in_float32_is_float64s_on_julian_dates():
    (X, y), days = problem(3000, 1), np.linspace(-4, 4, 200)
    found = []
    for dtype, epoch in ((np.float32, 0), (None, 2_460_000)):
        with jax.enable_x64(False):
            gp = jaxgp.GP(k.RBF(0.5), 0.05, solver=solvers.Inducing(epoch + days), dtype=dtype)
            posterior = jax.jit(lambda gp, X=epoch + X: jaxgp.posterior(gp, X, y))(gp)
            found.append(jax.device_get(posterior.predict(epoch + days[50:150])))
            found.append(float(posterior.log_marginal_likelihood))
    assert np.max(np.abs(found[0].mean - found[2].mean) / found[2].variance ** 0.5) < 0.05
    np.testing.assert_allclose(found[0].variance, found[2].variance, rtol=0.05)
    assert found[1] == pytest.approx(found[3], abs=0.5)


def test_a_fit_moves_points_unless_they_are_fixed():
    X, y = problem(200, 1)
    start = np.linspace(-1, 1, 8)[:, None]
    held, tuned = (
        jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF(), solver=solvers.Inducing(points)), X, y)
        for points in (fixed(start), start)
    )
    assert np.array_equal(held.gp.solver.points, start)
    assert np.ptp(tuned.gp.solver.points) > 1.5 * np.ptp(start)
    assert tuned.converged
    assert tuned.log_marginal_likelihood > held.log_marginal_likelihood + 1
    assert_close(jaxgp.log_marginal_likelihood(tuned.gp, X, y), tuned.log_marginal_likelihood, 1e-9)
    assert "upper one is higher" in str(tuned)


@pytest.mark.parametrize(
    ("solver", "n", "limit"),
    [
        (lambda: solvers.Inducing(np.ones((512, 8))), 2_000_000, 5e8),
        (solvers.Iterative, 20_000, 8e8),
    ],
    ids=["Inducing", "Iterative"],
)
def test_gradients_hold_no_large_matrix(solver, n, limit):
    X, y = jax.ShapeDtypeStruct((n, 8), float), jax.ShapeDtypeStruct((n,), float)
    program = both.lower(evolve(model(8), solver=solver()), X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < limit


def test_weights_are_ridge_regressions_and_a_vague_prior_keeps_its_digits(dtype):
    X, y = problem(400, 3)
    kernel = k.Features(lambda x: jnp.append(x, 1), variance=1e8)
    posterior = jaxgp.posterior(jaxgp.GP(kernel, 0.01, solver=solvers.WeightSpace()), X, y)
    design, tolerance = np.c_[X, np.ones(400)], 1e-4 if dtype == np.float32 else 1e-10
    covariance = np.linalg.inv(design.T @ design / 0.01 + 1e-8 * np.eye(4))
    ridge = Ridge(1e-10, fit_intercept=False).fit(design, y)
    assert_close(posterior.weights(), (ridge.coef_, covariance), tolerance)
    assert_close(posterior.predict().variance, np.diag(design @ covariance @ design.T), tolerance)


def test_random_features_approach_their_kernel():
    X, kernel = problem(30)[0], k.Matern52([1, 2], 3)
    coarse, fine = (
        k.RandomFeatures(kernel, count).gram(X) - kernel.gram(X) for count in (64, 16384)
    )
    assert np.abs(fine).max() < 0.15 < 0.3 < np.abs(coarse).max()


def test_weight_space_fits_raw_units_as_dense_does():
    X, y = problem(60)
    X, y, kernel = X * [1e-3, 1e4] + [0, 1.7e9], 300 + 50 * y, k.Linear() + k.Constant()
    ours, dense = (
        jaxgp.optimize_hyperparams(jaxgp.GP(kernel, solver=solver), X, y)
        for solver in (solvers.WeightSpace(), solvers.Dense())
    )
    assert_close(ours.posterior.mean(X), dense.posterior.mean(X), 1e-3)


@pytest.mark.parametrize("n", [1, 361, 1103])
def test_tiled_products(n, rng):
    A, B = rng.normal(size=(n, n)), rng.normal(size=(3, n))
    matrix = Explicit(A + A.T, 2 * np.diag(A), np.ones(()))
    assert_close(jax.jit(product, static_argnums=2)(matrix, B, None), B @ (A + A.T), 1e-13)


def test_lanczos_quadrature_is_the_matrix_logarithm(rng):
    axes, values = np.linalg.qr(rng.normal(size=(40, 40)))[0], np.geomspace(1e-2, 1e4, 40)
    A, B = axes * values @ axes.T, np.r_[rng.normal(size=(2, 40)), np.zeros((1, 40))]
    found = conjugate_gradients(lambda B: B @ A, lambda B: B, B, 1e-10, 1000)
    assert_close(found.solution, np.linalg.solve(A, B.T).T, 1e-8)
    assert_close(found.log_form, (B @ axes) ** 2 @ np.log(values), 1e-8)


def test_iterative_meets_its_tolerances_with_a_weak_preconditioner(dtype):
    (X, y), Z = problem(700), problem(40, seed=1)[0]
    ours = jaxgp.posterior(evolve(model(), solver=solvers.Iterative(rank=16, neighbours=2)), X, y)
    mean, variance = ours.predict(Z)
    wide = evolve(model(), dtype=np.dtype(np.float64))
    expected = jax.device_get(jaxgp.posterior(wide, X, y).predict(Z))
    assert ours.diagnostics["converged"]
    assert 10 < ours.diagnostics["iterations"] < 100
    assert_close(mean, expected.mean, 1e-3 if dtype == np.float32 else 1e-4)
    excess = np.asarray(variance) - expected.variance
    slack = 1e-5 if dtype == np.float32 else 1e-13
    assert -slack < excess.min() <= excess.max() < 1.3e-6 + slack


def test_iterative_estimates_are_unbiased_to_second_order():
    X, y = problem(150)
    flat, unravel = ravel_pytree(model())

    def derivatives(solver):
        value = jax.value_and_grad(
            lambda u: jaxgp.log_marginal_likelihood(evolve(unravel(u), solver=solver), X, y)
        )
        (value, gradient), (_, bend) = jax.jit(lambda u: jax.jvp(value, (u,), (u,)))(flat)
        return value, gradient, bend

    few = solvers.Iterative(rank=10, probes=2000)
    assert_close(derivatives(few), derivatives(solvers.Dense()), 0.01)


def test_iterative_never_answers_without_converging():
    (X, y), gp = (
        problem(150),
        evolve(model(), solver=solvers.Iterative(rank=2, max_iterations=3, neighbours=1)),
    )
    with pytest.raises(ValueError, match="did not converge in 3 iterations"):
        jaxgp.posterior(gp, X, y)
    traced = jax.jit(jaxgp.posterior)(gp, X, y)
    assert not traced.diagnostics["converged"]
    assert np.isnan(traced.log_marginal_likelihood)
    assert np.isnan(traced.mean(X)).all()
    with pytest.raises(ValueError, match="did not converge"):
        traced.predict(X)


def test_an_iterative_fit_ends_by_the_dense_optimum(monkeypatch):
    monkeypatch.setattr(schedule, "_warm_rows", lambda *_: 24)  # So that it has far to go.
    X, y = problem(600)
    y = y - 0.5 * X[:, 1] + np.cos(X[:, 1])
    fit, best = (
        jaxgp.optimize_hyperparams(jaxgp.GP(k.Matern32(), solver=solver), X, y)
        for solver in (solvers.Iterative(rank=64), solvers.Dense())
    )
    reached = jaxgp.log_marginal_likelihood(evolve(fit.gp, solver=solvers.Dense()), X, y)
    assert fit.converged
    assert fit.history[0] < best.log_marginal_likelihood - 20
    assert reached > best.log_marginal_likelihood - 0.5
    assert_close(jaxgp.log_marginal_likelihood(fit.gp, X, y), fit.log_marginal_likelihood, 1e-9)


@pytest.mark.parametrize("solver", [lambda: solvers.Inducing(40), solvers.Iterative])
def test_noise_free_repeats_are_interpolated(solver, dtype):
    x = np.linspace(0, 1, 50).repeat(2)
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(0.3), 0.0, solver=solver()), x, np.sin(6 * x))
    assert posterior.jitter > 0
    assert_close(posterior.mean(), np.sin(6 * x), 1e-2 if dtype == np.float32 else 1e-5)


@pytest.mark.parametrize(
    ("kernel", "solver", "message"),
    [
        (k.RBF, solvers.WeightSpace, "cannot use RBF.*RandomFeatures"),
        (k.RBF, lambda: solvers.Inducing(np.ones((4, 3))), "3 columns, but X has 2"),
        (k.RBF, lambda: solvers.Inducing(2.5), "array or a positive count"),
        (k.RBF, lambda: solvers.Inducing([[0, np.nan]]), "points is nan in row 0"),
        (k.RBF, lambda: solvers.Iterative(probes=0), "probes must be"),
        (k.RBF, lambda: solvers.Iterative(mesh=jax.devices()), "make_mesh"),
    ],
)
def test_refusals(kernel, solver, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgp.log_marginal_likelihood(jaxgp.GP(kernel(), solver=solver()), *problem(9))


@pytest.mark.parametrize(
    ("solver", "message"),
    [(solvers.Dense, "Inducing.*Iterative"), (lambda: solvers.Inducing(10**6), "fewer points")],
)
def test_what_cannot_fit_in_memory_is_refused(solver, message):
    with pytest.raises(ValueError, match=f"GB.*{message}"):
        jaxgp.posterior(jaxgp.GP(k.RBF(), solver=solver()), *problem(10**6))
