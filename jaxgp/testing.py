"""The contracts of a kernel, a mean, a likelihood and a solver, as checks that anyone's can run.

Each raises an `AssertionError` that names what failed. They compute in float64, on a few rows.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxgp
from jaxgp import GP, kernels, solvers
from jaxgp.extend import as_points, each, evolve, slots
from jaxgp.likelihoods import Bernoulli, Likelihood


def _agree(what: str, found: Any, expected: Any, tolerance: float) -> None:
    """Each array agrees, relative to the greatest entry of the expected one."""
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b), f"{what}: shape {np.shape(a)}, not {np.shape(b)}."
        error, size = (np.max(np.abs(values), initial=0) for values in (a - b, b))
        assert error <= tolerance * size, f"{what}: off by {error:.3g}, in values to {size:.3g}."


def _rows(X: Any, columns: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """The given points or else some random ones, and random outputs."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0.1, 3, (24, columns)) if X is None else as_points(X).astype(float)
    return points, rng.normal(size=len(points))


def _check_tunable(gp: GP, X: np.ndarray, y: np.ndarray) -> None:
    """The evidence has the gradient of its finite differences, and the data gives a start."""
    free, build = jaxgp.unconstrain(gp)
    point, unravel = ravel_pytree(free)
    evidence = jax.jit(lambda point: jaxgp.log_marginal_likelihood(build(unravel(point)), X, y))
    assert np.isfinite(evidence(point)), "The evidence is not finite."
    ways = 1e-5 * np.random.default_rng(0).normal(size=(4, len(point)))
    differences = np.array([(evidence(point + way) - evidence(point - way)) / 2 for way in ways])
    gradient = jax.jit(jax.grad(evidence))(point)
    _agree("The gradient, beside finite differences", ways @ gradient, differences, 1e-4)
    for name, value, mark, _ in slots(jaxgp.initialize(gp, X, y)):
        is_sound = np.isfinite(value) & (mark.fixed or not mark.positive or value > 0)
        assert np.all(is_sound), f"The starting value of {name} is {value}."


@jax.enable_x64(True)
def check_kernel(kernel: kernels.Kernel, X: Any = None) -> None:
    """Checks that a kernel is a covariance function, that its forms agree, and that it tunes.

    Args:
        kernel: One of a single output.
        X: Distinct points that it accepts. By default, 24 in [0.1, 3]².

    >>> jaxgp.testing.check_kernel(kernels.Matern32(), X=[0, 1, 3])
    """
    X, y = _rows(X)
    K = np.asarray(kernel.gram(X))
    _agree("gram(X) is not symmetric", K, K.T, 1e-12)
    least = np.linalg.eigvalsh(K).min()
    assert least >= -1e-10 * K.max(), f"gram(X) is not positive semi-definite: {least:.3g}."
    pairs = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(X, X)
    _agree("kernel(x, z), beside gram(X)", pairs, K, 1e-10)

    gp = GP(kernel, 0.1 * np.diag(K).mean())
    _check_tunable(gp, X, y)
    for solver in (solvers.WeightSpace(), solvers.StateSpace())[: 1 + (X.shape[1] == 1)]:
        with contextlib.suppress(TypeError):  # It need not have these forms.
            found = jaxgp.log_marginal_likelihood(
                GP(kernel, gp.noise_variance, solver=solver), X, y
            )
            expected = jaxgp.log_marginal_likelihood(gp, X, y)
            _agree(f"The evidence by {type(solver).__name__}", found, expected, 1e-7)


@jax.enable_x64(True)
def check_mean(mean: Any, X: Any = None) -> None:
    """Checks that a mean gives one finite number for a point, and that it can be tuned.

    Args:
        mean: What `GP` takes as `mean`.
        X: Points that it accepts. By default, 24 in [0.1, 3]².
    """
    X, noise = _rows(X)
    gp = GP(kernels.Matern32(jaxgp.fixed(np.ptp(X)), jaxgp.fixed(1)), jaxgp.fixed(0.1), mean)
    values = np.asarray(jax.vmap(gp.mean if callable(gp.mean) else lambda _: gp.mean)(X))
    assert values.size == len(X), f"The mean must give one number, not shape {values.shape[1:]}."
    values = values.ravel()
    assert np.isfinite(values).all(), (
        f"The mean is not finite at {X[np.isfinite(values).argmin()]}."
    )
    _check_tunable(gp, X, values + noise)


def _check_moments(likelihood: Likelihood, y: np.ndarray) -> None:
    """Sums the density over all y: whole numbers from 0 if the given ones are, or else reals."""
    f, zero, one = map(jnp.asarray, (0.3, 0.0, 1.0))
    given = likelihood.moments(f, zero, one)

    def can_occur(value: float) -> bool:
        with contextlib.suppress(ValueError):
            likelihood.check(np.full((1, 1), value))
            return True
        return False

    if np.all((y >= 0) & (y % 1 == 0)):
        values, widths = np.arange(1000.0), np.ones(1000)
    else:
        edges = 1e-3 * np.sinh(np.linspace(-18, 18, 4001))
        values, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    density = np.exp(jax.vmap(likelihood.log_density, (0, None, None))(jnp.asarray(values), f, one))
    mass = np.nan_to_num(density) * widths * np.array(list(map(can_occur, values)))
    assert abs(mass.sum() - 1) < 0.01, f"The density of y sums to {mass.sum():.3g}."
    mean = mass @ values
    _agree(
        "moments, beside the density's",
        jnp.array(given),
        np.array([mean, mass @ (values - mean) ** 2]),
        0.01,
    )

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    means, variances = jax.vmap(likelihood.moments, (0, None, None))(f + 0.5 * nodes, zero, one)
    mean = np.average(means, weights=weights)
    expected = np.array([mean, np.average(variances + (means - mean) ** 2, weights=weights)])
    _agree(
        "moments, where f is uncertain",
        jnp.array(likelihood.moments(f, one / 4, one)),
        expected,
        1e-4,
    )


@jax.enable_x64(True)
def check_likelihood(likelihood: Likelihood, y: Any) -> None:
    """Checks a likelihood's density against its other methods and flags, and that it can be tuned.

    Args:
        likelihood: Any `per_row` field must suit y.
        y: Some observations that it could have made where f is within a few units of 0.
    """
    y, latents = as_points(y, "y").astype(float), likelihood.latents
    X, ones = np.linspace(0, 3, len(y))[:, None], np.ones_like(y)
    arguments = {name: a.reshape(-1, 1) * ones for name, a in likelihood.arguments().items()}

    def log_density(f: Any) -> Any:
        return each(likelihood, "log_density", arguments, y, f * ones, ones)

    # The latent values run along one line, on which a grid gives an integral of its own.
    grid, way = np.linspace(-4, 4, 801), np.cos(np.arange(latents))
    logs = np.asarray(jax.vmap(log_density)(grid[:, None] * way))
    assert np.isfinite(logs).all(), "log_density is not finite for every f from -4 to 4."
    is_concave = np.all(np.diff(logs, 2, axis=0) <= 1e-12 * np.abs(logs).max())
    assert is_concave or not likelihood.is_concave, "is_concave is true, but log_density is not."
    if latents == 1:
        weights = jax.nn.softmax(-0.5 * (grid - 0.3) ** 2 / 0.2)[:, None, None]
        found = each(likelihood, "log_predictive", arguments, y, 0.3 * ones, 0.2 * ones, ones)
        expected = jax.nn.logsumexp(logs, axis=0, b=weights)
        _agree("log_predictive, beside the integral of log_density", found, expected, 1e-3)
        found = each(likelihood, "expected_log_density", arguments, y, 0.3 * ones, 0.2 * ones, ones)
        _agree("expected_log_density, beside log_density", found, (weights * logs).sum(0), 1e-3)
        kind, names = type(likelihood), ("moments", "conditional_moments")
        if any(getattr(kind, name) is not getattr(Likelihood, name) for name in names):
            _check_moments(likelihood.with_arguments({k: a[0, 0] for k, a in arguments.items()}), y)
    _check_tunable(GP(kernels.Matern32(), likelihood=likelihood), X, y)


def _answers(gp: GP, X: Any, y: Any, y_var: Any, mask: np.ndarray, Z: Any) -> dict[str, Any]:
    def evidence(gp: GP, y: Any, y_var: Any) -> Any:
        return jaxgp.log_marginal_likelihood(gp, X, y, y_var=y_var, mask=mask)

    posterior = jaxgp.posterior(gp, X, y, y_var=y_var, mask=mask)
    value, (by_model, *by_data) = jax.value_and_grad(evidence, range(3))(gp, y, y_var)
    return {
        "The evidence": (value, posterior.log_marginal_likelihood),
        "The evidence's gradient": (evolve(by_model, solver=None), by_data),
        "mean": posterior.mean(Z),
        "predict": posterior.predict(Z, include_noise=True),
        "predict with full_cov": posterior.predict(Z, full_cov=True),
        "components": posterior.components(Z),
        "gradient": posterior.gradient(Z),
        "loo": [values[mask] for values in posterior.loo()],
    }


def _labels(gp: GP, X: Any, y: Any, Z: Any) -> Any:
    classifier = GP(gp.kernel, solver=gp.solver, likelihood=Bernoulli(), inference=jaxgp.Laplace())
    return jaxgp.posterior(classifier, X, y > 0).predict(Z)


@jax.enable_x64(True)
def check_solver(
    solver: solvers.Solver,
    kernel: kernels.Kernel | None = None,
    X: Any = None,
    *,
    tolerance: float = 1e-8,
    evidence_tolerance: float | None = None,
) -> None:
    """Checks a solver against `Dense`, with a mask, known noises and another likelihood.

    Args:
        solver: With settings under which it is exact, or nearly.
        kernel: A differentiable one that it accepts. By default a Matérn 3/2 plus a constant.
        X: Points that it accepts. By default, 24 in [0.1, 3], one of them repeated.
        tolerance: For each result, as a share of its greatest entry.
        evidence_tolerance: For the evidence and its gradient, if those are only estimates.
    """
    (points, y), rng = _rows(X, 1), np.random.default_rng(1)
    X = np.vstack([points[:-1], points[:1]]) if X is None else points
    Z = np.vstack([X[3], rng.uniform(X.min(0), X.max(0) + 0.1 * np.ptp(X, 0), (6, X.shape[1]))])
    mask, y_var = np.arange(len(X)) % 5 != 2, rng.uniform(0, 0.1, len(X))
    kernel = kernel or kernels.Matern32() + 0.5
    mean = jaxgp.means.Linear(jnp.array(0.01), jnp.array(0.3))
    models = GP(kernel, 0.05, mean, solver=solver), GP(kernel, 0.05, mean)

    def both(function: Callable, *args: Any) -> list:
        return [jax.jit(function)(gp, *args) for gp in models]

    gaps = np.where(mask, y, np.nan)
    found, expected = both(lambda gp, y: _answers(gp, X, y, y_var, mask, Z), gaps)
    for name in expected:
        share = evidence_tolerance or tolerance if name.startswith("The evidence") else tolerance
        _agree(f"{name}, beside Dense's", found[name], expected[name], share)
    found, expected = both(lambda gp, y: _labels(gp, X, y, Z), y)
    _agree("predict with Bernoulli, beside Dense's", found, expected, 100 * tolerance)
