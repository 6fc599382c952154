"""A fit's hyperparameters as rows of a table, under names that a reader can follow."""

import collections
import html
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgp.data import Schema
from jaxgp.functions import Function
from jaxgp.kernels.columns import columns_seen
from jaxgp.model import GP
from jaxgp.parameters import Slot, show, slots

# An array with more entries than this is one row.
_MOST_ENTRIES = 64


class Row(NamedTuple):
    """One value, or a large array of them.

    Attributes:
        name: For a reader.
        slot: The hyperparameter that it belongs to.
        place: Its index within that.
        error: Its standard error, or NaN.
        side: -1 or 1 at a bound, and else 0.
        is_date: Whether it is days since 1970.
    """

    name: str
    slot: Slot
    place: tuple
    error: float
    side: int
    is_date: bool = False

    @property
    def value(self) -> np.ndarray:
        return np.asarray(self.slot.value)[self.place]

    @property
    def interval(self) -> tuple[float, float]:
        """Its 95% interval. That of a positive value is symmetric in the logarithm."""
        if self.value.ndim:
            return np.nan, np.nan
        reach = np.array([-1.96, 1.96]) * self.error
        with np.errstate(all="ignore"):
            is_log = self.slot.mark.positive
            low, high = self.value * np.exp(reach / self.value) if is_log else self.value + reach
        return float(low), float(high)

    @property
    def note(self) -> str:
        """How it was held."""
        is_anchor = self.slot.mark.role in ("anchor", "span")
        date = np.datetime64(round(float(self.value) * 1440), "m") if self.is_date else ""
        notes = {
            str(date): self.is_date,
            "not tuned": is_anchor,
            "fixed": self.slot.mark.fixed and not is_anchor,
            "with a prior": self.slot.mark.prior is not None,
            "at its lower bound": self.side < 0,
            "at its upper bound": self.side > 0,
        }
        return ", ".join(note for note, holds in notes.items() if holds)

    def cells(self) -> tuple[str, str, str, str]:
        """Its text. A value has six digits, or as many as reach the second of its error."""
        if self.value.ndim:
            return self.name, show(self.value), "", self.note
        digits = (
            12
            if self.slot.mark.stays_float64
            or self.slot.mark.role == "positive"
            and self.value > 1e3
            else 6
        )
        if 0 < self.error < np.inf and self.value:
            digits = max(
                6, 2 + math.floor(math.log10(abs(self.value))) - math.floor(math.log10(self.error))
            )
        error = "" if np.isnan(self.error) else f"± {float(f'{self.error:.2g}'):g}"
        return self.name, f"{self.value:.{digits}g}", error, self.note


def _names(found: list[Slot]) -> dict[str, str]:
    """A part of a kernel goes by its kind, which is numbered if there are several of it."""
    kinds = {}
    for name, _, mark, owner in found:
        if name.startswith("kernel.") and name.count(".") > 1 and mark.role != "weight":
            kind = owner.name if isinstance(owner, Function) else type(owner).__name__
            kinds[name.rpartition(".")[0]] = kind
    counts, seen, labels = collections.Counter(kinds.values()), collections.Counter[str](), {}
    for path, kind in kinds.items():
        seen[kind] += 1
        labels[path] = kind if counts[kind] == 1 else f"{kind}({seen[kind]})"
    parts = {slot.name: slot.name.rpartition(".") for slot in found}
    return {
        name: labels.get(path, path.removesuffix(".parameters")) + dot + field
        for name, (path, dot, field) in parts.items()
    }


def _text(label: Any) -> str:
    return str(label) if str(label).isprintable() else repr(label)


def _entries(
    slot: Slot, columns: tuple[str, ...] | None, outputs: tuple[str, ...] | None
) -> Iterator[tuple[str, tuple]]:
    """The label and the index of each entry."""
    shape = slot.value.shape
    if not shape or slot.value.size > _MOST_ENTRIES or slot.mark.role in ("points", "weight"):
        yield "", ()
        return
    axes = [list(map(str, range(size))) for size in shape]
    if columns and len(shape) == 1 + slot.mark.per_output and shape[-1] == len(columns):
        axes[-1] = list(map(_text, columns))
    if levels := getattr(slot.owner, "levels", None):
        axes[slot.mark.per_output] = list(map(_text, levels))
    if slot.mark.per_output or slot.name in ("mean", "noise_variance"):
        axes[0] = list(map(_text, outputs or (f"y{index}" for index in range(shape[0]))))
    for index in np.ndindex(shape):
        yield f"[{','.join(axis[i] for axis, i in zip(axes, index, strict=True))}]", index


def rows(gp: GP, width: int, at_bounds: dict, errors: dict) -> list[Row]:
    """Those of a tuned model, on this many columns."""
    inputs, outputs = gp.schema or Schema()
    columns = inputs.names or tuple(map(str, range(width)))
    dates = {
        name for name, column in zip(columns, inputs.each, strict=False) if column.kind == "date"
    }
    hidden = ("solver.lengthscale", *("noise_variance",) * (not gp.likelihood.has_noise))
    shown = [slot for slot in slots(gp) if slot.name not in hidden]
    shown = [slot for slot in shown if slot.mark.role != "mixing" or slot.owner.rank]
    names, seen, found = _names(shown), columns_seen(gp, columns), []
    for slot in shown:
        error, side = (
            np.broadcast_to(np.asarray(known.get(slot.name, none)), slot.value.shape)
            for known, none in ((errors, np.nan), (at_bounds, 0))
        )
        is_place = slot.mark.role in ("center", "anchor") and slot.value.size <= _MOST_ENTRIES
        for label, index in _entries(slot, seen.get(slot.name), outputs.names):
            own = np.nan if error[index].ndim else float(error[index])
            found.append(
                Row(
                    names[slot.name] + label,
                    slot,
                    index,
                    own,
                    int(np.min(side[index]) or np.max(side[index])),
                    is_place and (seen.get(slot.name) or ("",))[index[-1] if index else 0] in dates,
                )
            )
    return found


def as_text(lines: list[str], table: list[Row]) -> str:
    """Some sentences, and then the table."""
    cells = [row.cells() for row in table]
    widths = [min(max((len(row[i]) for row in cells), default=0), 40) for i in range(3)]
    body = ("  ".join(["", *map(str.ljust, row, widths), row[3]]).rstrip() for row in cells)
    return "\n".join([*lines, *body])


def as_html(lines: list[str], table: list[Row]) -> str:
    """The same for a notebook, in which no name is read as markup or as a formula."""

    def tags(tag: str, texts: Any) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    head = tags("th", ["hyperparameter", "value", "standard error", ""])
    body = "".join(f"<tr>{tags('td', row.cells())}</tr>" for row in table)
    whole = f"<table><tr>{head}</tr>{body}</table>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{tags("p", lines)}{whole}</div>'
