"""Each public operation through each interface, beside its fastest peer, with the worst gap first.

The kernels and sizes are ones that nothing was tuned to. Each library runs all its cases in one
process of its own, and its answers are checked against ours. Install the `peers` extra.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from adapters import LIBRARIES, Case
from common import in_process, measure, print_row, serve

SMALL, LARGE = 83, 1531
SHARED = ("evidence", "gradient", "condition", "mean", "predict", "point", "covariance", "sample")
OURS = ("loo", "update", "paths", "slopes")


def cases() -> Iterator[Case]:
    """Every operation on every kernel; then each other interface, dtype and solver on one."""
    for n in (SMALL, LARGE):
        for kernel in ("wide", "seasonal", "own", "masked"):
            yield from (Case(operation, kernel, n) for operation in SHARED)
        yield from (Case(operation, "masked", n) for operation in OURS)
        for operation in ("gradient", "condition", "predict"):
            yield Case(operation, "seasonal", n, interface="jit")
            yield Case(operation, "wide", n, interface="jit", dtype="float32")
        for operation in ("condition", "mean", "predict", "point"):
            yield Case(operation, "plain", n, interface="estimator")
    yield from (Case(name, "own", SMALL, interface="vmap") for name in ("gradient", "predict"))
    large = {"StateSpace": 50_021, "Inducing": 20_011, "WeightSpace": 50_021, "Iterative": 3001}
    kernels = {"StateSpace": "series", "WeightSpace": "linear"}
    for solver, operation in itertools.product(large, ("gradient", "condition", "mean", "predict")):
        for n in (SMALL, large[solver]):
            yield Case(operation, kernels.get(solver, "plain"), n, solver)


class Timing(NamedTuple):
    first: float
    warm: float
    answer: float


def worker(library: str, chosen: list) -> dict:
    found = {}
    for case in (Case(*fields) for fields in chosen):
        if call := LIBRARIES[library](case):
            first, warm, result = measure(call, 0.25)
            found[str(case)] = first, warm, float(np.abs(result).sum(dtype=float))
    return found


def row(case: Case, results: dict[str, dict]) -> list[Any]:
    times = {
        name: Timing(*found[str(case)]) for name, found in results.items() if str(case) in found
    }
    ours = times.pop("jaxgp")
    cells = [*case, ours.first, 1e3 * ours.warm]
    # Draws differ by design, and so do the estimates of two iterative solvers.
    tolerance = 1e-6 if case.dtype == "float64" and case.solver != "Iterative" else 2e-2
    for name, theirs in times.items():
        if case.operation != "sample" and abs(theirs.answer / ours.answer - 1) > tolerance:
            print(f"{name} disagrees on {case}: {theirs.answer}, {ours.answer}", file=sys.stderr)
    if not times:
        return [*cells, None, None, None]
    best = min(times, key=lambda name: times[name].warm)
    return [*cells, best, 1e3 * times[best].warm, times[best].warm / ours.warm]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases that have all these fields")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=list(LIBRARIES)[1:])
    options = parser.parse_args()
    chosen = [case for case in cases() if set(options.words) <= set(map(str, case))]
    results = {}
    for library in ("jaxgp", *options.peers):
        results[library] = in_process(__file__, {"library": library, "chosen": chosen})
        if "failed" in results[library]:
            sys.exit(f"{library} failed: {results[library]['failed']}")
    rows = sorted((row(case, results) for case in chosen), key=lambda cells: cells[-1] or np.inf)
    print_row([*Case._fields, "first (s)", "warm (ms)", "peer", "its ms", "speed-up"], header=True)
    for cells in rows:
        print_row(cells)


if __name__ == "__main__":
    serve(worker)
    main()
