"""Variational inference as its users meet it: default fits on raw data, judged on held-out rows."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import in_process, peak_megabytes, print_row, rmse, serve, standardised, uci

POINTS, BATCH = 512, 1024


def _classified(X: Any, y: Any, X_test: Any, y_test: Any, solver: Any = None, **fit: Any) -> list:
    """The seconds, status, steps, accuracy and log loss of a default classifier."""
    import jaxgp
    from jaxgp import likelihoods

    classes = int(y.max()) + 1
    likelihood = likelihoods.Categorical(classes) if classes > 2 else likelihoods.Bernoulli()
    solver = solver or jaxgp.solvers.Dense()
    gp = jaxgp.GP(jaxgp.kernels.Matern52(), likelihood=likelihood, solver=solver)
    began = time.perf_counter()
    found = jaxgp.optimize_hyperparams(gp, X, y, **fit)
    seconds, shares = time.perf_counter() - began, found.posterior.predict_observation(X_test).mean
    guesses = shares.argmax(axis=1) if classes > 2 else shares > 0.5
    loss = -found.posterior.log_predictive_density(X_test, y_test).mean()
    return [seconds, found.status, int(found.steps), float(np.mean(guesses == y_test)), float(loss)]


def tables(options: argparse.Namespace) -> None:
    """Three-fold scores on scikit-learn's small tables, for three shuffles."""
    from sklearn import datasets, model_selection

    print_row(["set", "default priors", "accuracy", "log loss of each shuffle"], header=True)
    for name in ("iris", "wine", "breast_cancer"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for priors in (True, False)[: 1 + options.both]:
            splits = (
                model_selection.StratifiedKFold(3, shuffle=True, random_state=s) for s in range(3)
            )
            scores = np.array(
                [
                    [
                        _classified(X[a], y[a], X[b], y[b], default_priors=priors)[3:]
                        for a, b in split.split(X, y)
                    ]
                    for split in splits
                ]
            ).mean(axis=1)
            print_row(
                [name, priors, scores[:, 0].mean(), ", ".join(f"{s:.3f}" for s in scores[:, 1])]
            )


def sampling(options: argparse.Namespace) -> None:
    """Default fits beside NUTS on the same hyperparameters: probabilities, and then rates."""
    import blackjax
    import jax

    import jaxgp
    from jaxgp import likelihoods

    jax.config.update("jax_enable_x64", True)
    print_row(["set", "rows", "largest gap", "mean gap"], header=True)
    for name, likelihood, link in (
        ("banana", likelihoods.Bernoulli(), jax.nn.sigmoid),
        ("coal_yearly", likelihoods.Poisson(), jax.numpy.exp),
    ):
        table = np.loadtxt(options.data / f"{name}.csv", delimiter=",", skiprows=1)
        X, y = table[:, :-1], table[:, -1]
        fit = jaxgp.optimize_hyperparams(
            jaxgp.GP(jaxgp.kernels.Matern52(), likelihood=likelihood), X, y
        )
        density, key = jaxgp.log_joint_density(fit.gp, X, y), jax.random.key(0)
        (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, density).run(key, 0 * y, 400)
        sampler = blackjax.nuts(density, **tuned)

        def step(state: Any, key: Any, sampler: Any = sampler, density: Any = density) -> tuple:
            state, _ = sampler.step(key, state)
            return state, density.latent(state.position)

        exact = link(jax.lax.scan(step, state, jax.random.split(key, 3000))[1]).mean(axis=0)
        gaps = np.abs(fit.posterior.predict_observation(X).mean - exact)
        gaps = gaps if name == "banana" else gaps / exact
        print_row([name, len(y), float(gaps.max()), float(gaps.mean())])


_COLUMNS = ["seconds", "status", "steps", "accuracy", "log loss"]


def digits(_: argparse.Namespace) -> None:
    """An exact fit to all 1,797 digits, scored on those same rows."""
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    print_row(_COLUMNS, header=True)
    print_row(_classified(X, y, X, y))


def letter(options: argparse.Namespace) -> None:
    """26 classes by minibatches, on the set's own split."""
    from jaxgp.solvers import Inducing

    table = np.loadtxt(options.data / "letter.csv.gz", delimiter=",", skiprows=1)
    train, test = (table[table[:, -2] == side] for side in (0, 1))
    data = train[:, :-2], train[:, -1], test[:, :-2], test[:, -1]
    fit = {"batch_size": options.batch, "max_steps": options.steps}
    print_row(_COLUMNS, header=True)
    print_row(_classified(*data, Inducing(options.points), **fit))


def stream(_: argparse.Namespace) -> None:
    """Ten million labels on eight columns, and the memory that they take besides their own."""
    from jaxgp.solvers import Inducing

    rng = np.random.default_rng(0)
    X = rng.normal(size=(10**7, 8))
    chances = 1 / (1 + np.exp(-3 * np.sin(2 * X[:, 0]) * X[:, 1]))
    y, tested = rng.random(len(X)) < chances, slice(20_000)
    best = -np.log(np.where(y[tested], chances[tested], 1 - chances[tested])).mean()
    del chances
    rows = X[tested.stop :], y[tested.stop :], X[tested], y[tested]
    print_row([*_COLUMNS, "of the true chances", "MB besides the data"], header=True)
    found = _classified(*rows, Inducing(128), batch_size=BATCH)
    print_row([*found, best, peak_megabytes() - (X.nbytes + y.nbytes) / 1e6])


def _ours(X: Any, y: Any, X_test: Any, y_test: Any, steps: int | None) -> dict:
    import jaxgp

    gp = jaxgp.GP(jaxgp.kernels.Matern52(), solver=jaxgp.solvers.Inducing(POINTS))

    def fitted() -> tuple:
        began = time.perf_counter()
        fit = jaxgp.optimize_hyperparams(gp, X, y, batch_size=BATCH, max_steps=steps)
        return fit, time.perf_counter() - began

    fit, seconds = fitted()
    error, score = (
        rmse(fit.posterior.mean(X_test), y_test),
        fit.posterior.log_predictive_density(X_test, y_test),
    )
    # A second, compiled fit still chooses its points and makes its last passes.
    step = fitted()[1] / int(fit.steps) if steps else None
    return {
        "steps": int(fit.steps),
        "seconds": seconds,
        "step": step,
        "rmse": error,
        "score": -score.mean(),
    }


def _gpytorch(X: Any, y: Any, X_test: Any, y_test: Any, steps: int) -> dict:
    """Natural gradients and Adam, at the rates of GPyTorch's own tutorial."""
    import gpytorch as gpt
    import torch

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    X, y, X_test, y_test = map(torch.as_tensor, (X, y, X_test, y_test))

    class Model(gpt.models.ApproximateGP):
        def __init__(self) -> None:
            values = gpt.variational.NaturalVariationalDistribution(POINTS)
            super().__init__(gpt.variational.VariationalStrategy(self, X[:POINTS].clone(), values))
            self.mean = gpt.means.ConstantMean()
            self.kernel = gpt.kernels.ScaleKernel(gpt.kernels.MaternKernel(2.5, ard_num_dims=8))

        def forward(self, X: Any) -> Any:
            return gpt.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    began, model, noise = time.perf_counter(), Model(), gpt.likelihoods.GaussianLikelihood()
    natural = gpt.optim.NGD(model.variational_parameters(), num_data=len(y), lr=0.1)
    adam = torch.optim.Adam([*model.hyperparameters(), *noise.parameters()], lr=0.01)
    elbo = gpt.mlls.VariationalELBO(noise, model, num_data=len(y))
    for _ in range(steps):
        rows = torch.randint(len(y), (BATCH,))
        natural.zero_grad(), adam.zero_grad()
        (-elbo(model(X[rows]), y[rows])).backward()
        natural.step(), adam.step()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        found = model.eval()(X_test)
        error, score = rmse(found.mean, y_test), -noise.log_marginal(y_test, found).mean().item()
    return {
        "steps": steps,
        "seconds": seconds,
        "step": seconds / steps,
        "rmse": error,
        "score": score,
    }


def worker(library: str, folder: str, steps: int | None) -> dict:
    parts = uci(Path(folder), "kin40k")
    X, y = standardised(np.vstack(parts[::2]), np.hstack(parts[1::2]))
    n = len(parts[0])
    return (_ours if library == "jaxgp" else _gpytorch)(X[:n], y[:n], X[n:], y[n:], steps)


def svgp(options: argparse.Namespace) -> None:
    """kin40k by minibatches, beside GPyTorch's 700 steps. Each run is a fresh process."""
    print_row(
        ["library", "steps", "seconds", "seconds a step", "RMSE", "negative log density"],
        header=True,
    )
    runs = [("GPyTorch", 700, options.peer), ("jaxgp", options.steps or 150, sys.executable)]
    for library, steps, python in [*runs, ("jaxgp", None, sys.executable)]:
        request = {"library": library, "folder": str(options.data), "steps": steps}
        print_row([library, *in_process(__file__, request, python).values()])


if __name__ == "__main__":
    serve(worker)
    jobs = {job.__name__: job for job in (tables, sampling, digits, letter, stream, svgp)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--both", action="store_true", help="also without default priors")
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has GPyTorch")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
