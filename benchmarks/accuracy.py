"""Default fits on public data sets, with the solvers and likelihoods past the plain dense model."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from common import peak_megabytes, rmse, synthetic, uci

import jaxgp
from jaxgp import GP, likelihoods, optimize_hyperparams, solvers
from jaxgp import kernels as k


def read(folder: Path, name: str) -> np.ndarray:
    return np.genfromtxt(folder / f"{name}.csv", delimiter=",", names=True)


def columns(folder: Path, name: str) -> list[np.ndarray]:
    table = read(folder, name)
    return [table[column] for column in table.dtype.names]


def snelson(folder: Path) -> str:
    x, y = columns(folder, "snelson")
    gp = GP(k.RBF(), mean=jaxgp.fixed(0), solver=solvers.Inducing(15))
    return f"bound {optimize_hyperparams(gp, x, y - y.mean()).log_marginal_likelihood:.4f}"


def jura(folder: Path) -> str:
    table = read(folder, "jura")
    X, test = np.c_[table["x_km"], table["y_km"]], table["is_test"] == 1
    y = np.log(np.c_[table["Cd"], table["Ni"], table["Zn"]])
    y[test, 0] = np.nan
    fit = optimize_hyperparams(GP(k.Coregion(3) * k.RBF()), X, y, mask=np.isfinite(y))
    errors = np.exp(fit.posterior.mean(X[test])[:, 0]) - table["Cd"][test]
    return f"Cd mean absolute error {np.abs(errors).mean():.3f}"


def banana(folder: Path) -> str:
    *X, y = columns(folder, "banana")
    fit = optimize_hyperparams(
        GP(k.RBF(), likelihood=likelihoods.Bernoulli()), np.stack(X, 1), y > 0
    )
    right = (fit.posterior.loo().mean > 0.5) == (y > 0)
    return f"evidence {fit.log_marginal_likelihood:.2f}, leave-one-out accuracy {right.mean():.3f}"


def coal(folder: Path) -> str:
    gp = GP(k.Matern32(), likelihood=likelihoods.Poisson(), solver=solvers.StateSpace())
    fit = optimize_hyperparams(gp, *columns(folder, "coal_yearly"))
    early, late = fit.posterior.predict_observation([1860, 1930]).mean
    return (
        f"evidence {fit.log_marginal_likelihood:.2f}, rates {early:.2f} in 1860, {late:.2f} in 1930"
    )


def mcycle(folder: Path) -> str:
    data = columns(folder, "mcycle")
    fits = (
        optimize_hyperparams(GP(k.Matern52(), n), *data) for n in (None, jaxgp.noise.Interpolated())
    )
    flat, varying = (jaxgp.loo_log_density(fit.gp, *data) for fit in fits)
    return f"leave-one-out log density {flat:.1f} with one noise, {varying:.1f} with a varying one"


def agreement(_: Path) -> str:
    (X, y, lengthscale), Z = synthetic(5000, 8), synthetic(500, 8, seed=1)[0]
    ours, dense = (
        jaxgp.posterior(GP(k.Matern52(lengthscale), 0.01, solver=solver), X, y).predict(Z)
        for solver in (solvers.Iterative(), solvers.Dense())
    )
    mean, share = (
        np.abs(ours.mean - dense.mean).max(),
        np.abs(ours.variance / dense.variance - 1).max(),
    )
    return (
        f"Iterative is within {mean:.0e} of Dense's means, and a share {share:.0e} of its variances"
    )


# The published figures for these two trained on 64% of the rows.
def pol(folder: Path) -> str:
    X, y, X_test, y_test = uci(folder, "pol", rows=9600)
    fit = optimize_hyperparams(GP(k.Matern32(), solver=solvers.Iterative()), X, y)
    error = rmse(fit.posterior.mean(X_test), y_test) / y.std()
    return f"{fit.status} in {fit.steps} steps, standardised RMSE {error:.4f}"


def kin40k(folder: Path) -> str:
    X, y, X_test, y_test = uci(folder, "kin40k", rows=25_600)
    fit = optimize_hyperparams(GP(k.Matern52(), solver=solvers.Iterative()), X, y)
    error = rmse(fit.posterior.mean(X_test), y_test) / y.std()
    iterations = fit.posterior.diagnostics["iterations"]
    return (
        f"{fit.status} in {fit.steps} steps, {iterations} iterations, standardised RMSE {error:.4f}"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jobs = {f.__name__: f for f in (snelson, jura, banana, coal, mcycle, agreement, pol, kin40k)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--data", type=Path, default=Path("data"))
    options = parser.parse_args()
    for job in options.jobs:
        began, text = time.perf_counter(), jobs[job](options.data)
        print(f"{job}: {text} ({time.perf_counter() - began:.0f} s, {peak_megabytes():,.0f} MB)")
