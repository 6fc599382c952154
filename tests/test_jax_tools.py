"""JAX's debugging flags, `jax.export`, and other libraries' optimisers and priors."""

import contextlib
import sys

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import assert_close, problem
from scipy import stats

import jaxgp
from jaxgp import acquisition, fixed, likelihoods, param, solvers
from jaxgp import kernels as k

(X, Y), Z = problem(20, 1), problem(5, 1, seed=1)[0]
FLAGS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "dtype promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
}


def healthy_job(key, device_X, device_y):
    gp = jaxgp.GP(k.Matern32() + k.Warp(lambda x: 2 * x, k.Linear(center=fixed(0))))
    fit = jaxgp.optimize_hyperparams(gp, X, Y)
    posterior = fit.posterior.update(Z, Y[:5])
    labels = jaxgp.GP(k.Matern32(), solver=solvers.StateSpace(), likelihood=likelihoods.Bernoulli())

    @jax.jit
    def gradient(X, y):
        free, build = jaxgp.unconstrain(jaxgp.GP(k.RBF(param(1.0, bounds=(0.1, 5))), 0.1))
        return jax.grad(lambda free: jaxgp.log_marginal_likelihood(build(free), X, y))(free)

    return jax.device_get(
        (
            len(str(fit)),
            posterior.predict(device_X),
            posterior.loo(),
            posterior.sample_paths(key)(Z),
            acquisition.maximize(acquisition.thompson(posterior, key), -1, 1, key),
            jaxgp.posterior(labels, X, Y > 0).predict_observation(Z),
            gradient(device_X, device_y),
        )
    )


@pytest.mark.parametrize(
    ("flag", "mode"), [*((flag, "x64 off") for flag in FLAGS), ("all", "x64 on")]
)
def test_debugging_flags_change_nothing_on_healthy_input(flag, mode):
    arguments = jax.random.key(0), *jax.device_put((X, Y))
    expected = healthy_job(*arguments)
    with contextlib.ExitStack() as stack:
        # JAX itself moves constants to the device when nothing is compiled.
        for name in FLAGS.keys() - {"disable_jit"} if flag == "all" else [flag]:
            stack.enter_context(FLAGS[name]())
        assert_close(healthy_job(*arguments), expected, 1e-6)


def test_a_compiled_fit_holds_no_nan():
    with jax.debug_nans(True):
        assert jax.jit(jaxgp.optimize_hyperparams)(jaxgp.GP(k.RBF()), X, Y).converged


@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_an_exported_prediction_makes_the_round_trip(mode):
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1), X, Y)
    exported = jax.export.export(jax.jit(lambda Z: posterior.predict(Z)))(jax.numpy.asarray(Z))
    found = jax.export.deserialize(exported.serialize()).call(jax.numpy.asarray(Z))
    assert isinstance(found, jaxgp.Prediction)
    assert_close(found, posterior.predict(Z), 1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optax.contrib.sam(optax.adam(0.05), optax.sgd(1e-4)),
        lambda: optax.contrib.sam(optax.adam(0.05), optax.sgd(1e-4), opaque_mode=True),
        lambda: optax.contrib.sophia(0.03, weight_decay=0),
    ],
    ids=["sam", "opaque sam", "sophia"],
)
def test_optimisers_that_need_more_than_a_gradient(optimizer):
    gp = jaxgp.GP(k.RBF())
    fit = jaxgp.optimize_hyperparams(gp, X, Y, optimizer=optimizer(), max_steps=1000)
    best = jaxgp.optimize_hyperparams(gp, X, Y).log_marginal_likelihood
    assert fit.history[0] + 1 < fit.log_marginal_likelihood == pytest.approx(float(best), abs=0.05)


def test_lookahead_is_refused_by_name():
    optimizer = optax.lookahead(optax.adam(0.05), 5, 0.5)
    with pytest.raises(TypeError, match="optimizer cannot.*lookahead.*unconstrain"):
        jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), X, Y, optimizer=optimizer)


def test_a_distribution_is_a_prior_and_its_support_bounds_the_fit():
    kernel = k.RBF(param(prior=dist.Uniform(30.0, 40.0)), param(prior=dist.Gamma(3.0, 2.0)))
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernel), X, Y, default_priors=False)
    length, variance = fit.gp.kernel.lengthscale, fit.gp.kernel.variance
    assert fit.converged and 30 <= length <= 40
    prior = stats.gamma.logpdf(variance, 3, scale=0.5) - np.log(10)
    assert fit.history[-1] == pytest.approx(float(fit.log_marginal_likelihood + prior), abs=1e-9)


def test_priors_that_cannot_be_used_are_refused_with_the_fix():
    def uniform(value):
        return jax.scipy.stats.uniform.logpdf(value, 30, 10)

    with pytest.raises(ValueError, match="prior of kernel.lengthscale.*bounds="):
        jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF(param(prior=uniform))), X, Y)
    gp = jaxgp.GP(k.RBF(param(prior=uniform, bounds=(30, 40))))
    assert jaxgp.optimize_hyperparams(gp, X, Y).converged
    with pytest.raises(TypeError, match="function that JAX can trace"):
        param(prior=stats.gamma(3))


@pytest.mark.parametrize("progress", [None, True])
def test_a_fit_needs_no_stderr(progress, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), X, Y, progress=progress).converged
