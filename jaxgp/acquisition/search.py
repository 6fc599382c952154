"""`Search`: the record of an experiment, around `propose`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxgp.acquisition.box import SAME, Box, Names, by_name
from jaxgp.acquisition.step import Proposal, as_outcomes, propose
from jaxgp.extend import padded_size, require_aligned, require_count

# A result answers a pending point if no continuous column differs by more than this share of its
# range, since an instrument may round a setting.
_ROUNDED = 0.02
_MOST_AT_ONCE = 256


def _extended(rows: np.ndarray, count: int) -> np.ndarray:
    return np.pad(rows, ((0, count - len(rows)), (0, 0)), constant_values=np.nan)


def _with_blanks(rows: Any) -> Any:
    """A list of rows, with NaN throughout any that is None."""
    if not isinstance(rows, list | tuple):
        return rows
    shape = next((np.shape(row) for row in rows if row is not None), ())
    return [np.full(shape, np.nan) if row is None else row for row in rows]


class Search:
    """Bayesian optimisation as an ask-and-tell loop, over a box.

    The first points are Sobol's. Later ones come from `propose`, at O(n³) a step. `jaxgp.save` and
    `jaxgp.load` stop and resume it.

    Args:
        lower: The least value of each column.
        upper: The greatest.
        integers: The columns that hold whole numbers.
        categories: The columns whose whole numbers are labels, in no order.
        seed: The same seed and results give the same points.
        minimize: Whether less is better.
        noisy: Whether a point may be proposed again, as it also may once one has been told two
            different values. The noise is learned either way.
        initial: How many points come before the first model. By default 2d + 1, from 5 to 10.

    Attributes:
        X: The points told, of shape `(n, d)`.
        y: Their values, with NaN for a failure.
        constraints: Their constraints, of shape `(n, c)`.
        pending: The points asked for, and not yet told or cancelled.
        names: Those of the columns, from the first bounds or points that came with names.
        constraint_names: Likewise.

    >>> search = jaxgp.acquisition.Search([0], [1])
    >>> for _ in range(10):
    ...     X = search.ask()
    ...     search.tell(X, (X[:, 0] - 0.3) ** 2)
    >>> search.best().round(2).tolist()
    [0.3]
    """

    def __init__(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        *,
        integers: Sequence[int] = (),
        categories: Sequence[int] = (),
        seed: int = 0,
        minimize: bool = True,
        noisy: bool = False,
        initial: int | None = None,
    ):
        lower, names = by_name(lower, "lower", ())
        upper, self.names = by_name(upper, "upper", names)
        for name, flag in (("minimize", minimize), ("noisy", noisy)):
            if flag not in (True, False):
                raise TypeError(f"{name} must be True or False, but is {flag!r}.")
        box = Box(lower, upper, integers, categories, np.dtype(float))
        self.lower, self.upper, width = np.array(box.lower), np.array(box.upper), len(box.lower)
        self.integers, self.categories = box.integers, box.categories
        self.seed, self.minimize, self.noisy = require_count(seed, "seed", 0), minimize, noisy
        usual = min(max(2 * width + 1, 5), 10)
        self.initial = require_count(usual if initial is None else initial, "initial", 0)
        self.X, self.pending = np.zeros((0, width)), np.zeros((0, width))
        self.y, self.constraints = np.zeros(0), np.zeros((0, 0))
        self.constraint_names: Names = ()
        # How many Sobol points have been drawn and steps taken, and the last step's outcome.
        self.drawn, self.steps, self.hyperparameters = 0, 0, np.zeros((0, width + 3))
        self._last_shapes = 1, 0

    @property
    def _box(self) -> Box:
        return Box(self.lower, self.upper, self.integers, self.categories, np.dtype(float))

    def _outcomes(self) -> np.ndarray:
        """The objective, and each constraint that has a value."""
        return np.c_[self.y, self.constraints[:, ~np.isnan(self.constraints).all(axis=0)]]

    def _propose(self, q: int, pending: np.ndarray) -> Proposal:
        rows = padded_size(len(self.X))
        Y = _extended(self._outcomes(), rows)
        failed = np.pad(np.isnan(self.y), (0, rows - len(self.y)))
        models = Y.shape[1] + int(failed.any())
        return propose(
            np.random.SeedSequence([self.seed, self.steps]).generate_state(2),
            _extended(self.X, rows),
            Y[:, 0],
            self.lower,
            self.upper,
            q=q,
            constraints=Y[:, 1:],
            failed=failed if failed.any() else None,
            pending=pending,
            start=_extended(self.hyperparameters[:models], models),
            integers=self.integers,
            categories=self.categories,
            minimize=self.minimize,
            noisy=self.noisy,
        )

    def _sobol(self, q: int, taken: np.ndarray) -> np.ndarray:
        """The next q points of the sequence that are not taken."""
        from scipy.stats import qmc  # It is slow to import, and seldom needed.

        box, found = self._box, taken[:0]
        for power in itertools.count((self.drawn + q).bit_length()):
            unit = qmc.Sobol(len(self.lower), seed=self.seed).random_base2(power)
            for point in box.clipped(box.from_unit(unit[self.drawn :, None])):
                self.drawn += 1
                if not box.are_same(point, np.vstack([taken, found])).any():
                    found = np.vstack([found, point])
                if len(found) == q:
                    return found
        raise AssertionError

    def _count_left(self, taken: np.ndarray) -> float:
        box = self._box
        size = math.prod(np.where(box.is_whole, box.span, np.inf).tolist())
        return size - len(np.unique(taken, axis=0)) if size < np.inf else size

    def ask(self, q: int = 1) -> np.ndarray:
        """The next q points to evaluate, as `(q, d)`. They are pending until told or cancelled."""
        if (q := require_count(q, "q")) > _MOST_AT_ONCE:
            raise ValueError(f"q must be at most {_MOST_AT_ONCE}, but is {q}.")
        taken = np.vstack([self.X, self.pending])
        left = self._count_left(taken)
        if left < q and not self.noisy:
            raise ValueError(
                f"{left:.0f} points of the space are left to try, and q is {q}. Take best(), or "
                "if a point may give another value the next time, set noisy=True."
            )
        points = np.full((q, len(self.lower)), np.nan)
        if len(taken) >= self.initial and np.isfinite(self.y).sum() >= 2:
            # A pending point counts once however often it comes, so their number can be rounded up.
            waiting = -(-len(self.pending) // 8) * 8
            step = self._propose(q, np.resize(self.pending, (waiting, len(self.lower))))
            points, self.hyperparameters = map(np.array, (step.points, step.hyperparameters))
            self.steps, self._last_shapes = self.steps + 1, (q, waiting)
        if np.isnan(points).any():
            points = (
                self._sobol(q, taken)
                if left >= q
                else np.vstack([self._sobol(1, taken[:0]) for _ in range(q)])
            )
        self.pending = np.vstack([self.pending, points])
        return points

    def _inside(self, X: Any) -> np.ndarray:
        """Checked points. What lies outside by no more than rounding is moved in."""
        box = self._box
        points = np.array(box.rows(X, "X"))
        held = box.clipped(np.where(box.is_whole, points.round(), points))
        with np.errstate(invalid="ignore"):
            is_outside = ~(abs(points - held) <= SAME * np.where(box.is_whole, 1, box.span))
        for row, column in np.argwhere(is_outside):
            raise ValueError(
                f"X[{row}, {column}] is {points[row, column]}, but that column holds "
                f"{'whole ' * int(box.is_whole[column])}numbers from {self.lower[column]} to "
                f"{self.upper[column]}. Nothing was recorded."
            )
        return held

    def _still_pending(self, points: np.ndarray) -> np.ndarray:
        """The pending points, less the one that each of these answers."""
        box, pending = self._box, self.pending
        for point in points[:, None]:
            if (is_near := box.are_same(point, pending, _ROUNDED)[0]).any():
                gaps = (abs(pending - point) / box.span).max(axis=1)
                pending = np.delete(pending, np.where(is_near, gaps, np.inf).argmin(), axis=0)
        return pending

    def tell(self, X: ArrayLike, y: ArrayLike, *, constraints: ArrayLike | None = None) -> None:
        """Records results, in any order, whether or not their points were asked for.

        Args:
            X: The points, of shape `(n, d)`, or one point.
            y: Their values. NaN, None or an infinity is a failure, and the search learns where
                those happen.
            constraints: Outcomes `(n, c)` that must be at most 0. Give them every time or never,
                with NaN for any that is not known. Failures need none.
        """
        require_aligned(X=X, y=y, constraints=constraints)
        X, names = by_name(X, "X", self.names, is_row=len(self.lower) > 1)
        points = self._inside(X)
        if not len(points) and not np.size(y):
            return
        limits, limit_names = by_name(
            _with_blanks(constraints), "constraints", self.constraint_names, is_row=len(points) == 1
        )
        Y = as_outcomes(y, limits, len(points), np.dtype(float))
        Y[np.isinf(Y[:, 0]), 0] = np.nan
        old, new = self.constraints, Y[:, 1:]
        if np.isnan(Y).all():
            new = np.full((len(Y), old.shape[1]), np.nan)
        if not old.size and np.isnan(self.y).all():
            old = np.full((len(self.y), new.shape[1]), np.nan)
        if old.shape[1] != new.shape[1]:
            raise ValueError(
                f"Earlier results had {old.shape[1]} constraints, but these have {new.shape[1]}. "
                "Nothing was recorded."
            )
        self.pending, self.constraints = self._still_pending(points), np.vstack([old, new])
        self.names, self.constraint_names = names, limit_names
        self.X, self.y = np.vstack([self.X, points]), np.append(self.y, Y[:, 0])
        self.noisy |= any(
            np.any(abs(self.y[(point == self.X).all(axis=1)] - value) > 1e-6 * abs(value))
            for point, value in zip(points, Y[:, 0], strict=True)
        )

    def cancel(self, X: ArrayLike | None = None) -> None:
        """Forgets pending points that will not be evaluated: these, or all."""
        points = self.pending if X is None else by_name(X, "X", self.names)[0]
        self.pending = self._still_pending(self._inside(points))

    def best(self) -> np.ndarray:
        """The point `(d,)`, among those told, that met the constraints and is believed the best.

        Where there is noise, the model's means stand for the values, so luck does not decide.
        """
        believed = self._outcomes()
        if np.isfinite(self.y).sum() >= 2:  # With the last step's shapes, nothing is compiled.
            q, waiting = self._last_shapes
            step = self._propose(q, np.resize(self.X, (waiting, len(self.lower))))
            believed = np.asarray(step.believed)[: len(self.X)]
        is_feasible = np.isfinite(self.y) & (self.constraints <= 0).all(axis=1)
        if not is_feasible.any():
            raise ValueError("No point told so far has both succeeded and met the constraints.")
        if (is_sure := is_feasible & (believed[:, 1:] <= 0).all(axis=1)).any():
            is_feasible = is_sure
        values = believed[:, 0] if self.minimize else -believed[:, 0]
        return self.X[np.where(is_feasible, values, np.inf).argmin()].copy()

    def __repr__(self) -> str:
        failed = np.isnan(self.y).sum()
        return (
            f"Search of {len(self.lower)} columns: {len(self.y)} told, of which {failed} failed, "
            f"and {len(self.pending)} pending"
        )
