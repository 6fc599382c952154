"""Jobs for an accelerator: a large exact fit, a large posterior, many fits, the other solvers."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import measure, print_row, rmse, synthetic, uci, with_solver

import jaxgp
from jaxgp import kernels
from jaxgp.linalg import platforms


def large_fit(options: argparse.Namespace) -> None:
    """An exact fit of kin40k's 36,000 training rows, from a cold start."""
    X, y, X_test, y_test = uci(options.data, "kin40k", rows=36_000 // options.shrink)
    began = time.perf_counter()
    fit = jaxgp.optimize_hyperparams(jaxgp.GP(kernels.Matern52()), X, y)
    seconds = time.perf_counter() - began
    error = rmse(fit.posterior.mean(X_test), y_test) / y.std()
    print(f"kin40k: {seconds:.1f} s, {fit.status} in {fit.steps} steps, RMSE {error:.4f}")


def large_posterior(options: argparse.Namespace) -> None:
    """Conditioning past 2³¹ matrix entries. The residual uses the kernel and not the factor."""
    X, y, lengthscale = synthetic(60_000 // options.shrink, 8)
    gp = jaxgp.GP(kernels.Matern52(lengthscale, 1.0), noise_variance=0.1)
    began = time.perf_counter()
    posterior = jaxgp.posterior(gp, X, y)
    seconds = time.perf_counter() - began
    residual = posterior.mean(X) + 0.1 * posterior.solution.state.weights[:, 0] - y
    variance = posterior.predict(X[-100:]).variance
    print(
        f"n = {len(X):,}: conditioned in {seconds:.1f} s, relative residual "
        f"{np.linalg.norm(residual) / np.linalg.norm(y):.1e}, "
        f"variances {variance.min():.4f} to {variance.max():.4f}"
    )


def many_fits(options: argparse.Namespace) -> None:
    """1,000 fits of 100 rows, in one `vmap` and in a loop over the first 50."""
    problems = [synthetic(100, 2, seed=seed)[:2] for seed in range(max(1000 // options.shrink, 2))]
    X, y = map(jnp.asarray, map(np.stack, zip(*problems, strict=True)))

    def fit(X: jax.Array, y: jax.Array) -> jax.Array:
        return jaxgp.optimize_hyperparams(
            jaxgp.GP(kernels.Matern52()), X, y
        ).log_marginal_likelihood

    batched, single = jax.jit(jax.vmap(fit)), jax.jit(fit)
    first, together, values = measure(lambda: np.asarray(batched(X, y)), 0.1)
    _, apart, some = measure(lambda: np.array([single(*p) for p in problems[:50]]), 0.1)
    apart *= len(X) / len(some)
    print(
        f"{len(X):,} fits: vmap {together:.2f} s ({first:.1f} s with compilation), "
        f"loop {apart:.1f} s, {apart / together:.0f}x; "
        f"largest difference {np.abs(values[:50] - some).max():.1e}"
    )


def other_solvers(options: argparse.Namespace) -> None:
    """The likelihood with its gradient at ten times a CPU's largest size, and its profile."""
    sizes = {"StateSpace": 10**8, "WeightSpace": 10**7, "Inducing": 2 * 10**7, "Iterative": 256_000}
    both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood))
    print_row(["solver", "n", "first call (s)", "warm (s)", "evidence"], header=True)
    for name, n in sizes.items():
        args = jax.device_put(with_solver(name, n // options.shrink))
        first, warm, (value, _) = measure(lambda args=args: jax.block_until_ready(both(*args)), 0.1)
        print_row([name, len(args[1]), first, warm, float(value)])
        with jax.profiler.trace(options.out / name):
            jax.block_until_ready(both(*args))


def batching(options: argparse.Namespace) -> None:
    """Where `lax.map` overtakes `vmap`, for 16 likelihoods with gradients."""
    print_row(["n", "vmap (ms)", "lax.map (ms)", "vmap, all routines batched (ms)"], header=True)
    plan = platforms.PLANS["default"]
    for n in (128, 512, 1024, 2048, 4096):
        X, y, lengthscale = synthetic(16 * n, 8)
        data = jax.device_put((X.reshape(16, n, 8), y.reshape(16, n)))
        gp = jaxgp.GP(kernels.Matern52(lengthscale, 1.0), noise_variance=0.1)

        def one(data: tuple, gp: jaxgp.GP = gp) -> tuple:
            return jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, *data)

        times = []
        for batch, run in ((plan.batch, jax.vmap(one)), (plan.batch, None), (n, jax.vmap(one))):
            platforms.PLANS["default"] = plan._replace(batch=batch)
            jax.clear_caches()
            run = jax.jit(run or (lambda data: jax.lax.map(one, data)))
            times.append(measure(lambda r=run, d=data: jax.block_until_ready(r(d)), 0.1)[1] * 1e3)
        print_row([n, *times])
    platforms.PLANS["default"] = plan


JOBS = {
    job.__name__: job for job in (large_fit, large_posterior, many_fits, other_solvers, batching)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds uci_kin40k.csv.gz")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for profiles")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    JOBS[arguments.job](arguments)
