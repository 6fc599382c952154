"""The contract that every solver keeps with `Dense`, and what is particular to each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_moments
from jax.flatten_util import ravel_pytree

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers, testing
from jaxgp.modules import evolve
from jaxgp.tuning import optimize

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
T = RNG.uniform(0, 30, 157)
T[5] = T[9]
Y = np.sin(T) + 0.2 * RNG.normal(size=157)
TEST = np.r_[RNG.uniform(-2, 32, 6), T[3]]


def pair(kernel, solver, noise=0.05, mean=0.3):
    """A model with this solver, and the dense one in float64."""
    dense = jaxgp.GP(kernel, noise, mean, dtype=np.float64)
    return jaxgp.GP(kernel, noise, mean, solver=solver), dense


def waves(x):
    return jnp.sin(x * jnp.arange(1, 5) / 2)


# With enough points, `Inducing` is exact. So is `Iterative`'s evidence, within its default rank.
CONTRACT = {
    "StateSpace": lambda: (k.Matern32(2.0) * k.Cosine(5.0) + k.White(0.01), solvers.StateSpace()),
    "Inducing": lambda: (k.RBF(2.0) + k.White(0.01) + 0.5, solvers.Inducing(60)),
    "Iterative": lambda: (k.Matern32(2.0) + k.White(0.01), solvers.Iterative(tolerance=1e-10)),
    "WeightSpace": lambda: (
        k.Features(waves, [1, 2, 3, 4])
        + k.Polynomial(2, 0.001) * k.Cosine(5.0)
        + k.RandomFeatures(k.RBF(), 16)
        + k.White(0.01)
        + 0.5,
        solvers.WeightSpace(),
    ),
}


@pytest.mark.parametrize("name", CONTRACT)
def test_contract(name):
    kernel, solver = CONTRACT[name]()
    testing.check_solver(solver, kernel, T, tolerance=1e-7 if name == "Inducing" else 1e-8)


def test_vecchia_keeps_the_contract_with_every_earlier_row():
    testing.check_solver(solvers.Vecchia(23), k.Matern32(2.0) + k.White(0.01) + 0.5)


@pytest.mark.parametrize("axes", ["even", "uneven"])
def test_grid_keeps_the_contract(axes):
    X = np.random.default_rng(0).permutation(np.argwhere(np.ones((8, 6))))[:40] * [0.3, 0.5] + 1
    kernel = k.Matern32() + k.White(0.01)
    if axes == "uneven":
        X, kernel = X**2, k.RBF(3.0) + k.Matern32().on(0) * k.Linear().on(1) + k.White(0.01)
    testing.check_solver(solvers.Grid(1e-10, 1e-12), kernel, X)


def test_iterative_keeps_the_contract_when_its_iterations_do_the_work():
    solver = solvers.Iterative(
        tolerance=1e-10, variance_tolerance=1e-12, rank=4, probes=2000, neighbours=0
    )
    gp = jaxgp.GP(k.Matern32(2.0) + k.White(0.01), 0.05, solver=solver)
    assert jaxgp.posterior(gp, T, Y).diagnostics["iterations"] > 30
    testing.check_solver(solver, gp.kernel, T, evidence_tolerance=0.05)


@pytest.mark.parametrize("name", ["Inducing", "Iterative", "WeightSpace"])
def test_paths_of_an_updated_posterior_have_the_dense_moments(name):
    kernel, solver = CONTRACT[name]()
    ours, dense = pair(sum(p for p in kernel.parts if not isinstance(p, k.White)), solver)
    posterior = jaxgp.posterior(ours, T[:150], Y[:150], capacity=160).update(T[150:], Y[150:])
    expected = jaxgp.posterior(dense, T, Y).predict(TEST, full_cov=True)
    assert_moments(posterior.sample_paths(KEY, 1000)(TEST), *expected, slack=0.05)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: k.Matern12(2.0) + k.Matern52(3.0, 2.0) + 0.4,
        lambda: k.SHO(4.0, 3.0) + k.SHO(4.0, 0.5) + k.SHO(4.0, 0.1).on(0),
        lambda: k.Periodic(0.7, 2.0, 6.0) * k.Matern12(20.0),
    ],
    ids=["Matern", "SHO", "Periodic"],
)
def test_state_space_value_and_gradient_for_each_kernel(kernel):
    both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))
    assert_close(*(both(gp, T, Y) for gp in pair(kernel(), solvers.StateSpace())), 1e-8)


def test_state_space_has_a_hessian_and_a_gradient_by_time():
    def hessian(gp):
        flat, unravel = ravel_pytree((gp, 1.0))
        return jax.jit(
            jax.hessian(
                lambda u: jaxgp.log_marginal_likelihood(unravel(u)[0], T[:24] * u[-1], Y[:24])
            )
        )(flat)

    assert_close(*map(hessian, pair(k.Matern32(2.0), solvers.StateSpace())), 1e-8)


@pytest.mark.parametrize(
    ("times", "lengthscale"),
    [
        (np.tile([2, 0, 1, 1], 10), 1.0),
        (np.tile([0, 1, 1000, 1001], 10) + np.repeat(np.arange(10), 4) / 8, 0.2),
        (1e-6 * np.arange(40), 1.0),
        (2_460_000 + 0.01 * np.arange(40), 0.1),
        (1.7e9 + 60 * np.arange(40), 300.0),
    ],
    ids=["repeated", "gaps", "close", "Julian", "Unix"],
)
def test_state_space_on_awkward_times(times, lengthscale, dtype):
    times = times - times.min() if dtype == np.float32 else times
    Z = np.r_[times[[7, 2]] + lengthscale * 5 / 16, (times.min() + times.max()) / 2]
    posterior = jaxgp.posterior(
        pair(k.Matern52(lengthscale), solvers.StateSpace())[0], times, Y[:40]
    )
    found = posterior.log_marginal_likelihood, posterior.predict(Z)
    with jax.enable_x64(True):
        dense = jaxgp.posterior(pair(k.Matern52(lengthscale), solvers.Dense())[1], times, Y[:40])
        expected = dense.log_marginal_likelihood, dense.predict(Z)
    assert_close(found, expected, 1e-4 if dtype == np.float32 else 1e-9)


def test_state_space_keeps_an_undamped_wave_over_many_float32_steps():
    t = np.sort(np.random.default_rng(0).uniform(0, 50_000, 50_000)).astype(np.float32)
    gp, y = pair(k.Cosine(2.0) + k.Matern12(50.0), solvers.StateSpace())[0], np.sin(t / 30)
    narrow = jaxgp.log_marginal_likelihood(evolve(gp, dtype=np.dtype(np.float32)), t, y)
    assert narrow.dtype == np.float32
    assert_close(narrow, jaxgp.log_marginal_likelihood(gp, t, y), 1e-4)


def test_state_space_interpolates_noise_free_repeats(dtype):
    t = np.linspace(0, 1, 20).repeat(2)
    posterior = jaxgp.posterior(
        pair(k.Matern52(0.3), solvers.StateSpace(), 0.0)[0], t, np.sin(6 * t)
    )
    assert posterior.jitter > 0
    assert_close(
        posterior.mean(t[[3, 20, 39]]),
        np.sin(6 * t[[3, 20, 39]]),
        1e-3 if dtype == np.float32 else 1e-7,
    )


def test_state_space_draws_have_the_dense_moments():
    ours, dense = pair(k.Matern52(2.0) + k.Cosine(5.0), solvers.StateSpace())
    expected = jaxgp.posterior(dense, T[:30], Y[:30]).predict(TEST, full_cov=True)
    assert_moments(jaxgp.posterior(ours, T[:30], Y[:30]).sample(KEY, TEST, 4000), *expected)
    assert_moments(ours.sample(KEY, T[:12], 4000), 0.3, ours.kernel.gram(T[:12]))


def test_state_space_fit_and_update_are_the_dense_ones():
    ours, dense = (
        jaxgp.optimize_hyperparams(gp, T[:60], Y[:60])
        for gp in pair(k.Matern32(), solvers.StateSpace(), None, None)
    )
    assert ours.converged
    assert ours.log_marginal_likelihood == pytest.approx(
        float(dense.log_marginal_likelihood), abs=1e-3
    )
    assert_close(
        *(fit.posterior.update(T[60:63], Y[60:63]).mean(TEST) for fit in (ours, dense)), 1e-2
    )


def test_state_space_takes_more_harmonics_when_a_fit_needs_them(monkeypatch):
    y = np.exp(2 * np.sin(T)) + 0.05 * np.random.default_rng(1).normal(size=len(T))
    kernel = k.Periodic(3.0, period=jaxgp.fixed(2 * np.pi))
    gp, dense = pair(kernel, solvers.StateSpace(harmonics=6))
    best = jaxgp.optimize_hyperparams(dense, T[:60], y[:60]).log_marginal_likelihood
    run, runs = optimize._run_schedule, []

    def recorded(gp, data, key, callbacks, options, bar):
        runs.append((key, options.restarts, run(gp, data, key, callbacks, options, bar)))
        return runs[-1][2]

    monkeypatch.setattr(optimize, "_run_schedule", recorded)
    fit = jaxgp.optimize_hyperparams(gp, T[:60], y[:60], restarts=1, key=KEY)
    assert fit.gp.solver.harmonics > 6 and len(runs) > 1
    assert fit.log_marginal_likelihood == pytest.approx(float(best), abs=1e-3)
    assert all(key is KEY and restarts == 1 for key, restarts, _ in runs)
    assert len(fit.history) == fit.steps == sum(outcome.steps for *_, outcome in runs)
    assert fit.history[0] == runs[0][2].trace[0] and np.all(np.diff(fit.history) >= 0)


def test_state_space_error_bars_take_linear_memory():
    gp, points = jaxgp.GP(k.Matern32(), solver=solvers.StateSpace()), jnp.zeros(10**6)
    program = jax.jit(lambda t, y, z: jaxgp.posterior(gp, t, y).predict(z)).lower(*[points] * 3)
    assert program.compile().memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (lambda: k.Matern32() + k.RBF(), T, "cannot use RBF.*Matern52.*Dense"),
        (k.Matern32, np.c_[T, T], "one column"),
        (lambda: k.Periodic(0.02), T, "harmonics"),
    ],
)
def test_state_space_refusals(kernel, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxgp.log_marginal_likelihood(jaxgp.GP(kernel(), solver=solvers.StateSpace()), X, Y)


@pytest.mark.parametrize("name", ["tolerance", "variance_tolerance", "probes", "max_iterations"])
def test_none_is_refused_where_it_is_not_the_default(name):
    with pytest.raises(ValueError, match=f"{name} must"):
        solvers.Iterative(**{name: None})
