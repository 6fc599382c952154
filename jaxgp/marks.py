"""One hyperparameter: how it is declared, marked and checked.

A leaf always holds the natural value. What else is known about it (its role, whether it is unset or
fixed, its bounds and its prior) is a static `Mark` on the module that owns it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import as_real, is_traced, require, require_finite
from jaxgp.data.frames import unit_of
from jaxgp.linalg.internals import unrounded
from jaxgp.precision import FLOAT32, FLOAT64, default_dtype, usual_dtype

# A role gives a hyperparameter's units, and so its starting value and its range.
Role = Literal[
    "variance",  # y²
    "noise",  # y², a share of it
    "slope_variance",  # y² / x²
    "length",  # x
    "width",  # x, of a step
    "period",  # x, found by the periodogram
    "shape",  # a positive number near 1
    "smoothness",  # a Matérn kernel's
    "positive",  # any other positive number
    "center",  # x, of either sign
    "anchor",  # a center that is taken from the data and then left alone
    "level",  # y, of either sign
    "slope",  # y / x, of either sign
    "span",  # the width of x, which is taken from the data and then left alone
    "points",  # rows of x
    "mixing",  # y, of either sign, with a row for each output
    "angle",  # degrees
    "real",  # any other number
    "count",  # data: a whole number, from 0 up
    "limit",  # data: y, or an infinity
    "weight",  # an array that has no mark, such as a network's
]
_SIGNED = (
    "center",
    "anchor",
    "level",
    "slope",
    "points",
    "mixing",
    "angle",
    "real",
    "limit",
    "weight",
)
# A small relative error in one of these can be a large one in the model.
_LOCATIONS = ("period", "center", "anchor", "points", "real")
_MAY_VANISH = ("variance", "noise", "slope_variance")


@dataclasses.dataclass(frozen=True)
class Mark:
    """What is known about a hyperparameter besides its value.

    `estimated` is for a coefficient of the mean that a fit has tuned. A posterior estimates such a
    one from its own data, and counts its uncertainty. A kernel's value that is `per_output` has a
    leading axis, with an entry for each independent output.
    """

    role: Role = "real"
    unset: bool = False
    fixed: bool = False
    bounds: tuple[Any, Any] | None = None
    prior: Callable[[Array], Array] | None = None
    estimated: bool = False
    per_output: bool = False

    @property
    def positive(self) -> bool:
        return self.role not in _SIGNED

    @property
    def stays_float64(self) -> bool:
        """Whether the value keeps its digits even in a caller's transformation with x64 off.

        The others become float32 there, as any parameter does, so that optax can train them.
        """
        return not self.unset and (
            self.role in _LOCATIONS or self.fixed and self.role not in ("noise", "weight")
        )

    def placeholder(self, shape: tuple[int, ...] = ()) -> Any:
        """What an unset value evaluates as. Mixing weights that were 0, or alike, would stay so."""
        if self.role == "mixing" and shape:
            return np.tri(shape[0], shape[1])
        return float(self.positive)


@dataclasses.dataclass(frozen=True)
class Marked:
    """A value on its way into a constructor, from `fixed` or `param`."""

    value: Any
    mark: Mark


def fixed(value: Any) -> Any:
    """Marks a hyperparameter that is never tuned.

    >>> jaxgp.unconstrain(kernels.Periodic(period=jaxgp.fixed(1.0)))[0].keys()
    dict_keys(['lengthscale', 'variance'])
    """
    if value is None:
        raise ValueError("fixed needs a value, as in fixed(1.0).")
    return Marked(value, Mark(fixed=True))


def _hashable(side: np.ndarray) -> Any:
    return tuple(side.tolist()) if side.ndim else side.item()


def param(
    value: Any = None,
    *,
    bounds: tuple[Any, Any] | None = None,
    prior: Any = None,
) -> Any:
    """Gives a hyperparameter bounds or a prior.

    Args:
        value: The starting value. Without one it is taken from the data.
        bounds: `(lower, upper)`: numbers, one a column, or None for an open side.
        prior: The log density of the natural value, or a distribution with a `log_prob`, such as
            NumPyro's, whose support gives default bounds. A fit then finds the MAP.

    >>> gp = jaxgp.GP(kernels.RBF(lengthscale=jaxgp.param(2.0, bounds=(1, 3))))
    >>> float(jaxgp.unconstrain(gp)[0]["kernel.lengthscale"])  # The logit of the middle.
    0.0
    """
    if hasattr(prior, "log_prob"):
        support = getattr(prior, "support", None)
        ends = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
        is_limited = ends[1] is not None or ends[0] is not None and np.any(ends[0])
        bounds, prior = ends if bounds is None and is_limited else bounds, prior.log_prob
    if prior is not None and not callable(prior):
        raise TypeError(
            f"prior must be a log-density function that JAX can trace, such as "
            f"jax.scipy.stats.norm.logpdf, or a NumPyro distribution, but is {prior!r}."
        )
    if bounds is not None:
        if not hasattr(bounds, "__len__") or len(bounds) != 2:
            raise ValueError(f"bounds must be a pair (lower, upper), but is {bounds!r}.")
        low, high = (
            np.asarray(limit if side is None else side, float)
            for side, limit in zip(bounds, (-np.inf, np.inf), strict=True)
        )
        if not np.all(low < high):
            raise ValueError(f"bounds {bounds} must have lower < upper. Use fixed for one value.")
        bounds = (_hashable(low), _hashable(high))
    return Marked(value, Mark(bounds=bounds, prior=prior))


def hyperparameter(role: Role, *, per_column: bool = False) -> Any:
    """Declares a field of a `Parameterized` module as a hyperparameter, unset by default.

    Args:
        role: Its units, from which its starting value and range follow.
        per_column: Whether it may have one value for each column of X.

    >>> class Offset(kernels.Kernel):
    ...     variance: jax.Array = jaxgp.hyperparameter("variance")
    >>> Offset(2.0)
    Offset(variance=2)
    """
    return eqx.field(default=None, metadata={"role": role, "per_column": per_column})


def require_role(value: np.ndarray, role: Role, name: str) -> None:
    """Refuses a value that nothing with this role can have."""
    require_finite(np.where(np.isinf(value), 0, value) if role == "limit" else value, name, "")
    if role == "count":
        require(
            (value >= 0) & (value % 1 == 0), value, name, "It must be a whole number, from 0 up."
        )
    elif role in _MAY_VANISH:
        require(value >= 0, value, name, "A variance cannot be negative.")
    elif role not in _SIGNED:
        require(value > 0, value, name, "It must be positive.")


def settle(given: Any, role: Role, name: str, shape: tuple[int, ...] = ()) -> tuple[Array, Mark]:
    """Checks a constructor's argument, and splits it into a leaf and a mark."""
    value, mark = (given.value, given.mark) if isinstance(given, Marked) else (given, Mark())
    mark = dataclasses.replace(
        mark, role=role, unset=value is None, fixed=mark.fixed or role in ("anchor", "span")
    )
    if unit := unit_of(value):
        raise TypeError(f"{name} is in {unit}. Give it as a plain number, in the data's own units.")
    value = as_real(mark.placeholder(shape) if value is None else value, name)
    if is_traced(value):
        return (value if value.dtype.kind == "f" else value.astype(usual_dtype())), mark
    require_role(value, role, name)
    if role in _MAY_VANISH and not value.any():
        mark = dataclasses.replace(mark, fixed=True)
    if mark.bounds and not mark.unset:
        inside = (value >= mark.bounds[0]) & (value <= mark.bounds[1])
        shown = np.broadcast_to(value, inside.shape)
        require(inside, shown, name, f"It must lie within its bounds {mark.bounds}.")
    return as_leaf(value, mark), mark


def as_leaf(value: np.ndarray, mark: Mark) -> Any:
    """A concrete value as a model holds it, with all its digits."""
    value = value.astype(FLOAT32 if value.dtype == FLOAT32 else FLOAT64)
    if value.dtype == FLOAT32 or usual_dtype() == FLOAT64:
        with jax.transfer_guard_host_to_device("allow"):
            return jnp.asarray(value)
    return unrounded(value) if mark.stays_float64 and default_dtype() == FLOAT64 else value
