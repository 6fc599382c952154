"""Programs that need too much memory are refused, from an estimate that XLA bears out."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers
from jaxgp.linalg import memory

TESTS = Path(__file__).parent
GP, GRADIENT = jaxgp.GP(k.Matern32(), 0.1), jax.grad(jaxgp.log_marginal_likelihood)


def rows(n, d=3):
    return jax.ShapeDtypeStruct((n, d), float), jax.ShapeDtypeStruct((n,), float)


CASES = {
    "gradient": lambda: (GRADIENT, GP, *rows(9000)),
    "posterior": lambda: (jaxgp.posterior, GP, *rows(9000)),
    "draws": lambda: (lambda X: GP.sample(jax.random.key(0), X), rows(9000)[0]),
    "gram": lambda: (GP.kernel.gram, rows(9000)[0]),
    "StateSpace": lambda: (
        GRADIENT,
        jaxgp.GP(GP.kernel, solver=solvers.StateSpace()),
        *rows(10**6, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_near_xlas_figure(name):
    function, *arguments = CASES[name]()
    traced = jax.jit(function).trace(*arguments)
    found = traced.lower().compile().memory_analysis()
    exact = found.temp_size_in_bytes + found.argument_size_in_bytes + found.output_size_in_bytes
    assert 0.5 < memory.peak_bytes(traced.jaxpr.jaxpr, jax.default_backend()) / exact < 1.6


def test_a_close_case_is_settled_by_xla(monkeypatch):
    X = np.zeros((9000, 1))
    for available, is_refused in ((0.98, True), (1.02, False)):
        monkeypatch.setattr(memory, "available_bytes", lambda _, a=available: a * 8 * 9000**2)
        monkeypatch.setattr(memory, "peak_bytes", lambda *_: 1.3 * 8 * 9000**2)
        lower = jax.jit(lambda X: GP.kernel.gram(X)).lower
        if is_refused:
            pytest.raises(ValueError, lower, X).match("0.6 GB")
        else:
            assert lower(X).out_info.shape == (9000, 9000)


@pytest.mark.skipif(sys.platform != "linux", reason="It caps the address space, as Linux does.")
def test_refusals_and_their_advice_under_a_cap():
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent), "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, TESTS / "memory_job.py"], env=environment, timeout=400, check=True
    )
