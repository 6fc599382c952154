"""Whether default fits can be believed: on few rows, for periods, and in their standard errors."""

import argparse
import sys
from typing import Any

import numpy as np
from common import Worker, print_row, serve
from functions import FEW_ROWS, sampled


def _ours(X: Any, y: Any, Z: Any, **options: Any) -> Any:
    import jaxgp

    fit = jaxgp.optimize_hyperparams(jaxgp.GP(jaxgp.kernels.Matern52()), X, y, **options)
    return fit.posterior.predict(Z, include_noise=True)


def _botorch(X: Any, y: Any, Z: Any) -> Any:
    import torch
    from botorch import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.as_tensor(X), torch.as_tensor(y)[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    found = model.posterior(torch.as_tensor(Z), observation_noise=True)
    return (a.detach().numpy().ravel() for a in (found.mean, found.variance))


def worker(library: str, case: int, noise: float) -> dict:
    """The median, over five seeds, of 95% coverage and of the negative log density."""
    scores = []
    for seed in range(5):
        X, y, Z, truth = sampled(*FEW_ROWS[case], noise, seed)
        mean, variance = (_ours if library == "jaxgp" else _botorch)(X, y, Z)
        squares = (mean - truth) ** 2 / variance
        scores.append(
            [np.mean(squares < 3.84), np.mean(np.log(2 * np.pi * variance) + squares) / 2]
        )
    return {"scores": np.median(scores, axis=0).tolist()}


def few_rows(options: argparse.Namespace) -> None:
    """Held-out scores beside BoTorch's defaults."""
    sides = {"jaxgp": Worker(__file__), "BoTorch": Worker(__file__, options.peer)}
    names = [f"{side}: {score}" for side in sides for score in ("coverage", "negative log density")]
    print_row(["function", "d", "n", "noise", *names], header=True)
    for case, (function, d, n) in enumerate(FEW_ROWS):
        for noise in (0.0, 0.2):
            found = [
                ask(library=side, case=case, noise=noise)["scores"] for side, ask in sides.items()
            ]
            print_row([function.__name__, d, n, noise, *found[0], *found[1]])


def periods(_: argparse.Namespace) -> None:
    """Of 200 signals on 60 uneven times, those that Lomb-Scargle finds, and a fit too."""
    from scipy import signal

    import jaxgp
    from jaxgp import kernels

    rng, grid = np.random.default_rng(0), np.arange(0.02, 1.5, 5e-4)
    print_row(["signal", "Lomb-Scargle finds", "of those, a fit finds"], header=True)
    for name in ("periodic", "quasi-periodic"):
        found = []
        for frequency in np.exp(rng.uniform(np.log(0.04), np.log(1.4), 200)):
            t = rng.uniform(0, 100, 60)
            drift = (name != "periodic") * np.sin(t / 20 + rng.uniform(0, 7, (2, 1)))
            phase = 2 * np.pi * (frequency * t + rng.random()) + 0.7 * drift[0]
            wave = np.sin(phase) + rng.uniform(0, 0.5) * np.sin(2 * phase + rng.uniform(0, 7))
            y = (1 + 0.4 * drift[1]) * wave + rng.uniform(0.05, 0.5) * rng.normal(size=60)
            peak = grid[signal.lombscargle(t, y - y.mean(), 2 * np.pi * grid).argmax()]
            if abs(peak - frequency) < 0.01:
                kernel = (
                    kernels.Periodic() if name == "periodic" else kernels.Periodic() * kernels.RBF()
                )
                tuned = jaxgp.optimize_hyperparams(jaxgp.GP(kernel), t, y).gp.kernel
                period = tuned.period if name == "periodic" else tuned.parts[0].period
                found.append(abs(1 / period - frequency) < 0.01)
        print_row([name, len(found), float(np.mean(found))])


def errors(_: argparse.Namespace) -> None:
    """How often the 95% intervals cover the truth, in 300 draws of a series with a trend."""
    import jaxgp
    from jaxgp import kernels, means

    truth = {
        "kernel.lengthscale": 1.5,
        "kernel.variance": 4,
        "noise_variance": 0.25,
        "mean.slope": 0.1,
        "mean.intercept": 10,
    }
    gp, values = jaxgp.GP(kernels.Matern32(), mean=means.Linear(center=0.0)), list(truth.values())
    print_row(["rows", "lengthscales spanned", "objective", *truth], header=True)
    for n, span, objective in (
        (256, 60, jaxgp.log_marginal_likelihood),
        (256, 60, jaxgp.restricted_log_likelihood),
        (512, 300, jaxgp.log_marginal_likelihood),
    ):
        rng, t, covered = np.random.default_rng(0), np.linspace(0, span, n), []
        root = np.linalg.cholesky(kernels.Matern32(1.5, 4.0).gram(t) + 0.25 * np.eye(n))
        for _ in range(300):
            y = 10 + 0.1 * t + root @ rng.normal(size=n)
            fit = jaxgp.optimize_hyperparams(gp, t, y, objective=objective)
            table = fit.to_frame().set_index("key").loc[list(truth)]
            covered.append((table.lower < values) & (table.upper > values))
        print_row([n, round(span / 1.5), objective.__name__, *np.mean(covered, axis=0).tolist()])


if __name__ == "__main__":
    serve(worker)
    jobs = {job.__name__: job for job in (few_rows, periods, errors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has BoTorch")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
