"""The first answer: whole processes, from `python` to error bars, with a default fit.

python benchmarks/first.py scripts    beside scikit-learn, and with JAX's disk cache warm
python benchmarks/first.py models     the first and second fit of each solver and likelihood
"""

import argparse
import subprocess
import sys
import tempfile
import time

from common import in_process, print_row, serve, synthetic

DATA = """
import numpy as np
rng = np.random.default_rng(1)
X = rng.normal(size=({n} + 100, 6))
y = np.sin(X.sum(axis=1) / 2.4) + 0.2 * rng.normal(size=len(X))
(X, X_new), y = np.split(X, [{n}]), y[:{n}]
"""
OURS = """
import jaxgp
{cache}
fit = jaxgp.optimize_hyperparams(jaxgp.GP(jaxgp.kernels.Matern52()), X, y)
print(fit.posterior.predict(X_new, include_noise=True).variance.mean())
"""
THEIRS = """
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
kernel = 1.0 * kernels.Matern(np.ones(6), nu=2.5) + kernels.WhiteKernel()
model = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)
print(np.mean(model.predict(X_new, return_std=True)[1] ** 2))
"""
# The rows and columns of each.
MODELS = {
    "Dense": (300, 6),
    "StateSpace": (3000, 1),
    "WeightSpace": (3000, 4),
    "Inducing": (3000, 4),
    "Vecchia": (3000, 2),
    "Iterative": (1000, 4),
    "Bernoulli": (200, 4),
    "Poisson": (200, 4),
    "StudentT": (200, 4),
}


def timed(python: str, script: str) -> tuple[float, float]:
    """The better of two runs' seconds, and what the script printed."""
    runs = []
    for _ in range(2):
        began = time.perf_counter()
        printed = subprocess.check_output([python, "-c", script])
        runs.append((time.perf_counter() - began, float(printed)))
    return min(runs)


def scripts(options: argparse.Namespace) -> None:
    names = ["jaxgp", *["jaxgp, also"] * len(options.also)]
    columns = [f"{name}{how} (s)" for name in names for how in ("", ", cached")]
    print_row(["n", "scikit-learn (s)", *columns], header=True)
    for n in options.sizes:
        results = [timed(sys.executable, DATA.format(n=n) + THEIRS)]
        for python in (sys.executable, *options.also):
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("", f"jaxgp.use_disk_cache({folder!r})"):
                    results.append(timed(python, DATA.format(n=n) + OURS.format(cache=cache)))
        print_row([n, *(seconds for seconds, _ in results)])
        if any(abs(variance / results[0][1] - 1) > 0.05 for _, variance in results):
            sys.exit("The error bars disagree.")


def worker(name: str) -> dict:
    import jaxgp
    from jaxgp import kernels, likelihoods, solvers

    X, y, _ = synthetic(*MODELS[name])
    kernel = kernels.Matern52()
    kernel = kernels.RandomFeatures(kernel, 128) if name == "WeightSpace" else kernel
    if hasattr(solvers, name):
        gp = jaxgp.GP(kernel, solver=getattr(solvers, name)(*[128] * (name == "Inducing")))
    else:
        gp = jaxgp.GP(kernel, likelihood=getattr(likelihoods, name)())
        y = {"Bernoulli": y > 0, "Poisson": (3 * abs(y)).round()}.get(name, y)
    times = []
    for _ in range(2):
        began = time.perf_counter()
        jaxgp.optimize_hyperparams(gp, X, y)
        times.append(time.perf_counter() - began)
    return {"compiling": times[0] - times[1], "warm": times[1]}


def models(options: argparse.Namespace) -> None:
    columns = ["tracing and compiling (s)", "warm (s)"] * (1 + len(options.also))
    print_row(["model", "n x d", *columns], header=True)
    for name in options.models:
        found = [in_process(__file__, {"name": name}, p) for p in (sys.executable, *options.also)]
        times = [
            each.get(key, each.get("failed")) for each in found for key in ("compiling", "warm")
        ]
        print_row([name, "{} x {}".format(*MODELS[name]), *times])


if __name__ == "__main__":
    serve(worker)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["scripts", "models"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 1000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--also", nargs="+", default=[], metavar="PYTHON")
    arguments = parser.parse_args()
    {"scripts": scripts, "models": models}[arguments.job](arguments)
