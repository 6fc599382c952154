"""A kernel on several columns as a state-space model in time, whose observation row varies.

Each term is a kernel of time, times basis functions of the row: those of a `Linear`, or a band's
weights. The filter needs one fixed row h. So the states are reflected at each step to bring that
step's row onto the first of them, and each observation is divided by the row's length.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.kernels.base import Kernel, On, Product, Sum, walk
from jaxgp.kernels.derivatives import split_labels
from jaxgp.kernels.expansions import multiplied
from jaxgp.kernels.outputs import FirstOutput, Separable
from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.solvers.state_space.batched import flip, product
from jaxgp.solvers.state_space.chunks import Dynamics


class Term(NamedTuple):
    """Kernels of time, with the columns that they see; and factors that are functions of a row."""

    temporal: tuple[Kernel, ...] = ()
    columns: frozenset[int] = frozenset()
    loadings: tuple[Callable[[Array], Array], ...] = ()

    def times(self, other: "Term") -> "Term":
        temporal, loadings = self.temporal + other.temporal, self.loadings + other.loadings
        return Term(temporal, self.columns | other.columns, loadings)

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        still = StateSpaceModel(0 * lag[None, None, None], jnp.ones((1, 1), lag.dtype), False)
        return Product(self.temporal).modes(lag, harmonics) if self.temporal else [still]

    def functions(self, X: Array) -> Array:
        """The basis functions, whose weights have unit variance."""
        factors = [jnp.ones_like(X[:, :1]), *(loading(X) for loading in self.loadings)]
        return multiplied([(values, values[0]) for values in factors])[0]


def _has(kernel: Kernel, method: str) -> bool:
    return getattr(type(kernel), method) is not getattr(Kernel, method)


def expand(kernel: Kernel, columns: tuple[int, ...]) -> list[Term]:
    """The terms of a kernel that sees these columns."""
    if all(_has(part, "modes") for part in walk(kernel)):
        return [Term((kernel,), frozenset().union(*kernel.couplings(columns)))]
    if isinstance(kernel, On):
        return expand(kernel.kernel, tuple(columns[i] for i in kernel.positions(len(columns))))
    if isinstance(kernel, Sum):
        return [term for part in kernel.parts for term in expand(part, columns)]
    if isinstance(kernel, Product):
        found = [Term()]
        for part in kernel.parts:
            found = [left.times(right) for left in found for right in expand(part, columns)]
        return found
    if isinstance(kernel, FirstOutput):
        inner = expand(kernel.kernel, (*columns, len(columns)))
        return [
            term._replace(
                loadings=tuple(lambda X, f=f: f(kernel.transform(X)) for f in term.loadings)
            )
            for term in inner
        ]
    if isinstance(kernel, Separable):
        band = Term(loadings=(lambda X: kernel.coregion.root()[split_labels(X)[1]],))
        return [band.times(term) for term in expand(kernel.kernel, columns[:-1])]

    def loading(X: Array) -> Array:
        try:
            values, variances = kernel.features(X[:, np.array(columns)])
        except TypeError:
            Kernel.modes(kernel, X[:, 0], 0)  # It raises this solver's own refusal.
        return values * jnp.sqrt(variances)

    return [Term(loadings=(loading,))]


def time_column(kernel: Kernel, width: int) -> int:
    """The one column that the kernels of time see."""
    seen = frozenset().union(*(term.columns for term in expand(kernel, tuple(range(width)))))
    if len(seen) > 1:
        raise ValueError(
            f"StateSpace takes one column as time, but the kernel has {len(seen)}. Choose it, as "
            'in Matern32().on("time"). The mean, the noise and Linear terms may use the others.'
        )
    return min(seen, default=0)


def is_loaded(kernel: Kernel, width: int) -> bool:
    """Whether the observation row varies."""
    return any(term.loadings for term in expand(kernel, tuple(range(width))))


class Reflected(Dynamics):
    """The model as one block. A step is its lag, the row that it reaches, and the one it leaves."""

    kernel: Kernel
    harmonics: int = eqx.field(static=True)

    def _groups(self, lag: Array, X: Array) -> list[tuple[Array, Array]]:
        """For each block of states: D, and its part of each row's h, as `(size, batch)`."""
        found = []
        for term in expand(self.kernel, tuple(range(X.shape[1]))):
            functions = term.functions(X).T
            for D, H, _ in term.modes(lag, self.harmonics):
                found += [(D[k], H[k][:, None] * row) for row in functions for k in range(len(D))]
        return found or [(0 * lag[None, None], 0 * lag[None])]

    def rows(self, X: Array) -> tuple[Array, Array]:
        """Each row's h over its length, as `(states, batch)`, and that length."""
        h = jnp.concatenate([h for _, h in self._groups(jnp.zeros_like(X[:, 0]), X)])
        h = h.at[0].add(jnp.where(jnp.any(h != 0, axis=0), 0, jnp.finfo(h.dtype).tiny ** 0.2))
        length = jnp.sqrt(jnp.sum(h**2, axis=0))
        return h / length, length

    def _reflection(self, X: Array) -> Array:
        """An orthogonal matrix whose first row is h."""
        h = self.rows(X)[0]
        sign = jnp.where(h[0] < 0, -1, 1).astype(h.dtype)
        v = h.at[0].add(sign)
        return sign * (
            v[:, None] * v / (1 + sign * h[0]) - np.eye(len(h), dtype=h.dtype)[..., None]
        )

    def __call__(self, step: Array) -> StateSpaceModel:
        X, before = (part.T for part in jnp.split(step[1:], 2))
        new, old, start, moved = self._reflection(X), flip(self._reflection(before)), 0, []
        for D, _ in self._groups(step[0], X):
            moved.append(product(D, old[start : start + len(D)]))
            start += len(D)
        # This is new (I + D) old - I, in a form that keeps a short step's digits in one band.
        D = product(new, jnp.concatenate(moved) + (old - flip(new)))
        return StateSpaceModel(D[None], jnp.eye(1, start, dtype=D.dtype), jnp.ones(start, bool))
