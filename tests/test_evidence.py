import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, model, plain_covariance, plain_evidence, problem
from jax.flatten_util import ravel_pytree
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import kernels as k
from jaxgp import log_marginal_likelihood as evidence
from jaxgp.inference.problems import build_problem
from jaxgp.linalg import platforms, primitives
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.platforms import Tiling
from jaxgp.linalg.sweep import factor_rows, sweep
from jaxgp.model import admit
from jaxgp.solvers.dense.density import log_density


def with_variances(gp, X, y, y_var):
    return evidence(gp, X, y, y_var=y_var)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_value_matches_scipy(self):
        gp, (X, y) = model(), problem(30)
        expected = stats.multivariate_normal(np.full(30, 0.2), plain_covariance(gp, X)).logpdf(y)
        assert_close(self.variant(evidence)(gp, X, y), expected, 1e-12)


@pytest.mark.parametrize("n", [1, 320, 321, 641])
def test_value_and_every_gradient_on_both_sides_of_the_tile_sizes(n, rng):
    args = model(), *problem(n), rng.uniform(0, 0.1, n)
    expected = jax.jit(jax.value_and_grad(plain_evidence, range(4)))(*args)
    assert_close(with_variances(*args), expected[0], 1e-11)
    assert_close(jax.jit(jax.value_and_grad(with_variances, range(4)))(*args), expected, 1e-9)


def test_a_composite_kernel_matches_scikit_learn():
    X, y = problem(337, 1)
    theirs = 2 * sk.RBF(3) * sk.ExpSineSquared(1.3, 2) + 0.5 * sk.RationalQuadratic(1.2, 0.8)
    reference = GaussianProcessRegressor(theirs + sk.WhiteKernel(0.1), alpha=0, optimizer=None)
    value, slopes = reference.fit(X, y).log_marginal_likelihood(reference.kernel.theta, True)
    kernel = k.RBF(3, 2) * k.Periodic(1.3, period=2) + k.RationalQuadratic(1.2, 0.5, 0.8)
    free, build = jaxgp.unconstrain(jaxgp.GP(kernel, 0.1))
    ours, gradient = jax.jit(jax.value_and_grad(lambda free: evidence(build(free), X, y)))(free)
    order = "0.parts.0.variance 0.parts.0.lengthscale 0.parts.1.lengthscale 0.parts.1.period"
    names = [f"kernel.parts.{name}" for name in f"{order} 1.variance 1.alpha 1.lengthscale".split()]
    assert_close(ours, value, 1e-9)
    np.testing.assert_allclose(
        [gradient[name] for name in [*names, "noise_variance"]], slopes, 1e-6
    )


def test_gradient_of_every_kind_of_part_matches_finite_differences():
    X, y = problem(25)
    X[3] = X[4] + 1e-16
    own = k.from_function(lambda x, z, s: jnp.exp(-jnp.sum(jnp.abs(x - z)) / s), s=2.0)
    kernel = own * k.Cosine([3, 4]) + k.Matern12([1, 2]) + k.SHO(2, 0.5).on(0) + k.Polynomial(2)
    gp = jaxgp.GP(kernel + k.White(0.1), 0.1, jaxgp.means.Linear([0.1, 0.2], 0.3))
    flat, unravel = ravel_pytree(gp)
    value = jax.jit(lambda flat: evidence(unravel(flat), X, y))
    numeric = [(value(flat + 1e-6 * e) - value(flat - 1e-6 * e)) / 2e-6 for e in np.eye(len(flat))]
    np.testing.assert_allclose(jax.jit(jax.grad(value))(flat), numeric, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("n", "transform"),
    [
        (20, jax.jacfwd),
        (20, jax.hessian),
        (20, lambda f: jax.jacrev(jax.grad(f))),
        (20, lambda f: jax.jacfwd(jax.jacfwd(f))),
        (330, jax.hessian),
    ],
)
def test_forward_mode_and_hessians(n, transform):
    (X, y), (flat, unravel) = problem(n), ravel_pytree((model(), np.ones(3)))

    def through(function):
        def scalar(flat):
            gp, (stretch, gain, extra) = unravel(flat)
            return function(gp, X**2 * stretch, gain * y, extra * np.linspace(0, 0.1, n))

        return jax.jit(transform(scalar))(flat)

    assert_close(through(with_variances), through(plain_evidence), 1e-9)


@pytest.mark.parametrize("n", [12, 330])
def test_masked_rows_have_no_effect(n, rng):
    gp, (X, y), mask = model(), problem(n), rng.random(n) < 0.7
    mask[0] = False
    expected = jax.value_and_grad(plain_evidence)(gp, X[mask], y[mask], 0.05)
    X[~mask], y[~mask], y_var = np.nan, np.inf, np.where(mask, 0.05, np.nan)
    assert_close(jax.value_and_grad(evidence)(gp, X, y, y_var=y_var, mask=mask), expected, 1e-10)


TILINGS = [Tiling(101), Tiling(32, 8, eliminate=True), Tiling(32, 8), Tiling(32, 8, unrolled=True)]


@pytest.mark.parametrize("cut", TILINGS, ids=str)
def test_each_platforms_sweep_is_backward_stable(cut):
    """Sorted points with little noise are where multiplying by an inverse factor would fail."""
    x, R = np.linspace(0, 1, 101), np.random.default_rng(0).normal(size=(101, 2))
    factorise = jax.jit(lambda m: factor_rows(sweep(m, R, cut, invert=False), 0, 101).T)
    invert = jax.jit(lambda m: sweep(m, R, cut, invert=True))
    for noise in (1e-1, 1e-6, 1e-12):
        K = np.exp(-2 * (x[:, None] - x) ** 2) + noise * np.eye(101)
        matrix = Explicit(K, np.diag(K), np.array(1.0))
        U, swept = np.asarray(factorise(matrix)), invert(matrix)
        assert_close(U.T @ U, K, 1e-13)
        assert swept.level == 0
        assert_close(swept.solution.reshape(-1, 2)[:101], np.linalg.solve(K, R), 1e-13 / noise)


def test_blocked_substitution_matches_a_solve(rng, monkeypatch):
    for name, plan in platforms.PLANS.items():
        monkeypatch.setitem(platforms.PLANS, name, plan._replace(solve=16))
    U, B = np.triu(rng.normal(size=(37, 37))) + 9 * np.eye(37), rng.normal(size=(3, 37))
    for transpose, matrix in ((False, U), (True, U.T)):
        found = primitives.whiten(jnp.asarray(U), jnp.asarray(B), transpose=transpose)
        assert_close(found, B @ np.linalg.inv(matrix), 1e-13)


def test_gradient_follows_the_jitter():
    """The jitter is relative to the matrix, so the density stays consistent under scaling."""

    def density(scale):  # It is indefinite by enough that its jitter is far above rounding.
        matrix = Explicit(scale * jnp.ones((3, 3)), scale * jnp.full(3, 1 - 1e-7), scale)
        return log_density(matrix, jnp.zeros((3, 1)))

    assert jax.grad(density)(jnp.array(2.0)) == pytest.approx(-3 / (2 * 2.0), rel=1e-7)


@pytest.mark.parametrize("n", [30, 330])
def test_the_optimisers_score_is_the_gradient_and_the_average_information(n):
    (X, y), (flat, unravel) = problem(n), ravel_pytree(model())
    data = jax.device_put(admit(model(), X, y, None, None)[1])
    score = jax.jit(
        lambda flat: model().solver.score(lambda u: build_problem(unravel(u), data).problem(), flat)
    )
    value, gradient, information = score(flat)
    expected = jax.value_and_grad(lambda u: plain_evidence(unravel(u), X, y))(flat)
    assert_close((value, gradient), expected, 1e-10)
    K = plain_covariance(model(), X)
    J = jax.jacfwd(lambda u: plain_covariance(unravel(u), X) @ np.linalg.solve(K, y - 0.2))(flat)
    assert_close(information[:-1, :-1], 0.5 * (J.T @ np.linalg.solve(K, J))[:-1, :-1], 1e-9)
    assert_close(information[-1, -1], np.linalg.inv(K).sum(), 1e-9)


def test_new_values_never_retrace(compilations):
    X, y = problem(15)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda *args: jax.grad(evidence)(*args), n=1))
    step(jaxgp.GP(k.RBF(1.0, 1), 0.1), X, y)
    with compilations() as first:
        evidence(jaxgp.GP(k.RBF(1.0, 1), 0.1), X, y)
    with compilations() as later:
        for value in range(2, 1000):
            gp = jaxgp.GP(k.RBF(value, value / 2), 0.1)
            step(gp, X, y), evidence(gp, X + value, y)
    assert len(first) == 1
    assert not later


@pytest.mark.parametrize("d", [1, 100])
def test_temporaries_are_a_small_multiple_of_the_matrix_whatever_d_is(d):
    program = jax.jit(jax.value_and_grad(evidence)).lower(model(d), *problem(5000, d)).compile()
    limit = 2.5 if jax.default_backend() == "cpu" else 4
    assert program.memory_analysis().temp_size_in_bytes < limit * 5000**2 * 8


def test_vmap_never_hangs():
    script = """
import jax, numpy as np, jaxgp
X, y = np.random.default_rng(0).normal(size=(2, 8, 96))
gp, lml = jaxgp.GP(jaxgp.kernels.RBF(), 0.1), jaxgp.log_marginal_likelihood
two = lambda gp, X, y: lml(gp, X, y) + lml(gp, y, X)
predicted = lambda gp, X, y: sum(jaxgp.posterior(gp, a, y).predict(X)[1].sum() for a in (X, y))
for f in jax.hessian(lml), jax.grad(two), jax.grad(predicted):
    batched = jax.jit(jax.vmap(f, (None, 0, 0)))
    for _ in range(20):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(batched(gp, X, y)))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_nested_vmap_equals_a_loop():
    X, y = problem(60)
    X, y = X.reshape(3, 20, 2), y.reshape(3, 20)
    both = jax.vmap(jax.vmap(jax.grad(evidence), (None, 0, None)), (None, None, 0))
    batched = jax.jit(both)(model(), X, y)
    assert_close(
        jax.tree.map(lambda a: a[1, 2], batched),
        jax.grad(plain_evidence)(model(), X[2], y[1]),
        1e-10,
    )
