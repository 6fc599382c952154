import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

# Nearly all of the tests' time is compilation, which JAX's disk cache saves on a rerun.
CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR", Path(__file__).parent.parent / ".jax_cache")
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

settings.register_profile("quick", max_examples=10, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    lines = (Path(__file__).parent / "slow.txt").read_text().splitlines()
    slow = tuple(line for line in lines if line and not line.startswith("#"))
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(slow):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def x64(request):
    """Tests run with x64 on, so that references in JAX are exact, unless their `mode` differs."""
    mode = request.getfixturevalue("mode") if "mode" in request.fixturenames else "x64 on"
    if mode != "float32" and jax.default_backend() == "tpu":
        pytest.skip("TPUs have no float64")
    with jax.enable_x64(mode == "x64 on"):
        yield


@pytest.fixture(params=["float32", "x64 on"])
def mode(request):
    """A module may override this to add "x64 off", in which models still compute in float64."""
    return request.param


@pytest.fixture
def dtype(mode, monkeypatch):
    """What models compute in. float32 is made their default, as it is on a TPU."""
    if mode == "float32":
        monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    return np.float32 if mode == "float32" else np.float64


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """A context manager that yields a list with an entry for each program compiled inside it."""

    @contextlib.contextmanager
    def count():
        seen = []

        def listen(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        yield seen
        jax.monitoring.unregister_event_duration_listener(listen)

    return count
