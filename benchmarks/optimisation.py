"""Bayesian optimisation beside BoTorch, Optuna and botorch-rust, from the same starting points.

python benchmarks/optimisation.py regret    the median regret over 20 seeds, on five problems
python benchmarks/optimisation.py speed     a warm step, and a whole script of 50 steps

Regret is the true value of the best feasible point evaluated, less the least there is. Install the
`peers` extra.
"""

import argparse
import sys
import time

import numpy as np
from common import Worker, print_row, serve
from searches import LIBRARIES, PROBLEMS


def worker(library: str, name: str, seed: int) -> dict:
    """One search."""
    from scipy.stats import qmc

    problem, rng = PROBLEMS[name], np.random.default_rng(seed)
    search, upper = LIBRARIES[library](problem, seed), np.array(problem.upper)
    is_whole = np.isin(range(len(upper)), problem.integers + problem.categories)
    X = qmc.Sobol(len(upper), seed=seed).random(32)[: problem.initial] * (upper + is_whole)
    X, best, seconds = np.where(is_whole, np.floor(X), X), np.inf, []
    for step in range(problem.steps + 1):
        Y = problem.function(X).reshape(len(X), -1)
        best = min(best, Y[(Y[:, 1:] <= 0).all(axis=1), 0].min(initial=np.inf))
        began = time.perf_counter()
        search.tell(X, Y + problem.noise * rng.normal(size=Y.shape))
        if step < problem.steps:
            X = np.asarray(search.ask(problem.q), float)
            seconds.append(time.perf_counter() - began)
    return {"regret": float(best - problem.least), "step": float(np.mean(seconds))}


def runs(library: str, name: str, seeds: range, python: str) -> tuple[list[dict], float]:
    """Each seed's result from one fresh process, and the seconds until the first had ended."""
    began, ask, results = time.perf_counter(), Worker(__file__, python), []
    with ask.process:
        for seed in seeds:
            results.append(ask(library=library, name=name, seed=seed) | {"at": time.perf_counter()})
            if "failed" in results[-1]:
                sys.exit(f"{library} failed on {name}, seed {seed}: {results[-1]['failed']}")
    return results, results[0]["at"] - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["regret", "speed"])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "STOP"))
    parser.add_argument("--python", default=sys.executable, help="the one that runs jaxgp")
    options = parser.parse_args()
    is_regret = options.job == "regret"
    seeds = range(*(options.seeds or (0, 20 if is_regret else 3)))
    figures = ["median regret", "quartiles"] if is_regret else ["warm step (ms)", "script (s)"]
    print_row(["problem", "library", *figures], header=True)
    for name in options.problems or (PROBLEMS if is_regret else ["hartmann", "noisy"]):
        for library in options.libraries:
            python = options.python if library == "jaxgp" else sys.executable
            results, script = runs(library, name, seeds, python)
            regrets = np.minimum([result["regret"] for result in results], 1e9)
            low, median, high = np.percentile(regrets, [25, 50, 75]).tolist()
            step = 1e3 * float(np.median([result["step"] for result in results[1:] or results]))
            row = [median, f"{low:.2g} to {high:.2g}"] if is_regret else [step, script]
            print_row([name, library, *row])


if __name__ == "__main__":
    serve(worker)
    main()
