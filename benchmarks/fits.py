"""How good and how quick default fits are, on public data.

`--data` is a folder of CSV files with a header row and the target last; docs/benchmarks.md lists
them. The `peers` job needs the `peers` extra.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import UCI, in_process, print_row, rmse, serve, standardised, uci


def _jaxgp() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    import jaxgp

    return jaxgp


def worker(library: str, folder: str, name: str, rows: int, calls: int) -> dict:
    """Matérn 5/2 with a lengthscale for each column and learned noise, on standardised rows."""
    X, y = standardised(*uci(Path(folder), name, rows=rows)[:2])
    if library == "jaxgp":
        jaxgp = _jaxgp()

        def fit() -> float:
            gp = jaxgp.GP(jaxgp.kernels.Matern52())
            return jaxgp.optimize_hyperparams(gp, X, y).log_marginal_likelihood
    elif library == "gpflash":
        import gpflash

        def fit() -> float:
            return gpflash.GaussianProcess().fit(X, y, sig2_f_val=-1.0).mll()
    else:
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        def fit() -> float:
            kernel = 1.0 * kernels.Matern(np.ones(X.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1)
            return GaussianProcessRegressor(kernel).fit(X, y).log_marginal_likelihood_value_

    times = []
    for _ in range(calls):
        began = time.perf_counter()
        value = float(fit())
        times.append(time.perf_counter() - began)
    return {
        "shape": "{} x {}".format(*X.shape),
        "value": value,
        "first": times[0],
        "warm": times[-1],
    }


def peers(options: argparse.Namespace) -> None:
    columns = [f"{library}{what}" for library in options.peers for what in ("", " (s)")]
    print_row(["set", "n x d", "jaxgp", "first call (s)", "warm (s)", *columns], header=True)
    for name in options.sets:
        request = {"folder": str(options.data), "name": name, "rows": options.rows}
        ours = in_process(__file__, {"library": "jaxgp", "calls": 2, **request})
        row = [name, ours["shape"], f"{ours['value']:.2f}", ours["first"], ours["warm"]]
        for library in options.peers:
            theirs = in_process(__file__, {"library": library, "calls": 1, **request})
            failed = "failed" in theirs
            row += ["raises", None] if failed else [f"{theirs['value']:.2f}", theirs["warm"]]
        print_row(row)


def folds(options: argparse.Namespace) -> None:
    """Ten-fold test RMSE with an RBF kernel, on raw data, beside Yang et al. 2015."""
    jaxgp = _jaxgp()
    published = {
        "yacht": (0.16, 0.11),
        "energy": (0.46, 0.07),
        "concrete": (4.95, 0.77),
        "airfoil": (1.69, 0.27),
    }
    print_row(["set", "RMSE", "published", "converged"], header=True)
    for name, (mean, error) in published.items():
        errors, converged = [], 0
        for fold in range(10):
            X, y, X_test, y_test = uci(options.data, name, fold)
            fit = jaxgp.optimize_hyperparams(jaxgp.GP(jaxgp.kernels.RBF()), X, y)
            errors.append(rmse(fit.posterior.mean(X_test), y_test))
            converged += fit.converged
        print_row([name, float(np.mean(errors)), f"{mean} ± {error}", f"{converged} of 10"])


def published(options: argparse.Namespace) -> None:
    """Log marginal likelihoods from the literature."""
    jaxgp = _jaxgp()
    k, fixed, tune = jaxgp.kernels, jaxgp.fixed, jaxgp.optimize_hyperparams

    def read(name: str) -> tuple:
        table = np.loadtxt(options.data / name, delimiter=",", skiprows=1)
        return table[:, 0], table[:, -1] - table[:, -1].mean()

    snelson, co2 = read("snelson.csv"), read("co2_monthly_rw.csv")
    seasons = k.RBF(90, 2.4**2) * k.Periodic(1.3, period=fixed(1))
    kernel = (
        k.RBF(67, 66**2)
        + seasons
        + k.RationalQuadratic(1.2, 0.66**2, 0.78)
        + k.RBF(1.6 / 12, 0.18**2)
    )
    book = jaxgp.GP(kernel, 0.19**2, fixed(0))
    unset = jaxgp.GP(
        k.RBF() + k.RBF() * k.Periodic(period=fixed(1)) + k.RationalQuadratic() + k.RBF()
    )
    print_row(["case", "jaxgp", "reference"], header=True)
    for case, result, reference in (
        ("Snelson", tune(jaxgp.GP(k.RBF(), mean=fixed(0)), *snelson), "-55.5647"),
        ("Mauna Loa, at the book's values", jaxgp.posterior(book, *co2), "-108.633006"),
        ("Mauna Loa, tuned from them", tune(book, *co2), "-108.5"),
        ("Mauna Loa, all unset but the period", tune(unset, *co2), "-108.5"),
    ):
        print_row([case, f"{result.log_marginal_likelihood:.6f}", reference])


if __name__ == "__main__":
    serve(worker)
    jobs = {job.__name__: job for job in (peers, folds, published)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--sets", nargs="+", default=UCI)
    parser.add_argument("--peers", nargs="*", default=["gpflash", "sklearn"])
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
