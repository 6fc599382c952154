"""Each newer kernel, likelihood and solver through each interface, beside a plain model.

The job is to condition and then predict 200 observations, at a usual size and at ten times it. A
`vmap` is over four sets of outputs and test points, and its time is for one of them.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from common import measure, print_row

import jaxgp
from jaxgp import kernels as k
from jaxgp import likelihoods, solvers
from jaxgp.sklearn import GPClassifier, GPRegressor

BATCH = 4
# For each: what it changes in the plain model, and its usual number of rows.
FEATURES: dict[str, tuple[dict[str, Any], int]] = {
    "plain": ({}, 170),
    "Matern": ({"kernel": k.Matern(smoothness=1.2)}, 170),
    "Anisotropic": ({"kernel": k.Anisotropic(k.Matern52([1.0, 2.0]), 30.0)}, 170),
    "Sphere": ({"kernel": k.Sphere(k.Matern52(100.0))}, 170),
    "ChangePoint": ({"kernel": k.ChangePoint(k.Matern52(), k.RBF(), 5.0, 0.5)}, 170),
    "Categorical": ({"kernel": k.Matern52().on(0) * k.Categorical(10).on(1)}, 170),
    "Tanimoto": ({"kernel": k.Tanimoto()}, 170),
    "Bernoulli": ({"likelihood": likelihoods.Bernoulli()}, 170),
    "three classes": ({"likelihood": likelihoods.Categorical(3)}, 170),
    "Binomial": ({"likelihood": likelihoods.Binomial(5)}, 170),
    "NegativeBinomial": ({"likelihood": likelihoods.NegativeBinomial(dispersion=0.3)}, 170),
    "Gamma": ({"likelihood": likelihoods.Gamma(4.0)}, 170),
    "Censored": ({"likelihood": likelihoods.Censored(upper=0.5)}, 170),
    "Vecchia": ({"solver": solvers.Vecchia()}, 3700),
    "Grid": ({"solver": solvers.Grid()}, 3700),
}


def data(name: str, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, y and the test points."""
    rng, side = np.random.default_rng(3), int(np.sqrt(1.3 * (n + 200)))
    X = rng.uniform(0, 10, (n + 200, 2))
    if name == "Grid":
        X = rng.permutation(np.argwhere(np.ones((side, side))))[: n + 200] * 10 / side
    f = np.sin(X[:, 0]) * np.cos(X[:, 1])
    X[:, 1] = X[:, 1] // 1 if name == "Categorical" else X[:, 1]
    X = 1.0 * (rng.random((n + 200, 512)) < 0.1) if name == "Tanimoto" else X
    noisy = f + 0.3 * rng.normal(size=len(f))
    y = {
        "Bernoulli": noisy > 0,
        "three classes": np.digitize(noisy, [-0.3, 0.3]),
        "Binomial": rng.binomial(5, 1 / (1 + np.exp(-f))),
        "NegativeBinomial": rng.poisson(np.exp(noisy)),
        "Gamma": np.exp(noisy),
    }.get(name, noisy)
    return X[:n], 1.0 * y[:n], X[n:]


def calls(name: str, n: int) -> dict[str, Callable | None]:
    parts = {"kernel": k.Matern52()} | FEATURES[name][0]
    likelihood = parts.get("likelihood", likelihoods.Gaussian())
    noise = {"noise_variance": 0.1} if likelihood.has_noise else {}
    gp, (X, y, Z) = jaxgp.GP(**parts, **noise), data(name, n)
    gp = jaxgp.initialize(gp, X, y) if "solver" in parts else gp

    def job(y: Any, Z: Any) -> Any:
        return jaxgp.posterior(gp, X, y).predict_observation(Z)

    def estimator() -> Any:
        if "likelihood" not in parts:
            return GPRegressor(**parts, **noise, optimize=False).fit(X, y).predict(Z, True)
        return GPClassifier(k.Matern52(), optimize=False).fit(X, y).predict_proba(Z)

    compiled, mapped = jax.jit(job), jax.jit(jax.vmap(job))
    batch = [np.stack([array] * BATCH) for array in (y, Z)]
    has_estimator = "likelihood" not in parts or name in ("Bernoulli", "three classes")
    return {
        "bare": lambda: job(y, Z),
        "jit": lambda: compiled(y, Z),
        "vmap": lambda: mapped(*batch),
        "estimator": estimator if has_estimator else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", default=list(FEATURES))
    jax.config.update("jax_enable_x64", True)
    names, interfaces = parser.parse_args().features, ["bare", "jit", "vmap", "estimator"]
    print_row(["feature", "n", "first bare call (s)", *(f"{i} (ms)" for i in interfaces)], True)
    for name in names:
        for n in (FEATURES[name][1], 10 * FEATURES[name][1]):
            times = [
                call and measure(lambda call=call: jax.block_until_ready(call()), 0.1)
                for call in calls(name, n).values()
            ]
            warm = (
                t and 1e3 * t[1] / share for t, share in zip(times, (1, 1, BATCH, 1), strict=True)
            )
            print_row([name, n, times[0][0], *warm])
        jax.clear_caches()


if __name__ == "__main__":
    main()
