"""Timing, test problems, data sets and tables, shared by the benchmarks."""

import collections
import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

UCI = ("yacht", "energy", "concrete", "airfoil", "kin40k", "pol", "elevators")
SOLVERS = ("StateSpace", "WeightSpace", "Inducing", "Iterative")


def measure(
    call: Callable[[], Any], seconds: float = 1.0, *, first: bool = True
) -> tuple[float, float, Any]:
    """The first call's time, the median of the warm calls, and the result. `call` must block.

    Without `first`, that call has already been made.
    """
    times = [] if first else [0.0]
    while len(times) < 4 or (sum(times[1:]) < seconds and len(times) < 2000):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
        if len(times) > 1 and sum(times[1:]) > 8 * seconds:
            break
    return times[0], statistics.median(times[1:]), result


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """Holds work that is not timed, and that may overlap other processes' own.

    Processes that share a file named by `BENCHMARK_LOCK` compile at once, and then take turns:
    from the end of this block until it exits, a process has the machine to itself.
    """
    if "BENCHMARK_LOCK" not in os.environ:
        yield
        return
    import fcntl

    lock = os.open(os.environ["BENCHMARK_LOCK"], os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_SH)
    yield
    fcntl.flock(lock, fcntl.LOCK_EX)


def print_profile(call: Callable[[], Any], most: int = 8) -> None:
    """The accelerator's kernels that take the most time in a call, which must block."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times = collections.defaultdict(list)
    for plane in (plane for plane in profile.planes if plane.name.startswith("/device:")):
        for event in (event for line in plane.lines for event in line.events):
            times[event.name].append(event.duration_ns / 1e6)
    print_row(["kernel", "launches", "ms"], header=True)
    print_row(["all", sum(map(len, times.values())), float(sum(map(sum, times.values())))])
    for name in sorted(times, key=lambda name: -sum(times[name]))[:most]:
        print_row([name[:70], len(times[name]), sum(times[name])])


def synthetic(n: int, d: int, dtype: Any = np.float64, seed: int = 0) -> tuple:
    """Normal inputs, a smooth noisy target, and lengthscales that keep the points correlated."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    y = np.sin(X.sum(axis=1) / np.sqrt(d)) + 0.3 * rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype), (np.sqrt(d) * np.linspace(0.7, 1.3, d)).astype(dtype)


def with_solver(name: str, n: int, dtype: Any = np.float64) -> tuple:
    """A typical model for one of `SOLVERS`, and its X and y."""
    import jaxgp
    from jaxgp import kernels, solvers

    X, y, lengthscale = synthetic(n, 1 if name == "StateSpace" else 8, dtype)
    kernel: Any = kernels.Matern52(lengthscale, 1.0)
    if name == "StateSpace":
        X = np.arange(n, dtype=dtype) / 16
    elif name == "WeightSpace":
        kernel = kernels.RandomFeatures(kernel, 256, dtype=np.float32)  # The same in either dtype.
    solver = solvers.Inducing(X[:512]) if name == "Inducing" else getattr(solvers, name)()
    return jaxgp.GP(kernel, 0.1, solver=solver, dtype=dtype), X, y


def uci(folder: Path, name: str, fold: int = 0, rows: int | None = None) -> tuple:
    """Training and test rows of a `fold, x1..xd, y` file, shuffled, in the file's units."""
    table = np.loadtxt(next(folder.glob(f"uci_{name}.csv*")), delimiter=",", skiprows=1)
    train, test = table[table[:, 0] != fold, 1:], table[table[:, 0] == fold, 1:]
    train = train[np.random.default_rng(0).permutation(len(train))][:rows]
    return train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]


def standardised(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The data without constant columns, and with zero means and unit deviations."""
    X = X[:, np.ptp(X, axis=0) > 0]
    return (X - X.mean(axis=0)) / X.std(axis=0), (y - y.mean()) / y.std()


def rmse(a: Any, b: Any) -> float:
    return float(np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2)))


def peak_megabytes() -> float:
    """This process's peak resident memory."""
    import resource

    scale = 1e6 if sys.platform == "darwin" else 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / scale


class Worker:
    """`script --worker`, run apart so that libraries share no threads or memory."""

    def __init__(self, script: str, python: str = sys.executable):
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([python, script, "--worker"], **pipes)

    def __call__(self, **request: Any) -> dict:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or '{"failed": "killed"}')


def in_process(script: str, request: dict, python: str = sys.executable) -> dict:
    """The answer of a fresh worker to one request."""
    worker = Worker(script, python)
    with worker.process:
        return worker(**request)


def serve(worker: Callable[..., dict]) -> None:
    """The other end of `Worker`: answers its requests, if this process is one."""
    if sys.argv[1:] == ["--worker"]:
        answers, sys.stdout = sys.stdout, sys.stderr
        for line in sys.stdin:
            try:
                answer = worker(**json.loads(line))
            except Exception as error:
                answer = {"failed": repr(error)[:100]}
            print(json.dumps(answer), file=answers, flush=True)
        sys.exit()


def processor() -> str:
    """The CPU's name and core count."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"


def print_row(cells: Sequence[Any], header: bool = False) -> None:
    """One row of a Markdown table, with three significant digits."""

    def text(cell: Any) -> str:
        if not isinstance(cell, float):
            return "-" if cell is None else str(cell).replace("|", "\\|")
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"

    print("| " + " | ".join(map(text, cells)) + " |", flush=True)
    if header:
        print("|" + "--:|" * len(cells))
