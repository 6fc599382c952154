"""Qualifies a GPU: the tests that matter on a device, and then each measurement.

python benchmarks/qualify.py --data DIR --out results       every stage, in turn
python benchmarks/qualify.py likelihood --out results       one stage
python benchmarks/qualify.py --rehearse --data DIR          every stage, small, on any device

A stage is stopped at 7.5 minutes, and writes each line of its results as it comes. It needs the
`test` extra, and GPyTorch and tinygp for the peers' columns.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 450


def stages(options: argparse.Namespace) -> dict[str, list[list[str]]]:
    """The arguments to Python of each stage's commands."""
    is_small = options.rehearse

    def tests(*names: str) -> list[str]:
        files = [f"tests/test_{name}.py" for name in names]
        how = ["--collect-only"] if is_small else ["-n", "8"]
        return ["-m", "pytest", "-q", "--tb=short", *how, *files]

    def peers(dtype: str) -> list[str]:
        sizes = ["64"] if is_small else ["4096", "8192", "16384", "32768"]
        return [
            "benchmarks/peers.py",
            "--dtype",
            dtype,
            "--sizes",
            *sizes,
            "--peers",
            "tinygp",
            "gpytorch",
        ]

    def scale(job: str) -> list[str]:
        shrink = ["--shrink", "1000"] if is_small else []
        return [
            "benchmarks/scale.py",
            job,
            "--data",
            str(options.data),
            "--out",
            str(options.out),
            *shrink,
        ]

    devices = ["benchmarks/devices.py", "--json", f"{options.out}/devices.json"]
    devices += ["--plot", f"{options.out}/devices.png", *(["--sizes", "40"] if is_small else [])]
    return {
        "algebra": [tests("evidence", "block_cholesky", "solvers", "large", "outputs")],
        "accuracy": [tests("conditioning", "state_space_accuracy", "likelihoods", "tuning")],
        "likelihood": [peers("float64")],
        "large": [scale("large_fit"), scale("large_posterior"), scale("many_fits")],
        "solvers": [scale("other_solvers")],
        "devices": [devices],
        "float32": [peers("float32")],
    }


def run(name: str, commands: list[list[str]], folder: Path) -> bool:
    """Runs a stage, and says whether all of it succeeded."""
    # Processes share the device, so none may claim most of it at its start.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": str(ROOT)}
    environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    deadline, path, codes = time.monotonic() + SECONDS, folder / f"{name}.txt", []
    with path.open("w") as log:
        for command in commands:
            limit = ["timeout", f"{max(deadline - time.monotonic(), 1):.0f}"]
            whole = [*limit, sys.executable, "-u", *command]
            codes.append(subprocess.call(whole, cwd=ROOT, env=environment, stdout=log, stderr=log))
    print(
        f"## {name}: exit codes {codes}", *path.read_text().splitlines()[-12:], sep="\n", flush=True
    )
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
