"""What a kernel is, and the algebra that combines kernels."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import arrays, selection
from jaxgp.data.door import as_inputs
from jaxgp.data.scales import Scales
from jaxgp.data.schema import Column, Columns, read
from jaxgp.functions import bound, frozen
from jaxgp.kernels import shares
from jaxgp.kernels.elementary import cosine
from jaxgp.kernels.expansions import multiplied
from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.linalg.platforms import steered
from jaxgp.linalg.primitives import spread
from jaxgp.linalg.rows import moments
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized, Point, for_output, map_parts, prefixed
from jaxgp.precision import Program, default_dtype


def _unfused(values: Array) -> Array:
    """Keeps values from being fused into a sum, where one column is 20x slower on JAX 0.10."""
    return jnp.where(jnp.isnan(values), jnp.nan, values)


class Kernel(Parameterized):
    """A covariance function, as an immutable pytree of its hyperparameters.

    A subclass declares its fields with `hyperparameter` and defines either `pair` or `cross`; the
    other, the diagonal and every derivative follow.
    """

    # Makes `array * kernel` reach `__rmul__`.
    __array_ufunc__: ClassVar[None] = None
    # Whether `diagonal` has a part that `cross` lacks, even at a repeated point.
    is_white: ClassVar[bool] = False
    # Whether it sees a category as indicators, as any kernel with per-column values does.
    takes_indicators: ClassVar[bool] = False

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """k(x, z)."""
        return self.cross(x[None], z[None])[0, 0]

    def cross(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """The covariance between two sets of observations, none of which is in both."""
        values = jax.vmap(lambda x: jax.vmap(lambda z: self.pair(x, z))(Z))(X).astype(X.dtype)
        return steered(_unfused, values)

    def diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The variance at each point."""
        return jax.vmap(lambda x: self.pair(x, x))(X).astype(X.dtype)

    def square(self, X: Float[Array, "n d"]) -> Float[Array, "n n"]:
        """The covariance of one set of observations."""
        return jnp.where(jnp.eye(len(X), dtype=bool), self.diagonal(X), self.cross(X, X))

    def white(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The part of each variance that no other observation shares."""
        if not any(part.is_white for part in walk(self)):
            return jnp.zeros(len(X), X.dtype)
        own = jax.vmap(lambda x: self.cross(x[None], x[None])[0, 0])(X)
        return jnp.maximum(self.diagonal(X) - own, 0)

    def random_features(self, key: Array, X: Array, count: int) -> Float[Array, "n count"]:
        """Independent random functions φ with E[φ(x)] = 0 and E[φ(x) φ(z)] = `cross`."""
        raise TypeError(
            f"{self!r} has no random features, which sample_paths needs. Use sample instead."
        )

    def features(self, X: Float[Array, "n d"]) -> tuple[Float[Array, "n h"], Float[Array, " h"]]:
        """Basis functions Φ and the variances v of their weights: `cross` is Φ diag(v) Φᵀ."""
        raise TypeError(
            f"WeightSpace cannot use {self!r}. It takes Features, Linear, Polynomial, Cosine, "
            "Constant, White, and their sums and products. Approximate a stationary kernel with "
            "RandomFeatures(kernel, count), or use solvers.Inducing(count)."
        )

    def modes(self, lag: Float[Array, " batch"], harmonics: int) -> list[StateSpaceModel]:
        """The kernel of one column as a linear state-space model, over steps of `lag`."""
        raise TypeError(
            f"StateSpace cannot use {self!r}. It takes Matern12, Matern32, Matern52, SHO, Cosine, "
            "Periodic, Constant, White, Linear, Categorical, Coregion, and their sums and "
            "products. Use those, or solvers.Dense()."
        )

    @property
    def is_stationary(self) -> bool:
        """Whether it is known to depend on x - z alone."""
        return False

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        """It is a product of factors, each on one of these groups of the columns that it sees."""
        return [columns]

    def globes(self, columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        """The pairs, among the columns that it sees, that it takes as longitude and latitude."""
        return set()

    def with_indicators(self, X: Array, Z: Array, counts: tuple[int, ...]) -> Array | None:
        """`cross` on categories, if it has a quicker way to that than by their indicators."""
        return None

    def function_scales(
        self, centre: Array, deviation: Array, widths: Array
    ) -> tuple[Array, Array]:
        """From each output's moments and X's deviations, the moments of the modelled functions."""
        return centre, deviation

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        """The covariance of one pair of points, each a number or a vector."""
        a, b = arrays.as_real(x, "x"), arrays.as_real(z, "z")
        if a.ndim > 1 or b.ndim > 1:
            raise ValueError(
                f"kernel(x, z) takes two single points, but got shapes {a.shape} and {b.shape}. "
                "For a matrix, use kernel.gram(X, Z)."
            )
        points = _alike(a.reshape(1, -1), b.reshape(1, -1))
        kernel = frozen(self, points[0].shape[1:], default_dtype())
        return _pair(default_dtype(), kernel, *arrays.beside(points, x, z), given=(x, z))

    def gram(self, X: ArrayLike, Z: ArrayLike | None = None) -> Float[Array, "n m"]:
        """The matrix k(X, Z), or k(X, X). Points have shape `(n,)` or `(n, d)`.

        >>> kernels.Linear().gram([1, 2]).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
        """
        first, columns = read(X, "X", Columns(), is_new=True)
        others = [] if Z is None else [read(Z, "X", columns, is_new=False)[0]]
        points = arrays.beside(_alike(first, *others), X, Z)
        kernel = bound(self, columns, flat_points(self, points[0]), None)
        kernel = frozen(kernel.with_levels(columns.counts()), points[0].shape[1:], default_dtype())
        points = [flat_points(self, each) for each in points]
        return _gram(default_dtype(), kernel, *points, given=(X, Z))

    def for_output(self, index: Any) -> Self:
        """The kernel of one output, where a fit has given each its own values."""
        return for_output(self, index)

    def with_levels(self, counts: tuple[int, ...]) -> "Kernel":
        """The kernel to compute with, where columns with these counts of levels are categories."""
        if not any(counts):
            return self
        if self.takes_indicators or any(
            f.metadata.get("per_column") for f in dataclasses.fields(self)
        ):
            return OneHot(self, counts)
        return map_parts(lambda p: p.with_levels(counts) if isinstance(p, Kernel) else p, self)

    def on(self, columns: int | str | slice | Sequence[int | str]) -> "Kernel":
        """This kernel on some columns of X alone, given by position or by name."""
        if isinstance(columns, slice):
            return On(self, (columns.start, columns.stop, columns.step), is_slice=True)
        chosen = selection.as_chosen(columns)
        return On(self, (), names=chosen) if selection.has_names(chosen) else On(self, chosen)

    def __add__(self, other: Any) -> "Kernel":
        return Sum(_operands(Sum, self, other))

    def __radd__(self, other: Any) -> "Kernel":
        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else Sum(_operands(Sum, other, self))

    def __mul__(self, other: Any) -> "Kernel":
        return Product(_operands(Product, self, other))

    def __rmul__(self, other: Any) -> "Kernel":
        return Product(_operands(Product, other, self))


def _alike(*sets: Any) -> list:
    """Checks one set of points, or two with the same columns."""
    points = [as_inputs(X, default_dtype(), name) for X, name in zip(sets, "XZ", strict=False)]
    if points[0].shape[1:] != points[-1].shape[1:]:
        widths = " and ".join(" x ".join(map(str, X.shape[1:])) for X in points)
        raise ValueError(f"The two sets of points have {widths} columns; they must match.")
    return points


@Program
def _pair(kernel: Kernel, X: Array, Z: Array) -> Array:
    return kernel.pair(X[0], Z[0])


@Program
def _gram(kernel: Kernel, X: Array, Z: Array | None = None) -> Array:
    return kernel.square(X) if Z is None else kernel.cross(X, Z)


def per_column(value: Array, X: Array, name: str) -> Array:
    """A hyperparameter as one value for each column of X."""
    if value.ndim > 1 or value.size not in (1, X.shape[-1]):
        raise ValueError(
            f"{name} has shape {value.shape}, but the kernel is given {X.shape[-1]} columns. "
            "Give one value, or one for each column."
        )
    return jnp.broadcast_to(value, X.shape[-1:])


def scalar(value: Array, name: str) -> Array:
    """A hyperparameter that must be a single number."""
    if value.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {value.shape}.")
    return value.reshape(())


class Stationary(Kernel):
    """A kernel that depends on x - z alone, and is `variance` at 0."""

    variance: eqx.AbstractVar[Array]

    def correlation(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """The kernel with unit variance."""
        return jnp.ones((len(X), len(Z)), X.dtype)

    def cross(self, X: Array, Z: Array) -> Array:
        return spread(scalar(self.variance, "variance"), len(X), len(Z)) * self.correlation(X, Z)

    def diagonal(self, X: Array) -> Array:
        return jnp.full(len(X), scalar(self.variance, "variance"))

    @property
    def is_stationary(self) -> bool:
        return True

    @property
    def deviation(self) -> Array:
        """The square root of the variance."""
        return jnp.sqrt(scalar(self.variance, "variance"))

    def wave(self, key: Array, angle: Array, weight: Array | float = 1.0) -> Array:
        """Random features from the angles ω · x and the importance weight of each frequency."""
        phase = jax.random.uniform(key, angle.shape[1:], angle.dtype, 0, 2 * jnp.pi)
        return self.deviation * jnp.sqrt(2 * weight / jnp.mean(weight)) * cosine(angle + phase)


class Constant(Stationary):
    """k(x, z) = variance. A number in a sum or a product of kernels becomes one of these.

    >>> round(float(kernels.Constant(3.0)(0, 1)), 4)
    3.0
    """

    variance: Array = hyperparameter("variance")

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return []

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return self.wave(key, jnp.zeros((1, count), X.dtype)) + jnp.zeros_like(X[:, :1])

    def features(self, X: Array) -> tuple[Array, Array]:
        return jnp.ones_like(X[:, :1]), scalar(self.variance, "variance")[None]

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return [
            StateSpaceModel(0 * lag[None, None, None], self.deviation[None, None], damped=False)
        ]


class Combination(Kernel):
    """Kernels joined by one arithmetic operation."""

    parts: tuple[Kernel, ...]
    operation: eqx.AbstractClassVar[Callable[[Any, Any], Any]]

    def __check_init__(self) -> None:
        if not (self.parts and all(isinstance(part, Kernel) for part in self.parts)):
            raise TypeError(f"parts must be kernels, but is {self.parts!r}.")

    def _fold(self, evaluate: Callable[[Kernel], Array]) -> Array:
        return functools.reduce(type(self).operation, map(evaluate, self.parts))

    def pair(self, x: Array, z: Array) -> Array:
        return self._fold(lambda part: part.pair(x, z))

    def cross(self, X: Array, Z: Array) -> Array:
        return self._fold(lambda part: part.cross(X, Z))

    def diagonal(self, X: Array) -> Array:
        return self._fold(lambda part: part.diagonal(X))

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        keys = iter(jax.random.split(key, len(self.parts)))
        return self._fold(lambda part: part.random_features(next(keys), X, count))

    def traced(self, point: Point) -> Self:
        return evolve(self, parts=tuple(part.traced(point) for part in self.parts))

    @property
    def is_stationary(self) -> bool:
        return all(part.is_stationary for part in self.parts)

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [group for part in self.parts for group in part.couplings(columns)]

    def globes(self, columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        return set().union(*(part.globes(columns) for part in self.parts))

    def _of_parts(self, divided: list[Scales]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for i, (part, scales) in enumerate(zip(self.parts, divided, strict=True)):
            found |= prefixed(f"parts.{i}", part.starting_values(scales))
        return found


class Sum(Combination):
    """k₁ + k₂ + ..., with the terms in `parts`.

    >>> round(float((kernels.Linear() + 1.0)(2, 3)), 4)
    7.0
    """

    operation: ClassVar = operator.add

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [tuple(sorted(set().union(*super().couplings(columns))))]

    def features(self, X: Array) -> tuple[Array, Array]:
        values, variances = zip(*(part.features(X) for part in self.parts), strict=True)
        return jnp.hstack(values), jnp.hstack(variances)

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return [group for part in self.parts for group in part.modes(lag, harmonics)]

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return self._of_parts(shares.among_terms(self.parts, scales))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    """k₁ · k₂ · ..., with the factors in `parts`.

    >>> round(float((kernels.Linear() * 2.0)(2, 3)), 4)
    12.0
    """

    operation: ClassVar = operator.mul

    def features(self, X: Array) -> tuple[Array, Array]:
        return multiplied([part.features(X) for part in self.parts])

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return functools.reduce(
            lambda left, right: [a.times(b) for a in left for b in right],
            (part.modes(lag, harmonics) for part in self.parts),
        )

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        variance = scales.variance
        for part in self.parts:
            if isinstance(part, Stationary) and not shares.amplitudes(part):
                variance = variance / jnp.where(part.variance > 0, part.variance, 1).reshape(())
        return self._of_parts(shares.among_factors(self.parts, scales._replace(variance=variance)))

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in self.parts)


def _operands(kind: type[Combination], *operands: Any) -> tuple[Kernel, ...]:
    kernels = [k if isinstance(k, Kernel) else Constant(k) for k in operands]
    return tuple(part for k in kernels for part in (k.parts if isinstance(k, kind) else [k]))


def terms(kernel: Kernel) -> tuple[Kernel, ...]:
    """The terms of a sum, or the kernel itself."""
    return kernel.parts if isinstance(kernel, Sum) else (kernel,)


def walk(kernel: Kernel) -> Iterator[Kernel]:
    """A kernel and every kernel inside it."""
    yield kernel
    for child in jax.tree.leaves(kernel, lambda x: x is not kernel and isinstance(x, Kernel)):
        if isinstance(child, Kernel):
            yield from walk(child)


def flat_points(kernel: Kernel, X: Any) -> Any:
    """Points as `(n, d)`. Only a user's function can make sense of those with more axes."""
    if X.ndim > 2 and not any(hasattr(part, "function") for part in walk(kernel)):
        raise ValueError(
            f"X must have shape (n,) or (n, d), but has shape {X.shape}. Images need a "
            "kernels.Warp. For a batch, use jax.vmap, or optimize_hyperparams(..., tasks=True)."
        )
    return X.reshape(len(X), math.prod(X.shape[1:]))


class Mapped(Kernel):
    """A kernel on transformed points: k(t(x), t(z))."""

    kernel: eqx.AbstractVar[Kernel]

    def transform(self, X: Float[Array, "n d"]) -> Float[Array, "n h"]:
        """The points that the inner kernel sees."""
        return X

    def pair(self, x: Array, z: Array) -> Array:
        return self.kernel.pair(self.transform(x[None])[0], self.transform(z[None])[0])

    def cross(self, X: Array, Z: Array) -> Array:
        return self.kernel.cross(self.transform(X), self.transform(Z))

    def diagonal(self, X: Array) -> Array:
        return self.kernel.diagonal(self.transform(X))

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return self.kernel.random_features(key, self.transform(X), count)

    def features(self, X: Array) -> tuple[Array, Array]:
        return self.kernel.features(self.transform(X))

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        inner = scales._replace(X=self.transform(scales.X))
        return prefixed("kernel", self.kernel.starting_values(inner))


class OneHot(Kernel):
    """A kernel that sees each category as indicators, which share its per-column values.

    They are 1 / √2, so that different levels are 1 apart.
    """

    kernel: Kernel
    counts: tuple[int, ...] = eqx.field(static=True)

    def _expanded(self, *sets: Array) -> tuple:
        source = np.repeat(np.arange(len(self.counts)), np.maximum(self.counts, 1))
        level = np.arange(len(source)) - np.searchsorted(source, source)
        values = {
            f.name: per_column(getattr(self.kernel, f.name), sets[0], f.name)[source]
            for f in dataclasses.fields(self.kernel)
            if f.metadata.get("per_column")
        }

        def indicators(X: Array) -> Array:
            is_level = (jnp.round(X[:, source]) == level).astype(X.dtype)
            return jnp.where(np.array(self.counts)[source] > 0, is_level * 0.5**0.5, X[:, source])

        return evolve(self.kernel, **values), *map(indicators, sets)

    def cross(self, X: Array, Z: Array) -> Array:
        if (found := self.kernel.with_indicators(X, Z, self.counts)) is not None:
            return found
        kernel, *points = self._expanded(X, Z)
        return kernel.cross(*points)

    def diagonal(self, X: Array) -> Array:
        kernel, points = self._expanded(X)
        return kernel.diagonal(points)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        kernel, points = self._expanded(X)
        return kernel.random_features(key, points, count)

    def features(self, X: Array) -> tuple[Array, Array]:
        kernel, points = self._expanded(X)
        return kernel.features(points)

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        """The kernel's own, for a category that spreads as much as two even levels do."""
        centre, deviation = moments(scales.X, scales.observed[:, None])
        even = (scales.X - centre) / jnp.where(deviation > 0, 2 * deviation, 1)
        X = jnp.where(np.array(self.counts) > 0, even, scales.X)
        return self.kernel.starting_values(scales._replace(X=X))

    def __repr__(self) -> str:
        return repr(self.kernel)


class On(Mapped):
    """A kernel on chosen columns. Made by `Kernel.on`.

    >>> round(float(kernels.Linear().on(1)([9, 2], [9, 3])), 4)
    6.0
    """

    kernel: Kernel
    columns: tuple = eqx.field(static=True)
    is_slice: bool = eqx.field(static=True, default=False)
    names: tuple | None = eqx.field(static=True, default=None)

    @property
    def needs_columns(self) -> bool:
        return self.names is not None

    def bound(self, columns: tuple[Column, ...], X: np.ndarray | None) -> Self:
        own = self
        if self.names:
            own = evolve(self, columns=selection.resolved(self.names, columns, self.columns))
        index = own.positions(len(columns))
        inner = self.kernel.bound(
            tuple(columns[i] for i in index), None if X is None else X[:, index]
        )
        return evolve(own, kernel=inner)

    def with_levels(self, counts: tuple[int, ...]) -> Kernel:
        if not any(counts):
            return self
        return evolve(
            self,
            kernel=self.kernel.with_levels(tuple(counts[i] for i in self.positions(len(counts)))),
        )

    def positions(self, width: int) -> list[int]:
        """The chosen columns, among `width`."""
        chosen = range(width)[slice(*self.columns)] if self.is_slice else self.columns
        return selection.positions(chosen, width, f"A kernel on {self._shown()}")

    def globes(self, columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        return self.kernel.globes(tuple(columns[i] for i in self.positions(len(columns))))

    def _shown(self) -> Any:
        return slice(*self.columns) if self.is_slice else list(self.names or self.columns)

    def transform(self, X: Array) -> Array:
        return X[:, np.array(self.positions(X.shape[1]))]

    @property
    def is_stationary(self) -> bool:
        return self.kernel.is_stationary

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return self.kernel.couplings(tuple(columns[i] for i in self.positions(len(columns))))

    def traced(self, point: Point) -> Self:
        inner = Point((len(self.positions(math.prod(point.shape))),), point.dtype)
        return evolve(self, kernel=self.kernel.traced(inner))

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return self.kernel.modes(lag, harmonics)

    def __repr__(self) -> str:
        inner = f"({self.kernel!r})" if isinstance(self.kernel, Combination) else repr(self.kernel)
        return f"{inner}.on({self._shown()})"
