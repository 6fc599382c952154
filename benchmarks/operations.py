"""Each public operation through each interface, beside its fastest peer, with the worst gap first.

The kernels and sizes differ from the other benchmarks'. Each library has a process of its own.
They take turns at each case, so that all meet the same machine, and their answers are checked
against ours. Install the `peers` extra.
"""

import argparse
import functools
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from adapters import LIBRARIES, Case
from common import Worker, measure, print_row, serve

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
    for solver, n in large.items():
        case = Case("", kernels.get(solver, "plain"), n, solver)
        for operation, rows in itertools.product(
            ("gradient", "condition", "mean", "predict"), (SMALL, n)
        ):
            yield case._replace(operation=operation, n=rows)
        for operation in ("gradient", "predict"):
            yield case._replace(operation=operation, interface="jit", dtype="float32")
            yield case._replace(operation=operation, n=SMALL, interface="vmap")


@functools.lru_cache(1)
def _call(library: str, case: Case) -> Any:
    return LIBRARIES[library](case)


def worker(library: str, case: list, first: bool) -> dict:
    if not (call := _call(library, Case(*case))):
        return {}
    compiled, warm, result = measure(call, 0.06, first=first)
    time.sleep(0.03)  # Idle threads spin for a while, and would slow the next library.
    return {
        "first": compiled,
        "warm": warm,
        "answer": float(np.nansum(np.abs(result), dtype=float)),
    }


def _agree(case: Case, ours: float, theirs: float) -> bool:
    """Draws differ by design, and so do the estimates of two iterative solvers."""
    tolerance = 1e-6 if case.dtype == "float64" and case.solver != "Iterative" else 2e-2
    return case.operation == "sample" or abs(theirs / ours - 1) < tolerance


def row(case: Case, entrants: list[tuple[str, Worker]], rounds: int) -> list[Any]:
    """Each library's best round. A peer that is far behind has only the first."""
    asked = [(name, ask, ask(library=name, case=case, first=True)) for name, ask in entrants]
    found = [entry for entry in asked if entry[2]]
    ours = [times for name, _, times in found if name == "jaxgp"]
    peers = {name: times for name, _, times in found if name != "jaxgp"}
    for name, _, times in found:
        if "failed" in times:
            sys.exit(f"{name} failed on {case}: {times['failed']}")
        if not _agree(case, ours[0]["answer"], times["answer"]):
            print(f"{name} disagrees on {case}: {times}, {ours[0]}", file=sys.stderr)
    pace = min((times["warm"] for times in peers.values()), default=0)
    for name, ask, times in found * (rounds - 1):
        if name == "jaxgp" or times["warm"] < 2 * pace:
            times["warm"] = min(times["warm"], ask(library=name, case=case, first=False)["warm"])
    cells = [*case, ours[0]["first"], *(1e3 * times["warm"] for times in ours)]
    if not peers:
        return [*cells, None, None, None]
    best = min(peers, key=lambda name: peers[name]["warm"])
    return [*cells, best, 1e3 * peers[best]["warm"], peers[best]["warm"] / ours[0]["warm"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with these fields, as in mean+83")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES, default=list(LIBRARIES)[1:])
    parser.add_argument("--also", nargs="*", default=[], help="other Pythons to run jaxgp in")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    wanted = [set(word.split("+")) for word in options.words] or [set()]
    chosen = [case for case in cases() if any(words <= set(map(str, case)) for words in wanted)]
    entrants = [("jaxgp", Worker(__file__, python)) for python in (sys.executable, *options.also)]
    entrants += [(name, Worker(__file__)) for name in options.peers]
    rows = []
    for case in chosen:
        rows.append(row(case, entrants, options.rounds))
        print(*rows[-1], file=sys.stderr)
    also = [f"in {python} (ms)" for python in options.also]
    times = ["first (s)", "warm (ms)", *also, "peer", "its ms", "speed-up"]
    print_row([*Case._fields, *times], header=True)
    for cells in sorted(rows, key=lambda cells: cells[-1] or np.inf):
        print_row(cells)


if __name__ == "__main__":
    serve(worker)
    main()
