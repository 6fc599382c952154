"""Tables and maps as a user would fit them, with held-out scores beside a simple baseline.

`--data` is a folder of the CSV files that docs/benchmarks.md lists. Times include compilation.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import measure, print_row, rmse
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from jaxgp import GP, fixed, kernels, log_marginal_likelihood, means, optimize_hyperparams, solvers


def held_out(gp: GP, X: Any, y: Any, baseline: Any, columns: Any, folds: int = 1) -> list:
    """Scores on a random fifth of the rows, or on each of several."""
    fold, began, rows = np.random.default_rng(0).permutation(len(y)) % 5, time.perf_counter(), []
    for test in (fold == i for i in range(folds)):
        fit = optimize_hyperparams(gp, X[~test], y[~test])
        found = fit.posterior.predict(X[test], include_noise=True)
        rows.append(
            [y[test], *found, baseline.fit(X[~test][columns], y[~test]).predict(X[test][columns])]
        )
    truth, mean, variance, simple = np.hstack(rows)
    coverage = float(np.mean((truth - mean) ** 2 < 3.84 * variance))
    seconds = time.perf_counter() - began
    return [fit.status, seconds, rmse(mean, truth), coverage, rmse(simple, truth)]


def meuse(folder: Path) -> list:
    table = pd.read_csv(folder / "meuse.csv").astype({"ffreq": "category"})
    X = table[["x", "y", "ffreq"]].assign(root=np.sqrt(table.dist))
    kernel = kernels.Anisotropic(kernels.Matern()).on(["x", "y"]) + kernels.Categorical(rank=0)
    gp = GP(kernel, mean=means.Linear(columns="root"))
    return held_out(
        gp, X, np.log(table.zinc), KNeighborsRegressor(5, weights="distance"), ["x", "y"], 5
    )


def argo(folder: Path) -> list:
    table = pd.read_csv(folder / "argo2016.csv.gz")
    space = [kernels.Sphere(k).on(["lon", "lat"]) for k in (kernels.Matern12(), kernels.Matern32())]
    gp = GP(space[0] + space[1] * kernels.Matern32().on("day"), solver=solvers.Vecchia())
    X, nearest = table[["lon", "lat", "day"]], KNeighborsRegressor(5, weights="distance")
    return held_out(gp, X, table.temp100, nearest, ["lon", "lat"])


def houses(folder: Path) -> list:
    table = pd.read_csv(folder / "lucas_houses.csv.gz")
    X, y = table.drop(columns="price"), np.log(table.price)
    place = list(X.columns[:2])
    gp = GP(kernels.Matern12().on(place), mean=means.Linear(), solver=solvers.Vecchia())
    return held_out(gp, X, y, KNeighborsRegressor(10, weights="distance"), place)


def photoswitch(folder: Path) -> list:
    table = pd.read_csv(folder / "photoswitch.csv.gz")
    X, y = table.iloc[:, :-1], table.iloc[:, -1]
    return held_out(GP(kernels.Tanimoto()), X, y, RidgeCV(np.logspace(-1, 3, 9)), X.columns, 5)


def electricity(folder: Path) -> list:
    """All the rows, so the scores are leave-one-out, beside the mean of each row's neighbours."""
    table, began = pd.read_csv(folder / "vic_elec.csv.gz"), time.perf_counter()
    X = pd.DataFrame(
        {"time": pd.to_datetime(table.iloc[:, 0], unit="s"), "heat": table.temperature}
    )
    y, daily = table.demand.values, kernels.Matern12() * kernels.Cosine(fixed(1), fixed(1))
    kernel = (kernels.Matern32() + daily).on("time") + kernels.Linear(center=fixed(18)).on("heat")
    fit = optimize_hyperparams(GP(kernel, solver=solvers.StateSpace()), X, y)
    seconds, (mean, variance) = time.perf_counter() - began, fit.posterior.loo()
    coverage = float(np.mean((y - mean) ** 2 < 3.84 * variance))
    return [fit.status, seconds, rmse(mean, y), coverage, rmse((y[2:] + y[:-2]) / 2, y[1:-1])]


def fingerprints(_: Path) -> list:
    """4,000 random ones of 2,048 bits, in families."""
    rng = np.random.default_rng(0)
    X = (rng.random((100, 2048)) < 0.02)[rng.integers(100, size=4000)] ^ (
        rng.random((4000, 2048)) < 0.005
    )
    y, began = X @ rng.normal(size=2048) + rng.normal(size=4000), time.perf_counter()
    return [optimize_hyperparams(GP(kernels.Tanimoto()), X, y).status, time.perf_counter() - began]


def smoothness(_: Path) -> list:
    """`Matern`'s time over `Matern52`'s, for a matrix and for a likelihood with its gradient."""
    X = np.random.default_rng(0).normal(size=(2000, 3))
    both = jax.jit(jax.value_and_grad(lambda gp: log_marginal_likelihood(gp, X, X[:, 0])))
    times = [
        [
            measure(call)[1]
            for call in (lambda k=k: k.gram(X), lambda k=k: jax.block_until_ready(both(GP(k, 0.1))))
        ]
        for k in (kernels.Matern(smoothness=1.3), kernels.Matern52())
    ]
    return np.divide(*times).tolist()


if __name__ == "__main__":
    known = meuse, argo, houses, photoswitch, electricity, fingerprints, smoothness
    jobs = {job.__name__: job for job in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="JOB")
    parser.add_argument("--data", type=Path, default=Path("data"))
    options = parser.parse_args()
    print_row(["job", "status", "seconds", "RMSE", "coverage", "baseline RMSE"], header=True)
    for name in options.jobs:
        print_row([name, *jobs[name](options.data)])
