"""Correlated outputs. Solvers see them as one output, on rows that end in an output's number."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.scales import Scales
from jaxgp.kernels.base import Constant, Kernel, Mapped, Product, Sum, terms, walk
from jaxgp.kernels.categorical import Factored
from jaxgp.kernels.derivatives import Derivatives, StackedDerivatives, split_labels
from jaxgp.kernels.expansions import multiplied, signed_sums
from jaxgp.linalg.primitives import inner
from jaxgp.marks import fixed, hyperparameter
from jaxgp.precision import cast_floats


class Coregion(Factored):
    """The covariance between outputs, B = mixing · mixingᵀ + diag(variance).

    `Coregion(p) * kernel` is intrinsic coregionalisation, and a sum of such terms is the linear
    model. A term with no `Coregion` is independent between the outputs.

    Args:
        outputs: p, the number of columns of y.
        rank: The columns of `mixing`: by default 2, or p - 1 if less. 0 is no correlation.
        mixing: The `(p, rank)` weights of the functions that the outputs share.
        variance: The variance of each output's own function.

    >>> kernels.Coregion(2, mixing=[[1], [-2]], variance=0.5).matrix.tolist()
    [[1.5, -2.0], [-2.0, 4.5]]
    """

    outputs: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    mixing: Array = hyperparameter("mixing")
    variance: Array = hyperparameter("variance")

    def __init__(
        self, outputs: int, rank: int | None = None, mixing: Any = None, variance: Any = None
    ):
        if not isinstance(outputs, int | np.integer) or outputs < 2:
            raise ValueError(f"outputs must be a whole number, at least 2, but is {outputs!r}.")
        if rank is None:
            shape = np.shape(getattr(mixing, "value", mixing))
            rank = shape[1] if len(shape) == 2 else min(outputs - 1, 2)
        if not isinstance(rank, int | np.integer) or not 0 <= rank <= outputs:
            raise ValueError(f"rank must be a whole number from 0 to {outputs}, but is {rank!r}.")
        self.outputs, self.rank, self.variance = int(outputs), int(rank), variance
        self.mixing = fixed(0.0) if rank == 0 else mixing

    @property
    def size(self) -> int:
        return self.outputs

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return self.halved(scales.variance * scales.shares)

    def cross(self, X: Array, Z: Array) -> Array:
        raise TypeError(
            "Coregion describes several outputs, so it must be a factor of a term of a GP's "
            "kernel, as in GP(Coregion(3) * RBF() + Coregion(3) * Linear()). B is its `matrix`."
        )


class Separable(Kernel):
    """B[i, j] · kernel(x, z), on the rows (x, i) and (z, j)."""

    coregion: Coregion
    kernel: Kernel

    def globes(self, columns: tuple[int, ...]) -> set[tuple[int, ...]]:
        return self.kernel.globes(columns[:-1])

    def cross(self, X: Array, Z: Array) -> Array:
        (X, i), (Z, j) = split_labels(X), split_labels(Z)
        vectors, variances = self.coregion.parts()
        # As a product, its derivative needs no scatter.
        return inner(vectors[i] * variances, vectors[j]) * self.kernel.cross(X, Z)

    def diagonal(self, X: Array) -> Array:
        X, i = split_labels(X)
        return self.coregion.covariance()[i, i] * self.kernel.diagonal(X)

    def white(self, X: Array) -> Array:
        X, i = split_labels(X)
        return self.coregion.covariance()[i, i] * self.kernel.white(X)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        (X, i), keys = split_labels(X), jax.random.split(key)
        shares = signed_sums(keys[0], *self.coregion.parts(), count)
        return shares[i] * self.kernel.random_features(keys[1], X, count)

    def features(self, X: Array) -> tuple[Array, Array]:
        (X, i), (vectors, variances) = split_labels(X), self.coregion.parts()
        return multiplied([(vectors[i], variances), self.kernel.features(X)])


class FirstOutput(Mapped):
    """A `stacked` kernel's first output, on plain points."""

    kernel: Kernel

    def transform(self, X: Array) -> Array:
        return stack_rows(X, 1)


def count_outputs(kernel: Kernel, columns: int) -> int | None:
    """How many correlated outputs a kernel describes, on that many columns, if any."""
    if isinstance(kernel, Derivatives):
        return 1 + columns
    counts = {part.outputs for part in walk(kernel) if isinstance(part, Coregion)}
    if len(counts) > 1:
        raise ValueError(f"Each Coregion must have the same outputs, but they have {counts}.")
    return counts.pop() if counts else None


def stack_rows(X: Array, outputs: int) -> Array:
    """Each row once for each output, with the output's number as a last column."""
    labels = jnp.tile(jnp.arange(outputs, dtype=X.dtype), len(X))
    return jnp.c_[jnp.repeat(X, outputs, axis=0), labels]


def stacked(kernel: Kernel, X: Array) -> tuple[Kernel, Array]:
    """A kernel of correlated outputs, and its points, as those of one output. Others are kept."""
    outputs, dtype = count_outputs(kernel, X.shape[1]), X.dtype
    if outputs is None:
        return kernel, X
    if isinstance(kernel, Derivatives):
        return StackedDerivatives(kernel.kernel), stack_rows(X, outputs)
    one: Any = np.ones((), dtype)

    def separate(term: Kernel) -> Kernel:
        factors = list(term.parts if isinstance(term, Product) else [term])
        at = [i for i, factor in enumerate(factors) if isinstance(factor, Coregion)]
        coregion = factors.pop(at[0]) if at else Coregion(outputs, 0, variance=one)
        assert isinstance(coregion, Coregion)
        return Separable(cast_floats(coregion, dtype), Product(tuple(factors or [Constant(one)])))

    parts = tuple(map(separate, terms(kernel)))
    return Sum(parts) if len(parts) > 1 else parts[0], stack_rows(X, outputs)
