"""The seam between models and solvers: the questions that a Gaussian process answers."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.kernels.base import Kernel, Mapped, terms
from jaxgp.linalg.gaussian import draw
from jaxgp.linalg.matrices import Index, Symmetric
from jaxgp.linalg.primitives import map_rows, matmul
from jaxgp.parameters import Parameterized


class Problem(eqx.Module):
    """Zero-mean regression with Gaussian noise: each column of `residual` is N(0, K + diag(noise)).

    Attributes:
        kernel: Gives K.
        X: The inputs, of shape `(n, d)`. Masked rows hold harmless values.
        residual: The outputs less the prior mean, of shape `(n, p)`. Masked rows hold 0.
        noise: The noise variances, of shape `(n,)`.
        mask: Which rows are observed, or None for all.
    """

    kernel: Kernel
    X: Array
    residual: Array
    noise: Array
    mask: Array | None

    def masked(self, values: Array, fill: float = 0) -> Array:
        """An array whose last axis runs over the rows, with `fill` in the masked ones."""
        return values if self.mask is None else jnp.where(self.mask, values, fill)

    def term(self, index: int | None) -> Kernel:
        """One term of the kernel's sum, or the whole kernel."""
        return self.kernel if index is None else terms(self.kernel)[index]

    def covariance(self) -> "Covariance":
        """K + diag(noise)."""
        kernel, X = self.kernel, self.X
        while isinstance(kernel, Mapped):  # A network then runs once a row, not once a tile.
            X, kernel = kernel.transform(X), kernel.kernel
        return Covariance(kernel, X, self.noise, self.mask)


class Covariance(Symmetric):
    """K + diag(noise), computed a block at a time."""

    kernel: Kernel
    X: Array
    noise: Array
    mask: Array | None

    def block(self, rows: Index, columns: Index) -> Array:
        return self.kernel.cross(self.X[rows], self.X[columns])

    def diagonal(self) -> Array:
        return self.kernel.diagonal(self.X) + self.noise

    def scale(self) -> Array:
        variances = self.kernel.diagonal(self.X)
        if self.mask is None:
            return jnp.mean(variances)
        return jnp.sum(variances, where=self.mask) / jnp.maximum(
            self.mask.sum(dtype=self.X.dtype), 1
        )

    def live(self) -> Array | None:
        return self.mask


def left_out(residual: Array, weights: Array, precision: Array) -> tuple[Array, Array]:
    """Each residual's mean and variance given the others, from A⁻¹ residual and A⁻¹'s diagonal."""
    return residual - weights / precision[:, None], 1 / precision


class State(eqx.Module):
    """What a solver keeps of a conditioned problem. Each method takes that problem again.

    Attributes:
        evidence: The log marginal likelihood; NaN if conditioning failed.
        jitter: What had to be added to a diagonal.
    """

    evidence: Array
    jitter: Array

    @abc.abstractmethod
    def mean(self, problem: Problem, X: Array) -> Array:
        """The posterior mean, of shape `(m, p)`."""

    @abc.abstractmethod
    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> tuple[Array, Array]:
        """The mean with the variances `(m,)` or the covariance `(m, m)`, of one term or of all."""

    @abc.abstractmethod
    def leave_one_out(self, problem: Problem) -> tuple[Array, Array]:
        """The mean `(n, p)` and variance `(n,)` of each residual given all the others."""

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        """Joint draws, of shape `(num, m, p)`."""
        mean, covariance = self.predict(problem, X, full_cov=True)
        draws = draw(key, covariance, jnp.mean(problem.kernel.diagonal(X)), num * mean.shape[1])
        return mean + draws.reshape(num, mean.shape[1], len(X)).transpose(0, 2, 1)

    def extended(self, solver: "Solver", problem: Problem, start: Array, count: int) -> "State":
        """The state of `problem`, whose `count` rows from `start` were masked or absent in ours."""
        return solver.condition(problem)


class Expansion(State):
    """A posterior whose mean is a weighted sum of basis functions, such as k(·, xᵢ).

    Attributes:
        weights: One row for each basis function, and one column for each output.
    """

    weights: Array

    def basis(self, problem: Problem, X: Array, term: int | None = None) -> Array:
        """The basis functions at each point."""
        return problem.masked(problem.term(term).cross(X, problem.X))

    @abc.abstractmethod
    def explained(self, problem: Problem, basis: Array, *, full_cov: bool) -> Array:
        """How much the data lowers the prior variances, or covariance, of the points in `basis`."""

    def mean(self, problem: Problem, X: Array) -> Array:
        return map_rows(
            lambda rows: matmul(self.basis(problem, rows), self.weights), X, len(self.weights)
        )

    def predict(
        self, problem: Problem, X: Array, *, full_cov: bool = False, term: int | None = None
    ) -> tuple[Array, Array]:
        kernel = problem.term(term)

        def moments(rows: Array) -> tuple[Array, Array]:
            basis = self.basis(problem, rows, term)
            prior = kernel.square(rows) if full_cov else kernel.diagonal(rows)
            spread = prior - self.explained(problem, basis, full_cov=full_cov)
            is_variance = jnp.eye(len(rows), dtype=bool) if full_cov else True
            return matmul(basis, self.weights), jnp.where(is_variance & (spread < 0), 0, spread)

        # Chunks are tall enough for the triangular solves to run at full speed.
        return moments(X) if full_cov else map_rows(moments, X, len(self.weights), least=512)


class Solver(Parameterized):
    """A way to compute with a Gaussian process.

    Attributes:
        has_curvature: Whether it answers `score`.
        is_cubic: Whether a sample of the rows is far cheaper, so that starts are raced on one.
    """

    has_curvature: ClassVar[bool] = False
    is_cubic: ClassVar[bool] = False

    @abc.abstractmethod
    def condition(self, problem: Problem) -> State:
        """Does the work that all predictions share."""

    def evidence(self, problem: Problem) -> Array:
        """The log marginal likelihood, summed over the outputs."""
        return self.condition(problem).evidence

    def leave_one_out(self, problem: Problem) -> tuple[Array, Array]:
        """`State.leave_one_out`, where it is to be differentiated and no state is at hand."""
        return self.condition(problem).leave_one_out(problem)

    def score(
        self, pose: Callable[[Array], tuple["Solver", Problem]], free: Array
    ) -> tuple[Array, Array, Array]:
        """The evidence as a function of a vector, its gradient, and its curvature.

        The curvature is a positive semi-definite stand-in for minus the Hessian. Only a solver that
        sets `has_curvature` is asked.

        Args:
            pose: From the vector to the solver and problem that it describes.
            free: The vector.
        """
        raise TypeError(f"{type(self).__name__} has no curvature.")

    def suited_to(self, kernel: Kernel) -> "Solver":
        """This solver, or one with the settings that the kernel's present values call for."""
        return self

    def check(self, rows: int, dtype: np.dtype) -> None:
        """Refuses a problem that cannot fit in memory, before anything is compiled."""

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        """Draws from the zero-mean prior, of shape `(num, m)`."""
        return draw(key, kernel.square(X), jnp.mean(kernel.diagonal(X)), num)

    def failure(self) -> str:
        """Why a result came out as NaN."""
        return (
            "The covariance matrix is not positive definite, even with jitter. Check that the "
            "kernel is a valid covariance function, that it, the mean and the noise are finite at "
            "every row, and that the noise is not negative."
        )

    @abc.abstractmethod
    def with_residual(self, problem: Problem, state: State, residual: Array) -> State:
        """A state whose `mean` is that of other outputs at the same inputs."""
