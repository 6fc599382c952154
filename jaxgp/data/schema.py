"""What each column of X and y is, and how later data is brought to the same form."""

import dataclasses
import datetime
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgp.data import categories, frames
from jaxgp.data.arrays import AnyArray, as_real, is_missing, is_traced


class Column(NamedTuple):
    """One column.

    Attributes:
        name: Its own, if it has one.
        kind: "number"; "date", as days since 1970; "duration", as days; or "category".
        unit: That of a quantity.
        levels: The labels of a category, each of which is held as its position here.
    """

    name: str | None = None
    kind: str = "number"
    unit: str | None = None
    levels: tuple = ()

    @property
    def is_plain(self) -> bool:
        """Whether it is numbers with no unit."""
        return self.kind == "number" and self.unit is None


class Columns(NamedTuple):
    """The columns of X or of y, and whether they came as a table, and so are matched by name."""

    each: tuple[Column, ...] = ()
    is_table: bool = False

    @property
    def names(self) -> tuple[str, ...] | None:
        """Those of a table."""
        return tuple(str(column.name) for column in self.each) if self.is_table else None

    def counts(self) -> tuple[int, ...]:
        """How many levels each has, which is 0 unless it is a category."""
        return tuple(len(column.levels) for column in self.each)


class Schema(NamedTuple):
    """The columns of X and of y. Either is empty if that was a plain array."""

    inputs: Columns = Columns()
    outputs: Columns = Columns()

    @staticmethod
    def named(names: Any) -> "Schema":
        """That of a table of numbers."""
        return Schema(Columns(tuple(map(Column, names)), True))

    def anonymous(self) -> "Schema | None":
        """All that a program needs, so that tables which differ in their labels share it."""
        counts = self.inputs.counts()
        each = (Column(None, "category", None, (None,) * n) if n else Column() for n in counts)
        return Schema(Columns(tuple(each))) if any(counts) else None


@dataclasses.dataclass(frozen=True)
class Encoded:
    """What `encoded` returns."""

    values: Any


def encoded(X: Any) -> Any:
    """Marks an array as the model's own numbers: days since 1970, and the numbers of levels.

    >>> days = np.array(["1970-01-02", "1970-01-03"], "datetime64[D]")
    >>> posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(), 0.0), days, [4, 7])
    >>> posterior.mean(jaxgp.encoded([2])).round(6).tolist()
    [7.0]
    """
    return Encoded(X)


def _kind(array: np.ndarray) -> str:
    """Of one column. Text counts as a category."""
    if array.dtype.kind != "O":
        return {"M": "date", "m": "duration", "U": "category", "S": "category"}.get(
            array.dtype.kind, "number"
        )
    if any(isinstance(item, str | bytes) for item in array.flat):
        return "category"
    first = next((item for item in array.flat if not is_missing(item)), None)
    if isinstance(first, datetime.date | np.datetime64) or hasattr(first, "to_timestamp"):
        return "date"
    return "duration" if isinstance(first, datetime.timedelta | np.timedelta64) else "number"


def _mismatch(label: str, found: Column, known: Column) -> TypeError:
    given, wanted = (
        "plain numbers" if c.is_plain else f"in {c.unit}" if c.unit else f"{c.kind} values"
        for c in (found, known)
    )
    advice = "Pass it as it was then."
    if found.is_plain:
        advice += " For days, counted from 1970 if they are dates, pass jaxgp.encoded(X)."
    return TypeError(f"{label} is {given}, but was {wanted} when the model was fitted. {advice}")


def _category(values: Any, declared: Any, label: str, known: Column | None, is_new: bool) -> tuple:
    labels = categories.as_labels(values)
    levels = known.levels if known else ()
    if is_new and declared is None and not levels:
        categories.require_category(labels, label)
    if is_new:
        found = categories.sorted_levels(labels, declared)
        levels += tuple(level for level in found if level not in levels)
    return categories.as_codes(labels, levels, label), Column(kind="category", levels=levels)


def _column(
    raw: Any, label: str, known: Column | None, *, is_new: bool, is_input: bool
) -> tuple[AnyArray, Column]:
    """One column's numbers, and what it is. Only a new data set may differ from a `known` one."""
    if is_traced(raw):
        return raw, known or Column()
    if unit := frames.unit_of(raw):
        if known and known.unit:
            try:
                raw, unit = raw.to(known.unit), known.unit
            except (TypeError, ValueError) as error:
                raise _mismatch(label, Column(unit=unit), known) from error
        values, found = as_real(raw, label), Column(unit=unit)
    else:
        array = frames.as_array(raw)
        array = array if isinstance(array, np.ndarray) else np.asarray(array)
        declared, kind = frames.declared_levels(raw), _kind(array)
        is_labels = declared is not None or kind == "category"
        if is_input and (
            known.levels if known and not is_new else is_labels or known and known.levels
        ):
            return _category(array, declared, label, known, is_new)
        if kind == "category" and is_input:
            raise _mismatch(label, Column(kind="text"), known or Column())
        if kind == "category":
            categories.require_category(categories.as_labels(array), label)
        values = as_real(array, label)
        found = Column(kind=kind, unit=known.unit if known and kind == "number" else None)
    if not is_new and known and found[1:] != known[1:]:
        raise _mismatch(label, found, known)
    return values, found


def _is_scalar(item: Any) -> bool:
    return isinstance(item, str) or not hasattr(item, "__len__") or getattr(item, "ndim", 1) == 0


def _split(value: Any, width: int) -> tuple[list, bool]:
    """The columns of what is no table, and whether it is one row, given without its axis."""
    if frames.as_array(value) is not value and (width < 2 or len(value) != width):
        return [value], False
    array = value if hasattr(value, "ndim") and not hasattr(value, "iloc") else None
    if array is None or not (frames.unit_of(array) or isinstance(array, np.ndarray)):
        array = np.asarray(value)
        array = np.asarray(value, object) if array.dtype.kind in "US" else array
    is_row = array.ndim == 0 or array.ndim == 1 and len(array) == width > 1
    if array.ndim > 2:
        return [], False
    array = array.reshape(1, -1) if is_row else array[:, None] if array.ndim == 1 else array
    return [array[:, j] for j in range(array.shape[1])], is_row


def _is_labelled_row(value: Any, names: tuple[str, ...]) -> bool:
    """Whether it is a pandas row with all of these several names."""
    return len(names) > 1 and set(names) <= set(map(str, getattr(value, "keys", list)()))


def _in_order(table: dict[str, Any], names: tuple[str, ...], name: str) -> dict[str, Any]:
    """A table's columns with the model's names. A single output may have any name."""
    if name == "y" and len(table) == len(names) == 1:
        return table
    if not set(names) <= set(table):
        raise ValueError(
            f"{name} has the columns {tuple(table)}, but the model was fitted on {names}."
        )
    return {key: table[key] for key in names}


def read(value: Any, name: str, known: Columns, *, is_new: bool) -> tuple[AnyArray, Columns]:
    """X or y as numbers, with its columns.

    Args:
        value: What the user passed. If it is traced or `encoded`, it is taken as it is.
        name: "X" or "y". Only the first has categories.
        known: The model's columns. They are matched by name if both are tables.
        is_new: Whether this is a training set. One with other columns is then read afresh.
    """
    if isinstance(value, Encoded):
        return as_real(value.values, name), known
    is_numbers = type(value) is np.ndarray and value.dtype.kind in "fiub"
    is_plain = all(column.is_plain for column in known.each)
    if is_numbers and is_plain:
        return value, Columns() if is_new else known
    table, is_row = frames.columns_of(value), False
    if table is None and is_traced(value) or isinstance(value, jax.Array) and is_plain:
        return as_real(value, name), known
    if table == {}:
        raise ValueError(f"{name} has no columns. If it was read from a file, check the separator.")
    names = known.names or ()
    labels: list[str | None]
    if table is None and _is_labelled_row(value, names):
        table = {str(key): item for key, item in value.items()}
    if table and all(map(_is_scalar, table.values())):
        table = {
            key: item * np.ones(1) if frames.unit_of(item) else [item]
            for key, item in table.items()
        }
        is_row = name == "y"
    if table is not None:
        if names and (set(names) == set(table) or not is_new):
            table = _in_order(table, names, name)
        elif names:
            known = Columns()
        labels, pieces = list(table), list(table.values())
    else:
        try:
            pieces, is_row = _split(value, 0 if is_new else len(known.each))
        except ValueError:
            pieces = []
        own = getattr(value, "name", None) if len(pieces) == 1 else None
        labels = [None if own in (None, "") else str(own)] * len(pieces)
    if not pieces:
        return as_real(value, name), Columns()

    expected: Any = known.each if len(known.each) == len(pieces) else [None] * len(pieces)
    if not (is_new or known.each):
        expected = [Column()] * len(pieces)
    found = [
        _column(raw, f"{name}[{key!r}]" if key else name, old, is_new=is_new, is_input=name == "X")
        for raw, key, old in zip(pieces, labels, expected, strict=True)
    ]
    if len({np.shape(values) for values, _ in found}) > 1 or np.ndim(found[0][0]) != 1:
        raise ValueError(f"Each column of {name} must be a vector, and all of one length.")
    array = (jnp if is_traced(pieces) else np).stack([values for values, _ in found], axis=1)
    each = tuple(column._replace(name=key) for (_, column), key in zip(found, labels, strict=True))
    if table is None and all(column == Column() for column in each):
        each = ()
    if is_row or table is None and len(pieces) == 1 and np.ndim(value) < 2:
        array = array.reshape(-1 if np.ndim(value) else ())
    return array, Columns(each, table is not None)
