"""The log marginal likelihood, and what is said when it cannot be found."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import Data
from jaxgp.data.arrays import is_traced
from jaxgp.data.rounding import USE_FLOAT64
from jaxgp.inference.problems import build_problem, inference_of, observations_of
from jaxgp.kernels import Derivatives
from jaxgp.kernels.derivatives import too_rough
from jaxgp.model import GP, active_rows, admit, smaller
from jaxgp.precision import FLOAT32, Program, to_host


def has_failed(result: Array) -> bool:
    """Whether a result can be read, and has NaN in it."""
    return not is_traced(result) and bool(np.isnan(to_host(result)).any())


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
        causes.insert(0, inference_of(gp).failure())
    raise ValueError(" Or else: ".join(causes))


def evidence_from(gp: GP, data: Data, start: Any) -> tuple[Array, Any]:
    """The evidence, by way of `Inference.evidence` if the likelihood is not Gaussian."""
    regression = build_problem(gp, data)
    if gp.is_gaussian:
        return regression.evidence(), None
    return inference_of(gp).evidence(regression, observations_of(gp, data), start)


def evidence(gp: GP, data: Data) -> Array:
    """`log_marginal_likelihood` of data that is already checked."""
    return evidence_from(gp, data, None)[0]


_evidence = Program(evidence, advise=smaller)


def log_marginal_likelihood(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Float[Array, ""]:
    """log N(y; m(X), K + σ²I + diag(y_var)), the total over all points.

    With another likelihood or `Inducing` it is a lower bound, the ELBO, unless by `Laplace()`.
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
    model, data = admit(gp, X, y, y_var, mask)
    value = _evidence(data.X.dtype, model, active_rows(gp, data), given=(X, y))
    require_success(gp, value)
    return value
