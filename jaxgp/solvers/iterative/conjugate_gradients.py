"""Preconditioned conjugate gradients, with Lanczos quadrature on the same iterations.

Vectors are the rows of `(k, n)` arrays throughout.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Operator = Callable[[Array], Array]

# log x = ∫ t (1 / (1 + t) - 1 / (x + t)) d(log t), and the trapezoid rule is good to 1e-11 on it.
_SPACING = 0.75
_SHIFTS = np.exp(np.arange(-30, 48, _SPACING))
# How large rounding may leave the true residual, once the recurrence has met its tolerance.
_ROUNDING = {"float32": 1e-2, "float64": 1e-3}


class Solved(NamedTuple):
    """The outcome of conjugate gradients on A x = b, with a preconditioner P.

    Attributes:
        solution: Each x.
        residual: The largest √(rᵀP⁻¹r / bᵀx), for r = b - A x. Where P is near A, that is the
            relative error of x in the norm of A.
        iterations: How many products it took.
        converged: Whether it met the tolerance, or came as near as rounding lets any solver.
        quadratic: Each bᵀA⁻¹b, as 2 bᵀx - xᵀAx, which errs only by the square of x's error.
        log_form: Each cᵀ log(P^-½ A P^-½) c, for c = P^-½ b, by Lanczos quadrature.
    """

    solution: Array
    residual: Array
    iterations: Array
    converged: Array
    quadratic: Array
    log_form: Array


def _dot(A: Array, B: Array) -> Array:
    return jnp.sum(A * B, axis=1, keepdims=True)


def conjugate_gradients(
    multiply: Operator,
    precondition: Operator,
    B: Array,
    tolerance: float,
    steps: int,
    guess: Array | None = None,
    *,
    verify: bool = True,
) -> Solved:
    """Solves for each row of B, until the residual is under `tolerance`. It has no derivative.

    From a `guess`, `log_form` means nothing. Without `verify`, a last product is saved, which only
    a tolerance near rounding error needs.

    The Lanczos matrix T is never formed: e₁ᵀ(T + t)⁻¹e₁ has a scalar recurrence for each shift t.
    """
    size = jnp.max(jnp.abs(B), axis=1, keepdims=True)
    size = jnp.where(size > 0, size, 1)  # Squares of the raw values could leave float32's range.
    B, shifts = B / size, _SHIFTS.astype(B.dtype)

    def is_open(X: Array, rz: Array) -> Array:
        return rz > tolerance**2 * _dot(B, X)

    def step(carry: tuple) -> tuple:
        count, X, R, D, rz, (excess, share, resolvent) = carry
        moving, AD = is_open(X, rz), multiply(D)
        pivot = jnp.where(moving, _dot(D, AD) / rz, jnp.inf)
        pivot = jnp.where(pivot > 0, pivot, jnp.nan)  # A is not positive definite.
        X, R = X + D / pivot, R - AD / pivot
        Z = precondition(R)
        new = _dot(R, Z)
        beta, kept = jnp.where(moving, new / rz, 0), 1 / (1 + excess / pivot)
        lanczos = shifts + beta * excess * kept, share * beta * kept**2
        return count + 1, X, R, Z + beta * D, new, (*lanczos, resolvent + share * kept / pivot)

    X, R = (0 * B, B) if guess is None else (guess / size, B - multiply(guess / size))
    Z, nothing = precondition(R), jnp.zeros((len(B), len(shifts)), B.dtype)
    norm = _dot(R, Z)
    start = jnp.int32(0), X, R, Z, norm, (nothing + shifts, nothing + 1, nothing)
    count, X, R, _, rz, lanczos = lax.while_loop(
        lambda carry: (carry[0] < steps) & is_open(carry[1], carry[4]).any(), step, start
    )
    # The recurrence drifts from the true residual, in float32 by a lot.
    R = B - multiply(X) if verify else R
    found = _dot(R, precondition(R)) if verify else rz
    squared = jnp.where(norm == 0, 0, jnp.abs(found / _dot(B, X)))
    log_mean = _SPACING * jnp.sum(shifts * (1 / (1 + shifts) - lanczos[2]), axis=1)
    residual = jnp.sqrt(squared.max())
    converged = ~is_open(X, rz).any() & (residual <= max(2 * tolerance, _ROUNDING[B.dtype.name]))
    quadratic, norm = ((a * size**2)[:, 0] for a in (_dot(X, B + R), norm))
    return Solved(X * size, residual, count, converged, quadratic, norm * log_mean)
