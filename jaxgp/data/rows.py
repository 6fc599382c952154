"""Observations once they have passed the door."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import arrays
from jaxgp.modules import Module, evolve
from jaxgp.precision import is_bare, to_host


class Data(Module):
    """Checked observations, in the dtype of the computation.

    Attributes:
        X: The inputs, of shape `(n, d)`.
        y: The outputs, of shape `(n, p)`.
        y_var: Known noise variances, of shape `(n, 1)` or `(n, p)`.
        mask: Where y is observed, likewise.
        arguments: The likelihood's per-row arguments, likewise, by name.
        shape: That of one row of X as it was given, if that had several axes.
    """

    X: Array
    y: Array
    y_var: Array | None = None
    mask: Array | None = None
    arguments: dict[str, Array] = eqx.field(default_factory=dict)
    shape: tuple[int, ...] = eqx.field(static=True, default=())

    def points(self) -> Array:
        """X, with rows in the shape that they were given in."""
        return self.X.reshape(len(self.X), *self.shape) if self.shape else self.X

    def pooled(self) -> "Data":
        """The rows of all tasks together, if the arrays have a leading axis of tasks."""
        return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), self)

    def observed(self) -> Array:
        """The mask, which is all true if none was given."""
        return jnp.ones((*self.X.shape[:-1], 1), bool) if self.mask is None else self.mask

    def entries(self) -> Array:
        """How many entries of y are observed."""
        return jnp.broadcast_to(self.observed(), self.y.shape).sum(dtype=self.X.dtype)

    def cleaned(self) -> "Data":
        """The data with harmless values wherever the mask is false."""
        if self.mask is None:
            return self
        observed = self.mask.any(axis=1)
        # As a gather it runs once. XLA would repeat a `where` for each entry of the kernel matrix.
        source = jnp.where(observed, jnp.arange(len(observed)), jnp.argmax(observed))
        X = jnp.where(observed.any(), self.X, jnp.nan_to_num(self.X))[source]
        y, y_var = jax.tree.map(lambda a: jnp.where(self.observed(), a, 0), (self.y, self.y_var))
        arguments = jax.tree.map(self.filled, self.arguments)
        return evolve(self, X=X, y=y, y_var=y_var, arguments=arguments)

    def filled(self, values: Array) -> Array:
        """Values for each row or entry, with the greatest observed one in place of masked ones."""
        values, mask = jnp.broadcast_arrays(values, self.observed())
        seen = jnp.max(values, where=mask, initial=-jnp.inf)
        return jnp.where(mask, values, jnp.where(mask.any(), seen, 1))

    def batch(self, start: Array | int, size: int) -> tuple["Data", Array]:
        """`size` rows from the row `start` on, and the start of the next such batch.

        A golden-ratio stride visits every row once an epoch. So it needs no permutation in memory,
        and each batch is spread evenly over rows that are sorted.
        """
        n = len(self.X)
        stride = next(k for k in itertools.count(round(0.618034 * n)) if math.gcd(k, n) == 1)
        rows = (start + jnp.asarray(np.arange(size + 1) * stride % n, jnp.int32)) % n
        return jax.tree.map(lambda array: array[rows[:-1]], self), rows[-1]

    def without_masked(self) -> "Data":
        """The observed rows in order, at a padded size, if a bare call can so have fewer rows."""
        if self.mask is None or self.X.ndim > 2 or not is_bare() or arrays.is_traced(self):
            return self
        rows = np.flatnonzero(to_host(self.mask).any(axis=1))
        if not 0 < (size := padded_size(len(rows))) < len(self.X):
            return self
        kept = jax.tree.map(lambda array: to_host(array)[rows], self)
        return arrays.beside(kept.padded(size), self.X)

    def padded(self, rows: int) -> "Data":
        """The data with masked rows added at the end, to make `rows` in all."""
        on_host = is_bare() and not arrays.is_traced(self)  # There, all sizes share one program.
        xp: Any = np if on_host else jnp
        mask = xp.ones((len(self.X), 1), bool) if self.mask is None else self.mask

        def extend(array: Array) -> Array:
            spare = xp.zeros((rows - len(array), array.shape[1]), array.dtype)
            return xp.concatenate([array, spare])

        return arrays.beside(jax.tree.map(extend, evolve(self, mask=mask)), self.X)


def padded_size(n: int) -> int:
    """The padded size for n rows. Data that grows passes through O(log n) of these sizes."""
    step = max(64, 2 ** (n.bit_length() - 4))
    return -(-n // step) * step
