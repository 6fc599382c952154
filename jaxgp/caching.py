"""Keeping compiled programs from one process to the next."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_disk_cache(folder: str | os.PathLike = "~/.cache/jaxgp") -> None:
    """Turns on JAX's own disk cache, so that later runs of a script skip their compilation.

    It is the one call that changes JAX's settings, and it holds for all of this process's JAX code.
    Python still traces each program. Nothing is ever removed from the folder, which you may delete.

    Args:
        folder: Where the programs go. They are code that will be run, so no one else should be able
            to write there. A new folder is private.
    """
    path = Path(folder).expanduser().resolve()
    path.mkdir(0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX decides whether it has one at its first compilation.
