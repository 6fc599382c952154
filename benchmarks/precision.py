"""What the choice of precision costs: float32's error, and the time of float64 with x64 off."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from common import Worker, print_row, serve, synthetic
from jax.flatten_util import ravel_pytree

import jaxgp


def answers(noise: float, dtype: Any, X: np.ndarray, y: np.ndarray, X_new: np.ndarray) -> tuple:
    gp = jaxgp.GP(jaxgp.kernels.Matern52([2.0, 3.0], 1.0), noise, dtype=dtype)
    posterior = jaxgp.posterior(gp, X, y)
    value, gradient = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, X, y)
    return value, ravel_pytree(gradient)[0] * ravel_pytree(gp)[0], *posterior.predict(X_new)


def errors(options: argparse.Namespace) -> None:
    """float32 against float64, on the same rounded data."""
    jax.config.update("jax_enable_x64", True)
    names = "evidence (nats)", "gradient (nats)", "mean (posterior sd)", "variance (relative)"
    print_row(["n", "noise", "n / noise", *names], header=True)
    for n in options.sizes or (250, 1000, 4000):
        X, X_new = (synthetic(size, 2, np.float32, seed)[0] for seed, size in enumerate((n, 200)))
        f = jaxgp.GP(jaxgp.kernels.Matern52([2.0, 3.0], 1.0)).sample(jax.random.key(0), X)[0]
        for noise in (1e-1, 1e-2, 1e-3, 1e-4):
            y = np.float32(f + noise**0.5 * np.random.default_rng(0).normal(size=n))
            try:
                narrow, wide = (answers(noise, dtype, X, y, X_new) for dtype in (np.float32, None))
            except ValueError:
                print_row([n, f"{noise:.0e}", f"{n / noise:.0e}", *["refused"] * 4])
                continue
            gaps = [np.abs(a - b) for a, b in zip(narrow, wide, strict=True)]
            gaps[2:4] = gaps[2] / np.sqrt(wide[3]), gaps[3] / wide[3]
            print_row([n, *(f"{np.max(value):.0e}" for value in (noise, n / noise, *gaps))])


_CALLS: dict[int, dict[str, Callable]] = {}


def calls(n: int) -> dict[str, Callable]:
    X, y, lengthscale = synthetic(n, 8)
    gp, X_new = jaxgp.GP(jaxgp.kernels.Matern52(lengthscale, 1.0), 0.1), X[:50] + 0.1
    both = jax.value_and_grad(jaxgp.log_marginal_likelihood)
    posterior, compiled, placed = (
        jaxgp.posterior(gp, X, y),
        jax.jit(both),
        jax.device_put((gp, X, y)),
    )
    return {
        "evidence": lambda: jaxgp.log_marginal_likelihood(gp, X, y),
        "condition": lambda: jaxgp.posterior(gp, X, y),
        "predict": lambda: posterior.predict(X_new),
        "gradient in jit": lambda: compiled(*placed),
        "gradient outside jit": lambda: both(gp, X, y),
    }


def worker(n: int, name: str, x64: bool) -> dict:
    """The median microseconds of one call, over a twentieth of a second."""
    jax.config.update("jax_enable_x64", x64)
    call, times = _CALLS.setdefault(n, _CALLS.get(n) or calls(n))[name], []
    while len(times) < 4 or sum(times[1:]) < 0.05:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return {"time": 1e6 * np.median(times[1:])}


def overhead(options: argparse.Namespace) -> None:
    """The same calls with x64 on and off, each in a process of its own, in turns."""
    sides = {True: Worker(__file__, options.python), False: Worker(__file__)}
    print_row(["n", "call", "x64 on (µs)", "x64 off (µs)", "difference (µs)", "ratio"], header=True)
    for n in options.sizes or (50, 1000):
        for name in calls(4):
            rounds = [
                [side(n=n, name=name, x64=x64)["time"] for x64, side in sides.items()]
                for _ in range(40)
            ]
            on, off = np.median(rounds, axis=0).tolist()
            print_row([n, name, on, off, off - on, off / on])


if __name__ == "__main__":
    serve(worker)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["errors", "overhead"], nargs="?", default="errors")
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--python", default=sys.executable, help="for the side with x64 on")
    options = parser.parse_args()
    globals()[options.job](options)
