"""The seam between models and solvers: the questions that a Gaussian process answers."""

import abc
import functools
import os
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxgp.kernels.base import Kernel
from jaxgp.linalg.gaussian import draw
from jaxgp.parameters import Parameterized
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import Moments, State

# From a vector of hyperparameters to the problem that it describes.
Pose = Callable[[Array], Problem]
# At this `Symmetric.limit`, the worst mean is off by about its exact standard deviation.
MOST_ROUNDING = 0.25


class Solver(Parameterized):
    """A way to compute with a Gaussian process.

    Attributes:
        is_cubic: Whether a sample of the rows is far cheaper, so that starts are raced on one.
        iterates: Whether a prediction can fail although conditioning did not.
    """

    is_cubic: ClassVar[bool] = False
    iterates: ClassVar[bool] = False

    @abc.abstractmethod
    def condition(self, problem: Problem) -> State:
        """Does the work that all predictions share."""

    def evidence(self, problem: Problem) -> Array:
        """The log marginal likelihood, summed over the outputs."""
        return self.condition(problem).evidence

    def leave_one_out(self, problem: Problem) -> Moments:
        """`State.leave_one_out`, where it is to be differentiated and no state is at hand."""
        return self.condition(problem).leave_one_out(problem)

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        """K α and α, for α = (K + diag(noise))⁻¹ residual: the step that `Laplace` repeats."""
        mean = self.condition(problem).mean(problem, problem.X)
        white = problem.kernel.white(problem.X)[:, None]
        weights = (problem.residual - mean) / (problem.noise[:, None] + white)
        return mean + white * weights, problem.masked(weights.T).T

    @property
    def has_curvature(self) -> bool:
        """Whether it answers `score`."""
        return False

    def score(self, pose: Pose, free: Array) -> tuple[Array, Array, Array]:
        """The evidence of `pose(free)`, its gradient by that vector, and its curvature.

        The curvature is a positive semi-definite stand-in for minus the Hessian.
        """
        raise TypeError(f"{type(self).__name__} has no curvature.")

    def least_gain(self, rows: Array) -> Array:
        """The nats that a step of a fit must promise. The evidence is a sum over the rows."""
        return 1e-6 * rows

    def least_noise(self, rows: Array) -> Array:
        """The least noise that a fit may have, as a share of the prior variance."""
        return 2.5 / MOST_ROUNDING * rows * jnp.finfo(rows.dtype).eps

    def pilot_rows(self, rows: int) -> int | None:
        """How many rows an exact fit should take, if one is to give a fit with this its start."""
        return None

    def placed(self, problem: Problem) -> "Solver":
        """This solver, with any points that it takes from the data chosen."""
        return self

    def moved(self, move: Callable[[Array], Array]) -> "Solver":
        """This solver, with a function applied to any points that it has."""
        return self

    def suited_to(self, kernel: Kernel) -> "Solver":
        """This solver, or one with the settings that the kernel's present values call for."""
        return self

    def check(self, rows: int, dtype: np.dtype) -> None:
        """Refuses a problem that cannot fit in memory, before anything is compiled."""

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        """Draws from the zero-mean prior, of shape `(num, m)`."""
        return draw(key, kernel.square(X), kernel.diagonal(X), num)

    def failure(self) -> str:
        """Why a result came out as NaN."""
        return (
            "The covariance matrix is not positive definite, even with jitter. Check that the "
            "kernel is a valid covariance function, that it, the mean and the noise are finite at "
            "every row, and that the noise is not negative."
        )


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


def require_memory(solver: Solver, needed: float, size: str, advice: str) -> None:
    """Refuses a job of that many bytes if the device lacks them."""
    if needed > 2**30 and needed > _memory():
        raise ValueError(
            f"{type(solver).__name__} needs {needed / 1e9:,.0f} GB for {size}, and the device has "
            f"{_memory() / 1e9:,.0f} GB. {advice}"
        )
