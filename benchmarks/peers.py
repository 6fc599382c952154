"""The likelihood with its gradient, in jaxgp and its peers, checking that the answers agree.

Each library runs in a process of its own, on the same data, with a Matérn 5/2 kernel that has a
lengthscale for each column. Install the `peers` extra. `--also PYTHON` adds jaxgp under another
interpreter, which is how a newer JAX than GPJax allows is compared in the same run.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from common import in_process, measure, peak_megabytes, preparing, print_row, serve, synthetic

VARIANCE, NOISE = 1.3, 0.1
# Each library's function returns a call that gives the value and its gradient by the lengthscales.
Call = Callable[[], tuple[Any, Any]]


def compiled(function: Callable, parameters: Any, X: Any, y: Any, pick: Callable) -> Call:
    import jax

    jax.config.update("jax_enable_x64", True)
    args = jax.device_put((parameters(), X, y))
    both = jax.jit(jax.value_and_grad(function)).lower(*args).compile()

    def call() -> tuple[Any, Any]:
        value, gradient = jax.block_until_ready(both(*args))
        return value, pick(gradient)

    return call


def jaxgp(X: Any, y: Any, lengthscale: Any) -> Call:
    import jaxgp

    def model() -> jaxgp.GP:
        return jaxgp.GP(jaxgp.kernels.Matern52(lengthscale, VARIANCE), NOISE, dtype=X.dtype)

    return compiled(jaxgp.log_marginal_likelihood, model, X, y, lambda g: g.kernel.lengthscale)


def _plain(X: Any, lengthscale: Any) -> Callable:
    return lambda: (lengthscale, X.dtype.type(VARIANCE), X.dtype.type(NOISE))


def tinygp(X: Any, y: Any, lengthscale: Any) -> Call:
    from tinygp import GaussianProcess, kernels

    def evidence(p: Any, X: Any, y: Any) -> Any:
        kernel = p[1] * kernels.Matern52(distance=kernels.distance.L2Distance())
        return GaussianProcess(kernel, X / p[0], diag=p[2]).log_probability(y)

    return compiled(evidence, _plain(X, lengthscale), X, y, lambda g: g[0])


def gpjax(X: Any, y: Any, lengthscale: Any) -> Call:
    import gpjax as gpx

    def evidence(p: Any, X: Any, y: Any) -> Any:
        kernel = gpx.kernels.Matern52(lengthscale=p[0], variance=p[1], n_dims=X.shape[1])
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=0.0)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=p[2] ** 0.5)
        return gpx.objectives.conjugate_mll(model, gpx.Dataset(X, y[:, None]))

    return compiled(evidence, _plain(X, lengthscale), X, y, lambda g: g[0])


def gpytorch(X: Any, y: Any, lengthscale: Any) -> Call:
    import gpytorch as gpt
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y, lengthscale = (torch.as_tensor(a, device=device) for a in (X, y, lengthscale))
    matern = gpt.kernels.MaternKernel(2.5, ard_num_dims=X.shape[1])
    kernel = gpt.kernels.ScaleKernel(matern).to(X)
    likelihood = gpt.likelihoods.GaussianLikelihood().to(X)
    matern.lengthscale = lengthscale
    kernel.outputscale, likelihood.noise = X.new_tensor(VARIANCE), X.new_tensor(NOISE)

    def call() -> tuple[Any, Any]:
        kernel.zero_grad()
        with gpt.settings.max_cholesky_size(10**9):
            value = likelihood(gpt.distributions.MultivariateNormal(0 * y, kernel(X))).log_prob(y)
            value.backward()
        raw = matern.raw_lengthscale
        return value.item(), (raw.grad / raw.sigmoid()).detach().cpu().numpy()

    return call


def sklearn(X: Any, y: Any, lengthscale: Any) -> Call:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = VARIANCE * kernels.Matern(lengthscale, nu=2.5) + kernels.WhiteKernel(NOISE)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, y)

    def call() -> tuple[Any, Any]:
        value, gradient = model.log_marginal_likelihood(kernel.theta, True, clone_kernel=False)
        return value, gradient[1:-1] / lengthscale

    return call


def gpflash(X: Any, y: Any, lengthscale: Any) -> Call:
    import gpflash

    options = gpflash.OptzOptions()
    options.model_options.cond_max = gpflash.COND_MAX_LIMIT  # its smallest jitter
    values, model = gpflash.HpVal(), gpflash.GaussianProcess(options)
    values.hp_gamma_vec, values.hp_sig2_k, values.hp_sig2_f_val = 1 / lengthscale, VARIANCE, NOISE

    def call() -> tuple[Any, Any]:
        result = model.eval_mll(X, y, values, return_mll_gradient=True, sig2_f_val=-1.0)
        return result.mll, -result.mll_hp_grad_struct.d_mll_d_hp_gamma_vec / lengthscale**2

    return call


LIBRARIES = {f.__name__: f for f in (jaxgp, tinygp, gpjax, gpytorch, sklearn, gpflash)}


def worker(library: str, n: int, d: int, dtype: str) -> dict:
    # gpflash always fits a constant mean. Data that is odd about the origin makes that mean 0.
    X, y, lengthscale = synthetic(n // 2, d, dtype)
    middle = np.zeros((n % 2, d), dtype)
    X, y = np.vstack([X, -X, middle]), np.hstack([y, -y, middle[:, 0]])
    with preparing():
        began = time.perf_counter()
        call = LIBRARIES[library](X, y, lengthscale)
        set_up = time.perf_counter() - began
    first, warm, (value, gradient) = measure(call)
    answer = [float(value), *np.ravel(gradient).tolist()]
    return {"first": set_up + first, "warm": warm, "peak": peak_megabytes(), "answer": answer}


def compare(options: argparse.Namespace, n: int, d: int) -> bool:
    """Prints the row of one size, and says whether every answer agreed with ours."""
    entrants = [("jaxgp", python) for python in (sys.executable, *options.also)]
    entrants += [(library, sys.executable) for library in options.peers]
    request = {"n": n, "d": d, "dtype": options.dtype}

    def run(entrant: tuple[str, str]) -> dict:
        return in_process(__file__, {"library": entrant[0], **request}, entrant[1])

    with ThreadPoolExecutor(len(entrants) if "BENCHMARK_LOCK" in os.environ else 1) as pool:
        rounds = [list(pool.map(run, entrants)) for _ in range(options.rounds)]
    results = [min(runs, key=lambda r: r.get("warm", np.inf)) for runs in zip(*rounds, strict=True)]
    ours, errors, times = np.array(results[0]["answer"]), [], {}
    for (library, _), result in zip(entrants, results, strict=True):
        if "failed" in result:
            print(f"{library} failed at n = {n}: {result['failed']}", file=sys.stderr)
            continue
        gap = np.abs(result["answer"] - ours)
        errors.append(max(gap[0] / abs(ours[0]), gap[1:].max() / np.abs(ours[1:]).max()))
        times.setdefault(library, result["warm"])
    rivals = [warm for library, warm in times.items() if library not in ("jaxgp", "gpflash")]
    print_row(
        [n, d, *(1e3 * r["warm"] if "warm" in r else None for r in results)]
        + [min(rivals) / times["jaxgp"] if rivals else None]
        + [times["jaxgp"] / times["gpflash"] if "gpflash" in times else None]
        + [results[0]["first"], results[0]["peak"], f"{max(errors):.0e}"]
    )
    return max(errors) < (1e-6 if options.dtype == "float64" else 1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 250, 1000, 2000, 4000])
    parser.add_argument("--columns", type=int, nargs="+", default=[8])
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=list(LIBRARIES)[1:])
    parser.add_argument("--also", nargs="+", default=[], metavar="PYTHON")
    parser.add_argument(
        "--rounds", type=int, default=1, help="keep each library's best of this many"
    )
    options = parser.parse_args()
    names = ["jaxgp", *["jaxgp, also"] * len(options.also), *options.peers]
    summary = ["speed-up", "over gpflash", "first call (s)", "peak (MB)", "worst disagreement"]
    print_row(["n", "d", *(f"{name} (ms)" for name in names), *summary], header=True)
    agreed = [compare(options, n, d) for d in options.columns for n in options.sizes]
    sys.exit(0 if all(agreed) else "The answers disagree.")


if __name__ == "__main__":
    serve(worker)
    main()
