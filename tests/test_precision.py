"""float64 with JAX's x64 flag off, what comes back, and what float32 refuses."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pytest
from helpers import assert_close, problem
from scipy import stats
from scipy.spatial.distance import cdist

import jaxgp
from jaxgp import GP, acquisition, fixed, solvers
from jaxgp import kernels as k
from jaxgp.sklearn import GPRegressor

pytestmark = [
    pytest.mark.usefixtures("mode"),
    pytest.mark.filterwarnings("error:.*(x64|truncated):UserWarning"),
]

X, Y = problem(30)
Z = X[:4] + 0.1
KEY = jax.random.key(0)
UNIX = 1.7e9 + 5 * np.arange(40)


@pytest.fixture
def mode():
    return "x64 off"


def exact(lengthscale, noise, X, y, Z):
    """The evidence, means and variances of an RBF model, by SciPy."""
    X, Z = (np.reshape(a, (len(a), -1)).astype(float) for a in (X, Z))
    K, cross = (np.exp(-cdist(a, X, "sqeuclidean") / (2 * lengthscale**2)) for a in (X, Z))
    A = K + noise * np.eye(len(X))
    gain = np.linalg.solve(A, cross.T).T
    return stats.multivariate_normal(cov=A).logpdf(y), gain @ y, 1 - (gain * cross).sum(axis=1)


def results(gp, X, y, Z):
    """Something from every call that returns numbers."""
    posterior = jaxgp.posterior(gp, X, y)
    return [
        jaxgp.log_marginal_likelihood(gp, X, y),
        jaxgp.loo_log_density(gp, X, y),
        jaxgp.log_joint_density(gp, X, y)(0 * y),
        gp.kernel.gram(X, Z),
        gp.kernel(X[0], Z[0]),
        gp.sample(KEY, Z),
        posterior.log_marginal_likelihood,
        posterior.jitter,
        posterior.mean(),
        posterior.predict(Z),
        posterior.predict_observation(Z),
        posterior.log_predictive_density(X, y),
        posterior.gradient(Z),
        posterior.components(Z),
        posterior.loo(),
        posterior.sample(KEY, Z),
        posterior.sample_paths(KEY)(Z),
        posterior.update(X[0], y[0]).loo(),
        acquisition.log_expected_improvement(posterior)(Z),
        acquisition.confidence_bound(posterior)(Z),
    ]


def test_what_comes_back_follows_what_went_in_and_is_the_same_number():
    data = [a.astype(np.float32) for a in (X, Y, Z)]
    settings = dict(jax.config.values)
    with jax.enable_x64(True):
        expected = results(GP(k.RBF(1.5), 2**-20), *data)
    assert all(isinstance(a, jax.Array) and a.dtype == float for a in jax.tree.leaves(expected))
    expected, gp = jax.device_get(expected), GP(k.RBF(1.5), 2**-20)
    on_host = results(gp, *data)
    assert {type(a) for a in jax.tree.leaves(on_host)} == {np.ndarray, np.float64}
    assert all(
        a.dtype == float and (a.flags.writeable or not a.ndim) for a in jax.tree.leaves(on_host)
    )
    assert_close(on_host, expected, 1e-14)
    for found in (results(gp, *map(jnp.asarray, data)), jax.jit(results)(gp, *data)):
        assert all(
            isinstance(a, jax.Array) and a.dtype == np.float32 for a in jax.tree.leaves(found)
        )
        assert_close(found, expected, 1e-7)
    assert_close([expected[0], expected[9]], exact(1.5, 2**-20, *data), 1e-8)
    assert dict(jax.config.values) == settings


def loss(weights, lengthscale):
    """A float32 network feeds a GP whose noise float32 could not resolve."""
    features = jnp.tanh(X.astype(np.float32) @ weights)
    gp = GP(k.RBF(lengthscale), np.float32(1e-7))
    evidence = jaxgp.log_marginal_likelihood(gp, features, np.sin(X[:, 0]))
    mean, variance = jaxgp.posterior(gp, features, np.sin(X[:, 0])).predict(features[:3] / 2)
    return (evidence / 1e6 + mean.sum() + jnp.log(variance).sum()).astype(np.float32)


def summed(function):
    return lambda weights, scales: function(lambda scale: loss(weights, scale))(scales).sum()


TRANSFORMATIONS = {
    "grad": lambda w, s: jax.grad(loss, (0, 1))(w, s[0]),
    "jit of grad": lambda w, s: jax.jit(jax.grad(loss, (0, 1)))(w, s[0]),
    "jvp": lambda w, s: jax.jvp(loss, (w, s[0]), (w, s[1])),
    "hessian": lambda w, s: jax.hessian(loss, 1)(w, s[0]),
    "vmap of grad": jax.vmap(jax.grad(loss), (None, 0)),
    "grad of vmap": jax.grad(summed(jax.vmap), (0, 1)),
    "grad of scan": jax.grad(summed(lambda f: lambda s: jax.lax.map(f, s)), (0, 1)),
    "grad of remat": lambda w, s: jax.grad(jax.checkpoint(loss))(w, s[0]),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_float32_network_feeds_a_float64_model(name):
    args = np.float32([[0.5, -0.25], [0.125, 0.75]]), np.float32([1, 2])
    with jax.enable_x64(True):
        expected = jax.device_get(TRANSFORMATIONS[name](*map(jnp.asarray, args)))
    found = TRANSFORMATIONS[name](*map(jnp.asarray, args))
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(found))
    assert_close(found, expected, 1e-5)


def test_a_batch_of_outputs_shares_its_factor_and_a_constant_gets_no_tangent():
    def means(y):
        return jaxgp.posterior(GP(k.RBF(), 0.1), X, y).predict(Z)

    assert "7x30x30" not in jax.jit(jax.vmap(means)).lower(jnp.ones((7, 30))).as_text()

    def laplacian(x, z, scale):  # Its derivative by a point is NaN at x = z.
        return jnp.exp(-jnp.sqrt(jnp.sum((x - z) ** 2)) / scale)

    def at_the_data(scale):
        return jaxgp.posterior(GP(k.from_function(laplacian, scale=scale), 0.1), X, Y).mean().sum()

    difference = (at_the_data(1.001) - at_the_data(0.999)) / 0.002
    assert float(jax.grad(at_the_data)(1.0)) == pytest.approx(difference, rel=1e-4)


def test_a_fit_runs_in_float64_under_vmap_and_gives_back_the_usual_dtype():
    t = np.linspace(0, 6, 24)
    ys = jnp.stack([jnp.sin(t), jnp.cos(t)])
    fits = jax.vmap(lambda y: jaxgp.optimize_hyperparams(GP(k.RBF()), t, y))(ys)
    errors = jax.vmap(lambda fit: fit.posterior.mean(t + 0.1))(fits)[0, :-1] - np.sin(t + 0.1)[:-1]
    assert fits.converged.all() and np.abs(errors).max() < 1e-6
    leaves = jax.jit(lambda fits: (fits.gp, fits.log_marginal_likelihood, fits.history))(fits)
    assert {leaf.dtype for leaf in jax.tree.leaves(leaves)} == {np.dtype(np.float32)}


def test_optax_trains_a_model_as_it_is_in_a_scan():
    gp, optimizer = GP(k.RBF(1.0) + k.Linear(), 0.5, 0.0), optax.adam(0.01)

    def step(carry, _):
        value, slope = jax.value_and_grad(lambda gp: -jaxgp.log_marginal_likelihood(gp, X, Y))(
            carry[0]
        )
        updates, state = optimizer.update(slope, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    losses = jax.lax.scan(step, (gp, optimizer.init(gp)), length=10)[1]
    assert np.all(np.diff(losses) < 0)


@pytest.mark.parametrize("mark", [fixed, float])
def test_a_given_period_keeps_its_digits(mark):
    t, period = np.r_[np.linspace(0, 1, 20), 1e6 + np.linspace(0, 1, 20)], 0.123456789
    gp, y = GP(k.Cosine(mark(period)), 1e-4), np.cos(2 * np.pi * t / period)
    assert gp.kernel.period == period and (2 * gp.kernel.period).dtype == float
    assert eqx.tree_at(lambda gp: gp.kernel.period, gp, 2.0).kernel.period == 2

    def mean(gp):
        return jaxgp.posterior(gp, t[:20], y[:20]).mean(t[20:])

    free, build = jaxgp.unconstrain(gp)
    assert {leaf.dtype for leaf in free.values()} == {np.dtype(np.float32)}
    for found in (
        mean(gp),
        jax.jit(mean)(gp),
        jax.jit(mean)(pickle.loads(pickle.dumps(gp))),
        jax.jit(lambda free: mean(build(free)))(free),
    ):
        assert np.abs(found - y[20:]).max() < 2e-5


def test_two_campaigns_at_unix_times():
    t = np.r_[1.2e9 + 100 * np.arange(10), 1.7e9 + 100 * np.arange(10)]
    y = np.sin(t / 300)
    found = jaxgp.log_marginal_likelihood(GP(k.RBF(300), 0.01), t, y)
    assert_close(found, exact(300, 0.01, t, y, t)[0], 1e-12)
    with pytest.raises(ValueError, match="X is float32, which merges"):
        jaxgp.log_marginal_likelihood(GP(k.RBF(300), 0.01), jnp.asarray(t), y)


def test_times_that_float32_has_merged_are_refused_or_nan():
    gp, y = GP(k.RBF(20), 0.01), np.sin(UNIX / 20)
    posterior = jaxgp.posterior(gp, UNIX, y)
    for call in (
        lambda: jaxgp.posterior(gp, jnp.asarray(UNIX), y),
        lambda: jaxgp.optimize_hyperparams(gp, UNIX.astype(np.float32), y),
        lambda: GPRegressor().fit(UNIX.astype(np.float32)[:, None], y),
        lambda: gp.kernel.gram(jnp.asarray(UNIX[:5])),
        lambda: posterior.mean(jnp.asarray(UNIX[:1])),
        lambda: jax.jit(posterior.mean)(UNIX),
    ):
        with pytest.raises(ValueError, match="X is float32, which merges.*NumPy float64"):
            call()
    assert np.isnan(jax.jit(jaxgp.log_marginal_likelihood)(gp, UNIX, y))
    assert np.isnan(jax.jit(lambda posterior, t: posterior.mean(t))(posterior, UNIX)).all()
    # Integers are exact, and a year of daily times is sharp enough.
    assert_close(jax.jit(posterior.mean)(UNIX.astype(np.int32)), posterior.mean(UNIX), 1e-6)
    days = jnp.asarray(1.7e9 + 86_400 * np.arange(0, 400, 10))
    assert np.isfinite(jax.jit(jaxgp.log_marginal_likelihood)(GP(k.RBF(1e6), 0.1), days, y))


def test_hourly_times_and_outputs_that_float32_has_rounded_are_refused():
    hours, y = 1.7e9 + 3600 * np.arange(100), np.sin(np.arange(100) / 11)
    gp = GP(k.RBF(4e4), 1e-8)
    with pytest.raises(ValueError, match="too coarse for column 0"):
        jax.jit(jaxgp.posterior(gp, hours, y).predict)(hours + 1800)
    with pytest.raises(ValueError, match="y is float32, which has rounded away"):
        jaxgp.log_marginal_likelihood(gp, hours, jnp.asarray(1e8 + y))


def test_a_posterior_keeps_its_digits_in_a_worker_and_refuses_to_work_without_them():
    posterior = jaxgp.posterior(GP(k.RBF(20), 1e-8), UNIX, np.sin(UNIX / 20))
    (found,) = joblib.Parallel(2)([joblib.delayed(jaxgp.Posterior.predict)(posterior, UNIX + 1)])
    assert_close(found, posterior.predict(UNIX + 1), 1e-6)
    assert found.variance.min() > 0
    with pytest.raises(ValueError, match="made in float64, and has since become float32"):
        jax.jit(lambda posterior: posterior.mean())(jax.device_get(posterior))


def test_a_users_mean_is_counted_once():
    class Level(jaxgp.means.Mean):
        def __call__(self, x):
            return 300 + 0 * x[0]

    for dtype in (None, np.float32):
        posterior = jaxgp.posterior(GP(k.RBF(), 0.1, Level(), dtype=dtype), X, 300 + Y)
        assert posterior.mean([[50, 50]]) == pytest.approx(300)


def test_bit_patterns_reach_a_users_kernel_exactly():
    def shared(x, z):
        return jax.lax.population_count(x.astype(np.uint32) & z.astype(np.uint32)).sum()

    bits = np.random.default_rng(0).integers(2**32, size=(6, 3), dtype=np.uint32)
    kernel, expected = k.from_function(shared), np.bitwise_count(bits[:, None] & bits).sum(axis=2)
    assert np.array_equal(kernel.gram(bits), expected)
    assert np.array_equal(jax.jit(lambda bits: kernel.gram(bits))(bits), expected)
    with pytest.raises(ValueError, match="float32 would round it"):
        jaxgp.posterior(GP(kernel, dtype=np.float32), bits, Y[:6])
    with pytest.raises(ValueError, match="float64 would round it"):
        kernel.gram(np.uint64([2**60 + 1]))


def test_an_array_that_a_kernel_closes_over_still_serves_the_users_float32_code():
    before, after = np.array([0.1, 0.2]), np.array([0.3, 0.4])

    def features(x):
        return x * before + after

    theirs = jax.jit(lambda x: x * before)
    theirs(jnp.ones(2))
    assert_close(k.Warp(features, k.Linear()).gram(X), features(X) @ features(X).T, 1e-14)
    assert features(jnp.ones(2)).dtype == jax.jit(features)(jnp.ones(2)).dtype == np.float32


def test_maximize_searches_unix_times_or_refuses_to_round_them():
    posterior = jaxgp.posterior(GP(k.RBF(50), 1e-6), UNIX, ((UNIX - UNIX[0] - 71.3) / 99) ** 2)

    def best(key):
        score = acquisition.confidence_bound(posterior, 0.0)
        return acquisition.maximize(score, UNIX[0], UNIX[-1], key)

    assert best(KEY) - UNIX[0] == pytest.approx(71.3, abs=0.1)
    with pytest.raises(ValueError, match="float32, which cannot resolve the box"):
        jax.jit(best)(KEY)


@pytest.mark.parametrize("flag", [False, True])
def test_float32_is_a_choice_that_holds_whatever_the_flag(flag):
    with jax.enable_x64(flag):
        gp = GP(k.RBF(1.5), 0.1, dtype=jnp.float32)
        found = jaxgp.log_marginal_likelihood(gp, X, Y), jaxgp.posterior(gp, X, Y).predict(Z)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype(np.float32)}
    assert_close(found, exact(1.5, 0.1, X, Y, Z), 1e-4)
    assert "dtype=float32" in repr(gp) and "dtype" not in repr(GP(k.RBF()))
    with pytest.raises(ValueError, match="dtype must be np.float32, np.float64 or None"):
        GP(k.RBF(), dtype=np.float16)


def test_float32_refuses_a_noise_that_it_cannot_resolve_but_not_one_that_does_not_matter():
    t = np.linspace(0, 10, 300)
    for call in (jaxgp.log_marginal_likelihood, jaxgp.loo_log_density, jaxgp.posterior):
        with pytest.raises(ValueError, match="float32 cannot resolve.*dtype=np.float64"):
            call(GP(k.RBF(), 1e-5, dtype=np.float32), t, np.sin(t))
    evidence = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))
    value, gradient = evidence(GP(k.RBF(), 1e-5, dtype=np.float32), t, np.sin(t))
    assert np.isnan([value, gradient.kernel.lengthscale]).all()
    found = evidence(GP(k.RBF(0.02), 1e-5, dtype=np.float32), t, np.sin(t))[0]
    assert_close(found, exact(0.02, 1e-5, t, np.sin(t), t)[0], 1e-5)


def test_weight_space_does_not_cancel_in_float32():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (100_000, 3))
    y = X @ [1, -2, 0.5] + 1e-3 * rng.normal(size=len(X))
    weights = np.linalg.solve(X.T @ X + 1e-6 * np.eye(3), X.T @ y)
    log_det = np.linalg.slogdet(np.eye(3) + X.T @ X / 1e-6)[1]
    expected = stats.norm(X @ weights, 1e-3).logpdf(y).sum() - (weights @ weights + log_det) / 2
    gp = GP(k.Linear(), 1e-6, solver=solvers.WeightSpace(), dtype=np.float32)
    value, gradient = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, X, y)
    assert float(value) == pytest.approx(expected, abs=2)
    by_log_noise = (np.sum((y - X @ weights) ** 2) / 1e-6 - len(y) + 3) / 2
    assert float(gradient.noise_variance) * 1e-6 == pytest.approx(by_log_noise, abs=2)


@pytest.mark.parametrize("noise", [0.0, 1e-4])
@pytest.mark.parametrize(("dtype", "ratio"), [(np.float32, 1e3), (None, 1e8)])
def test_outputs_in_far_apart_units_each_keep_their_error_bars(dtype, ratio, noise):
    t, scales = np.linspace(0, 6, 40), np.array([1, ratio])
    kernel, grid = k.Coregion(2, 0, variance=scales**2) * k.RBF(), np.linspace(0, 7, 50)
    gp = GP(kernel, noise * scales**2, dtype=dtype)
    posterior = jaxgp.posterior(gp, t, np.outer(np.sin(t), scales), y_var=0.0)
    deviation = np.sqrt(posterior.predict(grid).variance) / scales
    np.testing.assert_allclose(deviation[-1, 0], deviation[-1, 1], rtol=0.2)
    drawn = np.std(np.asarray(posterior.sample(KEY, grid, 2000), float), axis=0) / scales
    np.testing.assert_allclose(drawn, deviation, rtol=0.15)


def test_numpy_float64_enters_a_bare_transformation_with_x64_off():
    X, y = np.random.default_rng(0).random((3, 6, 2)), np.ones(6)

    def evidence(X):
        return jaxgp.log_marginal_likelihood(GP(jaxgp.kernels.RBF(), 0.1), X, y)

    with jax.enable_x64(False):
        expected = [evidence(each) for each in X]
        np.testing.assert_allclose(jax.vmap(evidence)(X), expected, 1e-5)
        np.testing.assert_allclose(jax.vmap(jax.vmap(evidence))(X[None])[0], expected, 1e-5)
        np.testing.assert_allclose(jax.jvp(evidence, (X[0],), (X[1],))[0], expected[0], 1e-5)
