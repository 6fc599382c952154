"""Derivatives through `optimize_hyperparams`, and one fit to a batch of tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, matern52, problem
from scipy import optimize, stats

import jaxgp
from jaxgp import fixed, optimize_hyperparams, param, solvers
from jaxgp import kernels as k

(X, Y), (Z, HELD_OUT) = problem(30, 1), problem(10, 1, seed=1)


def reference_fit(tasks, start=(1, 1, 0.01)):
    """SciPy's lengthscale, variance and noise for zero-mean tasks, and their evidence."""

    def loss(u):
        length, variance, noise = np.exp(u)
        return -sum(
            stats.multivariate_normal.logpdf(
                y, cov=matern52(X, X, length, variance) + noise * np.eye(len(y))
            )
            for X, y in tasks
        )

    found = optimize.minimize(loss, np.log(start), method="BFGS", jac="3-point", tol=1e-8)
    return np.exp(found.x), -found.fun


def test_the_optimum_moves_with_the_data_as_scipys_does(rng):
    way = 0.1 * rng.normal(size=len(Y))

    def tuned(t):
        gp = optimize_hyperparams(jaxgp.GP(k.Matern52(), mean=fixed(0)), X, Y + t * way).gp
        return jnp.log(jnp.array([gp.kernel.lengthscale, gp.kernel.variance, gp.noise_variance]))

    low, middle, high = (np.log(reference_fit([(X, Y + t * way)])[0]) for t in (-0.2, 0, 0.2))
    first, second = jax.jvp(jax.jacrev(tuned), (0.0,), (1.0,))
    assert_close(first, (high - low) / 0.4, 0.01)
    assert_close(second, (high - 2 * middle + low) / 0.2**2, 0.01)


@pytest.mark.parametrize("rows", [30, 80])
def test_a_constant_column_leaves_the_derivative_as_it_is(rows):
    X, y = problem(rows, 1)

    def held_out(a):
        padded = [jnp.column_stack([a * A, jnp.ones(len(A))]) for A in (X, Z)]
        fit = optimize_hyperparams(jaxgp.GP(k.Matern52()), padded[0], y)
        return fit.posterior.log_predictive_density(padded[1], HELD_OUT).sum()

    assert jax.jit(jax.grad(held_out))(1.0) == pytest.approx(0, abs=1e-4)


INVARIANT = {
    "Dense": lambda: jaxgp.GP(k.Matern52()),
    "redundant, with values taken from the data": lambda: jaxgp.GP(
        2.0 * k.RBF(), jaxgp.noise.Interpolated(3), jaxgp.means.Linear()
    ),
    "StateSpace": lambda: jaxgp.GP(k.Matern32(), solver=solvers.StateSpace()),
    "Inducing": lambda: jaxgp.GP(k.Matern52(), solver=solvers.Inducing(fixed(8))),
}


@pytest.mark.parametrize(
    ("name", "mode"), [("Dense", "x64 off"), *((name, "x64 on") for name in INVARIANT)]
)
def test_a_held_out_density_does_not_depend_on_the_units(name, mode):
    def held_out(a):
        fit = optimize_hyperparams(INVARIANT[name](), a * X, Y)
        return fit.posterior.log_predictive_density(a * Z, HELD_OUT).sum()

    assert jax.jit(jax.grad(held_out))(1.0) == pytest.approx(0, abs=1e-4)


def test_fixed_values_and_priors_have_derivatives_and_a_bound_holds():
    def tuned(u):
        def objective(gp, X, y):
            return -((gp.mean - gp.kernel.variance * u[1]) ** 2) - gp.noise_variance * u[1]

        mean = param(prior=lambda mean: -((mean - u[2]) ** 2))
        gp = jaxgp.GP(k.RBF(fixed(1), fixed(u[0])), param(bounds=(0.5, 2)), mean)
        fit = optimize_hyperparams(gp, X, Y, objective=objective)
        return jnp.array([fit.gp.mean, fit.gp.noise_variance])

    # The mean is (u₀ u₁ + u₂) / 2.
    found = jax.vmap(jax.jacrev(tuned))(jnp.array([[2.0, 3, 1], [1, 0.5, -1]]))
    assert_close(found, np.array([[[1.5, 1, 0.5], [0, 0, 0]], [[0.25, 0.5, 0.5], [0, 0, 0]]]), 0.01)


def test_a_fit_that_is_at_no_optimum_has_no_derivative():
    def noise(y, **options):
        return optimize_hyperparams(jaxgp.GP(k.RBF()), X, y, **options).gp.noise_variance

    assert np.isnan(jax.grad(noise)(Y, max_steps=2)).all()
    with pytest.raises(TypeError, match="stochastic.*stop_gradient"):
        jax.grad(noise)(Y, objective=lambda gp, X, y, key: jaxgp.log_marginal_likelihood(gp, X, y))


@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_tasks_share_the_hyperparameters_of_their_summed_evidence(mode, tmp_path):
    Xs, ys = map(np.stack, zip(*(problem(12, 1, seed) for seed in range(5)), strict=True))
    mask = np.arange(12) < np.array([[12], [7], [9], [12], [3]])
    gp = jaxgp.GP(k.Matern52(), mean=fixed(0))
    fit = optimize_hyperparams(gp, Xs, np.where(mask, ys, np.nan), mask=mask, tasks=True)
    with jax.enable_x64(True):
        values, best = reference_fit([(X[m], y[m]) for X, y, m in zip(Xs, ys, mask, strict=True)])
    assert fit.converged and "43 rows in 5 tasks" in str(fit)
    assert fit.log_marginal_likelihood == pytest.approx(best, abs=1e-3)
    assert fit.gp.kernel.lengthscale == pytest.approx(values[0], rel=0.01)
    means = jax.vmap(lambda posterior: posterior.mean(Z))(fit.posterior)
    assert_close(means[1], jaxgp.posterior(fit.gp, Xs[1, :7], ys[1, :7]).mean(Z), 1e-6)

    jaxgp.save(tmp_path / "tasks", fit)
    assert str(jaxgp.load(tmp_path / "tasks")) == str(fit)
    with pytest.raises(ValueError, match=r"\(tasks, n, ...\).*y has \(5, 11\)"):
        optimize_hyperparams(gp, Xs, ys[:, 1:], tasks=True)
