"""The error of float32 against float64, as n and the condition number grow."""

import argparse

import jax
import numpy as np
from common import print_row, synthetic
from jax.flatten_util import ravel_pytree

import jaxgp


@jax.jit
def answers(gp: jaxgp.GP, X: jax.Array, y: jax.Array, X_new: jax.Array) -> tuple:
    value, gradient = jax.value_and_grad(jaxgp.log_marginal_likelihood)(gp, X, y)
    posterior = jaxgp.posterior(gp, X, y)
    by_logs = ravel_pytree(gradient)[0] * ravel_pytree(gp)[0]
    return value, by_logs, *posterior.predict(X_new), posterior.jitter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[250, 1000, 4000])
    sizes = parser.parse_args().sizes
    jax.config.update("jax_enable_x64", True)
    errors = [
        "evidence (nats)",
        "gradient (nats per log unit)",
        "mean (posterior sd)",
        "variance (relative)",
    ]
    print_row(["n", "noise", "n / noise", *errors, "jitter"], header=True)
    for n in sizes:
        X, X_new = (synthetic(size, 2, np.float32, seed)[0] for seed, size in enumerate((n, 200)))
        for noise in (1e-1, 1e-2, 1e-3, 1e-4, 1e-5):
            gp = jaxgp.GP(jaxgp.kernels.Matern52([2.0, 3.0], 1.0), noise)
            y = gp.sample(jax.random.key(0), X.astype(float))[0]
            y = np.float32(y + noise**0.5 * np.random.default_rng(0).normal(size=n))
            narrow, wide = (answers(gp, *(a.astype(t) for a in (X, y, X_new))) for t in "fd")
            gaps = [np.abs(a - b) for a, b in zip(narrow, wide, strict=True)]
            gaps[2:4] = gaps[2] / np.sqrt(wide[3]), gaps[3] / wide[3]
            print_row([n, *(f"{np.max(value):.0e}" for value in (noise, n / noise, *gaps))])


if __name__ == "__main__":
    main()
