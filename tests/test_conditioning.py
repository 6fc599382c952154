"""Every solver, towards the limits of conditioning: right within its own error bars, or refused."""

import functools

import extended_basis
import extended_kalman
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers

pytestmark = [
    pytest.mark.usefixtures("mode"),
    pytest.mark.skipif(not extended_kalman.IS_EXTENDED, reason="needs extended precision"),
]

NOISES = 10.0 ** -np.arange(1, 13)
POINTS = np.linspace(-0.5, 10.5, 45)
RBF_BASIS = extended_basis.rbf_basis(3.0)


@pytest.fixture
def mode():
    return "x64 off"


def waves(x):
    """`RBF_BASIS` in JAX: features that are all but collinear."""
    sizes, angle = RBF_BASIS([0.0])[0, :26].astype(float), x * 2 * np.pi * np.arange(26) / 40
    return jnp.append(sizes * jnp.cos(angle), (sizes * jnp.sin(angle))[1:])


def line(x):
    return np.c_[x, np.ones_like(x)].astype(np.longdouble)


@functools.cache
def problem(truth, n):
    """Inputs that float32 holds, a y for each noise, and the exact answers for each."""
    rng = np.random.default_rng([n, len(truth)])
    x = rng.uniform(0, 10, n).astype(np.float32).astype(float)
    basis = line if truth == "line" else RBF_BASIS
    f = (basis(x) @ rng.normal(size=basis(POINTS).shape[1])).astype(float)
    ys = f + np.sqrt(NOISES)[:, None] * rng.normal(size=(len(NOISES), n))
    if truth == "Matern":
        exact = extended_kalman.solve(extended_kalman.matern(2, 4.0), x, ys, NOISES, POINTS)
        return x, ys, list(zip(*exact[:3], strict=True))
    return x, ys, list(extended_basis.regress(basis, x, ys, NOISES, POINTS))


# The reference, the kernel, the solver, and the numbers of rows.
CASES = {
    "Dense": ("RBF", lambda: k.RBF(3), solvers.Dense, (30, 300, 2000)),
    "Dense, Matern": ("Matern", lambda: k.Matern52(4), solvers.Dense, (300,)),
    "Kronecker": ("RBF", lambda: k.Coregion(2, 0, variance=1) * k.RBF(3), solvers.Dense, (300,)),
    "StateSpace": ("Matern", lambda: k.Matern52(4), solvers.StateSpace, (300, 100_000)),
    "WeightSpace": ("RBF", lambda: k.Features(waves), solvers.WeightSpace, (300, 100_000)),
    "WeightSpace, line": ("line", lambda: k.Linear() + 1, solvers.WeightSpace, (100_000,)),
    "Inducing": (
        "RBF",
        lambda: k.RBF(3),
        lambda: solvers.Inducing(np.linspace(-1, 11, 24)),
        (300, 100_000),
    ),
    "Iterative": ("RBF", lambda: k.RBF(3), lambda: solvers.Iterative(rank=64), (300, 2000)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "n"), [(name, n) for name, case in CASES.items() for n in case[3]]
)
def test_results_are_right_or_refused(name, n, dtype):
    truth, kernel, solver, _ = CASES[name]
    x, ys, answers = problem(truth, n)
    outputs, eps = 2 if name == "Kronecker" else 1, np.finfo(dtype).eps
    with jax.enable_x64(True):
        least = float(solver().resolution(jnp.asarray(n * outputs, dtype)).noise)
    for noise, y, (evidence, mean, variance) in zip(NOISES, ys, answers, strict=True):
        gp = jaxgp.GP(kernel(), noise, 0.0, solver=solver(), dtype=dtype)
        is_within_reach = noise >= least
        try:
            posterior = jaxgp.posterior(gp, x, np.tile(y[:, None], outputs))
        except ValueError as refusal:
            assert "noise" in str(refusal) and not is_within_reach, noise
            continue
        found_mean, found_variance = (
            np.reshape(a, (45, -1))[:, 0] for a in posterior.predict(POINTS)
        )
        errors, ratios = (
            np.abs(found_mean - mean) / np.sqrt(found_variance),
            found_variance / variance,
        )
        if posterior.jitter > 0:  # The answer is for more noise than was given, and says so.
            assert noise < eps and errors.max() < 1 and ratios.min() > 1, noise
            continue
        assert errors.max() < (0.75 if name == "Iterative" else 0.5), noise
        # Past what a fit may reach, error bars widen to cover the rounding.
        allowed = 1.5 if is_within_reach else 25
        allowed += {"Iterative": 1e-6 + 200 * eps, "Inducing": 16 * eps}.get(
            name, 4 * eps
        ) / variance
        assert ratios.min() > 0.8 and np.all(ratios < allowed), noise
        error = float(posterior.log_marginal_likelihood) / outputs - evidence
        assert abs(error) < np.sqrt(n / 2) / 4, noise
