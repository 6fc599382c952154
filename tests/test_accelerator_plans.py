"""The algorithms that a GPU or a TPU is given, run on a CPU beside its own."""

import re

import jax
import numpy as np
import pytest
from helpers import assert_close, model, problem
from scipy.spatial.distance import cdist

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers
from jaxgp.linalg import platforms
from jaxgp.modules import evolve
from jaxgp.sklearn import GPClassifier, GPRegressor
from jaxgp.solvers.low_rank import points

BOTH = jax.value_and_grad(jaxgp.log_marginal_likelihood)


def with_plan(name, function, *args):
    with platforms.only(name):
        return jax.jit(lambda *args: function(*args))(*args)


def test_fused_distances_have_the_same_gradient():
    args = model(5), *problem(60, 5)
    assert_close(with_plan("default", BOTH, *args), BOTH(*args), 1e-11)


@pytest.mark.parametrize(("noise", "tolerance"), [(0.1, 1e-9), (1e-4, 1e-6), (1e-9, 1e-4)])
def test_chunks_joined_at_once_give_the_dense_answers(noise, tolerance):
    t = np.random.default_rng(0).uniform(0, 30, 300)
    kernel = k.Matern32(2.0) + k.Periodic(3.0, 1.0, 7.0)
    gp = jaxgp.GP(kernel, noise, solver=solvers.StateSpace(harmonics=6, tolerance=1e-8))

    def answers(gp):
        return BOTH(gp, t, np.sin(t))[0], jaxgp.posterior(gp, t, np.sin(t)).predict(t[:9] + 0.5)

    expected = answers(evolve(gp, solver=solvers.Dense()))
    assert_close(with_plan("default", answers, gp), expected, tolerance)


def test_starts_side_by_side_end_as_they_do_in_turn():
    X, y = problem(40)
    expected = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), X, y, restarts=1)
    found = with_plan(
        "default", lambda y: jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), X, y, restarts=1), y
    )
    assert found.steps == expected.steps
    assert_close(found.gp, expected.gp, 1e-6)


def as_on_a_tpu(function, *args):
    """Runs the operations that a TPU is handed, which XLA expands here by the same algorithms."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)
    return exported(*args).call(*args)


def sgpr(gp, X, y, Z, nugget):
    """Titsias's predictions at Z with a unit RBF kernel, in NumPy."""

    def cross(rows):
        return np.exp(-0.5 * cdist(gp.solver.points, rows, "sqeuclidean"))

    L = np.linalg.cholesky(cross(gp.solver.points) + nugget * np.eye(gp.solver.count))
    A, B, noise = (
        np.linalg.solve(L, cross(X)),
        np.linalg.solve(L, cross(Z)),
        float(gp.noise_variance),
    )
    solved = np.linalg.solve(np.eye(len(A)) + A @ A.T / noise, B)
    return solved.T @ A @ y / noise, 1 + np.sum(B * (solved - B), axis=0)


COARSE = {
    "Dense": lambda: (k.RBF(1.0, 1.0), solvers.Dense(), 1),
    "Kronecker": lambda: (
        k.Coregion(2, mixing=[[1], [0.5]], variance=0.1) * k.RBF(),
        solvers.Dense(),
        2,
    ),
    "Inducing": lambda: (k.RBF(1.0, 1.0), solvers.Inducing(problem(140, seed=1)[0]), 1),
}


@pytest.mark.parametrize("name", COARSE)
def test_a_tpus_algorithms_are_accurate_or_refused(name, rng):
    (kernel, solver, outputs), X = COARSE[name](), problem(250)[0].astype(np.float32)
    is_answered = []

    def predict(gp, y):
        posterior = jaxgp.posterior(gp, X, y)
        return *posterior.predict(X[:100] + 0.01), getattr(posterior.solution.state, "nugget", y)

    for noise in (1e-2, 1e-3, 3e-4, 1e-4)[: 3 if name == "Inducing" else 4]:
        y = np.sin(X[:, :1]) + noise**0.5 * rng.normal(size=(250, outputs))
        gp = jaxgp.GP(kernel, noise, solver=solver, dtype=np.float32)
        *found, nugget = as_on_a_tpu(predict, gp, y)
        if name == "Inducing":  # Its points are as noisy as their factorisation needed.
            mean, variance = sgpr(gp, X, y[:, 0], X[:100] + 0.01, float(nugget.mean()))
        else:
            mean, variance, _ = predict(evolve(gp, dtype=None), y)
        is_answered.append(not np.isnan(found[0]).all())
        if is_answered[-1]:
            assert (
                np.max(np.abs(found[0] - mean) / variance**0.5) < 0.5
            )  # As docs/precision.md has it.
            np.testing.assert_allclose(found[1], variance, rtol=0.2)
    assert all(is_answered[:2])


@pytest.mark.parametrize("mode", ["float32"])
def test_the_estimators_hold_no_64_bit_arithmetic_by_default_on_a_tpu(dtype):
    (X, y), client = problem(20), jax.devices()[0].client
    jax.clear_caches()
    before = client.live_executables()
    for estimator, target in ((GPRegressor(), y), (GPClassifier(), y > 0)):
        estimator.fit(X, target).predict(X)
    texts = [e.hlo_modules()[0].to_string() for e in client.live_executables() if e not in before]
    assert len(texts) > 6
    assert not any(re.search(r"\b(f64|c128)\[|64\[.* bitcast-convert", text) for text in texts)


@pytest.mark.parametrize("lengthscale", [0.01, 0.7, 30.0])
def test_rounds_give_the_farthest_first_order_ties_and_repeats_included(lengthscale, rng):
    for X in (rng.normal(size=(90, 3)), np.arange(90.0), rng.integers(0, 5, (90, 2))):
        K = k.RBF(lengthscale).gram(X)
        np.testing.assert_array_equal(points._farthest_in_rounds(K), points._farthest_in_turn(K))
