"""The state-space solver beside tinygp and celerite2, its growth with n, and two real series."""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import in_process, measure, peak_megabytes, print_row, serve

import jaxgp
from jaxgp import kernels as k

SOLVER = jaxgp.solvers.StateSpace()


def series(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    t = np.cumsum(rng.exponential(0.1, n))
    return t, np.sin(t) + 0.2 * rng.normal(size=n)


def ours(p: jax.Array, t: jax.Array, y: jax.Array, terms: int) -> jax.Array:
    parts = k.Matern32(p[0], p[1] ** 2), k.Matern32(p[2], p[3] ** 2), k.SHO(p[4], p[5], p[6] ** 2)
    return jaxgp.log_marginal_likelihood(jaxgp.GP(sum(parts[:terms]), p[7], solver=SOLVER), t, y)


def tinygp(p: jax.Array, t: jax.Array, y: jax.Array, terms: int) -> jax.Array:
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep as q

    kernel = q.Matern32(p[0], p[1])
    if terms > 1:
        kernel = kernel + q.Matern32(p[2], p[3]) + q.SHO(2 * jnp.pi / p[4], p[5], p[6])
    return GaussianProcess(kernel, t, diag=p[7], assume_sorted=True).log_probability(y)


def _celerite(package: Any, p: Any, t: Any, y: Any, terms: int) -> Any:
    kinds = package.terms
    kernel = kinds.Matern32Term(rho=p[0], sigma=p[1], eps=1e-4)
    if terms > 1:
        kernel += kinds.Matern32Term(rho=p[2], sigma=p[3], eps=1e-4)
        kernel += kinds.SHOTerm(rho=p[4], Q=p[5], sigma=p[6])
    process = package.GaussianProcess(kernel)
    process.compute(t, diag=p[7], check_sorted=False)
    return process.log_likelihood(y)


def peers(_: argparse.Namespace) -> None:
    """celerite2 is C++, with a gradient through its JAX bindings."""
    import celerite2
    import celerite2.jax

    header = ["terms", "n", "with gradient (ms)", "tinygp", "celerite2", "value (ms)", "celerite2"]
    print_row(header, header=True)
    for terms in (1, 3):
        for n in (1000, 10**5, 10**6):
            args = np.array([2, 1, 20, 1, 4, 3, 1, 0.05]), *series(n)

            def timed(function: object, args: tuple = args, terms: int = terms) -> tuple:
                compiled, placed = jax.jit(function, static_argnums=3), jax.device_put(args)
                return measure(lambda: jax.block_until_ready(compiled(*placed, terms)), 0.5)[1:]

            functions = ours, tinygp, partial(_celerite, celerite2.jax)
            times, answers = zip(*(timed(jax.value_and_grad(f)) for f in functions), strict=True)
            _, theirs, value = measure(partial(_celerite, celerite2, *args, terms), 0.5)
            np.testing.assert_allclose(np.hstack(answers[0]), np.hstack(answers[1]), rtol=1e-6)
            np.testing.assert_allclose([answers[2][0], value], answers[0][0], rtol=1e-5)
            print_row([terms, n, *(1e3 * t for t in (*times, timed(ours)[0], theirs))])


def worker(n: int) -> dict:
    (t, y), gp = series(n), jaxgp.GP(k.Matern32(2), 0.05, solver=SOLVER)
    grid = np.linspace(0, t[-1], n)
    warm = measure(lambda: jax.block_until_ready(jaxgp.posterior(gp, t, y).predict(grid)), 0.1)[1]
    return {"warm": warm, "peak": peak_megabytes()}


def growth(_: argparse.Namespace) -> None:
    """Conditioning on n points and predicting n more with error bars, from bare calls."""
    print_row(["n = m", "time (s)", "peak of the process (MB)"], header=True)
    for n in (10**5, 10**6, 10**7):
        print_row([n, *in_process(__file__, {"n": n}).values()])


def real(options: argparse.Namespace) -> None:
    def read(name: str) -> np.ndarray:
        return np.genfromtxt(options.data / name, delimiter=",", skip_header=1)

    table = read("kepler_kic1430163.csv")
    date, _, error, flux = table[(table[:, 1] == 0) & np.isfinite(table).all(axis=1)].T
    gp = jaxgp.GP(k.Matern32(), mean=jaxgp.fixed(0), solver=SOLVER)
    print("Kepler", jaxgp.optimize_hyperparams(gp, date, flux - flux.mean(), y_var=error**2))

    table, day = read("vic_elec.csv.gz"), 86_400
    waves = (
        k.Matern12() * k.Cosine(jaxgp.fixed(p), jaxgp.fixed(1)) for p in (day / 2, day, 7 * day)
    )
    began = time.perf_counter()
    fit = jaxgp.optimize_hyperparams(
        jaxgp.GP(k.Matern32() + sum(waves), solver=SOLVER), table[:, 0], table[:, -1]
    )
    print(f"vic_elec in {time.perf_counter() - began:.0f} s, with compilation.", fit)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    serve(worker)
    jobs = {job.__name__: job for job in (peers, growth, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
