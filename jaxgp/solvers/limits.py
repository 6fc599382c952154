"""What solvers refuse: too much rounding, and settings that make no sense."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp.linalg.platforms import per_platform
from jaxgp.solvers.problem import Problem

# At this `Symmetric.limit`, the worst mean is off by about its exact standard deviation.
MOST_ROUNDING = 0.25


def float32_limit(problem: Problem, below: float = 0.0) -> Array | None:
    """The `Symmetric.limit` of an exact solver, past which float64 would give another answer.

    Data whose noise is no more than `below` of its prior variance has none, and gets jitter.
    """
    if problem.X.dtype != np.float32:
        return None
    # A solve that inverts its diagonal blocks errs more, and so is allowed less.
    most = per_platform(jnp.float32, lambda plan: MOST_ROUNDING / (2 if plan.is_coarse else 1))
    return jnp.where(problem.is_noise_free(below), np.float32(np.inf), most)


def require_count(value: object, name: str, least: int = 1) -> int:
    """Refuses anything but a whole number, from `least` up."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, but is {value!r}.")
    return int(value)


def require_mesh(mesh: Mesh | None) -> None:
    """Refuses anything but a mesh or None."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, but is {mesh!r}.")
