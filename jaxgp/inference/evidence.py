"""The log marginal likelihood, and the problem that every solver is handed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.arrays import beside, is_traced
from jaxgp.data import Data, log_exposure
from jaxgp.kernels import Derivatives
from jaxgp.kernels.base import terms, walk
from jaxgp.kernels.derivatives import too_rough
from jaxgp.kernels.outputs import count_outputs
from jaxgp.model import GP
from jaxgp.precision import FLOAT32, Program
from jaxgp.rounding import USE_FLOAT64
from jaxgp.solvers import Dense, Solver, StateSpace
from jaxgp.solvers.kronecker import Kronecker
from jaxgp.solvers.laplace import Laplace
from jaxgp.solvers.outputs import Separate, Stacked
from jaxgp.solvers.problem import Problem


def _is_kronecker(gp: GP, data: Data) -> bool:
    """Whether correlated outputs have the covariance K ⊗ B + I ⊗ diag(noise)."""
    is_one_term = len(terms(gp.kernel)) == 1 and not any(
        part.is_white or isinstance(part, Derivatives) for part in walk(gp.kernel)
    )
    is_even = gp.is_gaussian and data.y_var is None and not callable(gp.noise_variance)
    is_whole = data.mask is None or data.mask.shape[1] == 1
    return isinstance(gp.solver, Dense) and is_one_term and is_even and is_whole


def _for_outputs(gp: GP, data: Data, noise: Array) -> Solver:
    """The model's solver, wrapped if the outputs cannot share its work."""
    outputs, described = data.y.shape[1], count_outputs(gp.kernel, data.X.shape[1])
    if described not in (None, outputs):
        raise ValueError(
            f"The kernel describes {described} outputs, but each row of y has {outputs}. Give y "
            f"the shape (n, {described}), and mask what was not observed."
        )
    if described and isinstance(gp.solver, StateSpace):
        raise TypeError("StateSpace cannot use Coregion or Derivatives. Use another solver.")
    if described:
        return Stacked(Kronecker() if _is_kronecker(gp, data) else gp.solver)
    are_alike = gp.is_gaussian and noise.shape[1] == data.observed().shape[1] == 1
    return gp.solver if outputs == 1 or are_alike else Separate(gp.solver)


def pose(gp: GP, data: Data) -> tuple[Solver, Problem]:
    """Subtracts the mean and gathers the noise, once for every solver."""
    data = data.cleaned()
    noise = gp.noise_at(data.X, data.y.shape[1])
    # A traced negative variance cannot be refused, and must not give a plausible answer.
    for part in (noise, *([] if data.y_var is None else [data.y_var])):
        noise = jnp.where(part < 0, jnp.nan, noise)
    noise = noise if data.y_var is None else noise + data.y_var
    solver = _for_outputs(gp, data, noise)
    mean = gp.mean_at(data.X, data.y.shape[1])
    residual = data.y - mean if data.mask is None else jnp.where(data.mask, data.y - mean, 0)
    noise, mask = jax.tree.map(
        lambda a: a[:, 0] if solver is gp.solver else jnp.broadcast_to(a, data.y.shape),
        (noise, data.mask),
    )
    if not gp.is_gaussian:
        solver = Laplace(solver, gp.likelihood, data.y, mean + log_exposure(data.exposure))
    return solver, Problem(gp.kernel, data.X, residual, noise, mask)


def require_room(gp: GP, data: Data, rows: int) -> None:
    """Refuses a problem of this many rows that cannot fit in memory."""
    if data.y.shape[1] > 1 and count_outputs(gp.kernel, data.X.shape[1]):
        rows *= 2 if _is_kronecker(gp, data) else data.y.shape[1]
    gp.solver.check(rows, data.X.dtype)


def prepare(gp: GP, X: Any, y: Any, y_var: Any, mask: Any) -> Data:
    """Checks a call's arguments, and that the solver has room for them."""
    if not isinstance(gp, GP):
        raise TypeError(f"gp must be a jaxgp.GP, as in GP(kernel), but is a {type(gp).__name__}.")
    data = gp.observe(X, y, y_var, mask)
    require_room(gp, data, len(data.X))
    return data


def has_failed(result: Array) -> bool:
    """Whether a result can be read, and has NaN in it."""
    return not is_traced(result) and bool(np.isnan(np.asarray(result)).any())


def require_success(gp: GP, result: Array) -> None:
    """Raises in a bare call where a traced one is left with NaN."""
    if not has_failed(result):
        return
    causes = [gp.solver.failure()]
    if gp.compute_dtype == FLOAT32:
        causes.insert(0, f"float32 cannot resolve so little noise in so many rows. {USE_FLOAT64}.")
    if isinstance(gp.kernel, Derivatives):
        causes.insert(0, str(too_rough(gp.kernel.kernel)))
    if not gp.is_gaussian:
        causes.insert(0, "The search for the likelihood's mode did not converge.")
    raise ValueError(" Or else: ".join(causes))


def evidence(gp: GP, data: Data) -> Array:
    """`log_marginal_likelihood` of data that is already checked."""
    solver, problem = pose(gp, data)
    return solver.evidence(problem)


_evidence = Program(evidence)


def log_marginal_likelihood(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """log N(y; m(X), K + σ²I + diag(y_var)), the total over all points.

    With another likelihood it is Laplace's approximation, and with `Inducing` a lower bound. It has
    derivatives of every order in `gp`, `X`, `y` and `y_var`. With the default solver it costs
    n³/3 flops, or n³ with its gradient.

    Args:
        gp: The model.
        X: The inputs, of shape `(n,)` or `(n, d)`.
        y: The outputs, of shape `(n,)` or `(n, p)`.
        y_var: Known noise variances, added to the model's own.
        mask: True where y is observed. What lies under a false entry has no effect.

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> round(float(jaxgp.log_marginal_likelihood(gp, [0.0], [0.0])), 4)
    -1.2655
    """
    data = beside(prepare(gp, X, y, y_var, mask), X, y)
    value = _evidence(data.X.dtype, gp, data, given=(X, y))
    require_success(gp, value)
    return value
