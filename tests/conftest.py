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


@pytest.fixture(autouse=True)
def x64(request):
    """Tests run in float64, unless they ask for `dtype`, which runs them with x64 off as well."""
    wide = "dtype" not in request.fixturenames or request.getfixturevalue("dtype") == np.float64
    if wide and jax.default_backend() == "tpu":
        pytest.skip("TPUs have no float64")
    with jax.enable_x64(wide):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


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
