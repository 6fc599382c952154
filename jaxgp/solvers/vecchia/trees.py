"""Orders and neighbours by SciPy's k-d tree. It is all NumPy, and runs on the host."""

from typing import Any

import numpy as np

# Queries go in batches of this many rows, which bounds their memory.
_BATCH = 2**16


def _tree(points: np.ndarray, leaf: int = 16) -> Any:
    from scipy.spatial import KDTree  # It is slow to import.

    return KDTree(points, leaf)


def _query(tree: Any, points: np.ndarray, count: int) -> np.ndarray:
    workers = -1 if len(points) > 256 else 1
    found = tree.query(points, min(count, tree.n), workers=workers)[1]
    return found.reshape(len(points), -1).astype(np.int32)


def _first(candidates: np.ndarray, is_good: np.ndarray, count: int) -> np.ndarray:
    """The first good candidates of each row, and then -1."""
    places = np.argsort(~is_good, axis=1, kind="stable")[:, :count]
    found = np.take_along_axis(np.where(is_good, candidates, -1), places, axis=1)
    return np.pad(found, ((0, 0), (0, count - found.shape[1])), constant_values=-1)


def _coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """An order in which each prefix is spread evenly: the tree's leaves, in bit-reversed order."""
    n, places = len(points), np.zeros(1, int)
    while len(places) < n:
        places = np.r_[2 * places, 2 * places + 1]
    places = places * n // len(places)
    return _tree(points, 1).indices[places[np.sort(np.unique(places, return_index=True)[1])]]


class Neighbourhoods:
    """The observed rows, in an order that depends on neither their own order nor their units.

    Attributes:
        order: Their numbers, from coarse to fine.
        points: Their scaled coordinates, in that order.
    """

    def __init__(self, X: np.ndarray, observed: np.ndarray, lengthscale: np.ndarray):
        rows = np.flatnonzero(observed & np.isfinite(X).all(axis=1))
        rows = rows[np.lexsort(X[rows].T)] if len(rows) else np.zeros(1, int)
        X = np.nan_to_num(X[rows].astype(float))
        self._low, widths = X.min(axis=0), np.ptp(X, axis=0)
        # Rounded, the ratios outlast small changes in the kernel, and the tiny shifts break ties.
        spans = np.nan_to_num(widths / lengthscale, nan=1).clip(1e-30, 1e30)
        spans = 2 ** (np.round(16 * np.log2(spans / spans.max())) / 16)
        self._scale = spans / np.where(widths > 0, widths, np.inf)
        points = self._scaled(X) + 1e-10 * np.random.default_rng(0).random(X.shape)
        order = _coarse_to_fine(points)
        self.order, self.points = rows[order].astype(np.int32), points[order]
        self._trees: dict[int, Any] = {}

    def _scaled(self, X: np.ndarray) -> np.ndarray:
        return np.nan_to_num((X - self._low) * self._scale).clip(-1e100, 1e100)

    def _rows(self, places: np.ndarray) -> np.ndarray:
        return np.where(places < 0, -1, self.order[places])

    def earlier(self, places: np.ndarray, count: int) -> np.ndarray:
        """The nearest earlier rows to those at some rising places in the order, or -1 for none."""
        found, done = np.empty((len(places), count), np.int32), 0
        while done < len(places):
            # Most of a prefix that is only a little longer is earlier, so few more are asked for.
            stop = min(int(1.25 * places[done]) + count + 1, len(self.order))
            tree, end = _tree(self.points[:stop]), int(np.searchsorted(places, stop))
            for start in range(done, end, _BATCH):
                pending, asked = np.arange(start, min(start + _BATCH, end)), count * 5 // 4 + 4
                while len(pending):
                    near = _query(tree, self.points[places[pending]], asked)
                    near = _first(near, near < places[pending, None], count)
                    found[pending] = self._rows(near)
                    pending = pending[
                        np.sum(near >= 0, axis=1) < np.minimum(count, places[pending])
                    ]
                    asked *= 2
            done = end
        return found

    def _nearest(self, points: np.ndarray, thinning: int, count: int) -> np.ndarray:
        if thinning not in self._trees:
            self._trees[thinning] = _tree(self.points[: -(-len(self.points) // thinning)])
        return _query(self._trees[thinning], points, count)

    def around(self, X: np.ndarray, near: int, far: int) -> np.ndarray:
        """Rows about each point: the nearest, and the nearest of ever thinner samples.

        In a gap the nearest rows are all in one spot. The others lie along and across it.
        """

        def of_batch(points: np.ndarray) -> np.ndarray:
            nearest = self._nearest(points, 1, near + far)
            thinner = [self._nearest(points, 4**k, far // 4) for k in range(1, 6) if far >= 4]
            found = np.hstack([nearest[:, :near], *thinner, nearest[:, near:]])
            order = np.argsort(found, axis=1, kind="stable")
            is_new = np.diff(np.take_along_axis(found, order, axis=1), prepend=-1) > 0
            np.put_along_axis(is_new, order, is_new.copy(), axis=1)
            return self._rows(_first(found, is_new, near + far))

        batches = np.array_split(self._scaled(X), len(X) * 4 // _BATCH + 1)
        return np.vstack([of_batch(points) for points in batches])
