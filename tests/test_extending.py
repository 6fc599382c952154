"""A kernel, mean, likelihoods and solver written from docs/extending.md, with public names only."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxgp
from jaxgp import kernels, likelihoods, means, solvers, testing


class Seasonal(kernels.Kernel):
    """A cycle in one column, whose shape drifts."""

    period: jax.Array = jaxgp.hyperparameter("period")
    smoothness: jax.Array = jaxgp.hyperparameter("shape")
    memory: jax.Array = jaxgp.hyperparameter("length")
    variance: jax.Array = jaxgp.hyperparameter("variance")

    def pair(self, x, z):
        lag = x[0] - z[0]
        cycle = jnp.sin(jnp.pi * lag / self.period) / self.smoothness
        return self.variance * jnp.exp(-2 * cycle**2 - (lag / self.memory) ** 2 / 2)


class Peak(means.Mean):
    """A spectral line on a flat background."""

    base: jax.Array = jaxgp.hyperparameter("level")
    top: jax.Array = jaxgp.hyperparameter("level")
    place: jax.Array = jaxgp.hyperparameter("center")
    width: jax.Array = jaxgp.hyperparameter("length")

    def __call__(self, x):
        return self.base + (self.top - self.base) / (1 + ((x[0] - self.place) / self.width) ** 2)


class Logistic(likelihoods.Likelihood):
    """f plus a logistic error, whose variance is the model's noise."""

    has_noise = True
    is_concave = True

    def log_density(self, y, f, noise):
        return jax.scipy.stats.logistic.logpdf(y, f, jnp.sqrt(3 * noise) / jnp.pi)

    def moments(self, mean, variance, noise):
        return mean, variance + noise


class Binomial(likelihoods.Likelihood):
    """The successes in `trials` attempts, at the log odds f."""

    trials: jax.Array = likelihoods.per_row("positive", 1.0)
    is_concave = True

    def log_density(self, y, f, noise):
        gammaln, n = jax.scipy.special.gammaln, self.trials
        return gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1) + y * f - n * jax.nn.softplus(f)

    def latent(self, y):
        return jnp.log((y + 0.5) / (self.trials - y + 0.5))


class Softmax(likelihoods.Likelihood):
    """A label 0, 1 or 2, with a latent function for each."""

    latents = 3
    is_concave = True

    def log_density(self, y, f, noise):
        return jnp.sum(jnp.where(jnp.arange(3) == y, jax.nn.log_softmax(f), 0))

    def latent(self, y):
        return jnp.where(jnp.arange(3) == y, 1.0, -1.0)


class Factors(solvers.KernelExpansion):
    Q: jax.Array
    R: jax.Array

    def solve(self, problem, B):
        return jax.scipy.linalg.solve_triangular(self.R, self.Q.T @ B.T).T


class QR(solvers.Solver):
    def condition(self, problem):
        Q, R = jnp.linalg.qr(problem.matrix())
        residual = problem.residual
        weights = jax.scipy.linalg.solve_triangular(R, Q.T @ residual)
        constant = jnp.log(jnp.abs(jnp.diag(R))).sum() + self.rows(problem) * np.log(2 * np.pi)
        evidence = -0.5 * (jnp.sum(residual * weights) + residual.shape[1] * constant)
        return Factors(evidence, weights, Q, R)

    def rows(self, problem):
        return problem.observed.sum()


def matern(kernel, X, Z):
    reference = sk.Matern(float(kernel.lengthscale.item()), nu=2.5)
    return kernel.variance.item() * reference(X[:, None], Z[:, None])


def laplace(gp, X, new, log_density, slope, curvature, latents=1):
    """The evidence and predictions of Rasmussen and Williams's algorithms 3.1 and 3.2."""
    K, cross = (np.kron(matern(gp.kernel, A, X), np.eye(latents)) for A in (X, new))
    level = np.broadcast_to(gp.mean, latents)
    prior, identity = np.tile(level, len(X)), np.eye(len(K))
    weights = np.zeros(len(K))
    for _ in range(300):
        f = prior + K @ weights
        W = curvature(f)
        step = linalg.solve(identity + W @ K, slope(f) - weights)
        weights += step / max(1, 10 * np.abs(K @ step).max() / np.sqrt(K.max()))
    assert_allclose(weights, slope(f), atol=1e-8)
    B = identity + W @ K
    evidence = log_density(f).sum() - (weights @ K @ weights + np.linalg.slogdet(B)[1]) / 2
    variance = gp.kernel.variance.item() - np.diag(cross @ linalg.solve(B, W) @ cross.T)
    return evidence, np.tile(level, len(new)) + cross @ weights, variance


def assert_agrees(posterior, new, reference, rtol=1e-5):
    evidence, mean, variance = reference
    prediction = posterior.predict(new)
    assert_allclose(posterior.log_marginal_likelihood, evidence, rtol=rtol)
    assert_allclose(np.ravel(prediction.mean), mean, atol=rtol * np.std(mean), rtol=0)
    assert_allclose(np.ravel(prediction.variance), variance, rtol=rtol)


def assert_job(gp, X, y, reference, folder, rows=48, **arguments):
    """Fits the first rows, adds the others, and reloads, against `reference(gp, rows, new)`."""
    new = np.linspace(X.min(), X.max(), 7)
    fit = jaxgp.optimize_hyperparams(gp, X[:rows], y[:rows])
    assert fit.converged
    assert_agrees(fit.posterior, new, reference(fit.gp, rows, new))

    grown = fit.posterior.update(X[rows:], y[rows:], **arguments)
    expected = reference(fit.gp, len(X), new)
    assert_agrees(grown, new, expected)

    jaxgp.save(folder / "model.npz", grown)
    with pytest.raises(ValueError, match="like"):
        jaxgp.load(folder / "model.npz")
    assert_agrees(jaxgp.load(folder / "model.npz", like=gp), new, expected)
    return fit


def regression(kernel, noise, X, y, new, prior):
    model = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None)
    mean, deviation = model.fit(X[:, None], y - prior(X)).predict(new[:, None], return_std=True)
    return model.log_marginal_likelihood_value_, prior(new) + mean, deviation**2


def ordinary_kriging(kernel, noise, X, y, new):
    """The regression about the generalised least-squares mean, with that mean's uncertainty."""
    weights = linalg.solve(kernel(X[:, None]) + noise * np.eye(len(X)), np.ones(len(X)))
    level, left = weights @ y / weights.sum(), 1 - kernel(new[:, None], X[:, None]) @ weights
    evidence, mean, variance = regression(kernel, noise, X, y, new, lambda _: level)
    return evidence, mean, variance + left**2 / weights.sum()


def sklearn_matern(kernel):
    return kernel.variance.item() * sk.Matern(kernel.lengthscale.item(), nu=2.5)


@pytest.mark.parametrize(
    "classes", [[Seasonal], [Peak], [Logistic], [Binomial], [Softmax], [QR, Factors]]
)
def test_an_extension_is_under_30_lines(classes):
    assert sum(len(inspect.getsource(part).splitlines()) for part in classes) < 30


def test_the_kernel_passes_its_check():
    testing.check_kernel(Seasonal())


def test_the_mean_passes_its_check():
    testing.check_mean(Peak(top=1.0))


@pytest.mark.parametrize(
    "likelihood, y",
    [
        (Logistic(), [0.3, -1.2, 2.0, 0.5]),
        (Binomial([3, 10, 1, 6]), [0, 7, 1, 2]),
        (Softmax(), [0, 2, 1, 1]),
    ],
    ids=["noise", "per row", "latents"],
)
def test_a_likelihood_passes_its_check(likelihood, y):
    testing.check_likelihood(likelihood, y)


def test_the_solver_passes_its_check():
    testing.check_solver(QR())


def test_the_kernel_finds_a_daily_cycle_in_seconds(rng, tmp_path):
    X = rng.uniform(0, 5 * 86_400, 60)
    y = 1e5 + (300 + X / 2000) * np.sin(2 * np.pi * X / 86_400) + 20 * rng.normal(size=60)

    def reference(gp, rows, new):
        own = gp.kernel
        cycle = sk.ExpSineSquared(own.smoothness.item(), own.period.item())
        kernel = own.variance.item() * cycle * sk.RBF(own.memory.item())
        return ordinary_kriging(kernel, gp.noise_variance.item(), X[:rows], y[:rows], new)

    fit = assert_job(jaxgp.GP(Seasonal()), X, y, reference, tmp_path)
    assert_allclose(fit.gp.kernel.period, 86_400, rtol=0.02)
    assert 10**2 < fit.gp.noise_variance < 40**2


def test_the_mean_finds_a_spectral_line(rng, tmp_path):
    def line(x, base, top, place, width):
        return base + (top - base) / (1 + ((x - place) / width) ** 2)

    def values(mean):
        return [value.item() for value in (mean.base, mean.top, mean.place, mean.width)]

    def reference(gp, rows, new):
        kernel, noise = sklearn_matern(gp.kernel), gp.noise_variance.item()
        return regression(
            kernel, noise, X[:rows], y[:rows], new, lambda x: line(x, *values(gp.mean))
        )

    truth = [2000, 9000, 6563, 12]
    X = rng.uniform(6500, 6640, 60)
    y = line(X, *truth) + 100 * np.sin(X / 4) + 30 * rng.normal(size=60)
    fit = assert_job(jaxgp.GP(kernels.Matern52(), mean=Peak()), X, y, reference, tmp_path)

    A = matern(fit.gp.kernel, X[:48], X[:48]) + fit.gp.noise_variance.item() * np.eye(48)
    best, covariance = optimize.curve_fit(line, X[:48], y[:48], truth, sigma=A)
    assert_allclose((values(fit.gp.mean) - best) / np.sqrt(np.diag(covariance)), 0, atol=0.05)
    assert_allclose(best, truth, rtol=0.15)


def test_the_likelihood_fits_logistic_errors(rng, tmp_path):
    X = rng.uniform(0, 5000, 60)
    y = 3000 + 200 * np.sin(X / 400) + rng.logistic(0, 15, 60)

    def reference(gp, rows, new):
        scale, seen = np.sqrt(3 * gp.noise_variance.item()) / np.pi, y[:rows]
        return laplace(
            gp,
            X[:rows],
            new,
            lambda f: stats.logistic.logpdf(seen, f, scale),
            lambda f: np.tanh((seen - f) / scale / 2) / scale,
            lambda f: np.diag(2 * stats.logistic.pdf(seen, f, scale) / scale),
        )

    fit = assert_job(
        jaxgp.GP(kernels.Matern52(), likelihood=Logistic(), inference=jaxgp.Laplace()),
        X,
        y,
        reference,
        tmp_path,
    )
    assert_allclose(np.sqrt(3 * fit.gp.noise_variance) / np.pi, 15, rtol=0.4)
    mean, variance = fit.posterior.predict(X[:7])
    observed = fit.posterior.predict_observation(X[:7])
    assert_allclose(observed, (mean, variance + fit.gp.noise_variance))


def test_a_per_row_field_follows_its_rows(rng, tmp_path):
    X, trials = rng.uniform(0, 5000, 60), rng.integers(1, 40, 60)
    odds = 2 * np.sin(X / 500) - 1
    y = rng.binomial(trials, special.expit(odds))

    def reference(gp, rows, new):
        n, seen = trials[:rows], y[:rows]
        return laplace(
            gp,
            X[:rows],
            new,
            lambda f: stats.binom.logpmf(seen, n, special.expit(f)),
            lambda f: seen - n * special.expit(f),
            lambda f: np.diag(n * special.expit(f) * special.expit(-f)),
        )

    gp = jaxgp.GP(kernels.Matern52(), likelihood=Binomial(trials[:48]), inference=jaxgp.Laplace())
    fit = assert_job(gp, X, y, reference, tmp_path, trials=trials[48:])
    mean, variance = map(np.asarray, fit.posterior.predict(X[48:]))
    assert np.abs(mean - odds[48:]).mean() < 0.4

    nodes, weights = special.roots_hermitenorm(100)
    chances = special.expit(mean + np.sqrt(variance) * nodes[:, None])
    expected = np.log(weights @ stats.binom.pmf(y[48:], trials[48:], chances) / weights.sum())
    scores = fit.posterior.log_predictive_density(X[48:], y[48:], trials=trials[48:])
    assert_allclose(scores, expected, atol=1e-4)


def test_several_latent_functions_classify_three_labels(rng, tmp_path):
    """Sites are independent, so the reference keeps the diagonal of the curvature."""
    X = rng.uniform(0, 5000, 60)
    logits = 3 * np.cos(X[:, None] / 700 - 2 * np.pi * np.arange(3) / 3)
    y = np.argmax(logits + rng.gumbel(size=(60, 3)), axis=1)

    def reference(gp, rows, new):
        def chances(f):
            return special.softmax(f.reshape(rows, 3), axis=1)

        return laplace(
            gp,
            X[:rows],
            new,
            lambda f: np.log(chances(f)[np.arange(rows), y[:rows]]),
            lambda f: (np.eye(3)[y[:rows]] - chances(f)).ravel(),
            lambda f: linalg.block_diag(*(np.diag(p * (1 - p)) for p in chances(f))),
            latents=3,
        )

    fit = assert_job(
        jaxgp.GP(kernels.Matern52(), likelihood=Softmax(), inference=jaxgp.Laplace()),
        X,
        y,
        reference,
        tmp_path,
    )
    assert np.mean(fit.posterior.mean(X).argmax(axis=1) == logits.argmax(axis=1)) > 0.8


def test_the_solver_reaches_the_optimum_of_scikit_learn(rng, tmp_path):
    X = rng.uniform(0, 5000, 60)
    y = 3000 + 200 * np.sin(X / 400) + 10 * rng.normal(size=60)

    def reference(gp, rows, new):
        kernel = sklearn_matern(gp.kernel)
        return ordinary_kriging(kernel, gp.noise_variance.item(), X[:rows], y[:rows], new)

    fit = assert_job(jaxgp.GP(kernels.Matern52(), solver=QR()), X, y, reference, tmp_path)
    kernel = sk.ConstantKernel(4e4, (1, 1e8)) * sk.Matern(500, nu=2.5) + sk.WhiteKernel(100)
    best = GaussianProcessRegressor(kernel).fit(X[:48, None], y[:48] - fit.gp.mean.item())
    assert_allclose(fit.log_marginal_likelihood, best.log_marginal_likelihood_value_, atol=1e-3)


class Lopsided(Seasonal):
    def pair(self, x, z):
        return super().pair(x, z) * (1 + x[0] / 10)


class Boxcar(Seasonal):
    def pair(self, x, z):
        return super().pair(x, z) * (jnp.abs(x[0] - z[0]) < 0.5)


class Vector(Peak):
    def __call__(self, x):
        return super().__call__(x) * x


class Undefined(Peak):
    def __call__(self, x):
        return super().__call__(x) + jnp.log(x[0] - 1)


class HeavyTailed(Logistic):
    def log_density(self, y, f, noise):
        return jax.scipy.stats.t.logpdf(y, 4, f, jnp.sqrt(noise / 2))


class Overconfident(Logistic):
    def moments(self, mean, variance, noise):
        return mean, variance


class Unmasked(QR):
    def rows(self, problem):
        return len(problem.X)


class Detached(QR):
    def condition(self, problem):
        return jax.lax.stop_gradient(super().condition(problem))


@pytest.mark.parametrize(
    "check, arguments, cause",
    [
        (testing.check_kernel, [Lopsided()], "not symmetric"),
        (testing.check_kernel, [Boxcar()], "not positive semi-definite"),
        (testing.check_mean, [Vector(top=1.0)], "one number|shape"),
        (testing.check_mean, [Undefined(top=1.0)], "not finite"),
        (testing.check_likelihood, [HeavyTailed(), [0.3, -1.2, 2.0, 0.5]], "concave"),
        (testing.check_likelihood, [Overconfident(), [0.3, -1.2, 2.0, 0.5]], "moments"),
        (testing.check_solver, [Unmasked()], "evidence"),
        (testing.check_solver, [Detached()], "gradient|derivative"),
    ],
    ids=["asymmetric", "indefinite", "vector", "nan", "convex", "moments", "mask", "gradient"],
)
def test_a_check_names_what_is_broken(check, arguments, cause):
    with pytest.raises(AssertionError, match=cause):
        check(*arguments)
