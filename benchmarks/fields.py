"""Large rough fields: `Vecchia`, `Iterative` and `Grid`, on public and simulated data.

`--data` is a folder of the CSV files that docs/benchmarks.md lists. Times include compilation.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import in_process, peak_megabytes, print_row, rmse, serve, standardised, uci
from scipy.stats import norm

SCORES = ["MAE", "RMSE", "CRPS", "interval score", "coverage"]
# Degrees between the cells of Heaton et al.'s grid.
CELL = 0.009274


def heaton(folder: Any, name: str) -> tuple:
    """The training cells and temperatures, and the test ones."""
    table = np.loadtxt(Path(folder) / f"heaton_{name}.csv.gz", delimiter=",", skiprows=1)
    X, y, is_test = CELL * table[:, :2], table[:, 5], table[:, 4] == 1
    return X[~is_test], y[~is_test], X[is_test], y[is_test]


def scores(mean: Any, variance: Any, y: Any) -> list[str]:
    deviation = np.sqrt(variance)
    z = (y - mean) / deviation
    crps = deviation * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    interval = deviation * (3.92 + 40 * np.maximum(np.abs(z) - 1.96, 0))
    found = np.abs(y - mean).mean(), rmse(mean, y), crps.mean(), interval.mean()
    return [f"{score:.3f}" for score in (*found, np.mean(np.abs(z) < 1.96))]


def rough_field(X: np.ndarray, lengthscale: float, noise: float = 0.1) -> np.ndarray:
    """A draw from 1,000 random features of an exponential kernel, with noise."""
    rng = np.random.default_rng(1)
    waves = rng.normal(size=(X.shape[1], 1000)) / np.abs(rng.normal(size=1000)) / lengthscale
    phases, weights = rng.uniform(0, 2 * np.pi, 1000), rng.normal(size=1000) / 500**0.5
    pieces = [np.cos(rows @ waves + phases) @ weights for rows in np.array_split(X, 500)]
    return np.concatenate(pieces) + noise * rng.normal(size=len(X))


def _gpboost(X: Any, y: Any, Z: Any, setting: str) -> tuple:
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=30
    )
    model.fit(y, np.c_[np.ones(len(X)), X], params={"optimizer_cov": setting})
    found = model.predict(gp_coords_pred=Z, X_pred=np.c_[np.ones(len(Z)), Z], predict_var=True)
    return -model.get_current_neg_log_likelihood(), found["mu"], found["var"]


def _jaxgp(X: Any, y: Any, Z: Any, _: str) -> tuple:
    import jaxgp

    kernel = jaxgp.kernels.Matern12(1.0)  # One lengthscale, as GPBoost has.
    gp = jaxgp.GP(kernel, mean=jaxgp.means.Linear(), solver=jaxgp.solvers.Vecchia())
    fit = jaxgp.optimize_hyperparams(gp, X, y)
    return fit.log_marginal_likelihood, *fit.posterior.predict(Z, include_noise=True)


def _of_size(n: int) -> list:
    import jaxgp

    X = np.random.default_rng(0).random((n + n // 10, 2))
    y, began = rough_field(X, 0.05), time.perf_counter()
    gp = jaxgp.GP(jaxgp.kernels.Matern12(), solver=jaxgp.solvers.Vecchia())
    fit = jaxgp.optimize_hyperparams(gp, X[:n], y[:n])
    fitted = time.perf_counter()
    coverage = scores(*fit.posterior.predict(X[n:], include_noise=True), y[n:])[-1]
    seconds = fitted - began, time.perf_counter() - fitted
    return [f"{n:,}", *seconds, peak_megabytes(), coverage]


def worker(folder: str = "", setting: str = "", rows: int = 0) -> dict:
    if rows:
        return {"row": _of_size(rows)}
    (X, y, Z, truth), began = heaton(folder, "satellite"), time.perf_counter()
    value, mean, variance = (_gpboost if setting else _jaxgp)(X, y, Z, setting)
    return {"row": [time.perf_counter() - began, float(value), *scores(mean, variance, truth)]}


def satellite(options: argparse.Namespace) -> None:
    """An exponential kernel and a linear trend, from the import to the error bars."""
    print_row(["library", "seconds", "log likelihood", *SCORES], header=True)
    for setting in ("", "fisher_scoring", "lbfgs"):
        request = {"folder": str(options.data), "setting": setting}
        found = in_process(__file__, request, options.peer if setting else sys.executable)
        print_row([f"GPBoost, {setting}" if setting else "jaxgp", *found.get("row", [found])])


def growth(_: argparse.Namespace) -> None:
    """A default fit by `Vecchia`, and predictions at a tenth as many points."""
    print_row(["rows", "fit (s)", "predict (s)", "peak MB", "coverage"], header=True)
    for rows in (100_000, 300_000, 1_000_000):
        print_row(in_process(__file__, {"rows": rows})["row"])


def _timed(call: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def chosen(options: argparse.Namespace) -> None:
    """The satellite data, with the kernel of the greatest evidence, and exact means by `Grid`."""
    import jaxgp
    from jaxgp import GP, kernels, means, solvers

    (X, y, Z, truth), fits = heaton(options.data, "satellite"), []
    rotated = kernels.Anisotropic
    print_row(["kernel", "fit (s)", "log likelihood"], header=True)
    for name, kernel in {
        "Matern12": kernels.Matern12(),
        "Matern32": kernels.Matern32(),
        "Matern32 + Matern12": kernels.Matern32() + kernels.Matern12(),
        "Matern52 + Matern12": kernels.Matern52() + kernels.Matern12(),
        "Matern32 + Matern12, rotated": rotated(kernels.Matern32()) + rotated(kernels.Matern12()),
        "Matern52 + Matern12, rotated": rotated(kernels.Matern52()) + rotated(kernels.Matern12()),
    }.items():
        gp = GP(kernel, mean=means.Linear(), solver=solvers.Vecchia())
        fit, seconds = _timed(lambda gp=gp: jaxgp.optimize_hyperparams(gp, X, y))
        print_row([name, seconds, float(fit.log_marginal_likelihood)])
        fits.append(fit)
    best = max(fits, key=lambda fit: fit.log_marginal_likelihood)
    exact = best.gp.with_solver(solvers.Grid())
    print_row(["predicted by", "seconds", *SCORES], header=True)
    for name, make in (
        ("Vecchia", lambda: best.posterior),
        ("Grid", lambda: jaxgp.posterior(exact, X, y)),
    ):
        found, seconds = _timed(lambda make=make: make().predict(Z, include_noise=True))
        print_row([name, seconds, *scores(*found, truth)])


def neighbours(options: argparse.Namespace) -> None:
    """`Vecchia` beside `Dense` on 8,000 rows, at the values that `Dense` tunes on 2,000."""
    import jaxgp
    from jaxgp import GP, kernels, solvers

    X = np.random.default_rng(0).random((9000, 2))
    sets = {
        "field": (X, rough_field(X, 0.05)),
        "kin40k": standardised(*uci(options.data, "kin40k")[:2]),
    }
    print_row(
        ["set", "neighbours", "evidence less exact", "error of means, in sd", "RMSE"], header=True
    )
    for name, (X, y) in sets.items():
        kernel = kernels.Matern12() if name == "field" else kernels.Matern52()
        gp = jaxgp.optimize_hyperparams(GP(kernel), X[:2000], y[:2000]).gp
        rows, Z, truth = (X[:8000], y[:8000]), X[8000:9000], y[8000:9000]
        exact = jaxgp.posterior(gp, *rows)
        mean, variance = exact.predict(Z)
        print_row([name, "all", 0, 0, rmse(mean, truth)])
        for count in (5, 10, 30, 100):
            ours = jaxgp.posterior(gp.with_solver(solvers.Vecchia(count)), *rows)
            gap, found = ours.log_marginal_likelihood - exact.log_marginal_likelihood, ours.mean(Z)
            print_row(
                [
                    name,
                    count,
                    float(gap),
                    rmse((found - mean) / variance**0.5, 0),
                    rmse(found, truth),
                ]
            )


def likelihoods(_: argparse.Namespace) -> None:
    """Default fits to 2,000 labels or counts of a rough field, and their held-out log scores."""
    import jaxgp
    from jaxgp.likelihoods import Bernoulli, Poisson

    rng = np.random.default_rng(0)
    X = rng.random((6000, 2))
    f = rough_field(X, 0.1, 0)
    print_row(["likelihood", "solver", "status", "seconds", "ELBO", "log score"], header=True)
    for likelihood, y in (
        (Bernoulli(), rng.logistic(size=6000) < 2 * f),
        (Poisson(), rng.poisson(np.exp(f + 1))),
    ):
        for solver in (jaxgp.solvers.Dense(), jaxgp.solvers.Vecchia()):
            gp = jaxgp.GP(jaxgp.kernels.Matern12(), solver=solver, likelihood=likelihood)
            fit, seconds = _timed(
                lambda gp=gp, y=y: jaxgp.optimize_hyperparams(gp, X[:2000], y[:2000])
            )
            score = fit.posterior.log_predictive_density(X[2000:], y[2000:]).mean()
            names = (type(part).__name__ for part in (likelihood, solver))
            print_row(
                [*names, fit.status, seconds, float(fit.log_marginal_likelihood), f"{score:.4f}"]
            )


def variances(_: argparse.Namespace) -> None:
    """1,000 variances by `Iterative` from 20,000 rows, beside `Dense`'s."""
    import jaxgp
    from jaxgp import GP, kernels, solvers

    print_row(["columns", "iterations", "condition (s)", "predict (s)", "worst error"], header=True)
    for d, kernel in ((2, kernels.Matern12(0.05)), (4, kernels.Matern32(0.5))):
        X = np.random.default_rng(0).random((21_000, d))
        rows, Z = (X[1000:], rough_field(X[1000:], 0.05)), X[:1000]
        gp = GP(kernel, 0.01, solver=solvers.Iterative())
        ours, first = _timed(lambda gp=gp, rows=rows: jaxgp.posterior(gp, *rows))
        found, second = _timed(lambda ours=ours, Z=Z: ours.predict(Z))
        error = found.variance - jaxgp.posterior(GP(kernel, 0.01), *rows).predict(Z).variance
        print_row([d, ours.diagnostics["iterations"], first, second, float(np.abs(error).max())])


def simulated(options: argparse.Namespace) -> None:
    """Exact means by `Grid` for Heaton et al.'s simulated set, at its true values."""
    import jaxgp

    (X, y, Z, truth), began = heaton(options.data, "simulated"), time.perf_counter()
    gp = jaxgp.GP(
        jaxgp.kernels.Matern12(4 / 3, 16.40771), 0.05, 44.49105, solver=jaxgp.solvers.Grid()
    )
    posterior = jaxgp.posterior(gp, X, y)
    error = rmse(posterior.mean(Z), truth)
    print_row(["seconds", "iterations", "RMSE"], header=True)
    print_row([time.perf_counter() - began, posterior.diagnostics["iterations"], error])


def image(_: argparse.Namespace) -> None:
    """A photograph of 1,024 x 1,024 pixels with 30% missing, beside linear interpolation."""
    from scipy.interpolate import griddata
    from sklearn.datasets import load_sample_images

    import jaxgp

    china, flower = (photo.mean(axis=2) for photo in load_sample_images().images)
    whole = np.pad(np.vstack([china, flower]), ((0, 170), (0, 384)), "symmetric")
    is_seen = np.random.default_rng(0).random(whole.shape) > 0.3
    X, y, Z = np.argwhere(is_seen), whole[is_seen], np.argwhere(~is_seen)
    gp = jaxgp.GP(jaxgp.kernels.Matern12(), solver=jaxgp.solvers.Grid())
    fit, first = _timed(lambda: jaxgp.optimize_hyperparams(gp, X, y))
    filled, second = _timed(lambda: fit.posterior.mean(Z))
    print_row(["status", "fit (s)", "fill (s)", "peak MB", "RMSE", "linear"], header=True)
    peak, linear = peak_megabytes(), np.nan_to_num(griddata(X, y, Z), nan=y.mean())
    errors = (rmse(found, whole[~is_seen]) for found in (filled, linear))
    print_row([fit.status, first, second, peak, *errors])


if __name__ == "__main__":
    serve(worker)
    jobs = {
        job.__name__: job
        for job in (satellite, chosen, growth, neighbours, likelihoods, variances, simulated, image)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--peer", default=sys.executable, help="a Python that has GPBoost")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
