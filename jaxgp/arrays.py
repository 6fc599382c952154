"""Turning what users hold into real arrays, and refusing what cannot be."""

import datetime
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Concrete values stay in NumPy until a compiled program takes them; traced ones are JAX arrays.
AnyArray = Any

ENABLE_X64 = 'Enable float64 with jax.config.update("jax_enable_x64", True) and pass float64 data.'
_EPOCH, _DAY = np.datetime64(0, "D"), np.timedelta64(1, "D")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def default_float() -> np.dtype:
    """float64 if JAX's x64 flag is on, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a data frame's columns."""
    if type(value).__name__ == "LazyFrame":
        raise TypeError("A LazyFrame has no values yet. Pass frame.collect().")
    return tuple(map(str, value.columns)) if hasattr(value, "columns") else None


def in_order(X: Any, columns: tuple[str, ...] | None) -> Any:
    """A data frame, or one row of a pandas frame, with its columns in the order of another's."""
    if columns is None:
        return X
    labels = list(getattr(X, "columns", ()))
    if not labels and hasattr(X, "iloc") and len(X) == len(columns) > 1:
        labels = list(X.index) if set(map(str, X.index)) & set(columns) else []
    names = tuple(map(str, labels))
    if not names or names == columns:
        return X
    if not set(columns) <= set(names):
        raise ValueError(f"X has the columns {names}, but the model was fitted on {columns}.")
    return X[[labels[names.index(name)] for name in columns]]


def _number(item: Any, name: str) -> float:
    """One element of an array of Python objects."""
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return np.nan
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        return item.timestamp() / 86400
    if isinstance(item, datetime.date | np.datetime64):
        return float((np.datetime64(item) - _EPOCH) / _DAY)
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(item) / _DAY)
    if isinstance(item, str | bytes | complex) or not hasattr(item, "__float__"):
        raise TypeError(f"{name} must hold real numbers, but holds {item!r}. Encode it as numbers.")
    return float(item)


def as_real(value: Any, name: str) -> AnyArray:
    """A numeric array. Dates become days since 1970 in UTC, and durations become days."""
    if type(value) is np.ndarray or isinstance(value, jax.core.Tracer):
        array: AnyArray = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(value.mask, np.nan, as_real(value.data, name))
    elif names := column_names(value):
        if len(set(names)) < len(names):
            raise ValueError(f"{name} has repeated column names: {names}. Rename them.")
        array = np.stack([as_real(value[c], f"{name}[{c!r}]") for c in value.columns], axis=1)
    else:
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths.") from error
    kind = array.dtype.kind
    if kind in "Mm":
        return (array - _EPOCH if kind == "M" else array) / _DAY
    if kind == "O":
        return np.array([_number(item, name) for item in array.flat]).reshape(array.shape)
    if kind in "USc":
        what = "complex values" if kind == "c" else "text"
        raise TypeError(f"{name} must hold real numbers, but holds {what}. Encode it as numbers.")
    return array


def as_points(X: Any, name: str = "X") -> AnyArray:
    """Points as an `(n, d)` array."""
    X = as_real(X, name)
    if X.ndim not in (1, 2) or X.shape[1:] == (0,):
        raise ValueError(f"{name} must have shape (n,) or (n, d), but has shape {X.shape}.")
    return X[:, None] if X.ndim == 1 else X


def float_type(*arrays: AnyArray) -> np.dtype:
    """The widest float type among the arrays, at least float32 and at most what JAX allows."""
    sizes = [a.dtype.itemsize for a in arrays if a.dtype.kind in "fV"]
    return np.dtype(np.float32) if sizes and max(sizes) <= 4 else default_float()


def require(holds: np.ndarray, array: np.ndarray, name: str, advice: str) -> None:
    """Raises an error that names the first row in which a condition fails."""
    if not holds.all():
        where = tuple(np.argwhere(~holds)[0])
        row = f" in row {where[0]}" if where else ""
        raise ValueError(f"{name} is {array[where]}{row}. {advice}")


def require_finite(array: AnyArray, name: str, advice: str = "Remove or fill that row.") -> None:
    """Refuses NaN and infinity in a concrete array."""
    if isinstance(array, np.ndarray):
        require(np.isfinite(array), array, name, f"It must be finite. {advice}")


def loses_digits(array: AnyArray, dtype: np.dtype) -> bool:
    """Whether casting to `dtype` is ours to do, and can round."""
    wide = array.dtype.itemsize > 4 or array.dtype.kind in "iu"
    return isinstance(array, np.ndarray) and dtype == np.float32 and wide and array.size > 0


def choose_origin(array: np.ndarray) -> np.ndarray:
    """A float32 offset for each column that lies far from 0 for its range, and 0 for the rest."""
    low, high = array.min(axis=0).astype(float), array.max(axis=0).astype(float)
    centre = (low + high) / 2
    return np.where(np.abs(centre) > 4 * (high - low), centre, 0).astype(np.float32)


def narrow(array: AnyArray, dtype: np.dtype, origin: AnyArray | None = None) -> AnyArray:
    """Casts to `dtype`, subtracting the origin first, while the digits are still there."""
    if origin is not None:
        on_host = isinstance(array, np.ndarray) and not is_traced(origin)
        array = array - (np.asarray(origin, float) if on_host else origin)
    return array if array.dtype == dtype else array.astype(dtype)


def require_held(points: np.ndarray, origin: np.ndarray | None, name: str) -> None:
    """Refuses points that float32 would blur or merge."""
    exact = points.astype(float) if origin is None else points - origin.astype(float)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    error, spread = np.abs(rounded - exact).max(axis=0), np.ptp(exact, axis=0)
    blurred = (error > 1e-4 * spread) & (spread > 1e-14 * np.abs(points).max(axis=0))

    def distinct(rows: np.ndarray) -> int:
        mix = np.sqrt(np.arange(1, rows.shape[1] + 1)) / np.where(spread > 0, spread, 1)
        return len(np.unique(np.einsum("nd,d->n", rows - rows[0], mix).round(13)))

    if blurred.any() or distinct(rounded.astype(float)) < 0.75 * distinct(exact):
        raise ValueError(f"float32 cannot tell the rows of {name} apart. {ENABLE_X64}")


def cast_floats(tree: Any, dtype: np.dtype) -> Any:
    """The pytree with its floating leaves in `dtype`."""

    def cast(leaf: Any) -> Any:
        is_done = isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type
        is_float = not is_done and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def beside(tree: Any, *inputs: Any) -> Any:
    """Puts host arrays back on the device that the caller's arrays were committed to."""
    for given in inputs:
        if isinstance(given, jax.Array) and not is_traced(given) and given.committed:
            devices = given.devices()
            return jax.device_put(tree, *devices) if len(devices) == 1 else tree
    return tree
