"""Each likelihood's density, expectations and moments, against SciPy; and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from scipy import integrate, special, stats

import jaxgp
from jaxgp import fixed, likelihoods, solvers
from jaxgp import kernels as k
from jaxgp.likelihoods import Bernoulli, Poisson, StudentT
from jaxgp.modules import evolve

RNG = np.random.default_rng(0)
T = RNG.uniform(0, 10, 40)
EXPOSURE, MASK = RNG.uniform(0.5, 20, 40), RNG.random(40) > 0.2
COUNTS = RNG.poisson(EXPOSURE * np.exp(np.sin(T)))
WILD = np.sin(T) + 0.2 * RNG.normal(size=40) + 8 * (np.arange(40) % 13 == 0)

both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))


def counting(solver=None):
    return jaxgp.GP(
        k.Matern32(2.0) + k.White(0.05),
        mean=0.2,
        likelihood=Poisson(EXPOSURE),
        solver=solver or solvers.Dense(),
    )


def test_updates_and_leaving_out():
    first = evolve(counting(), likelihood=Poisson(EXPOSURE[:39]))
    before, after = (
        jaxgp.posterior(first, T[:39], COUNTS[:39]),
        jaxgp.posterior(counting(), T, COUNTS),
    )
    updated = before.update(T[39], COUNTS[39], exposure=EXPOSURE[39])
    assert_close(updated.log_marginal_likelihood, after.log_marginal_likelihood, 1e-9)
    with pytest.raises(ValueError, match="pass exposure="):
        before.update(T[39], COUNTS[39])
    # Taking a pseudo-observation out does not move the others, so this is only close.
    expected = before.predict_observation(T[39:], exposure=EXPOSURE[39])
    assert_close([a[39:] for a in after.loo()], expected, 0.05)


def test_each_output_has_its_own_mode():
    labels, gp = np.c_[T > 5, WILD > 0], jaxgp.GP(k.RBF(), likelihood=Bernoulli())
    apart = [jaxgp.log_marginal_likelihood(gp, T, column) for column in labels.T]
    assert_close(jaxgp.log_marginal_likelihood(gp, T, labels), sum(apart), 1e-8)
    joined = evolve(gp, kernel=k.Coregion(2, 0) * gp.kernel)
    assert_close(jaxgp.log_marginal_likelihood(joined, T, labels), sum(apart), 1e-8)


def censored(y, f):
    inside = stats.norm.logpdf(y, f, 0.3)
    return (
        stats.norm.logcdf(-1, f, 0.3)
        if y <= -1
        else stats.norm.logsf(2, f, 0.3)
        if y >= 2
        else inside
    )


# Each with SciPy's density, some observations, and the values that y ranges over.
WHOLE, REAL = np.arange(600.0), np.linspace(-40, 40, 8001)
DENSITIES = {
    "Bernoulli": (Bernoulli, lambda y, f: special.log_expit((2 * y - 1) * f), [0, 1], WHOLE[:2]),
    "Poisson": (
        lambda: Poisson(2.0),
        lambda y, f: stats.poisson.logpmf(y, 2 * np.exp(f)),
        [0, 90],
        WHOLE,
    ),
    "Binomial": (
        lambda: likelihoods.Binomial(50),
        lambda y, f: np.log(special.comb(50, y)) + y * f + 50 * special.log_expit(-f),
        [0, 17, 50],
        WHOLE[:51],
    ),
    "NegativeBinomial": (
        lambda: likelihoods.NegativeBinomial(2.0, 0.3),
        lambda y, f: stats.nbinom.logpmf(y, 1 / 0.3, special.expit(-f - np.log(0.6))),
        [0, 3, 90],
        WHOLE,
    ),
    "Gamma": (
        lambda: likelihoods.Gamma(3.0),
        lambda y, f: stats.gamma.logpdf(y, 3, scale=np.exp(f) / 3),
        [0.01, 7],
        REAL[4001:] * 2,
    ),
    "StudentT": (lambda: StudentT(9.0), lambda y, f: stats.t.logpdf(y, 9, f, 0.3), [0.1, 9], REAL),
    "Censored": (lambda: likelihoods.Censored(-1, 2), censored, [-3, 0.5, 2], None),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_expected_log_densities_at_any_width(name):
    likelihood, logs, ys, _ = DENSITIES[name]
    widths = (0.01, 1, 2) if name in ("Poisson", "Gamma") else (0.01, 1, 3 if "Neg" in name else 30)
    cases = np.array([(y, m, s) for y in ys for m in (-2, 3) for s in widths], float)
    z = np.linspace(-11, 11, 200_001)
    expected = [np.average(logs(y, m + s * z), weights=np.exp(-(z**2) / 2)) for y, m, s in cases]
    y, mean, deviation = cases.T
    found = jax.jit(jax.vmap(likelihood().expected_log_density))(
        y, mean, deviation**2, 0.09 + 0 * y
    )
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("name", DENSITIES)
def test_moments_are_those_of_the_density(name):
    likelihood, logs, _, ys = DENSITIES[name]
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    if ys is None:
        ys, mass = (0.4 + np.sqrt(0.29) * REAL).clip(-1, 2), stats.norm.pdf(REAL)
    else:
        mass = np.exp(logs(ys[:, None], 0.4 + 0.2**0.5 * z)) @ weights
    mean = np.average(ys, weights=mass)
    found = jax.jit(likelihood().moments)(*jnp.array([0.4, 0.2, 0.09]))
    assert_close(found, (mean, np.average((ys - mean) ** 2, weights=mass)), 2e-5)


def inflated(y, f):
    return jnp.log(0.3 * (y == 0) + 0.7 * jax.scipy.stats.poisson.pmf(y, jnp.exp(f)))


def beta(y, f):
    return jax.scipy.stats.beta.logpdf(y, 9 * jax.nn.sigmoid(f), 9 * jax.nn.sigmoid(-f))


RATE, SHARE = np.exp(1.2), special.expit(1.2)


@pytest.mark.parametrize(
    ("density", "expected"),
    [
        (lambda y, f: y * f - jnp.exp(f), (RATE, RATE)),
        (lambda y, f: y * f - 20 * jax.nn.softplus(f), (20 * SHARE, 20 * SHARE * (1 - SHARE))),
        (lambda y, f: -f - y * jnp.exp(-f), (RATE, RATE**2)),
        (lambda y, f: jax.nn.log_sigmoid(jnp.where(y > 0, f, -f)), (SHARE, SHARE * (1 - SHARE))),
        (lambda y, f: jax.scipy.stats.laplace.logpdf(y, f + 1e4, 0.01), (1e4 + 1.2, 2e-4)),
        (inflated, (0.7 * RATE, 0.7 * RATE * (1 + 0.3 * RATE))),
        (beta, (SHARE, SHARE * (1 - SHARE) / 10)),
        (
            lambda y, f: jax.scipy.stats.norm.logpdf(jnp.log(y), f, 0.5) - jnp.log(y),
            stats.lognorm(0.5, scale=RATE).stats(),
        ),
        (lambda y, f: -jnp.abs(y - f) - 9, (np.nan, np.nan)),
    ],
    ids=[
        "counts",
        "trials",
        "waits",
        "labels",
        "kink",
        "inflated",
        "beta",
        "lognormal",
        "unnormalised",
    ],
)
def test_a_users_density_alone_gives_the_moments_of_y(density, expected):
    found = jax.jit(likelihoods.from_function(density).conditional_moments)(*jnp.array([1.2, 0]))
    np.testing.assert_allclose(found, expected, rtol=2e-3)


def binomial(y, f, trials):
    return y * f - trials * jax.nn.softplus(f)


@pytest.mark.parametrize("mode", ["x64 off"])
def test_a_users_density_takes_per_row_arguments(rng, tmp_path, mode):
    trials = rng.integers(0, 30, 40)
    y, own = (
        rng.binomial(trials, special.expit(np.sin(T))),
        likelihoods.from_function(binomial, trials=fixed(trials)),
    )
    theirs, ours = (
        jaxgp.posterior(jaxgp.GP(k.RBF(), likelihood=each), T, y, mask=MASK)
        for each in (own, likelihoods.Binomial(trials))
    )
    jaxgp.save(tmp_path / "own", theirs)
    loaded = jaxgp.load(tmp_path / "own", like=theirs.gp)

    def results(posterior):
        return posterior.predict_observation([1, 2], trials=[3, 80]), [
            a[MASK] for a in posterior.loo()
        ]

    assert_close([results(theirs), results(loaded)], [results(ours)] * 2, 1e-5)
    with pytest.raises(ValueError, match="pass trials="):
        theirs.predict_observation([1, 2])


def test_a_masked_row_may_hold_an_impossible_value():
    gp = jaxgp.GP(k.RBF(), likelihood=likelihoods.Gamma(3.0))
    found = jaxgp.log_marginal_likelihood(gp, [0, 1, 2], [2, -1, 3], mask=[True, False, True])
    assert_close(found, jaxgp.log_marginal_likelihood(gp, [0, 2], [2, 3]), 1e-10)


def poisson(y, f):
    return y * f - jnp.exp(f) - jax.scipy.special.gammaln(y + 1)


@pytest.mark.parametrize(
    ("likelihood", "logs", "ys"),
    [
        (Bernoulli, lambda y, f: special.log_expit((2 * y - 1) * f), [0, 1]),
        (Poisson, lambda y, f: stats.poisson.logpmf(y, np.exp(np.minimum(f, 99))), [0, 3, 4000]),
        (StudentT, lambda y, f: stats.t.logpdf(y, 4, f, 0.03), [0.1, 40]),
        (
            lambda: likelihoods.from_function(poisson),
            lambda y, f: stats.poisson.logpmf(y, np.exp(np.minimum(f, 99))),
            [0, 3, 4000],
        ),
    ],
    ids=["Bernoulli", "Poisson", "StudentT", "user's"],
)
def test_predictive_densities_at_any_width(likelihood, logs, ys):
    cases = np.array([(y, m, s) for y in ys for m in (-2, 7) for s in (0.03, 1, 30)], float)

    def exact(y, mean, deviation):
        f = np.unique([np.linspace(-300, 300, 300_001), np.linspace(-3, 12, 300_001)])
        terms = logs(y, f) + stats.norm.logpdf(f, mean, deviation)
        return terms.max() + np.log(integrate.trapezoid(np.exp(terms - terms.max()), f))

    y, mean, deviation = cases.T
    found = jax.jit(lambda *args: likelihood().log_predictive(*args))(
        y, mean, deviation**2, 0.03**2 + 0 * y
    )
    np.testing.assert_allclose(found, [exact(*case) for case in cases], rtol=1e-5, atol=1e-5)


def test_observations_have_the_moments_of_their_density():
    posterior, counts = jaxgp.posterior(counting(), T, COUNTS), np.arange(400)
    mass = np.exp(posterior.log_predictive_density(3 + 0 * counts, counts, exposure=7))
    mean = mass @ counts
    expected = mean[None], (mass @ (counts - mean) ** 2)[None]
    assert_close(posterior.predict_observation([3], exposure=7), expected, 1e-8)
    assert_close(mass.sum(), 1.0, 1e-8)
    gaussian = jaxgp.posterior(jaxgp.GP(k.RBF(), 0.1), T, WILD)
    mean, variance = gaussian.predict(T, include_noise=True)
    assert_close(gaussian.predict_observation(T), (mean, variance), 1e-12)
    assert_close(
        gaussian.log_predictive_density(T, WILD),
        stats.norm.logpdf(WILD, mean, variance**0.5),
        1e-12,
    )


def test_a_users_density_and_huge_counts(dtype):
    counts = np.round(1e5 * np.exp(np.sin(T)))
    gp = jaxgp.GP(k.Matern32(2.0), likelihood=Poisson())
    assert_close(jaxgp.posterior(gp, T, counts).mean(), np.log(counts), 1e-3)
    own = evolve(gp, likelihood=likelihoods.from_function(poisson))
    values = [jaxgp.log_marginal_likelihood(each, T, COUNTS) for each in (own, gp)]
    assert_close(*values, 1e-4 if dtype == np.float32 else 1e-9)


def test_student_t_stays_near_the_clean_fit_in_raw_units(dtype):
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(0, 10, 120), np.linspace(0.2, 9.8, 50)
    clean = 3e4 + 1e3 * (np.sin(x) + 0.1 * rng.normal(size=120))
    dirty = clean + (np.arange(120) < 6) * rng.choice([-1e3, 1e3], 120) * rng.uniform(3, 50, 120)
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF(), likelihood=StudentT()), x, dirty)
    expected = jaxgp.optimize_hyperparams(jaxgp.GP(k.RBF()), x, clean).posterior.mean(grid)
    assert fit.converged
    assert np.abs(fit.posterior.mean(grid) - expected).max() < 60  # The noise's deviation is 100.


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Bernoulli, [0, 1, -1], "y is -1 in row 2.*labels 0 and 1"),
        (Poisson, [0, -1, 2], "y is -1 in row 1"),
        (Poisson, [0.5, 1, 2], "y is 0.5 in row 0.*whole"),
        (lambda: Poisson([1, 0, 1]), [0, 1, 2], "exposure is 0 in row 1"),
        (lambda: Poisson([1, 2]), [0, 1, 2], "exposure has shape"),
        (lambda: likelihoods.Categorical(3), [0, 3, 1], "y is 3 in row 1.*0 to 2"),
        (lambda: likelihoods.Categorical(3), [0, 1, 1.5], "y is 1.5 in row 2"),
        (lambda: likelihoods.Categorical(3), np.eye(3), "one y for each row"),
        (lambda: likelihoods.Categorical(1), [0, 0, 0], "at least 2"),
        (lambda: likelihoods.Binomial([4, 2, 3]), [1, 3, 3], "y is 3 in row 1.*trials"),
        (lambda: likelihoods.Binomial([4, 2.5, 3]), [1, 1, 3], "trials is 2.5 in row 1"),
        (lambda: likelihoods.Binomial([4, 2, -3]), [1, 1, 0], "trials is -3 in row 2"),
        (likelihoods.NegativeBinomial, [0, 1, 2.5], "y is 2.5 in row 2"),
        (likelihoods.Gamma, [1, 0, 2], "y is 0 in row 1"),
        (lambda: likelihoods.Censored([0, 5, 0], 4), [1, 1, 2], "lower is 5.0 in row 1"),
        (lambda: Bernoulli, [0, 1, 1], r"likelihoods.Bernoulli\(\)"),
    ],
)
def test_refusals(likelihood, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgp.posterior(jaxgp.GP(k.RBF(), likelihood=likelihood()), [0, 1, 2], y)


def test_labels_have_no_noise():
    with pytest.raises(ValueError, match="no noise_variance"):
        jaxgp.GP(k.RBF(), 0.1, likelihood=Bernoulli())
    with pytest.raises(ValueError, match="no y_var"):
        jaxgp.posterior(jaxgp.GP(k.RBF(), likelihood=Bernoulli()), [0], [1], y_var=0.1)


def test_a_knot_with_few_rows_does_not_collapse(rng):
    gp = jaxgp.GP(k.RBF(), jaxgp.noise.Interpolated())
    for _ in range(12):
        x = rng.uniform(0, 6, 30)
        fit = jaxgp.optimize_hyperparams(gp, x, np.sin(x) + 0.2 * rng.normal(size=30))
        assert fit.gp.noise_variance.variance.min() > 0.2**2 / 100
