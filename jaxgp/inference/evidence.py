"""The log marginal likelihood, and the problem that every solver is handed."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.arrays import beside, is_traced
from jaxgp.data import Data
from jaxgp.model import GP
from jaxgp.solvers.base import Problem, Solver


def pose(gp: GP, data: Data) -> tuple[Solver, Problem]:
    """Subtracts the mean and gathers the noise, once for every solver."""
    gp, data = gp.framed(data), data.cleaned()
    outputs = data.y.shape[1]
    noise = gp.noise_at(data.X)
    # A traced negative variance cannot be refused, and must not give a plausible answer.
    for part in (noise, *([] if data.y_var is None else [data.y_var])):
        noise = jnp.where(part < 0, jnp.nan, noise)
    noise = noise if data.y_var is None else noise + data.y_var
    residual = data.y - gp.mean_at(data.X, outputs)
    if data.mask is not None:
        residual = jnp.where(data.mask, residual, 0)
    mask = None if data.mask is None else data.mask[:, 0]
    return gp.solver, Problem(gp.kernel, data.X, residual, noise[:, 0], mask)


def prepare(gp: GP, X: Any, y: Any, y_var: Any, mask: Any) -> Data:
    """Checks a call's arguments, and that the solver has room for them."""
    if not isinstance(gp, GP):
        raise TypeError(f"gp must be a jaxgp.GP, as in GP(kernel), but is a {type(gp).__name__}.")
    data = gp.observe(X, y, y_var, mask)
    gp.solver.check(len(data.X), data.X.dtype)
    return data


def require_success(gp: GP, evidence: Array) -> None:
    """Raises in a bare call where a traced one is left with NaN."""
    if not is_traced(evidence) and math.isnan(np.asarray(evidence)):
        raise ValueError(gp.solver.failure())


@jax.jit
def evidence(gp: GP, data: Data) -> Array:
    """`log_marginal_likelihood` of data that is already checked."""
    solver, problem = pose(gp, data)
    return solver.evidence(problem)


def log_marginal_likelihood(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """log N(y; m(X), K + σ²I + diag(y_var)), the total over all points.

    It has derivatives of every order in `gp`, `X`, `y` and `y_var`. With the default solver it
    costs n³/3 flops, or n³ with its gradient.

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
    value = evidence(gp, beside(prepare(gp, X, y, y_var, mask), X, y))
    require_success(gp, value)
    return value
