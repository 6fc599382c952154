import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_moments, matern52, model, plain_covariance, problem
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import kernels as k

KEY = jax.random.key(0)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_scalar_conjugate_update(self):
        gp = jaxgp.GP(k.Constant(4.0), noise_variance=0.5, mean=1.0)
        y = np.array([2.0, 3.0, 2.5])
        predict = self.variant(lambda gp, y: jaxgp.posterior(gp, np.arange(3), y).predict([9.0]))
        variance = 1 / (1 / 4 + 3 / 0.5)
        expected = np.array([variance * (1 / 4 + y.sum() / 0.5)]), np.array([variance])
        assert_close(predict(gp, y), expected, 1e-13)

    @chex.variants(with_jit=True, without_jit=True)
    def test_precision_form(self):
        gp, (X, y) = model(), problem(12)
        K = matern52(X, X, gp.kernel.lengthscale, 1.3)
        covariance = np.linalg.inv(np.linalg.inv(K) + np.eye(12) / 0.1)
        predict = self.variant(lambda gp, X, y: jaxgp.posterior(gp, X, y).predict(full_cov=True))
        assert_close(predict(gp, X, y), (0.2 + covariance @ (y - 0.2) / 0.1, covariance), 1e-10)


@pytest.mark.parametrize(("n", "m"), [(20, 7), (347, 1031)])
def test_predictions_match_scikit_learn(n, m, rng):
    (X, y), Z, y_var = problem(n), problem(m, seed=1)[0], rng.uniform(0, 0.1, n)
    reference = GaussianProcessRegressor(
        1.3 * sk.Matern([0.8, 1.6], nu=2.5), alpha=0.1 + y_var, optimizer=None
    ).fit(X, y - 0.2)
    mean, covariance = reference.predict(Z, return_cov=True)
    posterior, mean = jaxgp.posterior(model(), X, y, y_var=y_var), mean + 0.2
    assert posterior.jitter == 0
    assert_close(posterior.log_marginal_likelihood, reference.log_marginal_likelihood_value_, 1e-11)
    assert_close(posterior.mean(Z), mean, 1e-10)
    assert_close(posterior.predict(Z), (mean, np.diag(covariance)), 1e-10)
    assert_close(
        posterior.predict(Z, include_noise=True).variance, np.diag(covariance) + 0.1, 1e-10
    )
    noisy = posterior.predict(Z, full_cov=True, include_noise=True)
    assert_close(noisy, (mean, covariance + 0.1 * np.eye(m)), 1e-10)


def test_several_outputs_are_independent():
    (X, y), Z = problem(10), problem(3, seed=1)[0]
    both = jaxgp.posterior(model(), X, np.c_[y, y**2])
    apart = [jaxgp.posterior(model(), X, column) for column in (y, y**2)]
    assert_close(both.predict(Z), tuple(np.stack([p.predict(Z) for p in apart], -1)), 1e-12)
    assert_close(both.log_marginal_likelihood, sum(p.log_marginal_likelihood for p in apart), 1e-12)


def test_derivatives_of_predictions_match_plain_autodiff():
    def ours(gp, X, y, Z):
        return sum(part.sum() for part in jaxgp.posterior(gp, X, y).predict(Z))

    def plain(gp, X, y, Z):
        cross = matern52(Z, X, gp.kernel.lengthscale, gp.kernel.variance)
        solved = jnp.linalg.solve(plain_covariance(gp, X), cross.T).T
        return jnp.sum(gp.mean + solved @ (y - gp.mean) + gp.kernel.variance) - jnp.sum(
            solved * cross
        )

    args = model(), *problem(15), problem(4, seed=1)[0]
    assert_close(*(jax.jit(jax.grad(f, range(4)))(*args) for f in (ours, plain)), 1e-9)


@pytest.mark.parametrize("kernel", [k.Matern12, k.Matern32, k.Matern52])
def test_gradient_of_the_mean_at_a_training_point(kernel):
    X, y = problem(10)
    posterior = jaxgp.posterior(jaxgp.GP(kernel(), 0.1), X, y)
    numeric = (
        posterior.mean(X[0] + 1e-6 * np.eye(2)) - posterior.mean(X[0] - 1e-6 * np.eye(2))
    ) / 2e-6
    assert_close(jax.grad(lambda x: posterior.mean(x[None])[0])(X[0]), numeric, 1e-6)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda: 10, 10),
        (lambda: jaxgp.means.Constant(10), 10),
        (lambda: jaxgp.means.Linear(2, 1, center=10), 181),
        (lambda: lambda x: x[0] / 4, 25),
        (lambda: jaxgp.means.from_function(lambda x, a: a * x, a=-3), -300),
    ],
)
def test_far_from_the_data_the_prior_mean_returns(mean, expected, dtype):
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1, mean()), [0, 1], [3, 4])
    assert_close(posterior.predict([100]), (np.array([expected]), np.ones(1)), 1e-6)


def test_draws_on_dense_and_repeated_points_have_the_predicted_moments(dtype):
    gp, Z = jaxgp.GP(k.RBF(0.3), 0.1, 2.0), np.r_[np.linspace(0, 1, 499), 0]
    posterior, some = jaxgp.posterior(gp, [0.1, 0.5], [1, 3]), np.array([0, 100, 300, 499])
    assert_moments(
        posterior.sample(KEY, Z, 4000)[:, some], *posterior.predict(Z[some], full_cov=True)
    )
    assert_moments(gp.sample(KEY, Z, 4000)[:, some], 2.0, gp.kernel.gram(Z[some]))


@pytest.mark.parametrize("kernel", [k.RBF, k.Matern12, k.Matern52])
def test_sample_paths_have_the_predicted_moments(kernel):
    (X, y), Z = problem(30, 1), np.array([-3.0, -0.4, 0.0, 0.1, 2.5])
    posterior = jaxgp.posterior(jaxgp.GP(kernel(0.8, 2.0), 1e-3, 1.0), X, y)
    draws = posterior.sample_paths(KEY, 4000)(Z)
    assert_moments(draws, *posterior.predict(Z, full_cov=True), slack=0.03)


def test_sample_paths_are_consistent_differentiable_and_linear_in_memory():
    paths = jaxgp.posterior(model(), *problem(20)).sample_paths(KEY, 3)
    Z = problem(1100, seed=1)[0]
    assert_close(paths(Z)[:, -2:], paths(Z[-2:]), 1e-10)
    step = 1e-6 * np.eye(2)
    numeric = (paths(Z[0] + step) - paths(Z[0] - step))[0] / 2e-6
    assert_close(jax.grad(lambda z: paths(z[None])[0, 0])(Z[0]), numeric, 1e-5)
    program = jax.jit(lambda paths, Z: paths(Z)).lower(paths, np.zeros((10**6, 2))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4e9


def test_loo_equals_leaving_each_row_out():
    (X, y), gp = problem(9), model()
    others = [jaxgp.posterior(gp, X, y, mask=np.arange(9) != i) for i in range(9)]
    expected = np.array([p.predict(X[[i]], include_noise=True) for i, p in enumerate(others)])[
        ..., 0
    ]
    assert_close(jaxgp.posterior(gp, X, y, capacity=16).loo(), tuple(expected.T), 1e-11)
    density = stats.norm.logpdf(y, expected[:, 0], np.sqrt(expected[:, 1])).sum()
    assert_close(jaxgp.loo_log_density(gp, X, y), density, 1e-11)
    slope = jax.grad(jaxgp.loo_log_density)(gp, X, y)

    def through_the_factor(gp):
        mean, variance = jaxgp.posterior(gp, X, y).loo()
        return jax.scipy.stats.norm.logpdf(y, mean, jnp.sqrt(variance)).sum()

    assert_close(slope, jax.jit(jax.grad(through_the_factor))(gp), 1e-9)
    assert np.isnan(others[2].loo().mean).tolist() == [i == 2 for i in range(9)]


def test_components_add_up_and_match_the_formula():
    (X, y), Z = problem(15), problem(4, seed=1)[0]
    gp = jaxgp.GP(k.RBF() + k.Linear() * k.Cosine(9.0), 0.1, 3.0)
    posterior = jaxgp.posterior(gp, X, y)
    parts = posterior.components(Z)
    assert list(parts) == ["0: RBF", "1: Product", "mean"]
    assert_close(sum(part.mean for part in parts.values()), posterior.mean(Z), 1e-12)
    cross, K = sk.RBF()(Z, X), gp.kernel.gram(X) + 0.1 * np.eye(15)
    assert_close(parts["0: RBF"].variance, 1 - np.diag(cross @ np.linalg.solve(K, cross.T)), 1e-11)


def test_update_inside_scan_equals_conditioning_afresh():
    (X, y), gp, y_var = problem(14), model(), np.linspace(0, 0.1, 14)

    @jax.jit
    def grow(start):
        def add(posterior, row):
            return posterior.update(row[0], row[1], y_var=row[2]), None

        return jax.lax.scan(add, start, (X[4:], y[4:], y_var[4:]))[0]

    grown = grow(jaxgp.posterior(gp, X[:4], y[:4], y_var=y_var[:4], capacity=16))
    expected = jaxgp.posterior(gp, X, y, y_var=y_var)
    assert (grown.size, grown.capacity, bool(grown.overflowed)) == (14, 16, False)
    assert_close(grown.predict(), expected.predict(), 1e-11)
    assert_close(grown.log_marginal_likelihood, expected.log_marginal_likelihood, 1e-11)

    full = grow(jaxgp.posterior(gp, X[:4], y[:4], y_var=y_var[:4], capacity=8))
    assert full.overflowed
    assert np.isnan(full.predict(X)).all()
    with pytest.raises(ValueError, match="capacity"):
        full.update(X[:1], y[:1])


def test_a_bare_update_enlarges_the_posterior_and_rarely_compiles(compilations):
    (X, y), gp = problem(140), model()
    posterior = jaxgp.posterior(gp, X[:2], y[:2])
    with compilations() as compiled:
        for i in range(2, 140, 2):
            posterior = posterior.update(X[i : i + 2], y[i : i + 2], mask=[True, i != 10])
    assert len(compiled) <= 6
    expected = jaxgp.posterior(gp, X, y, mask=np.arange(140) != 11)
    assert_close(posterior.predict(X[:5]), expected.predict(X[:5]), 1e-10)
    traced = jax.jit(lambda p: p.update(X[:3], y[:3], y_var=0.2))(
        jaxgp.posterior(gp, X[3:9], y[3:9])
    )
    expected = jaxgp.posterior(gp, X[:9], y[:9], y_var=0.2 * (np.arange(9) < 3))
    assert_close(traced.predict(X[:5]), expected.predict(X[:5]), 1e-10)


@pytest.mark.parametrize(
    "wrap", [jax.jit, eqx.filter_jit, "vmap", "scan"], ids=["jit", "filter_jit", "vmap", "scan"]
)
def test_every_object_passes_through_transformations(wrap):
    network = eqx.nn.MLP(2, 2, 4, 1, key=KEY)
    gp = jaxgp.GP(k.Warp(network, k.RBF()) + k.Periodic(period=jaxgp.fixed(2)), 0.1, jnp.sum)
    posterior, Z = jaxgp.posterior(gp, *problem(6)), problem(3, seed=1)[0]
    objects = gp, posterior, posterior.sample_paths(KEY, 2), jaxgp.unconstrain(gp)
    if wrap == "vmap":
        back = jax.tree.map(lambda a: a[1], jax.vmap(lambda _: objects)(jnp.arange(2)))
    elif wrap == "scan":
        back = jax.lax.scan(lambda carry, _: (carry, None), objects, length=2)[0]
    else:
        back = wrap(lambda x: x)(objects)
    assert jax.tree.structure(back) == jax.tree.structure(objects)
    assert_close(back[1].predict(Z), posterior.predict(Z), 1e-14)


def test_the_loo_density_of_a_tiled_matrix_has_a_right_hessian():
    X, y = problem(330)

    def ours(noise):
        return jaxgp.loo_log_density(
            eqx.tree_at(lambda gp: gp.noise_variance, model(), noise), X, y
        )

    def plain(noise):
        inverse = jnp.linalg.inv(plain_covariance(model(), X) + (noise - 0.1) * np.eye(330))
        precision = jnp.diag(inverse)
        return jax.scipy.stats.norm.logpdf(
            inverse @ (y - 0.2) / precision, 0, precision**-0.5
        ).sum()

    assert_close(*(jax.jit(jax.value_and_grad(jax.grad(f)))(0.05) for f in (ours, plain)), 1e-9)


def test_a_bound_method_is_a_pytree_that_does_not_recompile(compilations):
    (X, y), call = problem(9), jax.jit(lambda predict, Z: predict(Z))
    first, second = (jaxgp.posterior(model(), X, scale * y) for scale in (1, 2))
    assert_close(call(first.predict, X), jax.jit(first.predict)(X), 1e-12)
    expected = second.predict(X)
    with compilations() as seen:
        found = call(second.predict, X)
    assert not seen
    assert_close(found, expected, 1e-12)


def test_each_bare_call_compiles_one_program(compilations):
    (X, y), gp, key = problem(23), model(), jax.random.key(0)
    with compilations() as seen:
        jaxgp.log_marginal_likelihood(gp, X, y)
        posterior = jaxgp.posterior(gp, X, y)
        posterior.mean(X), posterior.predict(X), posterior.loo(), posterior.gradient(X)
        posterior.sample(key, X), posterior.components(X), posterior.update(X[:1], y[:1])
    assert len(seen) == 9


def test_with_every_row_masked_the_prior_returns():
    gp = jaxgp.GP(k.Warp(jnp.log, k.RBF(variance=2.0)), mean=3.0)
    posterior = jaxgp.posterior(gp, [1.0], [np.nan], mask=[False], capacity=4)
    assert_close(posterior.predict([5.0]), (np.array([3.0]), np.array([2.0])), 1e-15)


def test_a_bare_call_factorises_no_masked_rows_and_answers_for_them_all(tmp_path):
    (X, y), Z = problem(150), problem(4, seed=1)[0]
    mask = np.arange(150) % 3 == 1
    masked = jaxgp.posterior(model(), X, np.where(mask, y, np.nan), mask=mask)
    plain = jaxgp.posterior(model(), X[mask], y[mask])
    assert len(masked.solution.state.weights) == 64
    assert_close(masked.predict(), plain.predict(X), 1e-10)
    assert_close([part[mask] for part in masked.loo()], plain.loo(), 1e-10)
    assert np.isnan(masked.loo().mean[~mask]).all()
    assert_close(masked.update(Z, y[:4]).mean(X), plain.update(Z, y[:4]).mean(X), 1e-10)
    evidence = jaxgp.log_marginal_likelihood(model(), X, y, mask=mask)
    assert_close(evidence, plain.log_marginal_likelihood, 1e-10)
    jaxgp.save(tmp_path / "masked", masked)
    assert_close(jaxgp.load(tmp_path / "masked").predict(), masked.predict(), 1e-10)
