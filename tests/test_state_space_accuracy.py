"""`StateSpace` on long series with little noise, against a filter in extended precision.

A result is right if its error is a small share of its own error bar.
"""

import functools
from typing import NamedTuple

import extended_kalman as reference
import jax
import mpmath
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers

pytestmark = pytest.mark.skipif(not reference.IS_EXTENDED, reason="needs a long double")

MEAN = 1.5
# Each kernel for the package, and for the reference with its Matérn's values as arguments.
KERNELS = {
    "single": (lambda: k.Matern52(9.0, 25.0), lambda: reference.matern(2, 9, 25)),
    "sum": (
        lambda: k.Matern52(9.0, 4.0) * k.Cosine(6.0, 1.0) + k.Constant(21.0),
        lambda lengthscale=9, variance=4: (
            reference.matern(2, lengthscale, variance) * reference.cosine(6)
            + reference.constant(21)
        ),
    ),
}
VARIANCE = 25
SHARES = {np.float64: [1e-1, 1e-8, 1e-12], np.float32: [1e-1, 2e-4]}
LEVELS = [(dtype, share) for dtype, shares in SHARES.items() for share in shares]
each_level = pytest.mark.parametrize(
    ("precision", "share"), LEVELS, ids=[f"{d.__name__}-{share:g}" for d, share in LEVELS]
)


def in_precision(precision, kernel, noise, *arrays):
    """A model and its arrays, such that the solver computes in that precision."""
    gp = jaxgp.GP(kernel, noise, MEAN, solver=solvers.StateSpace(), dtype=precision)
    return gp, *(np.asarray(array, precision) for array in arrays)


def truth(t):
    return np.sin(t) + 0.3 * t


def on_grid(t):
    """Times whose differences are exact in float32, so that both precisions see the same lags."""
    return np.round(np.asarray(t) * 2**19) / 2**19


def assert_right(found, mean, variance):
    np.testing.assert_array_less(np.abs(found[0] - mean), 0.1 * np.sqrt(variance))
    np.testing.assert_allclose(found[1], variance, rtol=0.1)


def assert_evidence(found, expected, rows):
    assert float(found) == pytest.approx(expected, abs=0.1 * np.sqrt(rows / 2))


def test_the_reference_is_a_dense_solve_in_many_digits(rng):
    t, z = np.r_[rng.uniform(0, 0.01, 12), 2, 2, 2.001], np.array([-1e-3, 0.005, 1, 1.9999, 2, 3])
    y, noises = truth(t), [1e-1, 1e-12]
    terms = [(2, 9, 25), (1, 30, 0.5), (0, 1e4, 1e-3)]
    model = reference.matern(*terms[0]) + reference.matern(*terms[1]) + reference.matern(*terms[2])
    found = reference.solve(model, t, y, noises, z)

    def matern(lag, order, lengthscale, variance):
        r = mpmath.sqrt(2 * order + 1) * abs(lag) / lengthscale
        return variance * sum([1, r, r**2 / 3][: order + 1]) * mpmath.exp(-r)

    def gram(a, b, terms=terms):
        rows = [[mpmath.mpf(u) - v for v in b.tolist()] for u in a.tolist()]
        return mpmath.matrix([[sum(matern(d, *p) for p in terms) for d in row] for row in rows])

    def floats(values):
        return np.array([float(value) for value in values])

    with mpmath.workdps(60):
        for level, noise in enumerate(noises):
            K = gram(t, t) + noise * mpmath.eye(len(t))
            inverse, column = K**-1, mpmath.matrix(y.tolist())
            weights = inverse * column
            evidence = -((column.T * weights)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * K))) / 2
            assert found.evidence[level] == pytest.approx(float(evidence), abs=1e-5)
            precisions = floats(inverse[i, i] for i in range(len(t)))
            np.testing.assert_allclose(found.loo_variance[level], 1 / precisions, rtol=1e-5)
            loo_mean = y - floats(weights) / precisions
            np.testing.assert_allclose(found.loo_mean[level], loo_mean, atol=1e-9)
            for parts, mean, variance in [
                (terms, found.mean[level], found.variance[level]),
                (terms[1:2], found.term_means[level, :, 1], found.term_variances[level, :, 1]),
            ]:
                cross = gram(z, t, parts)
                covariance = gram(z, z, parts) - cross * inverse * cross.T
                expected = floats(covariance[i, i] for i in range(len(z)))
                np.testing.assert_allclose(variance, expected, rtol=1e-4)
                np.testing.assert_array_less(
                    np.abs(mean - floats(cross * weights)), 1e-4 * np.sqrt(expected)
                )


def test_the_reference_has_the_oscillating_kernels(rng):
    t = rng.uniform(0, 30, 20)
    kernel = k.SHO(4.0, 3.0, 2.0) + k.Matern32(5.0) * k.Cosine(3.0, 0.5) + k.Constant(0.3)
    wave = reference.matern(1, 5) * reference.cosine(3, 0.5)
    model = reference.sho(4, 3, 2) + wave + reference.constant(0.3)
    dense = jaxgp.log_marginal_likelihood(jaxgp.GP(kernel, 0.1, 0.0), t, truth(t))
    assert reference.solve(model, t, truth(t), 0.1).evidence[0] == pytest.approx(float(dense))


@pytest.mark.parametrize(
    ("precision", "lengthscale", "variance", "deviations"),
    [(np.float64, 9.0, 25.0, [1e-4, 1e-5]), (np.float32, 2.0, 1.0, [0.03])],
    ids=["float64", "float32"],
)
def test_a_hundred_thousand_close_points(precision, lengthscale, variance, deviations, rng):
    t, z = on_grid(np.linspace(0, 10, 100_000)), on_grid(np.r_[-1e-4, np.linspace(0, 10, 101)])
    noises = np.square(deviations)
    ys = (truth(t) + np.outer(deviations, rng.normal(size=len(t)))).astype(precision)
    model = reference.matern(2, lengthscale, variance)
    expected = reference.solve(model, t, ys.astype(float) - MEAN, noises, z)
    for level, (noise, y) in enumerate(zip(noises, ys, strict=True)):
        *problem, points = in_precision(
            precision, k.Matern52(lengthscale, variance), noise, t, y, z
        )
        posterior = jaxgp.posterior(*problem)
        assert_evidence(posterior.log_marginal_likelihood, expected.evidence[level], len(t))
        found = posterior.predict(points)
        assert_right(found, expected.mean[level] + MEAN, expected.variance[level])


class Series(NamedTuple):
    t: np.ndarray
    mask: np.ndarray
    errors: np.ndarray
    points: np.ndarray

    def y(self, share):
        return truth(self.t) + np.sqrt(share * VARIANCE) * self.errors


@functools.cache
def awkward(rows=10_000):
    """Repeated times, two gaps and masked runs, with points at and around every edge."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 7, rows))
    t = on_grid(t + 2.9 * (t > 3) + 0.1 * (t > 5))
    t[5::7] = t[4:-1:7]
    mask = (rng.random(rows) > 0.1) & (t > 0.2) & (np.abs(t - 9) > 0.3)
    seen = t[mask]
    gaps = np.argsort(np.diff(seen))[-3:]
    edges = np.r_[seen[[0, -1]], seen[gaps], seen[gaps + 1]]
    near = edges[:, None] + [0, *np.outer([-1, 1], [1e-5, 1e-3, 0.1]).ravel()]
    points = on_grid(np.r_[near.ravel(), seen[:4], np.linspace(-1, 11, 40)])
    return Series(t, mask, rng.normal(size=rows), points)


@functools.cache
def solved(name, direction=1, **values):
    """The reference's results on the awkward series, for each level."""
    series, shares = awkward(), np.array([share for _, share in LEVELS])
    ys = np.array([series.y(share).astype(dtype) for dtype, share in LEVELS], float) - MEAN
    t, z = direction * series.t[series.mask], direction * series.points
    model = KERNELS[name][1](**values)
    found = reference.solve(model, t, ys[:, series.mask], VARIANCE * shares, z)
    levels = zip(*found, strict=True)
    return {key: reference.Solution(*level) for key, level in zip(LEVELS, levels, strict=True)}


def expectation(name, precision, share):
    """The reference, run backward for the points where that is the more accurate way."""
    forward, backward = (solved(name, direction)[precision, share] for direction in (1, -1))
    early = awkward().points < 2
    return forward._replace(variance=np.where(early, backward.variance, forward.variance))


def conditioned(name, precision, share):
    """The posterior of the awkward series, and the points to predict at."""
    series = awkward()
    arrays = series.t, series.y(share), series.points
    *problem, points = in_precision(precision, KERNELS[name][0](), share * VARIANCE, *arrays)
    return jaxgp.posterior(*problem, mask=series.mask), points


@each_level
@pytest.mark.parametrize("name", KERNELS)
def test_evidence_and_predictions_around_gaps(name, precision, share):
    posterior, points = conditioned(name, precision, share)
    expected = expectation(name, precision, share)
    assert_evidence(posterior.log_marginal_likelihood, expected.evidence, awkward().mask.sum())
    assert_right(posterior.predict(points), expected.mean + MEAN, expected.variance)


@pytest.mark.parametrize("share", SHARES[np.float64])
def test_components_and_leave_one_out(share):
    posterior, points = conditioned("sum", np.float64, share)
    expected = expectation("sum", np.float64, share)
    for term, found in enumerate(list(posterior.components(points).values())[:2]):
        assert_right(found, expected.term_means[:, term], expected.term_variances[:, term])
    found = [np.asarray(values)[awkward().mask] for values in posterior.loo()]
    assert_right(found, expected.loo_mean + MEAN, expected.loo_variance)


def test_full_covariance_and_draws():
    posterior, points = conditioned("single", np.float64, 1e-12)
    expected = expectation("single", np.float64, 1e-12)
    mean, covariance = posterior.predict(points, full_cov=True)
    assert_right((mean, np.diag(covariance)), expected.mean + MEAN, expected.variance)
    draws = np.asarray(posterior.sample(jax.random.key(0), points, 400))
    scores = (draws - MEAN - expected.mean) / np.sqrt(expected.variance)
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=0.25)
    np.testing.assert_allclose(scores.std(axis=0), 1, atol=0.2)


@each_level
def test_gradient(precision, share):
    series = awkward()
    arrays = series.t, series.y(share)
    gp, t, y = in_precision(precision, KERNELS["sum"][0](), share * VARIANCE, *arrays)
    by = jax.grad(jaxgp.log_marginal_likelihood)(gp, t, y, mask=series.mask)
    (matern, _), constant = by.kernel.parts[0].parts, by.kernel.parts[1]

    def by_log(name, value, step=1e-3):
        up, down = (solved("sum", **{name: value * np.exp(s)}) for s in (step, -step))
        difference = up[precision, share].evidence - down[precision, share].evidence
        return pytest.approx(difference / (2 * step), abs=0.1, rel=0.01)

    expected = solved("sum", 1)[precision, share]
    residual = y[series.mask].astype(float) - MEAN
    weights = (residual - expected.loo_mean) / expected.loo_variance
    by_log_noise = share * VARIANCE * np.sum(weights**2 - 1 / expected.loo_variance) / 2
    # A kernel's variance is a prior for its term, which gives that derivative from the posterior.
    by_log_constant = ((expected.term_means**2 + expected.term_variances)[0, 1] / 21 - 1) / 2

    # The noise's derivative has a deviation of √(n/2), and the others of about 1 or more.
    assert_evidence(by.noise_variance * share * VARIANCE, by_log_noise, len(residual))
    assert float(matern.lengthscale * 9) == by_log("lengthscale", 9)
    assert float(constant.variance * 21) == pytest.approx(by_log_constant, abs=0.1)
    assert float(matern.variance * 4) == by_log("variance", 4)


@pytest.mark.parametrize("precision", SHARES)
@pytest.mark.parametrize("name", KERNELS)
def test_noise_free_error_bars_cover_the_error(name, precision):
    series = awkward()
    arrays = series.t, truth(series.t), np.linspace(0.3, 2.9, len(series.points))
    *problem, points = in_precision(precision, KERNELS[name][0](), 0.0, *arrays)
    posterior = jaxgp.posterior(*problem, mask=series.mask)
    mean, variance = posterior.predict(points)
    assert posterior.jitter > 0
    np.testing.assert_array_less(np.abs(mean - truth(points.astype(float))), 3 * np.sqrt(variance))


def test_too_little_noise_for_float32_is_refused(rng):
    t = np.linspace(0, 10, 10_000)
    y = MEAN + np.sin(t) + np.cos(np.pi * t) + 2e-3 * rng.normal(size=len(t))
    problem = in_precision(np.float32, k.Cosine(2 * np.pi) + k.Cosine(2.0), 4e-6, t, y)
    with pytest.raises(ValueError, match="use float64, or raise the noise"):
        jaxgp.log_marginal_likelihood(*problem)


def test_hessian_with_idle_states_and_empty_chunks(rng):
    t, mask = np.sort(rng.uniform(0, 10, 24)).repeat(2), np.abs(np.arange(48) - 20) > 10
    kernel = k.Matern32(2.0) + k.Constant(0.5)

    @jax.jit
    def hessian_times_model(gp):
        gradient = jax.grad(lambda gp: jaxgp.log_marginal_likelihood(gp, t, truth(t), mask=mask))
        return ravel_pytree(jax.jvp(gradient, (gp,), (gp,))[1])[0]

    found, expected = (
        hessian_times_model(jaxgp.GP(kernel, 0.05, MEAN, solver=solver))
        for solver in (solvers.StateSpace(), solvers.Dense())
    )
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)
