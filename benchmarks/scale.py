"""Jobs for an accelerator: a large exact fit, a large posterior, many fits, the other solvers."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from common import measure, preparing, print_profile, print_row, rmse, synthetic, uci, with_solver

import jaxgp
from jaxgp import kernels
from jaxgp.linalg import platforms

SIZES = {"StateSpace": 10**8, "WeightSpace": 10**7, "Inducing": 2 * 10**7, "Iterative": 256_000}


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

    with preparing():
        began = time.perf_counter()
        batched = jax.jit(jax.vmap(fit)).lower(X, y).compile()
        compiling, single = time.perf_counter() - began, jax.jit(fit).lower(X[0], y[0]).compile()
    _, together, values = measure(lambda: np.asarray(batched(X, y)), 0.3)
    _, apart, some = measure(lambda: np.array([single(*p) for p in problems[:50]]), 0.1)
    apart *= len(X) / len(some)
    print(
        f"{len(X):,} fits: vmap {together:.3f} s after {compiling:.1f} s of compilation, "
        f"loop {apart:.1f} s, {apart / together:.0f}x; "
        f"largest difference {np.abs(values[:50] - some).max():.1e}"
    )
    if options.profile:
        print_profile(lambda: np.asarray(batched(X, y)), 16)


def other_solver(options: argparse.Namespace) -> None:
    """The likelihood with its gradient at ten times a CPU's largest size, and its profile."""
    with preparing():
        args = jax.device_put(with_solver(options.solver, SIZES[options.solver] // options.shrink))
        both = jax.jit(jax.value_and_grad(jaxgp.log_marginal_likelihood)).lower(*args).compile()
    _, warm, (value, _) = measure(lambda: jax.block_until_ready(both(*args)), 0.1, first=False)
    print(f"{options.solver}, n = {len(args[1]):,}: {warm:.3g} s, evidence {value:,.3f}")
    if options.profile:
        print_profile(lambda: jax.block_until_ready(both(*args)))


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
    job.__name__: job for job in (large_fit, large_posterior, many_fits, other_solver, batching)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds uci_kin40k.csv.gz")
    parser.add_argument("--solver", choices=SIZES, default="Iterative", help="for other_solver")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    JOBS[arguments.job](arguments)
