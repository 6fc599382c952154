"""Finding the lattice that some rows lie on. Its shape is static, so this runs on the host."""

import math
from typing import NamedTuple

import numpy as np

from jaxgp.kernels.base import Kernel, terms

# How far from its node a coordinate may be, in steps; and how far if it was rounded to decimals.
_SLACK, MOST_SLACK = 1e-3, 0.02
# The most nodes for each row. Past these, rows are scattered, and no lattice with gaps.
_MOST_EVEN, _MOST_UNEVEN = 100, 10
_INSTEAD = "solvers.Vecchia() and solvers.Iterative() take any rows and any kernel."


class Lattice(NamedTuple):
    """The columns of X that are its axes, the number of nodes on each, and if they are even."""

    columns: tuple[int, ...]
    shape: tuple[int, ...]
    is_even: bool


def _gaps(x: np.ndarray) -> np.ndarray:
    """Those between distinct coordinates."""
    gaps = np.diff(np.unique(x))
    return gaps[gaps > 1e-4 * np.median(gaps) + 1e-12 * np.abs(x).max()]


def _usual_step(x: np.ndarray) -> float:
    gaps = _gaps(x)
    return gaps[np.abs(gaps / np.quantile(gaps, 0.4, method="lower") - 1) < 0.1].mean()


def _slack(x: np.ndarray, step: float) -> float:
    """In steps. Coordinates that end at some decimal may be off by that."""
    for unit in 10.0 ** -np.arange(10):
        if np.abs(x / unit - np.round(x / unit)).max() < 1e-3:
            return max(_SLACK, unit / step) if unit / step <= MOST_SLACK else _SLACK
    return _SLACK


def _even_nodes(x: np.ndarray) -> int | None:
    """How many nodes the coarsest even axis through these coordinates has, if there is one."""
    gaps, x = _gaps(x), np.unique(x)
    for step in (_usual_step(x), gaps.min(), *[1] * bool(np.all(x % 1 == 0))):
        count = np.round(gaps / step).sum()
        places = (x - x.min()) / np.ptp(x) * count
        if np.abs(places - np.round(places)).max() <= _slack(x, step):
            return int(count) + 1
    return None


def _stray(x: np.ndarray, rows: np.ndarray, column: int) -> str:
    """Names a row that is off the lattice that most are on, or else the one farthest out."""
    step, (values, counts) = _usual_step(x), np.unique(x, return_counts=True)
    origin = values[np.argmax(counts)] if counts.max() > 1 else values[len(values) // 2]
    places = (x - origin) / step
    misses = np.abs(places - np.round(places))
    first = np.argmax(misses >= misses.max() / 2 if misses.max() > _SLACK else np.abs(places))
    return (
        f"X is {x[first]:.10g} in row {rows[first]}, column {column}, where most rows are near "
        f"{origin:.10g} and whole steps of about {step:.6g} from it."
    )


def survey(kernel: Kernel, X: np.ndarray, observed: np.ndarray) -> Lattice:
    """The lattice of the observed rows, in the columns that the kernel sees, or an error."""
    rows, everything = np.flatnonzero(observed), tuple(range(X.shape[1]))
    X = X[rows].astype(float)
    seen = sorted(set().union(*kernel.couplings(everything)))
    columns = tuple(c for c in seen if len(X) and np.ptp(X[:, c]) > 0)
    if len(columns) > 3:
        raise ValueError(
            f"Grid takes up to three axes, but the kernel sees {len(columns)}. {_INSTEAD}"
        )
    even = [_even_nodes(X[:, c]) for c in columns]
    nodes = math.prod(size or math.inf for size in even)
    if kernel.is_stationary and nodes <= max(_MOST_EVEN * len(X), 2**14):
        return Lattice(columns, tuple(size or 0 for size in even), True)

    shape = tuple(len(np.unique(X[:, c])) for c in columns)
    groups = (group for term in terms(kernel) for group in term.couplings(everything))
    is_product = all(len(set(group) & set(columns)) < 2 for group in groups)
    if is_product and len(shape) != 1 and math.prod(shape) <= _MOST_UNEVEN * len(X):
        return Lattice(columns, shape, False)
    product = "a product over them, such as RBF() or Matern32().on(0) * Matern32().on(1)"
    if None in even:
        column = columns[even.index(None)]
        raise ValueError(
            f"Grid needs rows on a lattice. {_stray(X[:, column], rows, column)} Give each row's "
            "cell numbers in place of its coordinates. Uneven axes must be shared by most rows, "
            f"and need a kernel that is {product}. {_INSTEAD}"
        )
    if kernel.is_stationary:
        column = columns[np.argmax(np.divide(np.array(even), shape))]
        raise ValueError(
            f"Grid's {len(X):,} rows are too few for its {nodes:,} nodes. "
            f"{_stray(X[:, column], rows, column)} {_INSTEAD}"
        )
    raise TypeError(
        f"Grid cannot use {kernel!r}. It takes a stationary kernel or, on two or three axes, "
        f"{product}. {_INSTEAD}"
    )
