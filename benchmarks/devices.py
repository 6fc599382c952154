"""Compares every JAX device on this machine, and merges results from several machines.

python benchmarks/devices.py --json mine.json --plot mine.png
python benchmarks/devices.py --merge mine.json theirs.json --plot both.png
"""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import SOLVERS, measure, preparing, print_row, processor, synthetic, with_solver

import jaxgp

TEST_POINTS = 2048
# The flops that each operation needs.
FLOPS = {
    "likelihood and gradient": lambda n: n**3,
    "conditioning": lambda n: n**3 / 3,
    "prediction": lambda n: n**2 * TEST_POINTS,
}
FIT = "whole fit"
COLUMNS = {
    "device": "device",
    "dtype": "dtype",
    "operation": "operation",
    "n": "n",
    "compile_s": "compile (s)",
    "warm_ms": "warm (ms)",
    "peak_mb": "peak (MB)",
    "matmul_share": "share of matmul rate",
    "error": "error against float64",
}


def all_devices() -> list[Any]:
    """One device of each kind."""
    return list({d.device_kind: d for d in [*jax.devices("cpu"), *jax.devices()][::-1]}.values())


@functools.cache
def matmul_rate(device: Any, dtype: str) -> float:
    """The flops a second of a large product at full precision."""
    n = 2048 if device.platform == "cpu" else 8192
    A = jax.device_put(np.random.default_rng(0).normal(size=(n, n)).astype(dtype), device)
    product = jax.jit(lambda A, B: jnp.matmul(A, B, precision="highest"))
    return 2 * n**3 / measure(lambda: product(A, A).block_until_ready(), 0.3)[1]


def operations(n: int, dtype: str, device: Any) -> Iterator[tuple]:
    """Each operation's name, function and arguments, and the part of its result to compare."""
    X, y, lengthscale = synthetic(n, 8, dtype)
    gp = jaxgp.GP(jaxgp.kernels.Matern52(lengthscale, variance=1.0), 0.1, dtype=dtype)
    gp, X, y, X_new = jax.device_put((gp, X, y, synthetic(TEST_POINTS, 8, dtype, 1)[0]), device)
    names = iter(FLOPS)
    yield next(names), jax.value_and_grad(jaxgp.log_marginal_likelihood), (gp, X, y), lambda r: r
    yield next(names), jaxgp.posterior, (gp, X, y), lambda r: r.solution.state.weights
    yield next(names), jaxgp.Posterior.predict, (jaxgp.posterior(gp, X, y), X_new), lambda r: r
    untuned = jaxgp.GP(jaxgp.kernels.Matern52(), dtype=dtype)
    yield FIT, jaxgp.optimize_hyperparams, (untuned, X, y), lambda fit: fit.log_marginal_likelihood
    for name in SOLVERS:
        arguments = jax.device_put(with_solver(name, n, dtype), device)
        yield name, jax.value_and_grad(jaxgp.log_marginal_likelihood), arguments, lambda r: r[0]


def compiled(lowered: Any) -> tuple[Callable, float, float]:
    """A program, the seconds that it took to compile, and its peak in MB."""
    began = time.perf_counter()
    program = lowered.compile()
    seconds, use = time.perf_counter() - began, program.memory_analysis()
    peak = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return program, seconds, peak / 1e6


def first_called(function: Callable, args: tuple) -> tuple[Callable, float, None]:
    """Likewise for a bare call, which compiles as it goes. The seconds include one run."""
    began = time.perf_counter()
    jax.block_until_ready(function(*args))
    return function, time.perf_counter() - began, None


def relative_error(result: list, exact: list) -> float:
    """The worst relative error, in norm, among the parts of a result."""
    pairs = zip(result, exact, strict=True)
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def problems(sizes: list[int], largest_on_cpu: int) -> Iterator[tuple[Any, str, int]]:
    """Each device, dtype and n. The CPU and float64 come first."""
    for device in sorted(all_devices(), key=lambda device: device.platform != "cpu"):
        for dtype in ["float32"] if device.platform == "tpu" else ["float64", "float32"]:
            yield from (
                (device, dtype, n) for n in sizes if n <= largest_on_cpu or device.platform != "cpu"
            )


def run(sizes: list[int], largest_on_cpu: int) -> Iterator[dict]:
    """Errors are against the first float64 result, which is the CPU's where that was run."""
    jobs, exact = [], {}
    with preparing(), ThreadPoolExecutor(max((os.cpu_count() or 1) // 4, 1)) as pool:
        for device, dtype, n in problems(sizes, largest_on_cpu):
            for name, function, args, compared in operations(n, dtype, device):
                if name == FIT:
                    ready = pool.submit(first_called, function, args)
                else:
                    ready = pool.submit(compiled, jax.jit(function).lower(*args))
                jobs.append((device, dtype, n, name, ready, args, compared))
    for device, dtype, n, name, ready, args, compared in jobs:
        program, compiling, peak = ready.result()
        _, warm, result = measure(lambda p=program, a=args: jax.block_until_ready(p(*a)), 0.1)
        result = [np.asarray(leaf, float) for leaf in jax.tree.leaves(compared(result))]
        reference = exact.get((name, n))
        if dtype == "float64":
            exact.setdefault((name, n), result)
        rate = FLOPS[name](n) / warm if name in FLOPS else None
        yield {
            "device": processor() if device.platform == "cpu" else device.device_kind,
            "jax": jax.__version__,
            "dtype": dtype,
            "operation": name,
            "n": n,
            "compile_s": compiling - warm * (name == FIT),
            "warm_ms": 1e3 * warm,
            "peak_mb": peak,
            "matmul_share": rate and rate / matmul_rate(device, dtype),
            "error": reference and relative_error(result, reference),
        }


def plot(rows: list[dict], path: Path) -> None:
    """Warm time against n: a panel for each operation, and a colour for each device."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 7), layout="constrained")
    machines = list(dict.fromkeys((row["device"], row["jax"]) for row in rows))
    panels = figure.subplots(2, 4, sharey="row").flat
    for axes, operation in zip(panels, [*FLOPS, FIT, *SOLVERS], strict=True):
        for colour, (device, version) in enumerate(machines):
            for dtype, style in (("float64", "o-"), ("float32", "s--")):
                key = {"device": device, "jax": version, "dtype": dtype, "operation": operation}
                points = sorted((r["n"], r["warm_ms"]) for r in rows if key.items() <= r.items())
                if points:
                    label = f"{device}, JAX {version}, {dtype}".replace("$", r"\$")
                    axes.loglog(*zip(*points, strict=True), style, color=f"C{colour}", label=label)
        title = f"{operation}: likelihood and gradient" if operation in SOLVERS else operation
        axes.set(title=title, xlabel="n")
        axes.grid(alpha=0.3)
    for axes in figure.axes[::4]:
        axes.set_ylabel("warm time (ms)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 1024, 4096, 16384])
    parser.add_argument("--largest-on-cpu", type=int, default=4096, help="skip larger n on the CPU")
    parser.add_argument("--merge", type=Path, nargs="+", help="combine these files; run nothing")
    parser.add_argument("--json", type=Path, default=Path("devices.json"))
    parser.add_argument("--plot", type=Path, default=Path("devices.png"))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    merged = (row for path in options.merge or () for row in json.loads(path.read_text()))
    rows = []
    print_row(list(COLUMNS.values()), header=True)
    for row in merged if options.merge else run(options.sizes, options.largest_on_cpu):
        rows.append(row)
        print_row([row[key] for key in COLUMNS])
        options.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    plot(rows, options.plot)


if __name__ == "__main__":
    main()
