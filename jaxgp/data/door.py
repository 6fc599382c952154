"""The one door for users' data, where its shapes, dtypes and masks are settled."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import arrays, rounding
from jaxgp.data.arrays import AnyArray, beside
from jaxgp.data.rows import Data
from jaxgp.modules import assemble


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
    if isinstance(y, np.ndarray):
        check(y if mask is None else np.ma.array(y, mask=~np.broadcast_to(mask, y.shape)))
    if isinstance(y_var, np.ndarray):
        y_var = seen(y_var, mask)
        arrays.require_finite(y_var, "y_var")
        arrays.require(y_var >= 0, y_var, "y_var", "A variance cannot be negative.")


def observe(
    X: Any,
    y: Any,
    y_var: Any,
    mask: Any,
    arguments: dict[str, Any],
    *,
    dtype: np.dtype,
    check: Callable[[np.ndarray, dict], None],
) -> Data:
    """Checks and converts observations, and leaves them on the device that they came from.

    Args:
        X: The inputs.
        y: The outputs.
        y_var: Known noise variances.
        mask: Where y is observed.
        arguments: The likelihood's per-row arguments.
        dtype: That of the computation.
        check: Refuses a y that the model cannot have produced with those arguments.
    """
    given, (X, shape), y = (X, y), arrays.as_rows(X), as_outputs(y)
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} rows but y has {len(y)}. Give one y for each row of X.")
    if len(X) == 0:
        raise ValueError("X and y have no rows. At least one is needed.")
    y_var = None if y_var is None else per_entry(y_var, "y_var", *y.shape)
    arguments = as_arguments(arguments, len(y), y.shape[1], dtype)
    if mask is not None:
        mask = per_entry(mask, "mask", *y.shape)
        if isinstance(mask, np.ndarray):
            arrays.require((mask == 0) | (mask == 1), mask, "mask", "It must be true or false.")
        mask = mask.astype(bool)
    if not arrays.is_traced(mask):
        _check_values(X, y, y_var, mask, lambda y: check(y, arguments))
    X = rounding.cast_points(X, dtype, "X", None if mask is None else mask.any(axis=1))
    y = rounding.cast_outputs(y, dtype, mask)
    y_var = None if y_var is None else rounding.cast(y_var, dtype)
    data = assemble(Data, X=X, y=y, y_var=y_var, mask=mask, arguments=arguments, shape=shape)
    return beside(data, *given)


def as_arguments(given: dict[str, Any], rows: int, outputs: int, dtype: np.dtype) -> dict:
    """Per-row arguments, each with one column or one for each output."""
    return {k: rounding.cast(per_entry(v, k, rows, outputs), dtype) for k, v in given.items()}


def as_inputs(X: Any, dtype: np.dtype, name: str = "X") -> AnyArray:
    """Checks points that come without observations. Rows of several axes keep their shape."""
    points, shape = arrays.as_rows(X, name)
    arrays.require_finite(points, name)
    points = rounding.cast_points(points, dtype, name)
    return beside(points.reshape(len(points), *shape) if shape else points, X)


def require_shape(shape: tuple[int, ...], data: Data) -> None:
    """Refuses new rows of several axes that are not shaped as the data's."""
    if shape not in ((), data.shape):
        raise ValueError(
            f"Each row of X has shape {shape}, but the model was fitted on rows of shape "
            f"{data.shape or data.X.shape[-1:]}."
        )


def locate(X: Any, data: Data, columns: tuple[str, ...] | None = None) -> Array:
    """Checks test points, and puts them in the dtype of the training data."""
    points, width = arrays.as_real(arrays.in_order(X, columns), "X"), data.X.shape[-1]
    points, shape = arrays.as_rows(points.reshape(1) if points.ndim == 0 else points)
    require_shape(shape, data)
    if points.shape[1] != width:
        raise ValueError(
            f"X has {points.shape[1]} columns, but the model was fitted on {width}. "
            f"Give shape (m, {width}); one point is X[None]."
        )
    arrays.require_finite(points, "X")
    return beside(rounding.cast_test_points(points, data.X, data.mask), X)
