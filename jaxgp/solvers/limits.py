"""What solvers refuse: too much rounding, too little memory, and a mesh that is none."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp.solvers.problem import Problem

# At this `Symmetric.limit`, the worst mean is off by about its exact standard deviation.
MOST_ROUNDING = 0.25


def float32_limit(problem: Problem, below: float = 0.0) -> Array | None:
    """The `Symmetric.limit` of an exact solver, past which float64 would give another answer.

    Data whose noise is no more than `below` of its prior variance has none, and gets jitter.
    """
    if problem.X.dtype != np.float32:
        return None
    return jnp.where(problem.is_noise_free(below), np.float32(np.inf), np.float32(MOST_ROUNDING))


def require_mesh(mesh: Mesh | None) -> None:
    """Refuses anything but a mesh or None."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, but is {mesh!r}.")


@functools.cache
def _memory() -> float:
    """The bytes that the default device has."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else np.inf
    )


def require_memory(solver: object, needed: float, size: str, advice: str) -> None:
    """Refuses a job of that many bytes if the device lacks them."""
    if needed > 2**30 and needed > _memory():
        raise ValueError(
            f"{type(solver).__name__} needs {needed / 1e9:,.0f} GB for {size}, and the device has "
            f"{_memory() / 1e9:,.0f} GB. {advice}"
        )
