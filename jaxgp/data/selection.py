"""A choice of columns, by position or by name."""

from typing import Any

from jaxgp.data.schema import Column

Chosen = tuple[int | str, ...]


def as_chosen(columns: Any) -> Chosen:
    """Checks one or several positions or names."""
    is_one = isinstance(columns, str) or not hasattr(columns, "__iter__")
    given = [columns] if is_one else columns
    chosen = [c.item() if getattr(c, "shape", None) == () else c for c in given]
    if not chosen or not all(type(c) in (int, str) for c in chosen):
        raise TypeError(
            f'columns must be positions or names, as in [0, 2] or "depth", but is {columns!r}.'
        )
    return tuple(chosen)


def has_names(chosen: Chosen | None) -> bool:
    """Whether any is a name."""
    return any(type(column) is str for column in chosen or ())


def resolved(chosen: Chosen, columns: tuple[Column, ...], last: Any) -> tuple[int, ...]:
    """Their positions among some columns. If those have no names, the positions found `last`."""
    names = [column.name for column in columns]
    if last and not any(names):
        return last
    if missing := [c for c in chosen if isinstance(c, str) and c not in names]:
        there = f"has {[name for name in names if name]}" if any(names) else "is not a table"
        raise ValueError(f"The model asks for the column {missing[0]!r}, but its X {there}.")
    return tuple(names.index(c) if isinstance(c, str) else c for c in chosen)


def positions(chosen: Any, width: int, who: str) -> list[int]:
    """Chosen positions, counted from 0."""
    if not chosen or not all(type(c) is int and -width <= c < width for c in chosen):
        raise ValueError(f"{who} asks for columns that X, with {width}, does not have.")
    return [column % width for column in chosen]
