"""The one door for users' data, where its shapes, dtypes and masks are settled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import arrays, frames, rounding
from jaxgp.data.arrays import AnyArray, beside
from jaxgp.data.rows import Data
from jaxgp.data.schema import Columns, Schema, read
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


def _require_even(y: Any) -> None:
    if isinstance(y, list | tuple) and all(isinstance(row, list | tuple | np.ndarray) for row in y):
        for index, row in enumerate(y):
            if np.shape(row) != np.shape(y[0]):
                raise ValueError(
                    f"y has {np.size(row)} values in row {index}, but {np.size(y[0])} in row 0. "
                    "Fill the gaps with NaN and pass mask=np.isfinite(y)."
                )


def _like_outputs(value: Any, outputs: Columns, name: str) -> Any:
    """A mask or known variances, with a table's columns in y's order, and in y's unit squared."""
    if len(names := outputs.names or ()) > 1 and set(arrays.column_names(value) or ()) == set(
        names
    ):
        return read(value, name, Schema.named(names).inputs, is_new=True)[0]
    if frames.unit_of(value) and outputs.each and outputs.each[0].unit:
        return read(value**0.5, f"The square root of {name}", outputs, is_new=False)[0] ** 2
    values, hidden = frames.split_mask(value)
    return value if hidden is None or name != "mask" else values & ~hidden


class Table(NamedTuple):
    """X, y, y_var and the mask as numbers, and what their columns were."""

    X: Any
    y: Any
    y_var: Any
    mask: Any
    schema: Schema


def tabulate(X: Any, y: Any, y_var: Any, mask: Any, known: Schema | None, *, is_new: bool) -> Table:
    """Reads labelled data. The masked entries of a masked y join the mask."""
    frames.require_aligned(X=X, y=y, y_var=y_var, mask=mask)
    _require_even(y)
    known, table = known or Schema(), frames.columns_of(y)
    is_masked = any(frames.split_mask(part)[1] is not None for part in (table or {"": y}).values())
    X, inputs = read(X, "X", known.inputs, is_new=is_new)
    y, outputs = read(y, "y", known.outputs, is_new=is_new)
    if y_var is not None or mask is not None:
        order = outputs if is_new else known.outputs
        y_var, mask = _like_outputs(y_var, order, "y_var"), _like_outputs(mask, order, "mask")
    if is_masked and np.ndim(y) in (1, 2):
        seen = ~np.isnan(y.reshape(len(y), -1))
        mask = seen if mask is None else seen & per_entry(mask, "mask", *seen.shape).astype(bool)
    return Table(X, y, y_var, mask, Schema(inputs, outputs))


def require_present(X: AnyArray, inputs: Columns, observed: AnyArray = None) -> None:
    """Refuses an empty cell of a table, by the name of its column."""
    if inputs.names and isinstance(X, np.ndarray) and X.ndim == 2 and not np.isfinite(X).all():
        for column, name in zip(X.T, inputs.names, strict=True):
            seen = column if observed is None else np.where(observed, column, 0)
            arrays.require_finite(seen, "X", f"Remove that row, or fill its {name!r}.")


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
    table: Table,
    given: tuple,
    arguments: dict[str, Any],
    *,
    dtype: np.dtype,
    check: Callable[[np.ndarray, dict], None],
) -> Data:
    """Checks and converts observations, and leaves them on the device that they came from.

    Args:
        table: The observations.
        given: X and y as they were passed.
        arguments: The likelihood's per-row arguments.
        dtype: That of the computation.
        check: Refuses a y that the model cannot have produced with those arguments.
    """
    (X, shape), y = arrays.as_rows(table.X), arrays.as_points(table.y, "y")
    y_var, mask = table.y_var, table.mask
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
        require_present(X, table.schema.inputs, None if mask is None else mask.any(axis=1))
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


def locate(X: Any, data: Data, schema: Schema | None = None) -> Array:
    """Checks test points, and puts them in the dtype of the training data."""
    inputs, width = (schema or Schema()).inputs, data.X.shape[-1]
    points = read(X, "X", inputs, is_new=False)[0]
    points, shape = arrays.as_rows(points.reshape(1) if points.ndim == 0 else points)
    require_shape(shape, data)
    if points.shape[1] != width:
        raise ValueError(
            f"X has {points.shape[1]} columns, but the model was fitted on {width}. "
            f"Give shape (m, {width}); one point is X[None]."
        )
    require_present(points, inputs)
    arrays.require_finite(points, "X")
    return beside(rounding.cast_test_points(points, data.X, data.mask), X)
