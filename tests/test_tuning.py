import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import assert_close, problem
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import fixed, optimize_hyperparams, param, solvers
from jaxgp import kernels as k
from jaxgp.tuning import minimize as driver
from jaxgp.tuning import optimize as fitting
from jaxgp.tuning import schedule

X, Y = problem(50)


def default():
    return jaxgp.GP(k.Matern52())


def plain_optimum(objective, start):
    """SciPy's maximum of an objective of positive values."""
    found = optimize.minimize(
        lambda u: -float(objective(*np.exp(u))), np.log(start), method="Nelder-Mead"
    )
    return -found.fun, np.exp(found.x)


@pytest.mark.parametrize("n", [50, 700])
def test_the_optimum_is_scikit_learns(n):
    X, y = problem(n)
    theirs = 1.0 * sk.Matern([1, 1], nu=2.5) + sk.WhiteKernel(0.1)
    reference = GaussianProcessRegressor(theirs, alpha=0).fit(X, y)
    fit = optimize_hyperparams(jaxgp.GP(k.Matern52(), mean=fixed(0)), X, y)
    assert fit.converged is True
    assert fit.status == "converged"
    assert fit.log_marginal_likelihood == pytest.approx(
        reference.log_marginal_likelihood_value_, abs=5e-3
    )
    assert_close(jaxgp.log_marginal_likelihood(fit.gp, X, y), fit.log_marginal_likelihood, 1e-10)
    assert_close(fit.history[-1], fit.log_marginal_likelihood, 1e-10)
    assert len(fit.history) == fit.steps < 30
    assert np.all(np.diff(fit.history) >= 0)


def test_a_period_is_found_on_a_sample_of_many_uneven_rows(rng):
    t = rng.uniform(0, 400, 900)
    y = 50 + 0.02 * t + np.exp(np.sin(2 * np.pi * t / 7.3)) + 0.2 * rng.normal(size=900)
    gp = jaxgp.GP(k.RBF() + k.Periodic())
    assert jaxgp.initialize(gp, t, y).kernel.parts[1].period == pytest.approx(7.3, rel=2e-3)
    fit = optimize_hyperparams(gp, t, y)
    assert fit.gp.kernel.parts[1].period == pytest.approx(7.3, rel=1e-3)
    assert fit.gp.noise_variance == pytest.approx(0.04, rel=0.15)


def test_initialize_fills_only_what_is_unset():
    gp = jaxgp.initialize(
        jaxgp.GP(k.RBF() + k.Matern12() + k.RBF(3, 5), 0.5), X * [1, 1000], Y + 70
    )
    long, short, given = gp.kernel.parts
    assert (given.lengthscale, given.variance, gp.noise_variance) == (3, 5, 0.5)
    assert np.all(long.lengthscale > 1.2 * short.lengthscale)
    assert_close(long.lengthscale / (X.std(axis=0) * [1, 1000]), np.full(2, 2**0.5), 1e-12)
    assert gp.mean == pytest.approx(70 + Y.mean())
    trained = eqx.tree_at(lambda gp: gp.kernel.variance, default(), jnp.array(9.0))
    assert jaxgp.initialize(trained, X, Y).kernel.variance == 9


def test_priors_give_the_map_fit_and_bounds_hold():
    def prior(value):
        return jax.scipy.stats.gamma.logpdf(value, 30, scale=0.01)

    def gp(lengthscale, noise):
        return jaxgp.GP(k.RBF(lengthscale, fixed(1)), noise, fixed(0))

    fit = optimize_hyperparams(gp(param(prior=prior), param(0.3, bounds=(0.2, 1))), X[:, 0], Y)
    value, found = plain_optimum(
        lambda s: (
            jaxgp.log_marginal_likelihood(gp(s, 0.2), X[:, 0], Y)
            + stats.gamma.logpdf(s, 30, scale=0.01)
        ),
        [0.3],
    )
    free = optimize_hyperparams(
        gp(param(prior=prior), param(0.3, bounds=(0.2, 1))), X[:, 0], 0.1 * Y
    )
    assert free.gp.noise_variance == pytest.approx(0.2, rel=1e-12) and free.gp.noise_variance >= 0.2
    assert free.at_bounds["noise_variance"] == -1
    assert "at its lower bound" in str(free)
    assert fit.history[-1] >= value - 1e-3
    assert fit.gp.kernel.lengthscale == pytest.approx(found[0], rel=0.02)


@pytest.mark.parametrize("name", ["adamw", "lbfgs"])
def test_any_optax_optimiser_reaches_the_optimum_and_leaves_fixed_values_alone(name):
    schedule = optax.cosine_decay_schedule(0.2, 500)
    optimizer = optax.adamw(schedule) if name == "adamw" else optax.lbfgs()
    gp = jaxgp.GP(k.Matern52(2, fixed(0.7)), 1, fixed(0.1))
    fit = optimize_hyperparams(gp, X, Y, optimizer=optimizer)
    assert (fit.gp.kernel.variance, fit.gp.mean) == (0.7, 0.1)
    best, _ = plain_optimum(
        lambda s, noise: jaxgp.log_marginal_likelihood(
            jaxgp.GP(k.Matern52(s, 0.7), noise, 0.1), X, Y
        ),
        [1, 0.1],
    )
    assert fit.converged
    assert fit.log_marginal_likelihood == pytest.approx(best, abs=1e-3)


def test_adam_on_an_exact_line_returns_its_best_finite_iterate(dtype):
    x = np.linspace(0, 1, 20)
    gp = jaxgp.GP(k.RBF(), mean=fixed(0.1))
    fit = optimize_hyperparams(gp, x, 2 * x, optimizer=optax.adamw(0.1), max_steps=2000)
    assert fit.gp.mean == gp.mean
    assert np.isfinite(fit.history).all() and np.all(np.diff(fit.history) >= 0)
    assert_close(fit.posterior.mean(x), 2 * x, 2e-3)
    assert fit.at_bounds["noise_variance"] == -1 and fit.at_precision_limit


def test_any_objective_and_non_finite_steps():
    def walled(gp, X, y):
        return jnp.where(gp.noise_variance < 0.05, jnp.nan, jaxgp.loo_log_density(gp, X, y))

    gp = jaxgp.GP(k.RBF(fixed(1), fixed(1)), mean=fixed(0))
    fit = optimize_hyperparams(gp, X, Y, objective=walled)
    assert 0.05 <= fit.gp.noise_variance < 0.0505
    assert fit.status == "stalled"
    fit = optimize_hyperparams(gp, X, Y, objective=jaxgp.loo_log_density)
    best, _ = plain_optimum(lambda s: jaxgp.loo_log_density(jaxgp.GP(k.RBF(1, 1), s), X, Y), [0.1])
    assert fit.history[-1] == pytest.approx(best, abs=1e-3)


def test_restarts_find_an_optimum_that_the_usual_starts_miss():
    def two_peaks(gp, X, y):
        u = jnp.log(gp.kernel.alpha)
        return jnp.logaddexp(-8 * u**2, 5 - 8 * (u - 2) ** 2)

    gp = jaxgp.GP(k.RationalQuadratic(fixed(1), fixed(1)), fixed(0.1), fixed(0))
    usual, first, second = (
        optimize_hyperparams(
            gp, X, Y, objective=two_peaks, restarts=count, key=jax.random.key(seed)
        )
        for count, seed in ((0, 0), (12, 0), (12, 1))
    )
    assert usual.history[-1] == pytest.approx(0, abs=1e-3)
    assert [first.history[-1], second.history[-1]] == pytest.approx([5, 5], abs=1e-3)
    assert first.history[0] != second.history[0]


def test_a_stochastic_objective_ends_by_the_optimum_of_its_mean():
    X, y = problem(400)

    def block(gp, X, y):
        return jaxgp.log_marginal_likelihood(gp, X, y)

    def one_block(gp, X, y, key):
        rows = 40 * jax.random.randint(key, (), 0, 10) + jnp.arange(40)
        return block(gp, X[rows], y[rows])

    def all_blocks(gp, X, y):
        return jax.vmap(block, (None, 0, 0))(gp, X.reshape(10, 40, 2), y.reshape(10, 40)).mean()

    best = optimize_hyperparams(default(), X, y, objective=all_blocks)
    fit = optimize_hyperparams(default(), X, y, objective=one_block, max_steps=2000)
    assert fit.converged and 100 < fit.steps < 2000
    assert all_blocks(fit.gp, X, y) > best.history[-1] - 0.3
    assert all_blocks(jaxgp.initialize(default(), X, y), X, y) < best.history[-1] - 5


@pytest.mark.parametrize(
    ("gp", "shape", "expected"),
    [
        (default, (640, 3), [(None, None)]),
        (default, (1000, 1), [(None, 256), (None, None)]),
        (lambda: jaxgp.GP(k.RBF().on(0) * k.RBF().on(1)), (4000, 2), [(None, 1024), (None, None)]),
        (default, (4000, 3), [(None, None)]),
        (default, (10**4, 3), [(None, 2048), (None, None)]),
        (lambda: jaxgp.GP(k.Matern32(), solver=solvers.StateSpace()), (10**6, 1), [(None, None)]),
        (
            lambda: jaxgp.GP(k.RBF(), solver=solvers.Inducing(99)),
            (10**6, 3),
            [(512, None), (None, None)],
        ),
    ],
)
def test_the_schedule_needs_only_shapes(gp, shape, expected):
    stages = schedule.schedule(gp(), *shape, schedule.Options(restarts=2))
    assert [(stage.warm_rows, stage.rows) for stage in stages] == expected
    assert not any(stage.only_picks for stage in stages)
    assert [stage.options.restarts for stage in stages] == [0] * (len(stages) - 1) + [2]


def test_max_steps():
    short = optimize_hyperparams(default(), X, Y, max_steps=2)
    assert (short.status, short.converged, len(short.history)) == ("max_steps", False, 2)
    assert "not converged" in str(short)


def test_the_summary_names_columns_and_shows_natural_units():
    frame = pd.DataFrame({"depth": 1000 * X[:, 0], "a\nb": X[:, 1]})
    fit = optimize_hyperparams(default(), frame, Y)
    lines = {line.split()[0]: line for line in str(fit).splitlines()}
    assert f"{fit.gp.kernel.lengthscale[0]:.6g}" in lines["kernel.lengthscale[depth]"]
    assert "kernel.lengthscale['a\\nb']" in lines
    assert "50 rows: converged" in lines["Fit"]


def test_progress_is_silent_unless_asked_for(capsys):
    optimize_hyperparams(default(), X, Y)
    assert capsys.readouterr() == ("", "")
    optimize_hyperparams(default(), X, Y, progress=True)
    assert "Tuning" in capsys.readouterr().err


def test_ctrl_c_returns_the_best_fit_so_far(monkeypatch):
    advance, calls = driver.advance, []

    def interrupted(dtype, objective, states, budget):
        calls.append(budget)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return advance(dtype, objective, states, np.int32(3))

    monkeypatch.setattr(driver, "advance", interrupted)
    with pytest.warns(UserWarning, match="Interrupted"):
        fit = optimize_hyperparams(default(), X, Y)
    assert (fit.status, fit.converged, len(fit.history)) == ("interrupted", False, 3)
    assert_close(fit.log_marginal_likelihood, fit.history.max(), 1e-10)


def test_refitting_as_rows_arrive_compiles_for_a_few_sizes_only(compilations):
    X, y = problem(125)
    optimize_hyperparams(default(), X[:3], y[:3]).posterior.predict(X[:1])
    with compilations() as compiled:
        for n in range(4, 125):
            optimize_hyperparams(default(), X[:n], y[:n]).posterior.predict(X[:1])
            assert n > 64 or not compiled
    assert len(compiled) <= 5


def test_200_ragged_fits_in_one_vmap_equal_the_separate_fits(rng):
    problems, sizes = [problem(40, seed=seed) for seed in range(200)], rng.integers(15, 41, 200)
    mask = np.arange(40) < sizes[:, None]
    Xs, ys = map(np.stack, zip(*problems, strict=True))
    ys = np.where(mask, ys, np.nan)
    ys[7, 0] = np.nan
    fits = jax.jit(jax.vmap(lambda X, y, m: optimize_hyperparams(default(), X, y, mask=m)))(
        Xs, ys, mask
    )
    assert fits.status[7] == "non_finite" and np.isnan(fits.log_marginal_likelihood[7])
    assert fits.converged.sum() == 199
    for i in set(range(200)) - {7}:
        alone = optimize_hyperparams(default(), Xs[i, : sizes[i]], ys[i, : sizes[i]])
        assert fits.log_marginal_likelihood[i] == pytest.approx(
            float(alone.log_marginal_likelihood), abs=1e-4
        )


def test_a_networks_weights_are_tuned(rng):
    x = rng.uniform(-1, 1, 60)
    y = np.sign(x) + 0.05 * rng.normal(size=60)
    network = eqx.nn.MLP(1, 1, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    fit = optimize_hyperparams(jaxgp.GP(k.Warp(network, k.RBF())), x, y, max_steps=150)
    assert not np.allclose(fit.gp.kernel.f.layers[0].weight, network.layers[0].weight)
    assert fit.gp.noise_variance < 0.005


def test_a_users_kernel_mean_and_noise_are_tuned(rng):
    x = rng.uniform(0, 4, 120)
    y = 3 * x + np.sin(3 * x) + 0.03 * np.exp(0.6 * x) * rng.normal(size=120)
    kernel = k.from_function(lambda x, z, s: jnp.exp(-jnp.sum((x - z) ** 2) / s**2), s=2)
    mean = jaxgp.means.from_function(lambda x, slope: slope * x[0], slope=0)
    noise = jaxgp.means.from_function(lambda x, a, b: jnp.exp(a + b * x[0]), a=0, b=0)
    gp = optimize_hyperparams(jaxgp.GP(kernel, noise, mean), x, y).gp
    assert gp.kernel.s == pytest.approx(0.9, abs=0.3)
    assert gp.mean.parameters["slope"] == pytest.approx(3, abs=0.3)
    assert gp.noise_variance.parameters["b"] == pytest.approx(1.2, abs=0.3)


def test_the_gradient_of_a_fits_evidence_with_its_values_held():
    def evidence(y):
        held = optimize_hyperparams(default(), X, jax.lax.stop_gradient(y)).gp
        return jaxgp.log_marginal_likelihood(held, X, y)

    tuned = optimize_hyperparams(default(), X, Y).gp
    assert_close(
        jax.grad(evidence)(Y), jax.grad(jaxgp.log_marginal_likelihood, 2)(tuned, X, Y), 1e-6
    )


def test_nothing_to_tune():
    fit = optimize_hyperparams(jaxgp.GP(k.RBF(fixed(1), fixed(1)), fixed(0.1), fixed(0)), X, Y)
    assert fit.converged and fit.steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.adam}, "optimizer must be an optax transformation"),
        ({"max_steps": 0}, "max_steps"),
        ({"restarts": -1}, "restarts"),
        ({"mask": np.zeros(50, bool)}, "nothing to fit"),
        ({"objective": lambda gp, X, y: y}, "objective must return one number"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optimize_hyperparams(default(), X, Y, **options)


def test_a_warm_start_runs_from_the_given_values_alone():
    X = np.linspace(0, 30, 60)
    y = np.sin(3 * X)
    smooth = jaxgp.GP(jaxgp.kernels.RBF(100.0, 0.01), 0.5)
    cold = jaxgp.optimize_hyperparams(smooth, X, y)
    warm = jaxgp.optimize_hyperparams(smooth, X, y, warm_start=True)
    assert cold.gp.kernel.lengthscale < 3 < warm.gp.kernel.lengthscale


def test_starts_that_meet_are_merged_and_reach_the_same_optimum(monkeypatch):
    steps, run = [], fitting.minimize

    def counted(objective, states, bar):
        found = run(objective, states, bar)
        steps.append(found[0].steps)
        return found

    monkeypatch.setattr(fitting, "minimize", counted)
    gp = default()
    merged, few = jaxgp.optimize_hyperparams(gp, X, Y), steps[-1]
    plan = fitting.schedule
    monkeypatch.setattr(
        fitting, "schedule", lambda *a: [s._replace(merges=False) for s in plan(*a)]
    )
    apart = jaxgp.optimize_hyperparams(gp, X, Y)
    assert few.sum() < 0.8 * steps[-1].sum()
    assert merged.history[-1] == pytest.approx(apart.history[-1], abs=1e-3)
