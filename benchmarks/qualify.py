"""Qualifies a GPU: the tests that matter on a device, and then each measurement.

python benchmarks/qualify.py --data DIR --out results       every stage, in turn
python benchmarks/qualify.py likelihood --out results       one stage
python benchmarks/qualify.py --rehearse --data DIR          every stage, small, on any device

A stage is stopped at 7.5 minutes, and writes each line of its results as it comes. It needs the
`test` extra, and GPyTorch and tinygp for the peers' columns.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from common import SOLVERS

ROOT = Path(__file__).parent.parent
SECONDS = 450


def stages(options: argparse.Namespace) -> dict[str, list[list[str]]]:
    """Each stage's rounds. A round's commands, which are arguments to Python, start together."""
    is_small, out = options.rehearse, shlex.quote(options.out)
    shrink = 1000 if is_small else 1

    def tests(names: str) -> list[list[str]]:
        files = " ".join(f"tests/test_{name}.py" for name in names.split())
        how = "--collect-only" if is_small else "-n 14 --dist worksteal"
        return [[f"-m pytest -q --tb=short {how} {files}"]]

    def peers(dtype: str) -> list[list[str]]:
        sizes = [64] if is_small else [4096, 8192, 16_384, 32_768]
        script = f"benchmarks/peers.py --dtype {dtype} --peers tinygp gpytorch"
        return [[f"{script} --sizes {n}" for n in sizes]]

    def scale(job: str) -> str:
        return f"benchmarks/scale.py {job} --data {shlex.quote(options.data)} --shrink {shrink}"

    sizes = [40] if is_small else [256, 2048, 16_384]
    devices = [
        f"benchmarks/devices.py --sizes {n} --json {out}/{n}.json --plot {out}/{n}.png"
        for n in sizes
    ]
    parts = " ".join(f"{out}/{n}.json" for n in sizes)
    merge = (
        f"benchmarks/devices.py --merge {parts} --json {out}/devices.json --plot {out}/devices.png"
    )
    solvers = [scale(f"other_solver --profile --solver {name}") for name in SOLVERS]
    return {
        "algebra": tests("evidence block_cholesky solvers large outputs"),
        "accuracy": tests("conditioning state_space_accuracy likelihoods tuning"),
        "likelihood": peers("float64"),
        "large": [[scale("large_fit")], [scale("large_posterior")]],
        "solvers": [[scale("many_fits --profile"), *solvers]],
        "devices": [devices, [merge]],
        "float32": peers("float32"),
    }


def run(name: str, rounds: list[list[str]], folder: Path) -> bool:
    """Runs a stage, and says whether all of it succeeded."""
    # Processes share the device, so none may claim most of it at its start.
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
        "BENCHMARK_LOCK": str(folder / "lock"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    began, path, codes = time.monotonic(), folder / f"{name}.txt", []
    with path.open("w") as log:
        for commands in rounds:
            left = max(began + SECONDS - time.monotonic(), 1)
            python = ["timeout", f"{left:.0f}", sys.executable, "-u"]
            started = [
                subprocess.Popen(
                    python + shlex.split(command), cwd=ROOT, env=environment, stdout=log, stderr=log
                )
                for command in commands
            ]
            codes += [process.wait() for process in started]
    heading = f"## {name}: exit codes {codes}, after {time.monotonic() - began:.0f} s"
    print(heading, *path.read_text().splitlines()[-12:], sep="\n", flush=True)
    return not any(codes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument(
        "--data", type=os.path.abspath, default="data", help="holds uci_kin40k.csv.gz"
    )
    parser.add_argument("--out", type=os.path.abspath, default="results")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    known, folder = stages(options), Path(options.out)
    if unknown := set(options.stages) - set(known):
        parser.error(f"The stages are {', '.join(known)}, and not {', '.join(unknown)}.")
    folder.mkdir(parents=True, exist_ok=True)
    failed = [name for name in options.stages or known if not run(name, known[name], folder)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
