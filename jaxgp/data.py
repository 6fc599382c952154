"""The one place where the shapes, dtypes and masks of observations are settled."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import arrays, rounding
from jaxgp.arrays import AnyArray, beside
from jaxgp.modules import Module, assemble, evolve


class Data(Module):
    """Checked observations, in the dtype of the computation.

    Attributes:
        X: The inputs, of shape `(n, d)`.
        y: The outputs, of shape `(n, p)`.
        y_var: Known noise variances, of shape `(n, 1)` or `(n, p)`.
        mask: Where y is observed, likewise.
        exposure: What multiplies the rate of each count, of shape `(n, 1)` or `(n, p)`.
    """

    X: Array
    y: Array
    y_var: Array | None = None
    mask: Array | None = None
    exposure: Array | None = None

    def map_rows(self, function: Any, *others: "Data") -> "Data":
        """Applies a function to each array that has a row for each observation."""
        rows = [(d.X, d.y, d.y_var, d.mask, d.exposure) for d in (self, *others)]
        X, y, y_var, mask, exposure = jax.tree.map(function, *rows)
        return evolve(self, X=X, y=y, y_var=y_var, mask=mask, exposure=exposure)

    def observed(self) -> Array:
        """The mask, which is all true if none was given."""
        return jnp.ones((len(self.X), 1), bool) if self.mask is None else self.mask

    def cleaned(self) -> "Data":
        """The data with harmless values wherever the mask is false."""
        if self.mask is None:
            return self
        live = self.mask.any(axis=1)
        # As a gather it runs once. XLA would repeat a `where` for each entry of the kernel matrix.
        source = jnp.where(live, jnp.arange(len(live)), jnp.argmax(live))
        X = jnp.where(live.any(), self.X, jnp.nan_to_num(self.X))[source]
        y, y_var = jax.tree.map(lambda a: jnp.where(self.observed(), a, 0), (self.y, self.y_var))
        exposure = None if self.exposure is None else jnp.where(self.mask, self.exposure, 1)
        return evolve(self, X=X, y=y, y_var=y_var, exposure=exposure)

    def padded(self, rows: int) -> "Data":
        """The data with masked rows added at the end, to make `rows` in all."""
        on_host = isinstance(self.X, np.ndarray) and not arrays.is_traced(self)
        xp: Any = np if on_host else jnp
        mask = xp.ones((len(self.X), 1), bool) if self.mask is None else self.mask

        def extend(array: Array) -> Array:
            return xp.concatenate(
                [array, xp.zeros((rows - len(array), array.shape[1]), array.dtype)]
            )

        return evolve(self, mask=mask).map_rows(extend)


def bucket(n: int) -> int:
    """The padded size for n rows. Data that grows passes through O(log n) of these sizes."""
    step = max(64, 2 ** (n.bit_length() - 4))
    return -(-n // step) * step


def per_entry(value: Any, name: str, rows: int, outputs: int) -> AnyArray:
    """One value for each row, as a column, or one for each entry of y."""
    array = arrays.as_real(value, name)
    if array.ndim == 0 and name != "mask":
        return (np if isinstance(array, np.ndarray) else jnp).broadcast_to(array, (rows, 1))
    if array.shape not in ((rows,), (rows, 1), (rows, outputs)):
        entries = f", or shape {rows, outputs}" if outputs > 1 else ""
        raise ValueError(
            f"{name} has shape {array.shape}, but needs one value for each of {rows} rows{entries}."
        )
    return array.reshape(rows, -1)


def as_exposure(value: Any, rows: int, outputs: int) -> AnyArray:
    """Checks exposures."""
    array = per_entry(value, "exposure", rows, outputs)
    if isinstance(array, np.ndarray):
        arrays.require((array > 0) & (array < np.inf), array, "exposure", "It must be positive.")
    return array


def log_exposure(exposure: Array | None) -> Array | float:
    """What an exposure adds to the latent values that a likelihood sees."""
    return 0.0 if exposure is None else jnp.log(exposure)


def as_outputs(y: Any) -> AnyArray:
    """Outputs as an `(n, p)` array."""
    if isinstance(y, list | tuple) and all(isinstance(row, list | tuple | np.ndarray) for row in y):
        for index, row in enumerate(y):
            if np.shape(row) != np.shape(y[0]):
                raise ValueError(
                    f"y has {np.size(row)} values in row {index}, but {np.size(y[0])} in row 0. "
                    "Fill the gaps with NaN and pass mask=np.isfinite(y)."
                )
    return arrays.as_points(y, "y")


def _check_values(X: AnyArray, y: AnyArray, y_var: AnyArray, mask: AnyArray, check: Any) -> None:
    """Refuses bad values among those that are observed and can be read."""

    def seen(array: AnyArray, where: AnyArray) -> AnyArray:
        return array if where is None or arrays.is_traced(array) else np.where(where, array, 0)

    arrays.require_finite(seen(X, None if mask is None else mask.any(axis=1)[:, None]), "X")
    y = seen(y, mask)
    arrays.require_finite(y, "y", "To skip such rows, pass mask=np.isfinite(y).")
    if check is not None and isinstance(y, np.ndarray):
        check(y)
    if isinstance(y_var, np.ndarray):
        y_var = seen(y_var, mask)
        arrays.require_finite(y_var, "y_var")
        arrays.require(y_var >= 0, y_var, "y_var", "A variance cannot be negative.")


def observe(
    X: Any,
    y: Any,
    y_var: Any = None,
    mask: Any = None,
    *,
    dtype: np.dtype,
    exposure: Any = None,
    check: Callable[[np.ndarray], None] | None = None,
) -> Data:
    """Checks and converts observations.

    Args:
        X: The inputs.
        y: The outputs.
        y_var: Known noise variances.
        mask: Where y is observed.
        dtype: That of the computation.
        exposure: What multiplies the rate of each count.
        check: Refuses values of y that the model cannot have produced.
    """
    X, y = arrays.as_points(X), as_outputs(y)
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} rows but y has {len(y)}. Give one y for each row of X.")
    if len(X) == 0:
        raise ValueError("X and y have no rows. At least one is needed.")
    y_var = None if y_var is None else per_entry(y_var, "y_var", *y.shape)
    exposure = None if exposure is None else as_exposure(exposure, *y.shape)
    if mask is not None:
        mask = per_entry(mask, "mask", *y.shape)
        if isinstance(mask, np.ndarray):
            arrays.require((mask == 0) | (mask == 1), mask, "mask", "It must be true or false.")
        mask = mask.astype(bool)
    if not arrays.is_traced(mask):
        _check_values(X, y, y_var, mask, check)
    X = rounding.cast_points(X, dtype, "X", None if mask is None else mask.any(axis=1))
    y = rounding.cast_outputs(y, dtype, mask)
    y_var, exposure = (None if a is None else rounding.cast(a, dtype) for a in (y_var, exposure))
    return assemble(Data, X=X, y=y, y_var=y_var, mask=mask, exposure=exposure)


def locate(X: Any, data: Data, columns: tuple[str, ...] | None = None) -> Array:
    """Checks test points, and puts them in the dtype of the training data."""
    points, width = arrays.as_real(arrays.in_order(X, columns), "X"), data.X.shape[-1]
    points = arrays.as_points(points.reshape(1) if points.ndim == 0 else points)
    if points.shape[1] != width:
        raise ValueError(
            f"X has {points.shape[1]} columns, but the model was fitted on {width}. "
            f"Give shape (m, {width}); one point is X[None]."
        )
    arrays.require_finite(points, "X")
    return beside(rounding.cast_test_points(points, data.X, data.mask), X)
