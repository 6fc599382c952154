import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import kernels as k
from jaxgp.kernels.distances import squared_distances
from jaxgp.kernels.elementary import log1p, sine


def catalogue():
    return {
        "RBF": k.RBF(0.7, 1.3),
        "Matern12": k.Matern12(0.7),
        "Matern32": k.Matern32(0.7),
        "Matern52": k.Matern52(0.7),
        "RationalQuadratic": k.RationalQuadratic(0.7, alpha=0.6),
        "Matern": k.Matern(0.7, smoothness=1.8),
        "Anisotropic": k.Anisotropic(k.Matern32([0.5, 2]), 30.0).on([0, 1]),
        "Sphere": k.Sphere(k.Matern52(150.0)).on([0, 1]),
        "ChangePoint": k.ChangePoint(k.RBF(), k.Matern32(0.5), 1.0, 0.3),
        "Periodic": k.Periodic(0.9, period=1.7),
        "Cosine": k.Cosine(1.7),
        "SHO": k.SHO(1.7, 3.0).on(1),
        "SpectralMixture": k.SpectralMixture(lengthscale=[1, 2], period=[0.7, 3], variance=[1, 2]),
        "Linear": k.Linear(0.5, center=0.3),
        "Polynomial": k.Polynomial(3, 0.2, 0.5),
        "Constant": k.Constant(2.0),
        "White": k.White(0.4),
        "Warp": k.Warp(jnp.tanh, k.RBF()),
        "function": k.from_function(lambda x, z, s: 1 / (1 + jnp.sum((x - z) ** 2) / s), s=2.0),
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "d"),
    [
        (lambda: k.RBF([0.5, 1, 2], 1.3), 1.3 * sk.RBF([0.5, 1, 2]), 3),
        (lambda: k.Matern12([0.5, 1, 2]), sk.Matern([0.5, 1, 2], nu=0.5), 3),
        (lambda: k.Matern32(0.7), sk.Matern(0.7, nu=1.5), 3),
        (lambda: k.Matern52(3), sk.Matern(3, nu=2.5), 19),
        (lambda: k.RationalQuadratic(0.7, alpha=0.6), sk.RationalQuadratic(0.7, 0.6), 3),
        (lambda: k.Periodic(0.9, period=1.7), sk.ExpSineSquared(0.9, 1.7), 1),
        (lambda: k.Polynomial(3, offset=0.25), sk.DotProduct(0.5) ** 3, 3),
        (lambda: k.Linear(), sk.DotProduct(0), 3),
        (lambda: (k.White(0.4) + 2) * k.RBF(), (sk.WhiteKernel(0.4) + 2) * sk.RBF(), 3),
    ],
)
def test_matrices_match_scikit_learn(ours, theirs, d, rng):
    X = rng.normal(size=(9, d))
    X[3] = X[5]
    assert_close(ours().gram(X), theirs(X), 1e-13)
    assert_close(ours().gram(X, X[:4]), theirs(X, X[:4]), 1e-13)


def test_oscillating_kernels_match_their_formulas(rng):
    X = 3 * rng.normal(size=(8, 2))
    lag, period, scale = X[:, None] - X, np.array([1.3, 2.9]), np.array([0.8, 1.4])
    periodic = np.exp(-2 * np.sum(np.sin(np.pi * lag / period) ** 2 / scale**2, axis=-1))
    cosine = np.cos(2 * np.pi * np.sum(lag / period, axis=-1))
    assert_close(k.Periodic(scale, period=period).gram(X), periodic, 1e-13)
    assert_close(k.Cosine(period).gram(X), cosine, 1e-13)
    mixture = k.SpectralMixture(
        lengthscale=[scale, 2 * scale], period=[period] * 2, variance=[2, 3]
    )
    envelope = sum(
        v * np.exp(-0.5 * np.sum((lag / (s * scale)) ** 2, -1)) for v, s in ((2, 1), (3, 2))
    )
    assert_close(mixture.gram(X), envelope * cosine, 1e-13)


@pytest.mark.parametrize("quality", [0.01, 0.3, 0.5 - 1e-9, 0.5, 0.5001, 0.6, 40.0])
def test_sho_solves_the_oscillator_equation(quality):
    lags, omega = np.array([0, 1e-6, 0.02, 0.4, 3, 90]), 2 * np.pi / 1.7
    drift = np.array([[0, 1], [-(omega**2), -omega / quality]])
    expected = [2 * expm(drift * lag)[0, 0] for lag in lags]
    assert_close(k.SHO(1.7, quality, 2).gram([0.0], lags)[0], np.array(expected), 1e-11)


def test_matern_matches_the_bessel_form():
    for kernel, nu in ((k.Matern12, 0.5), (k.Matern32, 1.5), (k.Matern52, 2.5)):
        s = mpmath.sqrt(2 * nu) * 0.9
        expected = 2 ** (1 - nu) / mpmath.gamma(nu) * s**nu * mpmath.besselk(nu, s)
        assert kernel()(0.0, 0.9) == pytest.approx(float(expected), rel=1e-14)


@pytest.mark.parametrize("name", catalogue())
@pytest.mark.parametrize("d", [2, 8])
def test_every_kernel_is_positive_semi_definite_and_agrees_with_its_pairs(name, d, rng):
    kernel, X = catalogue()[name], rng.normal(size=(40, d))
    K = np.asarray(kernel.gram(X))
    assert np.linalg.eigvalsh(K).min() > -1e-12 * K.max()
    assert_close(jax.vmap(kernel, (None, 0))(X[0], X), K[0], 1e-13)


@pytest.mark.parametrize(("kernel", "expected"), [(k.RBF, 1), (k.Matern32, 3), (k.Matern52, 5 / 3)])
def test_mixed_second_derivative_at_zero_distance(kernel, expected, dtype):
    x = jnp.array([0.3, -1.0])
    assert_close(jax.jacfwd(jax.grad(kernel(), 0), 1)(x, x), expected * np.eye(2), 1e-6)
    X = jnp.stack([x, x + 1])
    of_matrix = jax.jacfwd(jax.grad(lambda X, Z: kernel().gram(X, Z)[0, 0], 0), 1)(X, X)
    assert_close(of_matrix[0, :, 0], expected * np.eye(2), 1e-6)


def test_arithmetic_on_constants(dtype):
    a, b, c = k.Constant(2), k.Constant(3), k.Constant(4)
    assert (a + b * c)(0, 1) == 14
    assert ((a + b) * c)(0, 1) == 20
    assert (
        (2 * b)(0, 1) == (b * 2)(0, 1) == (np.float64(2) * b)(0, 1) == (jnp.array(2) * b)(0, 1) == 6
    )
    assert sum([a, b, c])(0, 1) == 9


leaves = st.sampled_from(["RBF", "Periodic", "Linear", "White", "Constant"])
expressions = st.recursive(leaves, lambda e: st.tuples(st.sampled_from("+*"), e, e), max_leaves=5)


@given(expressions)
def test_any_expression_equals_the_arithmetic_on_its_matrices(expression):
    X, known = np.random.default_rng(0).normal(size=(5, 2)), catalogue()

    def evaluate(node, leaf):
        if isinstance(node, str):
            return leaf(known[node])
        left, right = evaluate(node[1], leaf), evaluate(node[2], leaf)
        return left + right if node[0] == "+" else left * right

    expected = evaluate(expression, lambda kernel: kernel.gram(X))
    assert_close(evaluate(expression, lambda kernel: kernel).gram(X), expected, 1e-13)


def test_on_selects_columns(rng):
    X = rng.normal(size=(5, 4))
    assert_close(k.RBF([1, 2]).on([3, 0]).gram(X), sk.RBF([1, 2])(X[:, [3, 0]]), 1e-14)
    assert_close(k.RBF().on(slice(1, None)).gram(X), sk.RBF()(X[:, 1:]), 1e-14)
    assert_close(k.RBF().on(-1).gram(X), sk.RBF()(X[:, 3:]), 1e-14)


@pytest.mark.parametrize("d", [1, 3, 20])
def test_close_points_far_from_the_centre_keep_their_distances(d, dtype, rng):
    X = rng.normal(size=(40, d)) / np.sqrt(d) + np.repeat([[0], [7_000]], 20, axis=0)
    X = X.astype(np.float32)
    squared = cdist(X, X, "sqeuclidean") / 0.7**2
    assert_close(k.RBF(0.7).gram(X.astype(dtype)), np.exp(-squared / 2), 1e-6)
    slope = jax.grad(lambda kernel: kernel.gram(X.astype(dtype)).sum())(k.RBF(0.7)).lengthscale
    assert_close(slope, np.sum(np.exp(-squared / 2) * squared / 0.7), 1e-5)


@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_gram_of_julian_dates(mode):
    days = 0.01 * np.arange(100)
    assert_close(k.RBF(0.1).gram(2_460_000 + days), sk.RBF(0.1)(days[:, None]), 1e-5)


@pytest.mark.parametrize("name", sorted(set(catalogue()) - {"White", "function"}))
def test_random_features_have_the_kernel_as_their_covariance(name, rng):
    kernel, X = catalogue()[name], jnp.asarray(0.6 * rng.normal(size=(4, 2)))
    features = jax.jit(lambda X: kernel.random_features(jax.random.key(0), X, 200_000))(X)
    assert_close(features @ features.T / 200_000, kernel.gram(X), 0.03)


def test_a_subclass_needs_only_its_formula(rng):
    class Cauchy(k.Radial):
        def profile(self, squared):
            return 1 / (1 + squared)

    X = rng.normal(size=(5, 2))
    assert_close(Cauchy(2.0).gram(X), 1 / (1 + cdist(X, X, "sqeuclidean") / 4), 1e-14)
    assert jaxgp.initialize(jaxgp.GP(Cauchy()), X, X[:, 0]).kernel.lengthscale.shape == (2,)


def test_kernels_of_different_types_never_share_a_program():
    evaluate = jax.jit(lambda kernel: kernel(0.0, 1.0))
    assert evaluate(k.RBF()) == pytest.approx(np.exp(-0.5))
    assert evaluate(k.Matern12()) == pytest.approx(np.exp(-1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: k.RBF()(X, X), "gram"),
        (lambda X: k.RBF([1, 2, 3]).gram(X), "lengthscale has shape .3,.*2 columns"),
        (lambda X: k.RBF(variance=[1, 2]).gram(X), "variance must be one number"),
        (lambda X: k.RBF().gram(X, X[:, :1]), "2 and 1 columns"),
        (lambda X: k.RBF().on(2).gram(X), "columns"),
        (lambda X: k.RBF().on(1.5), "positions"),
        (lambda X: k.RBF(-1), "lengthscale is -1"),
        (lambda X: k.RBF(variance=-1), "variance is -1"),
        (lambda X: k.RBF(np.nan), "lengthscale is nan"),
        (lambda X: k.SHO().gram(X), "one column"),
        (lambda X: k.Polynomial(1.5), "degree"),
        (lambda X: k.SpectralMixture(2, period=[1, 2, 3]), "components"),
        (lambda X: k.Warp(k.RBF(), jnp.tanh), "function first"),
        (lambda X: k.from_function(lambda x, z: x * z).gram(X), "one number"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((3, 2)))


@pytest.mark.parametrize("gap", [1.0, 1e-3], ids=["far apart", "one close pair"])
def test_distances_in_many_columns_keep_their_digits(gap, dtype):
    rng = np.random.default_rng(0)
    X, Z = (50 + rng.normal(size=(2, 20, 40))).astype(dtype)
    Z[3] = X[7] + gap * rng.normal(size=40)
    expected = np.linalg.norm(X[:, None].astype(float) - Z, axis=2) ** 2
    found = squared_distances(X, Z, jnp.ones(40, dtype))
    np.testing.assert_allclose(found, expected, rtol=32 * np.finfo(dtype).eps)


def test_our_sine_and_logarithm_are_good_to_rounding(dtype):
    eps, sizes = np.finfo(dtype).eps, np.geomspace(1e-20, 1e30, 4001).astype(dtype)
    np.testing.assert_allclose(jax.jit(log1p)(sizes), np.log1p(sizes.astype(float)), 3 * eps)
    edges = np.array([0, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(jax.jit(log1p)(edges), edges)
    angles = np.r_[sizes[sizes < 1e3], np.linspace(-50, 50, 999, dtype=dtype)]
    exact = angles.astype(float)
    assert np.all(
        np.abs(jax.jit(sine)(angles) - np.sin(exact)) <= 2 * eps * np.abs(exact).clip(0, 1)
    )
    np.testing.assert_allclose(jax.vmap(jax.grad(sine))(angles), np.cos(exact), 0, 6 * eps)
    assert np.all(np.abs(jax.jit(sine)(sizes)) <= 1 + eps)


@pytest.mark.parametrize("change", [0, 1e-4, 1], ids=["same", "close in pairs", "apart"])
def test_distances_between_equally_many_wide_points(change, dtype, rng):
    X = rng.normal(size=(40, 64)).astype(dtype)
    Z = (X + change * rng.normal(size=X.shape)).astype(dtype)
    found = squared_distances(X, Z, jnp.ones(64, dtype))
    np.testing.assert_allclose(found, cdist(X, Z, "sqeuclidean"), 30 * np.finfo(dtype).eps)
