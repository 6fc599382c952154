"""Finding the lattice that some rows lie on. Its shape is static, so this runs on the host."""

import math
from typing import NamedTuple

import numpy as np

from jaxgp.kernels.base import Kernel, terms

# How far from its node a coordinate may be, in steps: enough for one that was saved as text.
SLACK = 1e-3
# The most nodes for each row. Past these, rows are scattered, and no lattice with gaps.
_MOST_EVEN, _MOST_UNEVEN = 100, 10
_INSTEAD = "Or use solvers.Vecchia() or solvers.Iterative(), which take any rows."


class Lattice(NamedTuple):
    """The columns of X that are its axes, the number of nodes on each, and if they are even."""

    columns: tuple[int, ...]
    shape: tuple[int, ...]
    is_even: bool


def _steps(x: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """The gaps between distinct coordinates, and the steps that they suggest: usual, and least."""
    gaps = np.diff(np.unique(x))
    gaps = gaps[gaps > 1e-4 * np.ptp(x) / len(gaps)]
    return gaps, [np.quantile(gaps, 0.4, method="lower"), gaps.min()]


def _even_nodes(x: np.ndarray) -> int | None:
    gaps, steps = _steps(x)
    for step in steps:
        count = np.round(gaps / step).sum()
        places = (x - x.min()) / np.ptp(x) * count
        if np.abs(places - np.round(places)).max() <= SLACK:
            return int(count) + 1
    return None


def _stray(x: np.ndarray, rows: np.ndarray, column: int) -> str:
    """Names the first of the rows that are farthest from the lattice that most are on."""
    step, (values, counts) = _steps(x)[1][0], np.unique(x, return_counts=True)
    origin = values[np.argmax(counts)] if counts.max() > 1 else values[len(values) // 2]
    misses = np.abs((x - origin) / step - np.round((x - origin) / step))
    first = np.argmax(misses >= misses.max() / 2)
    return (
        f"Grid needs rows on a lattice, but X is {x[first]:.10g} in row {rows[first]}, column "
        f"{column}, which is off that of step {step:.6g} through {origin:.10g}."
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
            f"{_stray(X[:, column], rows, column)} Round the coordinates. Uneven axes must be "
            f"shared by most rows, and need a kernel that is {product}. {_INSTEAD}"
        )
    if kernel.is_stationary:
        raise ValueError(f"Grid's {len(X):,} rows are too few for its {nodes:,} nodes. {_INSTEAD}")
    raise TypeError(
        f"Grid cannot use {kernel!r}. It takes a stationary kernel or, on two or three axes, "
        f"{product}. {_INSTEAD}"
    )
