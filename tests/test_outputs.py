"""Several outputs, and derivatives, against covariance matrices written out in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_moments, matern52, model, problem
from jax.flatten_util import ravel_pytree

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers
from jaxgp.modules import evolve

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
(X, y), Z = problem(17), problem(4, seed=1)[0]
Y = np.c_[y, 30 - 9 * y, X[:, 0]] + 0.1 * RNG.normal(size=(17, 3))
ENTRIES, ROWS = RNG.random((17, 3)) > 0.3, RNG.random(17) > 0.3
MIXING = np.array([[1.0, 0.2], [-8.0, 3.0], [0.3, -0.6]])


def intrinsic(solver=None):
    kernel = k.Coregion(3, mixing=MIXING, variance=[0.2, 5, 0.1]) * model().kernel
    return jaxgp.GP(kernel, [0.1, 2, 0.05], [0, 30, 0], solver=solver or solvers.Dense())


def written_out(gp, A, B):
    coregion, kernel = gp.kernel.parts
    between = coregion.mixing @ coregion.mixing.T + jnp.diag(coregion.variance)
    return jnp.kron(matern52(A, B, kernel.lengthscale, kernel.variance), between)


def reference(gp, mask, covariance=written_out, Y=Y):
    """The evidence, and the mean and covariance at Z, from the observed entries alone."""
    seen = np.broadcast_to(mask.reshape(17, -1), Y.shape).ravel()
    A = covariance(gp, X, X) + jnp.diag(jnp.tile(gp.noise_variance, 17))
    A, cross, r = A[seen][:, seen], covariance(gp, Z, X)[:, seen], (Y - gp.mean).ravel()[seen]
    mean = gp.mean + (cross @ jnp.linalg.solve(A, r)).reshape(4, 3)
    spread = covariance(gp, Z, Z) - cross @ jnp.linalg.solve(A, cross.T)
    value = jax.scipy.stats.multivariate_normal.logpdf(r, 0 * r, A)
    return value, mean, spread.reshape(4, 3, 4, 3), jnp.diagonal(spread).reshape(4, 3)


def ours(gp, mask, Y=Y):
    y = np.where(mask.reshape(17, -1), Y, np.nan)
    posterior = jaxgp.posterior(gp, X, y, mask=mask)
    value = jaxgp.log_marginal_likelihood(gp, X, y, mask=mask)
    return value, *posterior.predict(Z, full_cov=True), posterior.predict(Z).variance


@pytest.mark.parametrize("mask", [ROWS, ENTRIES], ids=["Kronecker", "stacked"])
def test_correlated_outputs_with_their_gradients(mask):
    def with_gradient(answers):
        def total(gp):
            found = answers(gp, mask)
            return sum(a.sum() for a in found), found

        return jax.jit(jax.grad(total, has_aux=True))(intrinsic())

    assert_close(with_gradient(ours), with_gradient(reference), 1e-9)


def test_kronecker_has_a_hessian_and_forms_no_large_matrix_without_it():
    flat, unravel = ravel_pytree(intrinsic())

    def bend(answers):
        slope = jax.grad(lambda u: answers(unravel(u), ROWS)[0])
        return jax.jit(lambda u: jax.jvp(slope, (u,), (u,))[1])(flat)

    assert_close(bend(ours), bend(reference), 1e-8)
    gp, wide = jaxgp.GP(k.Coregion(40) * k.RBF()), jnp.zeros((300, 40))
    program = jax.jit(jax.grad(jaxgp.log_marginal_likelihood)).lower(gp, wide[:, 0], wide)
    assert program.compile().memory_analysis().temp_size_in_bytes < 8 * 30 * 300**2


def test_kronecker_interpolates_without_noise(dtype):
    x = np.linspace(0, 1, 60)
    values = np.c_[np.sin(6 * x), 1e4 * np.cos(6 * x)]
    gp = jaxgp.GP(k.Coregion(2, mixing=[[1], [3e3]], variance=[1, 1e8]) * k.RBF(0.3), 0.0)
    posterior = jaxgp.posterior(gp, x, values)
    assert posterior.jitter > 0
    assert_close(list(posterior.mean().T), list(values.T), 1e-2 if dtype == np.float32 else 1e-6)


def test_correlated_draws_leave_one_out_and_updates():
    gp = intrinsic()
    posterior = jaxgp.posterior(gp, X, Y, mask=ROWS)
    _, mean, covariance, _ = jax.jit(lambda gp: reference(gp, ROWS))(gp)
    for draws, slack in (
        (posterior.sample(KEY, Z, 2000), 0),
        (posterior.sample_paths(KEY, 2000)(Z), 0.05),
    ):
        assert_moments(draws.reshape(2000, 12), mean.ravel(), covariance.reshape(12, 12), slack)
    assert_moments(
        gp.sample(KEY, Z, 2000).reshape(-1, 12), np.tile(gp.mean, 4), written_out(gp, Z, Z)
    )
    row, others = np.argmax(ROWS), np.tile(ROWS[:, None], 3)
    others[row, 1] = False
    # Half the rows share their mask and half do not, so the update leaves the Kronecker form.
    without = jaxgp.posterior(gp, X[9:], Y[9:], mask=ROWS[9:]).update(X[:9], Y[:9], mask=others[:9])
    expected = without.predict(X[row][None], include_noise=True)
    assert_close([a[row, 1] for a in posterior.loo()], [a[0, 1] for a in expected], 1e-9)


def test_a_linear_model_with_an_independent_term_through_inducing_points():
    kernel = (
        intrinsic().kernel + k.Coregion(3, 1, MIXING[:, 1:], 0.0) * k.Linear() + k.Constant(0.4)
    )
    gp = evolve(intrinsic(solvers.Inducing(np.r_[X, Z])), kernel=kernel)

    def covariance(_, A, B):
        lines = np.kron(A @ B.T, MIXING[:, 1:] @ MIXING[:, 1:].T)
        return written_out(intrinsic(), A, B) + lines + np.kron(0.4 + 0 * A @ B.T, np.eye(3))

    expected = jax.jit(lambda gp: reference(gp, ENTRIES, covariance))(gp)
    assert_close(jax.jit(lambda gp: ours(gp, ENTRIES))(gp), expected, 1e-7)


def test_independent_outputs_with_their_own_noise_and_mask():
    def answers(gp, y, mask):
        posterior = jaxgp.posterior(gp, X, y, mask=mask)
        loo = [jnp.where(mask, a, 0) for a in posterior.loo()]
        found = posterior.predict(Z, full_cov=True, include_noise=True), posterior.gradient(Z), loo
        return found, posterior.log_marginal_likelihood, jaxgp.loo_log_density(gp, X, y, mask=mask)

    noises = jnp.array([0.1, 2, 0.05])
    together = jax.jit(answers)(evolve(model(), noise_variance=noises), Y, ENTRIES)
    apart, *sums = jax.jit(
        jax.vmap(lambda noise, *data: answers(evolve(model(), noise_variance=noise), *data), -1, -1)
    )(noises, Y, ENTRIES)
    assert_close(together, (apart, [each.sum() for each in sums]), 1e-10)
    draws = jaxgp.posterior(evolve(model(), noise_variance=noises), X, Y).sample(KEY, Z, 500)
    assert np.abs(np.triu(np.corrcoef(draws[:, 0].T), 1)).max() < 0.2


def test_a_fit_learns_opposed_outputs_in_raw_units(dtype):
    x = np.linspace(0, 6, 40)
    wave = np.sin(2 * x)[:, None] + 0.05 * np.random.default_rng(0).normal(size=(40, 2))
    mask = np.c_[x >= 0, x < 3]
    gp = jaxgp.GP(k.Coregion(2) * k.RBF())
    y = [5, 3e4] + wave * [1e-2, -1e3]
    guess = jaxgp.optimize_hyperparams(gp, x, y, mask=mask).posterior.predict(x)
    assert np.all(
        abs(guess.mean[:, 1] - 3e4 + 1e3 * np.sin(2 * x)) < 3 * guess.variance[:, 1] ** 0.5
    )
    fit = jaxgp.optimize_hyperparams(gp, x, y, mask=mask, default_priors=False)
    assert fit.converged
    assert_close((fit.posterior.mean(x)[:, 1] - 3e4) / -1e3, np.sin(2 * x), 0.1)


def with_slopes(gp, A, B):
    """The RBF's covariance of values and slopes, by hand."""
    scale, variance = gp.kernel.kernel.lengthscale, gp.kernel.kernel.variance
    slope = (A[:, None] - B) / scale**2
    K = variance * jnp.exp(-0.5 * jnp.sum(slope**2 * scale**2, axis=2))
    left, right = (jnp.concatenate([1 + 0 * K[..., None], s * slope], 2) for s in (-1, 1))
    blocks = left[..., None] * right[:, :, None] + jnp.diag(jnp.append(0, scale**-2))
    return (K[..., None, None] * blocks).swapaxes(1, 2).reshape(3 * len(A), -1)


def test_observed_gradients():
    gp = jaxgp.GP(k.Derivatives(k.RBF([0.8, 1.5], 2)), [0.1, 0.2, 0.3], jaxgp.fixed(0))

    def with_gradient(answers):
        found, (_, gradient) = answers(gp), jax.value_and_grad(lambda gp: answers(gp)[0])(gp)
        return found, gradient.kernel, gradient.noise_variance

    expected = jax.jit(lambda: with_gradient(lambda gp: reference(gp, ENTRIES, with_slopes)))()
    assert_close(jax.jit(lambda: with_gradient(lambda gp: ours(gp, ENTRIES)))(), expected, 1e-9)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: k.Matern32([1, 2]) + k.Polynomial() + k.SHO(3, 2).on(0),
        lambda: (
            k.Periodic(period=3) * k.from_function(lambda x, z: 1 / (1 + jnp.sum((x - z) ** 2)))
        ),
    ],
    ids=["Matern", "user's"],
)
def test_the_gradient_is_the_limit_of_differences(kernel):
    gp = jaxgp.GP(kernel(), 0.1, jaxgp.means.Linear([2, -1]))
    posterior, points, h = jaxgp.posterior(gp, X, y), np.r_[Z[:2], X[:1]], 1e-5
    pairs = points[:, None, None] + h * np.eye(2)[:, None] * np.array([[0.5], [-0.5]])
    mean, covariance = map(np.asarray, posterior.predict(pairs.reshape(-1, 2), full_cov=True))
    difference = np.kron(np.eye(6), [1 / h, -1 / h])
    expected = difference @ mean, np.diag(difference @ covariance @ difference.T)
    assert_close(posterior.gradient(points), [a.reshape(3, 2) for a in expected], 1e-4)
    # StackedDerivatives that are outputs of their own have the same posterior, prior mean included.
    joint = evolve(gp, kernel=k.Derivatives(gp.kernel))
    found = jaxgp.posterior(joint, X, np.c_[y, X], mask=np.tile([1, 0, 0], (17, 1))).predict(points)
    assert_close([a[:, 1:] for a in found], posterior.gradient(points), 1e-9)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda: k.RBF() + k.Matern12(), "Matern12"),
        (
            lambda: k.RBF(0.1) + k.from_function(lambda x, z: jnp.exp(-jnp.abs(x - z).sum())),
            "lambda",
        ),
        (lambda: k.from_function(lambda x, z: jnp.minimum(x[0], z[0]) + 9), "lambda"),
    ],
    ids=["Matern", "kink", "Brownian"],
)
def test_rough_kernels_are_refused_by_name(kernel, name):
    with pytest.raises(ValueError, match=f"{name}.*too rough"):
        jaxgp.posterior(jaxgp.GP(kernel()), X, y).gradient(Z)
    with pytest.raises(ValueError, match=f"{name}.*too rough"):
        jaxgp.log_marginal_likelihood(jaxgp.GP(k.Derivatives(kernel())), X, Y)


@pytest.mark.parametrize(
    ("kernel", "y", "mask", "message"),
    [
        (lambda: k.Coregion(2) * k.RBF(), Y, None, "2 outputs, but each row of y has 3"),
        (lambda: k.Derivatives(k.RBF()), y, None, "3 outputs, but each row of y has 1"),
        (lambda: k.Coregion(3) + k.Coregion(2), Y, None, "same outputs"),
        (lambda: k.Coregion(3).on(0) * k.RBF(), Y, None, "must be a factor"),
        (lambda: k.Coregion(3, 1, MIXING), Y, None, r"mixing of shape \(3, 1\)"),
        (k.RBF, Y, ENTRIES[:, :2], r"mask has shape \(17, 2\)"),
        (k.RBF, [*Y[:5], [1, 2], *Y[6:]], None, "2 values in row 5"),
        (k.RBF, np.where(ENTRIES, Y, np.nan), None, "y is nan in row"),
    ],
)
def test_refusals(kernel, y, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgp.log_marginal_likelihood(jaxgp.GP(kernel()), X, y, mask=mask)


def test_unset_mixing_weights_can_be_trained_apart(rng):
    free, build = jaxgp.unconstrain(jaxgp.GP(k.Coregion(3) * k.RBF()))
    X, y = rng.normal(size=8), rng.normal(size=(8, 3))
    slopes = jax.grad(lambda free: jaxgp.log_marginal_likelihood(build(free), X, y))(free)
    assert len(np.unique(np.append(slopes["kernel.parts.0.mixing"], 0))) == 7
