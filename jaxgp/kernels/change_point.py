"""A kernel that changes along one column."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data.scales import Scales, Typical
from jaxgp.data.schema import Column
from jaxgp.data.selection import as_chosen, positions, resolved
from jaxgp.kernels.base import Constant, Kernel, scalar
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Point, prefixed


class ChangePoint(Kernel):
    """(1 - s(x)) (1 - s(z)) before(x, z) + s(x) s(z) after(x, z), for a logistic step s.

    The two sides are independent. By default each is a `Constant`, so the level shifts.

    Attributes:
        before: The kernel up to the change.
        after: The kernel from there on.
        location: Where s is ½. A fit starts it at the sharpest changes of level and of spread.
        width: s(x) = 1 / (1 + exp((location - x) / width)).
        column: The position or the name of the column. The data turns a name into its position.

    >>> kernel = kernels.ChangePoint(location=5.0, width=0.01)
    >>> kernel.gram([1, 2, 9]).round(6).tolist()
    [[1.0, 1.0, 0.0], [1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """

    before: Kernel = eqx.field(default_factory=Constant)
    after: Kernel = eqx.field(default_factory=Constant)
    location: Array = hyperparameter("center")
    width: Array = hyperparameter("width")
    column: Any = eqx.field(static=True, default=0, kw_only=True)

    def __check_init__(self) -> None:
        if not (isinstance(self.before, Kernel) and isinstance(self.after, Kernel)):
            raise TypeError(
                "ChangePoint takes two kernels first: the one before, and the one after."
            )

    @property
    def needs_columns(self) -> bool:
        return isinstance(self.column, str)

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        own = evolve(
            super().bound(columns, X), column=resolved(as_chosen(self.column), columns, None)[0]
        )
        if columns[own._position(len(columns))].levels:
            raise ValueError(
                "ChangePoint's column is a category, which has no order. Choose another."
            )
        return own

    def _position(self, width: int) -> int:
        return positions([self.column], width, "ChangePoint")[0]

    def _sides(self, X: Array) -> list[tuple[Kernel, Array]]:
        x = X[:, self._position(X.shape[1])]
        steps = (x - scalar(self.location, "location")) / scalar(self.width, "width")
        return [(self.before, jax.nn.sigmoid(-steps)), (self.after, jax.nn.sigmoid(steps))]

    def cross(self, X: Array, Z: Array) -> Array:
        sides = zip(self._sides(X), self._sides(Z), strict=True)
        before, after = (a[:, None] * b * kernel.cross(X, Z) for (kernel, a), (_, b) in sides)
        return before + after

    def diagonal(self, X: Array) -> Array:
        before, after = (share**2 * kernel.diagonal(X) for kernel, share in self._sides(X))
        return before + after

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        sides = zip(self._sides(X), jax.random.split(key), strict=True)
        before, after = (
            a[:, None] * part.random_features(key, X, count) for (part, a), key in sides
        )
        return before + after

    def traced(self, point: Point) -> Self:
        return evolve(self, before=self.before.traced(point), after=self.after.traced(point))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        """Starts take the best split by the residuals' level, their size, or their roughness."""
        x, count = scales.X[:, self._position(scales.X.shape[1])], scales.observed.sum()
        order = jnp.argsort(jnp.where(scales.observed, x, jnp.inf))
        x, level, seen = x[order], scales.residual[order], jnp.arange(1, len(x) + 1)
        roughness = jnp.abs(jnp.diff(level, prepend=level[:1]))
        signal = jnp.stack([level, roughness, jnp.abs(level)])[scales.guess.peak % 3]
        sums = jnp.cumsum(signal - jnp.mean(signal, where=seen <= count))
        split = jnp.argmax(jnp.where(seen < count, sums**2 / seen / (count - seen).clip(1), -1))
        span = jnp.where(x[count - 1] > x[0], x[count - 1] - x[0], 1)
        width = (
            span / 20 * jnp.minimum(10 / count.astype(x.dtype), 1) ** jnp.abs(scales.guess.detail)
        )
        return {
            "location": Typical((x[split] + x[split + 1]) / 2, span / 20),
            "width": width,
            **prefixed("before", self.before.starting_values(scales)),
            **prefixed("after", self.after.starting_values(scales)),
        }
