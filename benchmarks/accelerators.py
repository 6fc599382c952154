"""Compiles jaxgp's programs for an H100, with no device, and checks bounds on what they will do.

`make accelerators` installs the compiler and runs this. Nothing is run, so nothing is timed.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import hlo
import jax
import numpy as np
import nvidia.cuda_nvcc
from common import print_row
from jax.experimental import topologies

import jaxgp
from jaxgp import kernels, likelihoods, solvers, svgp
from jaxgp.linalg import platforms
from jaxgp.linalg.products import product
from jaxgp.solvers.vecchia import search

# Autotuning needs a device. The machine code is not counted, so it need not be optimised.
os.environ["XLA_FLAGS"] = (
    f"--xla_gpu_cuda_data_dir={nvidia.cuda_nvcc.__path__[0]} --xla_gpu_autotune_level=0 "
    "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations"
)
H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 52_428_800,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"12.9.0"',
    "runtime_version": '"12.9.0"',
    "compile_time_toolkit_version": '"12.9.0"',
    "dnn_version": '"9.10.0"',
}
TARGET = (
    "gpu_device_info {" + " ".join(f"{name}: {value}" for name, value in H100.items()) + "} "
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
    'device_description_str: "NVIDIA H100 80GB HBM3"'
)
GRADIENT = jax.value_and_grad(jaxgp.log_marginal_likelihood)


def one_product(gp: jaxgp.GP, X: Any, y: Any) -> Any:
    """One iteration's product, with the residuals and 15 probes."""
    problem = solvers.Problem(gp.kernel, X, y[:, None], 0 * y + gp.noise_variance, None)
    return product(problem.covariance(), y * np.arange(16, dtype=y.dtype)[:, None], None)


def prediction(gp: jaxgp.GP, X: Any, y: Any) -> Any:
    return jaxgp.posterior(gp, X, y).predict(X[:2048])


class Job(NamedTuple):
    """A call on n rows of d columns, and its bounds in float64: launches, waits, and GB twice.

    float32 may write and hold half as much.
    """

    function: Callable
    n: int
    d: int
    bounds: tuple
    model: Callable[[], dict] = dict


def matern(d: int) -> kernels.Kernel:
    return kernels.Matern52(np.ones(d))


def model(**parts: Callable) -> Callable[[], dict]:
    """A model's arguments, made only once JAX is set up."""
    return lambda: {name: make() for name, make in parts.items()}


def labels(inference: Callable) -> Callable[[], dict]:
    return model(likelihood=likelihoods.Bernoulli, noise_variance=lambda: None, inference=inference)


def batch_step(gp: jaxgp.GP, X: Any, y: Any) -> Any:
    state = svgp.init(gp, X, y)
    return jax.grad(svgp.elbo)(gp, state, X, y, 10**6), svgp.natural_step(gp, state, X, y, 10**6)


def bare_fit(gp: jaxgp.GP, X: Any, y: Any) -> Any:
    """A fit as a bare call traces it, with its starts side by side."""
    with platforms.only("default"):
        return jaxgp.optimize_hyperparams(gp, X, y)


PERIODIC = model(solver=solvers.StateSpace, kernel=lambda: kernels.Matern32() + kernels.Periodic())
INDUCING = model(solver=lambda: solvers.Inducing(np.ones((512, 8))))
FEATURES = model(solver=solvers.WeightSpace, kernel=lambda: kernels.RandomFeatures(matern(8), 256))
GRID = model(solver=lambda: solvers.Grid(lattice=((0, 1), (1024, 1024), True)))
JOBS = {
    "Dense": Job(GRADIENT, 1000, 8, (80, 2, 0.11, 0.055)),
    "Dense, large": Job(GRADIENT, 16_384, 8, (2400, 20, 28, 4.8)),
    "Dense, prediction": Job(prediction, 16_384, 8, (400, 12, 8.1, 3.5)),
    "StateSpace": Job(GRADIENT, 10**6, 1, (3400, 3, 5.4, 0.46), model(solver=solvers.StateSpace)),
    "StateSpace, Periodic": Job(GRADIENT, 10**6, 1, (5000, 36, 600, 18), PERIODIC),
    "Inducing(512)": Job(GRADIENT, 10**5, 8, (220, 6, 2.9, 2.3), INDUCING),
    "WeightSpace": Job(GRADIENT, 10**6, 8, (540, 5, 49, 14), FEATURES),
    "Iterative": Job(GRADIENT, 10**5, 8, (9900, 14, 1000, 7.7), model(solver=solvers.Iterative)),
    "Iterative, one product": Job(one_product, 10**5, 8, (960, 0, 50, 0.61)),
    "Vecchia": Job(GRADIENT, 10**6, 2, (720, 1, 97, 3.2), model(solver=solvers.Vecchia)),
    "Grid": Job(GRADIENT, 10**6, 2, (5200, 14, 39, 2.9), GRID),
    "Laplace": Job(GRADIENT, 2000, 8, (230, 10, 1.1, 0.32), labels(jaxgp.Laplace)),
    "Variational": Job(GRADIENT, 2000, 8, (205, 8, 0.77, 0.25), labels(jaxgp.Variational)),
    "Minibatch": Job(batch_step, 1024, 8, (215, 10, 0.22, 0.054), INDUCING),
    "Fit": Job(bare_fit, 128, 8, (200, 6, 0.016, 0.0054)),
}


def unsearched(_: Callable, shapes: list, *args: Any) -> list:
    """Stands for the host's search for neighbours, whose callback needs a device to compile."""
    return jax.lax.optimization_barrier([jax.numpy.zeros(shape, np.int32) for shape in shapes])


def compiled(request: tuple[str, str]) -> tuple:
    """A job's launches, host waits, gigabytes written and peak gigabytes."""
    (name, dtype), search._on_host = request, unsearched
    jax.config.update("jax_enable_x64", True)
    job, topology = (
        JOBS[name],
        topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1"),
    )
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    gp = jaxgp.GP(**{"kernel": matern(job.d), "noise_variance": 0.1, "dtype": dtype} | job.model())
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, dtype, sharding=there),
        (gp, np.empty((job.n, job.d)), np.empty(job.n)),
    )
    program = jax.jit(job.function).lower(*arguments).compile()
    launches, waits, written = hlo.count(program.as_text())
    use = program.memory_analysis()
    peak = use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes
    return launches, waits, written / 1e9, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB")
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"])
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    requests, columns = (
        [(name, dtype) for name in options.jobs for dtype in options.dtypes],
        ["launches", "host waits", "GB written", "peak GB"],
    )
    print_row(["job", "n", "dtype", *columns], header=True)
    excesses = []
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for (name, dtype), found in zip(requests, pool.imap(compiled, requests), strict=True):
            print_row([name, JOBS[name].n, dtype, *found])
            bounds = np.array(JOBS[name].bounds) * [1, 1, *[np.dtype(dtype).itemsize / 8] * 2]
            for column, value, bound in zip(columns, found, bounds, strict=True):
                if value > bound:
                    excesses.append(f"{name}, {dtype}: {value:,.4g} {column}, over {bound:,.4g}")
    sys.exit("\n".join(excesses) or 0)


if __name__ == "__main__":
    main()
