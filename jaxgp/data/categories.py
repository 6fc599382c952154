"""Labels as the numbers of their levels, and the refusal of text that is no category."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgp.data.arrays import is_missing

_MONTH = r"(jan|f[eé][bv]|m[aä]r|a[pbv]r|ma[iy]|ju[nli]|a[uo][gû]|sep|o[ck]t|nov|d[eéi][cz])"
_NUMBER = re.compile(
    r"[<>~$€£¥(]?\s*[-+−]?[$€£¥]?[\d\s.,'’]*\d\.?(e[-+]?\d+)?\s*[^\d\s]{0,4}", re.I
)
_DATE = re.compile(
    rf"\d\W\d+\W\d|\d:\d\d|^(19|20)\d\d\W*[qwm]?\d|^(q\d|\d+)\W*(19|20)\d\d|\d[年月]"
    rf"|\b{_MONTH}\w*\W+\d|\d\W*{_MONTH}|\d\W+\w+\W+(19|20)\d\d",
    re.I,
)


def _label(item: Any) -> Any:
    """A level in the one form that all libraries' versions of it share, or None if missing."""
    item = item.item() if isinstance(item, np.generic) and item.dtype.kind != "M" else item
    if is_missing(item):
        return None
    if isinstance(item, int | float):
        return int(item) if item % 1 == 0 else item
    text = item.decode(errors="replace") if isinstance(item, bytes) else str(item)
    return unicodedata.normalize("NFC", text).strip() or None


def as_labels(values: Iterable) -> list:
    """Each value's label."""
    items = values.tolist() if isinstance(values, np.ndarray) else list(values)
    labels = {item: _label(item) for item in set(items)}
    return [labels.get(item) for item in items]


def sorted_levels(labels: Iterable) -> tuple:
    """The distinct labels, numbers first."""
    return tuple(sorted(set(labels) - {None}, key=lambda label: (isinstance(label, str), label)))


def require_category(labels: list, name: str) -> None:
    """Refuses text that is numbers, dates or identifiers, which was not declared a category."""
    levels, explicit = set(labels) - {None}, 'If it is a category, use .astype("category").'
    for pattern, what, advice in (
        (_DATE.search, "dates", "Parse them, as pd.to_datetime does."),
        (_NUMBER.fullmatch, "numbers", "Convert them, minding decimal commas and missing values."),
    ):
        found = sorted(str(level) for level in levels if pattern(str(level)))
        if found and len(found) >= len(levels) / 2:
            odd = sorted(set(map(str, levels)) - set(found))[:1]
            shown = " and ".join(map(repr, found[:1] + odd))
            raise TypeError(f"{name} holds {what} as text, such as {shown}. {advice} {explicit}")
    if len(levels) > max(20, 0.8 * len(labels)):
        raise TypeError(
            f"{name} holds text that differs in nearly every row, as identifiers do. Drop it. "
            + explicit
        )


def as_codes(labels: list, levels: tuple, name: str) -> np.ndarray:
    """The position of each label among the levels, or NaN if it is missing."""
    codes: dict[Any, float] = {level: i for i, level in enumerate(levels)} | {None: np.nan}
    if unseen := [label for label in dict.fromkeys(labels) if label not in codes]:
        known = ", ".join(map(repr, levels[:8])) + ", ..." * (len(levels) > 8)
        raise ValueError(
            f"{name} has the level {unseen[0]!r} in row {labels.index(unseen[0])}, but the model's "
            f"are {known}. A level gets the prior if the training column declares it, as "
            "pd.Categorical(values, categories) does. Level numbers need jaxgp.encoded(X)."
        )
    return np.array([codes[label] for label in labels], float)
