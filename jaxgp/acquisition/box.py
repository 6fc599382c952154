"""The space that is searched: a box, some of whose columns are integers or categories."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from jaxgp.extend import Module, as_real, cast, column_names, is_traced, result_dtype

# Points are the same if no continuous column differs by more than this share of its range.
SAME = 1e-5
Names = tuple[str, ...]


def as_columns(given: Any, name: str, width: int) -> tuple[int, ...]:
    """Checks positions among this many columns."""
    columns = np.ravel(list(given) if hasattr(given, "__len__") else given).tolist()
    if not all(type(column) is int and -width <= column < width for column in columns):
        raise ValueError(
            f"{name} must list positions of columns, from 0 to {width - 1}, but is {given!r}."
        )
    return tuple(column % width for column in columns)


def by_name(value: Any, what: str, names: Names, *, is_row: bool = True) -> tuple[Any, Names]:
    """A table, or one row as a dict or a series, in the order of `names`, or else in its own."""
    is_keyed = isinstance(value, Mapping) or is_row and hasattr(value, "keys")
    own = tuple(value.keys()) if is_keyed else column_names(value)
    if not own or not all(isinstance(name, str) for name in own):
        return value, names
    if names and set(own) != set(names):
        raise ValueError(f"{what} has the names {own}, but the earlier ones were {names}.")
    names = names or own
    return np.stack([as_real(value[name], what) for name in names], axis=-1), names


def is_any(points: Any) -> bool:
    """Whether some optional points were given."""
    return points is not None and len(points) > 0


class Box(Module):
    """Checked bounds. Its methods take NumPy or JAX arrays, whose last axis is the columns.

    Attributes:
        lower: The least value of each column.
        upper: The greatest.
        integers: The columns that hold whole numbers.
        categories: Those whose whole numbers are labels, in no order.
    """

    lower: Any
    upper: Any
    integers: tuple[int, ...] = eqx.field(static=True)
    categories: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        integers: Sequence[int],
        categories: Sequence[int],
        dtype: np.dtype,
    ):
        sides = as_real(lower, "lower"), as_real(upper, "upper")
        if any(side.squeeze().ndim > 1 for side in sides):
            raise ValueError("lower and upper each take one number for each column, and no pairs.")
        low, high = (cast(side.reshape(-1), dtype) for side in sides)
        if low.shape != high.shape or not len(low):
            raise ValueError(
                f"lower has {len(low)} entries and upper {len(high)}; they must match, with one "
                "for each column."
            )
        self.lower, self.upper = low, high
        self.integers = tuple(sorted(set(as_columns(integers, "integers", len(low)))))
        self.categories = tuple(sorted(set(as_columns(categories, "categories", len(low)))))
        if both := set(self.integers) & set(self.categories):
            raise ValueError(f"Column {min(both)} is in both integers and categories.")
        if is_traced(low, high):
            return
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.all((low < high) & np.isfinite(high - low)):
                raise ValueError(
                    f"lower {low} must be finite and below upper {high} in {low.dtype}. "
                    "Leave out a setting that does not vary."
                )
        for column in np.flatnonzero(self.is_whole & ((low % 1 != 0) | (high % 1 != 0))):
            raise ValueError(
                f"Column {column} holds whole numbers, but its bounds are {low[column]} and "
                f"{high[column]}."
            )

    @property
    def is_category(self) -> np.ndarray:
        """For each column, whether it is."""
        return np.isin(range(len(self.lower)), self.categories)

    @property
    def is_whole(self) -> np.ndarray:
        """For each column, whether it is an integer or a category."""
        return np.isin(range(len(self.lower)), self.integers + self.categories)

    @property
    def span(self) -> Any:
        """Each column's range, or its number of values."""
        return self.upper - self.lower + self.is_whole

    def rows(self, X: Any, name: str) -> Any:
        """A caller's points as an `(n, d)` array. One point may come without its axis."""
        points, width = as_real(X, name), len(self.lower)
        if points.ndim > 2 or points.shape[-1:] != (width,) and (width > 1 or points.ndim == 2):
            raise ValueError(f"{name} must have shape (n, {width}), but has {points.shape}.")
        return cast(points.reshape(-1, width), self.lower.dtype)

    def require_resolved(self, *given: Any) -> None:
        """Refuses a box too narrow for the dtype in which a caller with these data gets points."""
        if is_traced(self) or result_dtype(self.lower.dtype, *given) != np.float32:
            return
        if np.any(np.spacing(np.abs(self.lower).astype(np.float32)) > 1e-3 * self.span):
            raise ValueError(
                f"The point would be float32, which cannot resolve the box from {self.lower} to "
                f"{self.upper}. Subtract a round number, or call it outside jit with NumPy arrays."
            )

    def from_unit(self, unit: Any) -> Any:
        """The points that those of the unit cube stand for. Whole values get equal shares."""
        offset = unit * self.span
        if self.is_whole.any():
            xp = offset.__array_namespace__()
            offset = xp.where(self.is_whole, xp.floor(offset), offset)
        return self.lower + offset

    def clipped(self, X: Any) -> Any:
        """The nearest points within the bounds."""
        return X.clip(self.lower, self.upper)

    def to_unit(self, X: Any) -> Any:
        """The middle of the part of the unit cube that stands for each point."""
        return (X - self.lower + self.is_whole.astype(X.dtype) / 2) / (self.span + (self.span == 0))

    def are_same(self, X: Any, Z: Any, tolerance: float = SAME) -> Any:
        """For each of the points X and each of Z, whether they are the same."""
        limit = tolerance * self.span * ~self.is_whole
        return (abs(X[..., :, None, :] - Z[..., None, :, :]) <= limit).all(axis=-1)
