"""What a fresh process compiles."""

import os
import subprocess
import sys

import jax
import pytest
from helpers import problem

import jaxgp
from jaxgp.tuning import optimize

CACHED = """
import sys, jax, jaxgp
jaxgp.kernels.RBF().gram([0.0])  # JAX has then already found that it has no cache.
jaxgp.use_disk_cache(sys.argv[1])
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jaxgp.kernels.RBF().gram([0.0, 1.0])
"""
ONE_CORE = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np, jaxgp
X = np.random.default_rng(0).random((20_000, 2))
gp = jaxgp.GP(jaxgp.kernels.Matern12(), solver=jaxgp.solvers.Vecchia(2))
print(np.isfinite(jaxgp.log_marginal_likelihood(gp, X, X[:, 0])))
"""


def printed(script, *args):
    command = [sys.executable, "-c", script, *args]
    return subprocess.check_output(command, text=True, timeout=120)


def test_a_second_process_finds_the_firsts_programs(tmp_path):
    first, second = (printed(CACHED, tmp_path / "new" / "cache") for _ in range(2))
    assert "cache_hits" not in first and "cache_hits" in second


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It needs Linux.")
def test_a_search_on_the_host_ends_with_one_core():
    assert printed(ONE_CORE) == "True\n"


def test_a_fit_compiles_all_its_programs_before_it_runs_any(compilations, monkeypatch):
    jax.clear_caches()
    ahead, counts = optimize._compile_ahead, []
    with compilations() as compiled:
        monkeypatch.setattr(
            optimize, "_compile_ahead", lambda *a: (ahead(*a), counts.append(len(compiled)))
        )
        jaxgp.optimize_hyperparams(jaxgp.GP(jaxgp.kernels.RBF()), *problem(30))
    assert counts == [len(compiled)] and len(compiled) >= 4
