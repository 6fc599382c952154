"""Labels as the numbers of their levels, and the refusal of text that is no category."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxgp.data.arrays import is_missing

_MONTH = r"(jan|f[eé][bv]|m[aä]r|a[pbv]r|ma[iy]|ju[nli]|a[uo][gû]|sep|o[ck]t|nov|d[eéi][cz])"
_NUMBER = re.compile(r"[<>~$€£¥(]?\s*[-+−]?[$€£¥]?[\d\s.,'’]*\d\.?\s*[^\d\s]{0,4}")
# Digits on both sides of something, as in "EUR 12,50", "1e-3" or "51°30′N".
_PARTED = re.compile(r"\d\D+\d")
_DATE = re.compile(
    rf"\d([-/. ])\d\d?\1\d|\d[:h]\d\d|^(19|20)\d\d[-/qwm]+\d|^(q\d|\d+)[-/ ](19|20)\d\d"
    rf"|\d[年月]|\b{_MONTH}\w*\W+\d|\d\W*{_MONTH}|\d\W+\D+\W(19|20)\d\d",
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


def sorted_levels(labels: Iterable, declared: list | None) -> tuple:
    """Any declared levels in their order, and then the other labels sorted, numbers first."""
    rest = sorted(set(labels) - {None}, key=lambda label: (isinstance(label, str), label))
    return tuple(
        label for label in dict.fromkeys(as_labels(declared or ()) + rest) if label is not None
    )


def require_category(labels: list, name: str) -> None:
    """Refuses text that is numbers, dates or identifiers, which was not declared a category."""
    levels, explicit = set(labels) - {None}, 'If it is a category, use .astype("category").'
    texts = sorted(map(str, levels))
    dates = [text for text in texts if _DATE.search(text)]
    numbers = [text for text in texts if _NUMBER.fullmatch(text) or _PARTED.search(text)]
    for found, what, advice in (
        (dates, "dates", "Parse them, as pd.to_datetime does."),
        (numbers, "numbers", "Convert them, minding decimal commas and missing values."),
    ):
        if found and len(found) >= len(levels) / 3:
            odd = [text for text in texts if not re.fullmatch(r"-?\d*\.?\d+", text)]
            shown = " and ".join(map(repr, dict.fromkeys(odd[:1] + found[:1])))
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
