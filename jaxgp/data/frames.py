"""Tables and their columns, from any library that Narwhals reads, as NumPy arrays."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

_PLAIN = np.ndarray, np.generic, jax.Array, jax.core.Tracer, list, tuple, range, int, float, str


def _wrapped(value: Any) -> Any:
    """A frame or a series in Narwhals's form, or else None."""
    if value is None or isinstance(value, _PLAIN):
        return None
    import narwhals as nw  # Arrays alone never pay for this.

    try:
        found = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"A table has repeated column names. Rename them. {error}") from None
    if isinstance(found, nw.LazyFrame):
        raise TypeError("A LazyFrame has no values yet. Pass frame.collect().")
    if isinstance(found, nw.DataFrame | nw.Series):
        return found
    return _wrapped(value.to_series()) if hasattr(value, "to_series") else None  # A pandas Index


def columns_of(value: Any) -> dict[str, Any] | None:
    """The columns of a data frame, an astropy table or a dict, by name."""
    if type(value) is dict or hasattr(value, "colnames"):
        return {str(name): column for name, column in value.items()}
    frame = _wrapped(value)
    if not hasattr(frame, "iter_columns"):
        return None
    return {str(column.name): column.to_native() for column in frame.iter_columns()}


def as_array(value: Any) -> Any:
    """A series as a NumPy array, with its times in UTC. Anything else is left as it is."""
    series = _wrapped(value)
    if series is None:
        return value
    if str(getattr(value, "dtype", "")).startswith("period"):
        return np.asarray(value.array.to_timestamp())
    if getattr(series.dtype, "time_zone", None):
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return series.to_numpy()


def declared_levels(value: Any) -> list | None:
    """The levels that a categorical series declares, or None for any other kind."""
    dtype = getattr(_wrapped(value), "dtype", None)
    for holder in (getattr(value, "dtype", None), dtype):
        if isinstance(levels := getattr(holder, "categories", None), Collection):
            return list(levels)
    return [] if type(dtype).__name__ == "Categorical" else None


def unit_of(value: Any) -> str | None:
    """The unit of an astropy or pint quantity."""
    unit = getattr(value, "units", None) or getattr(value, "unit", None)
    return str(unit) or None if unit is not None and hasattr(value, "to") else None


def split_mask(value: Any) -> tuple[Any, np.ndarray | None]:
    """A NumPy or astropy masked array's values, and where it is masked."""
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.data), np.ma.getmaskarray(value)
    return (value.unmasked, value.mask) if hasattr(value, "unmasked") else (value, None)


def require_aligned(**given: Any) -> None:
    """Refuses pandas objects whose indexes have the same labels in another order."""
    columns = {f"{k}[{c!r}]": v for k, t in given.items() if type(t) is dict for c, v in t.items()}
    indexes = [(k, v.axes[0]) for k, v in (columns | given).items() if hasattr(v, "axes")]
    for name, index in indexes[1:]:
        first, ours = indexes[0]
        is_shuffled = len(index) == len(ours) and not index.equals(ours)
        if is_shuffled and index.isin(ours).all() and ours.isin(index).all():
            raise ValueError(
                f"{first} and {name} have the same index labels in different orders. To pair rows "
                f"by label, pass {name}.loc[{first}.index]; by position, {name}.to_numpy()."
            )
