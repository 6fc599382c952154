"""A learned covariance between a few things, such as the levels of a category."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import require
from jaxgp.data.categories import as_labels
from jaxgp.data.scales import Scales, Typical
from jaxgp.data.schema import Column
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.expansions import signed_sums
from jaxgp.linalg.cholesky import cholesky
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import inner, lengths
from jaxgp.marks import fixed, hyperparameter
from jaxgp.modules import evolve
from jaxgp.precision import Program, default_dtype


class Factored(Kernel):
    """B = mixing · mixingᵀ + diag(variance), between `size` things."""

    if TYPE_CHECKING:  # Each subclass declares these fields, in an order of its own.
        rank, mixing, variance = cast(Any, None), cast(Any, None), cast(Any, None)

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """B's side."""

    def unset_shape(self, name: str) -> tuple[int, ...]:
        return {"mixing": (self.size, self.rank), "variance": (self.size,)}[name]

    def factors(self) -> tuple[Array, Array]:
        """`mixing` and `variance`, in their whole shapes."""
        shape = (self.size, self.rank)
        if self.mixing.shape not in ((), shape) or self.variance.shape not in ((), shape[:1]):
            raise ValueError(
                f"{type(self).__name__} needs mixing of shape {shape} and variance of shape "
                f"{shape[:1]}, but they have shapes {self.mixing.shape} and {self.variance.shape}."
            )
        return jnp.broadcast_to(self.mixing, shape), jnp.broadcast_to(self.variance, shape[:1])

    def parts(self) -> tuple[Array, Array]:
        """Vectors over the things, as columns, and the variances of their weights."""
        mixing, variance = self.factors()
        vectors = jnp.hstack([mixing, jnp.eye(self.size, dtype=variance.dtype)])
        return vectors, jnp.append(jnp.ones(self.rank, variance.dtype), variance)

    @property
    def matrix(self) -> Array:
        """B."""
        return _matrix(default_dtype(), self, given=())

    def covariance(self) -> Array:
        """`matrix`, within a program."""
        mixing, variance = self.factors()
        return inner(mixing, mixing) + jnp.diag(variance)

    def root(self) -> Array:
        """A square L, with L Lᵀ = B."""
        B = self.covariance()
        return cholesky(Explicit(B, jnp.diagonal(B), jnp.diagonal(B).max()))[0].T

    def halved(self, variances: Array) -> dict[str, Any]:
        """Starting values. Half of each variance is shared, in patterns that differ."""
        order = np.arange(self.rank)
        deviation = jnp.sqrt(variances)[:, None] * np.ones(self.rank, variances.dtype)
        angles = np.pi * (np.arange(self.size)[:, None] + 0.25) * order / self.size
        mixing = deviation * np.cos(angles) * 0.6 ** (order + 1)
        return {"mixing": Typical(mixing, deviation), "variance": variances / 2}


_matrix = Program(Factored.covariance)


class Categorical(Factored):
    """The covariance between the levels of one column: B = mixing · mixingᵀ + diag(variance).

    Times a kernel on other columns, it makes the levels correlated tasks. As a term, with `rank=0`,
    it gives each level a random offset, and those share an unset variance.

    Args:
        levels: Their labels, or their number if the column holds 0, 1, ... By default, the data's.
        rank: The columns of `mixing`: by default 2, or one less than the levels.
        mixing: The `(levels, rank)` weights of what the levels share.
        variance: Each level's own.

    >>> kernel = kernels.Categorical(["oak", "ash"], mixing=[[1], [2]], variance=0.5)
    >>> kernel.gram(["ash", "oak"]).tolist()
    [[4.5, 2.0], [2.0, 1.5]]
    """

    levels: tuple | None = eqx.field(static=True, default=None)
    rank: Any = eqx.field(static=True, default=None)
    mixing: Array = hyperparameter("mixing")
    variance: Array = hyperparameter("variance")
    column: int | None = eqx.field(static=True, default=None, repr=False)

    def __init__(
        self, levels: Any = None, rank: Any = None, mixing: Any = None, variance: Any = None
    ):
        shape = np.shape(getattr(mixing, "value", mixing))
        levels = shape[0] if levels is None and shape else levels
        if isinstance(levels, str) or rank is not None and not (rank >= 0 and rank % 1 == 0):
            raise TypeError('Categorical takes levels and a rank. For a column, use .on("name").')
        levels = range(levels) if isinstance(levels, int | np.integer) else levels
        self.levels, self.column = None if levels is None else tuple(as_labels(levels)), None
        self.rank = shape[1] if rank is None and len(shape) == 2 else rank
        if self.rank is None and self.levels:
            self.rank = min(self.size - 1, 2)
        self.mixing, self.variance = fixed(0.0) if self.rank == 0 else mixing, variance

    @property
    def size(self) -> int:
        if self.levels is None:
            raise ValueError(
                "Categorical has no levels yet. Give it some, or data that is not traced."
            )
        return len(self.levels)

    def unset_shape(self, name: str) -> tuple[int, ...]:
        return super().unset_shape(name) if self.levels and self.rank else ()

    @property
    def needs_columns(self) -> bool:
        return True

    def _levels_of(self, column: Column, x: np.ndarray | None) -> tuple | None:
        """The labels that the column's codes stand for."""
        if column.levels:
            return self.levels if column.levels[0] is None and self.levels else column.levels
        if x is None or not len(x):
            return self.levels
        most = len(self.levels) if self.levels else max(len(np.unique(x)), min(len(x), 100))
        advice = f'Categorical takes 0 to {most - 1}. For other labels, use .astype("category").'
        require((x >= 0) & (x < most) & (x % 1 == 0), x, "X", advice)
        return self.levels or tuple(range(int(x.max()) + 1))

    def bound(self, columns: tuple[Column, ...], X: Any) -> Self:
        found = [i for i, column in enumerate(columns) if column.levels or len(columns) == 1]
        if len(found) != 1:
            raise ValueError(
                f"Categorical needs one category, but sees {len(found)} among {len(columns)} "
                'columns. Choose its column, as in Categorical().on("site").'
            )
        levels = self._levels_of(columns[found[0]], None if X is None else X[:, found[0]])
        own = evolve(self, levels=levels, column=found[0])
        if self.levels is None:
            own = evolve(own, rank=min(own.size - 1, 2) if self.rank is None else self.rank)
            marks = {
                k: dataclasses.replace(m, fixed=m.fixed or k == "mixing" and not own.rank)
                for k, m in self.marks
            }
            unset = {
                k: m.placeholder(s := own.unset_shape(k)) * np.ones(s)
                for k, m in marks.items()
                if m.unset
            }
            return evolve(own, marks=tuple(marks.items()), **unset)
        assert levels is not None
        is_numbered = self.levels == tuple(range(len(levels)))
        if levels == self.levels or is_numbered:
            return own
        if unknown := [level for level in levels if level not in self.levels]:
            raise ValueError(
                f"X has the level {unknown[0]!r}, but Categorical's are {self.levels}."
            )
        index = np.array([self.levels.index(level) for level in levels])
        values = {k: v[index] for k in ("mixing", "variance") if np.ndim(v := getattr(self, k))}
        return evolve(own, **values)

    def _codes(self, X: Array) -> Array:
        return jnp.round(X[:, self.column or 0]).astype(jnp.int32)

    def _take(self, values: Array, X: Array) -> Array:
        """Each point's row of some values, or NaN if its code is no level's."""
        return values.at[self._codes(X)].get(
            mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
        )

    def cross(self, X: Array, Z: Array) -> Array:
        mixing, variance = self.factors()
        own = (self._codes(X)[:, None] == self._codes(Z)) * self._take(variance, X)[:, None]
        return own + inner(self._take(mixing, X), self._take(mixing, Z)) if self.rank else own

    def diagonal(self, X: Array) -> Array:
        mixing, variance = self.factors()
        return self._take(variance + (lengths(mixing, 1) if self.rank else 0), X)

    def features(self, X: Array) -> tuple[Array, Array]:
        return self._take(self.root(), X), jnp.ones(self.size, X.dtype)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return self._take(signed_sums(key, *self.parts(), count), X)

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        if not self.rank:
            return {"variance": scales.variance}
        return self.halved(jnp.full(self.size, scales.variance))
