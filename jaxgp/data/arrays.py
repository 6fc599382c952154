"""Turning what users hold into real arrays, and refusing what cannot be."""

import datetime
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxgp.data import frames
from jaxgp.precision import to_host

# Concrete values stay in NumPy until a compiled program takes them; traced ones are JAX arrays.
AnyArray = Any

_EPOCH, _DAY = np.datetime64(0, "D"), np.timedelta64(1, "D")


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def column_names(value: Any) -> tuple[str, ...] | None:
    """The names of a table's columns."""
    table = frames.columns_of(value)
    return None if table is None else tuple(table)


def is_missing(item: Any) -> bool:
    """Whether one element of an array of Python objects is."""
    is_nan = isinstance(item, float) and math.isnan(item)
    return item is None or is_nan or type(item).__name__ in ("NAType", "NaTType")


def _number(item: Any, name: str) -> float:
    """One element of an array of Python objects."""
    if is_missing(item):
        return np.nan
    item = item.to_timestamp() if hasattr(item, "to_timestamp") else item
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
    elif isinstance(value, jax.Array):
        array = to_host(value)
    elif (parts := frames.split_mask(value))[1] is not None:
        array = np.where(parts[1], np.nan, as_real(parts[0], name))
    elif table := frames.columns_of(value):
        array = np.stack([as_real(c, f"{name}[{key!r}]") for key, c in table.items()], axis=1)
    else:
        try:
            array = np.asarray(frames.as_array(getattr(value, "magnitude", value)))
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


def as_rows(X: Any, name: str = "X") -> tuple[AnyArray, tuple[int, ...]]:
    """`as_points`, with rows of several axes flattened; and the shape of such a row, or else ()."""
    X = as_real(X, name)
    if X.ndim < 3:
        return as_points(X, name), ()
    return as_points(X.reshape(len(X), math.prod(X.shape[1:])), name), X.shape[1:]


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


def beside(tree: Any, *inputs: Any) -> Any:
    """Puts host arrays back on the device that the caller's were committed to, or on each."""
    for given in inputs:
        if isinstance(given, jax.Array) and not is_traced(given) and given.committed:
            place = given.sharding
            if isinstance(place, NamedSharding):
                place = NamedSharding(place.mesh, PartitionSpec())
            with jax.enable_x64(True):
                return jax.device_put(tree, place)
    return tree
