"""Users' functions mean what they compute now, and equal ones share their programs."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, problem

import jaxgp
from jaxgp import acquisition, extend, fixed, likelihoods, param
from jaxgp import kernels as k

KEY = jax.random.key(0)
X, Y = problem(20)
SETTINGS = {"scale": 1.0}


@pytest.fixture(params=["x64 on", "x64 off"])
def mode(request):
    return request.param


def scaled(x):
    return SETTINGS["scale"] * x


MODELS = {
    "Warp": lambda s: jaxgp.GP(k.Warp(lambda x: s() * x, k.RBF()), 0.1),
    "within On and Warp": lambda s: jaxgp.GP(
        k.Warp(lambda x: jnp.tile(x, 3), k.Features(lambda x: jnp.sin(s() * x))).on(1) + k.RBF(),
        0.1,
    ),
    "kernel": lambda s: jaxgp.GP(
        k.from_function(lambda x, z: jnp.exp(-s() * (x - z) @ (x - z))), 0.1
    ),
    "mean": lambda s: jaxgp.GP(k.RBF(), 0.1, lambda x: s() * x[0]),
    "noise": lambda s: jaxgp.GP(k.RBF(), lambda x: s() * jax.nn.softplus(x[0])),
    "likelihood": lambda s: jaxgp.GP(
        k.RBF(), likelihood=likelihoods.from_function(lambda y, f: -s() * (y - f) ** 2)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_changed_value_is_seen_and_compiles_nothing(name, mode, compilations):
    cell = [1.5]
    gp = MODELS[name](lambda: cell[0])
    before = jaxgp.log_marginal_likelihood(gp, X, Y)
    cell[0] = 2.5
    with compilations() as compiled:
        after = jaxgp.log_marginal_likelihood(gp, X, Y)
        rebuilt = jaxgp.log_marginal_likelihood(MODELS[name](lambda: 2.5), X, Y)
    assert after == rebuilt != before
    assert not compiled


def test_a_warp_is_a_kernel_on_its_features_and_follows_an_array_written_in_place(mode):
    W = np.array([[1.0, 2.0], [0.3, -1.0]])
    gp = jaxgp.GP(k.Warp(lambda x: W @ x, k.RBF()), 0.1)
    kept, original = jaxgp.posterior(gp, X, Y), X @ W.T
    W *= 3
    plain = jaxgp.GP(k.RBF(), 0.1)
    assert_close(gp.kernel.gram(X), plain.kernel.gram(X @ W.T), 1e-13)
    assert_close(
        jaxgp.posterior(gp, X, Y).mean(X), jaxgp.posterior(plain, X @ W.T, Y).mean(), 1e-12
    )
    assert_close(kept.predict(X), jaxgp.posterior(plain, original, Y).predict(), 1e-12)


def test_a_posterior_keeps_its_values_in_updates_and_pickles(mode, monkeypatch):
    gp = jaxgp.GP(k.Warp(scaled, k.RBF()), 0.1)
    posterior, whole = jaxgp.posterior(gp, X[:15], Y[:15]), jaxgp.posterior(gp, X, Y).mean(X)
    monkeypatch.setitem(SETTINGS, "scale", 4.0)
    posterior = pickle.loads(pickle.dumps(posterior))
    assert_close(posterior.update(X[15:], Y[15:]).mean(X), whole, 1e-10)
    assert posterior.gp.kernel.f is scaled


def test_a_change_of_operations_is_seen(mode):
    cell = [jnp.sin]
    kernel = k.Warp(lambda x: cell[0](x), k.Linear())
    assert_close(kernel.gram(X), np.sin(X) @ np.sin(X).T, 1e-13)
    cell[0] = jax.jit(lambda x: 2 * x)
    assert_close(kernel.gram(X), 4 * X @ X.T, 1e-13)
    cell[0] = jax.jit(lambda x: 3 * x)
    assert_close(kernel.gram(X), 9 * X @ X.T, 1e-13)


def test_a_traced_value_in_a_closure_has_its_gradient(mode):
    def closed_over(s):
        return jaxgp.log_marginal_likelihood(MODELS["Warp"](lambda: s), X, Y)

    def direct(s):
        return jaxgp.log_marginal_likelihood(jaxgp.GP(k.RBF(1 / s), 0.1), X, Y)

    found, expected = (jax.vmap(jax.grad(f))(jnp.array([0.5, 2.0])) for f in (closed_over, direct))
    assert_close(found, expected, 1e-5 if mode == "x64 off" else 1e-11)


def test_a_traced_value_in_a_closure_does_not_leak():
    with jax.check_tracer_leaks(True):
        assert jax.grad(lambda s: k.Warp(lambda x: s * x, k.Linear())(1.0, 3.0))(2.0) == 12


@pytest.mark.parametrize("held_as", [float, jnp.asarray])
def test_a_derivative_rule_means_what_it_closes_over(held_as, mode):
    def gradient(weight):
        @jax.custom_vjp
        def weighted(x):
            return x

        weighted.defvjp(lambda x: (x, None), lambda _, g: (weight * g,))
        return jax.grad(lambda x: k.Warp(weighted, k.Linear())(x, 3.0))(1.0)

    assert [gradient(held_as(weight)) for weight in (1.0, -2.0)] == [3, -6]


def test_maximize_follows_a_score_that_changes(mode, compilations):
    peak = [0.25]

    def score(X):
        return -((X[:, 0] - peak[0]) ** 2)

    assert acquisition.maximize(score, 0, 1, KEY) == pytest.approx(0.25, abs=1e-6)
    peak[0] = 0.75
    with compilations() as compiled:
        assert acquisition.maximize(score, 0, 1, KEY) == pytest.approx(0.75, abs=1e-6)
    assert not compiled


def test_fits_with_rebuilt_functions_share_their_programs(compilations):
    def fit(centre):
        lengthscale = param(prior=lambda value: -1e4 * (value - centre) ** 2)
        gp = jaxgp.GP(k.Warp(lambda x: centre * x[:1], k.RBF(lengthscale)), mean=fixed(0))
        result = jaxgp.optimize_hyperparams(
            gp,
            X,
            Y,
            objective=lambda gp, X, y: centre * jaxgp.log_marginal_likelihood(gp, X, y),
            optimizer=optax.adam(0.05),
        )
        score = acquisition.confidence_bound(result.posterior)
        assert acquisition.maximize(score, [0, 0], [1, 1], KEY).shape == (2,)
        assert result.gp.kernel.f is gp.kernel.f
        assert (
            jaxgp.log_prior(result.gp) == -1e4 * (result.gp.kernel.kernel.lengthscale - centre) ** 2
        )
        return result.gp.kernel.kernel.lengthscale

    assert fit(0.5) == pytest.approx(0.5, abs=0.01)
    with compilations() as compiled:
        assert fit(2.0) == pytest.approx(2.0, abs=0.01)
    assert not compiled


def test_test_points_of_ever_new_sizes_compile_a_few_times(mode, compilations, monkeypatch):
    # Earlier tests may have left the program nearly full, and it would then start afresh midway.
    monkeypatch.setattr(extend.Program, "MOST_COMPILATIONS", np.inf)
    posterior, Z = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1), X, Y), problem(200, seed=1)[0]
    whole = jax.device_get(posterior.predict(Z))
    with compilations() as compiled:
        for m in range(1, 200):
            assert_close(posterior.predict(Z[:m]), [part[:m] for part in whole], 1e-12)
    assert len(compiled) <= 6


def test_a_program_keeps_a_bounded_number_of_compilations(compilations, monkeypatch):
    monkeypatch.setattr(extend.Program, "MOST_COMPILATIONS", 4)
    program, client = extend.Program(jnp.sum), jax.devices()[0].client
    before = len(client.live_executables())
    for n in range(1, 30):
        assert program(np.dtype(float), np.ones(n)) == n
    assert len(client.live_executables()) <= before + 8
