"""The preconditioner P = ΦΦᵀ + (U Uᵀ)⁻¹: Nyström's low rank, and Vecchia's factor of the rest.

The first takes the long range and the second the short. With G = UᵀΦ, P⁻¹ = U (I + G Gᵀ)⁻¹ Uᵀ.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.kernels.distances import squared_distances
from jaxgp.linalg.cholesky import log_determinant
from jaxgp.linalg.primitives import all_in_batch, einsum, inner, lengths, matmul, whiten
from jaxgp.linalg.rows import scattered
from jaxgp.linalg.streaming import devices, map_rows
from jaxgp.solvers.low_rank.inducing import InducingBasis
from jaxgp.solvers.low_rank.regression import precision_factor
from jaxgp.solvers.problem import Covariance, Problem
from jaxgp.solvers.vecchia.blocks import map_blocks, with_diagonal
from jaxgp.solvers.vecchia.factor import InverseFactor, block_rows
from jaxgp.solvers.vecchia.metric import search_lengthscales
from jaxgp.solvers.vecchia.search import Pattern


def scattered_pattern(problem: Problem, count: int) -> Pattern:
    """Rows as if at random, with their nearest earlier ones by comparing every pair.

    That costs about one product, and keeps the program on its device.
    """
    X, n = lax.stop_gradient(problem.X), len(problem.X)
    rows, found = scattered(X, problem.observed, n)
    order = jnp.where(found, rows, -1).astype(jnp.int32)
    if not count:
        return Pattern(order, jnp.zeros((n, 0), jnp.int32))
    # Rounded, the ratios outlast small changes in the kernel, so the evidence is smooth.
    widths = jnp.where(jnp.ptp(X, axis=0) > 0, jnp.ptp(X, axis=0), 1)
    spans = widths / search_lengthscales(problem, count)
    spans = jnp.exp2(jnp.round(2 * jnp.log2(spans / spans.max())) / 2)
    points = ((X[order] - X.min(axis=0)) / widths * spans).astype(jnp.float32)

    def nearest(places: Array) -> Array:
        distances = squared_distances(points[places], points, jnp.float32(1))
        is_earlier = (jnp.arange(n) < places[:, None]) & found[places, None]
        nearness, others = lax.top_k(jnp.where(is_earlier, -distances, -jnp.inf), min(count, n))
        return jnp.where(nearness > -jnp.inf, order[others], -1)

    return Pattern(order, map_rows(nearest, jnp.arange(n), n))


def _features(basis: InducingBasis, U: Array, X: Array) -> Array:
    return whiten(U, basis(X).T)


def nystrom_basis(matrix: Covariance, rows: Array) -> tuple[InducingBasis, Array, Array]:
    """The basis on these rows, its factor, and the least noise that P may have in each row."""
    basis = InducingBasis(matrix.kernel, matrix.X[rows], rows >= 0).spread_out()
    # Inverting P subtracts, so its condition number is held to what the dtype can bear.
    count = len(matrix.X) if matrix.mask is None else matrix.mask.sum()
    floor = jnp.finfo(matrix.X.dtype).eps ** 0.68 * count * matrix.scale()
    return basis, basis.factor(1e-3 * floor[rows] * len(rows) / len(matrix.X))[0], floor


def nystrom(matrix: Covariance, rows: Array, mesh: Mesh | None = None) -> tuple[Array, Array]:
    """Φ from these rows, of shape `(n, rank)`, and that least noise."""
    basis, U, floor = nystrom_basis(matrix, rows)
    return map_rows(Partial(_features, basis, U), matrix.X, len(U), 1024, mesh), floor


def _remainder(matrix: Covariance, diagonal: Array, features: Array, rows: Array) -> Array:
    entries = matrix.block(rows, rows) - einsum("ar,br->ab", features[rows], features[rows])
    return with_diagonal(entries, diagonal[rows], rows)


def _whitened(factor: InverseFactor, features: Array, index: Array) -> Array:
    values = factor.values[index] * (index >= 0)
    return einsum("m,mr->r", values, features[factor.rows[index]])


class Preconditioner(eqx.Module):
    """P, as U, G, and the Cholesky factor of I + GᵀG. With a mesh, G has spare rows of 0."""

    factor: InverseFactor
    features: Array
    capacitance: Array

    @staticmethod
    def of(matrix: Covariance, pattern: Pattern, rank: int, mesh: Mesh | None) -> "Preconditioner":
        """That of a matrix. The pattern's first rows give Φ."""
        (features, floor), n = nystrom(matrix, pattern.order[:rank], mesh), len(matrix.X)
        white = matrix.kernel.white(matrix.X)
        diagonal = jnp.maximum(matrix.noise + white, floor)
        missed = jnp.zeros_like(diagonal)
        if rank < n:
            missed = matrix.kernel.diagonal(matrix.X) - white - lengths(features, 1)
        block = Partial(_remainder, matrix, diagonal + jnp.maximum(missed, 0), features)

        def with_neighbours() -> InverseFactor:
            return InverseFactor.of(block, pattern, mesh, rank)

        def without() -> InverseFactor:
            rows, own = block_rows(pattern), pattern.order
            values = jnp.where(own >= 0, lax.rsqrt(diagonal[own]), 0)
            return InverseFactor(rows, jnp.zeros(rows.shape, values.dtype).at[:, -1].set(values))

        # Where the low rank misses far less than the noise, iterations are few already.
        is_needed = jnp.mean(missed / diagonal) > 0.1
        factor = (
            lax.cond(~all_in_batch(~is_needed), with_neighbours, without)
            if pattern.neighbours.size
            else without()
        )
        index = jnp.pad(jnp.arange(n), (0, -n % devices(mesh)), constant_values=-1)
        width = factor.rows.shape[1] * rank // 8 + 1
        G = map_blocks(Partial(_whitened, factor, features), index, width, mesh)
        return Preconditioner(factor, G, precision_factor(matmul(G.T, G)))

    def log_det(self) -> Array:
        """log |P|."""
        return log_determinant(self.capacitance) + self.factor.log_det()

    def _halfway(self, R: Array) -> tuple[Array, Array]:
        W = self.factor.whiten(R.T)
        padded = jnp.pad(W.T, ((0, 0), (0, len(self.features) - len(W))))
        return W, whiten(self.capacitance, matmul(padded, self.features))

    def __call__(self, R: Array) -> Array:
        """P⁻¹r for each row r of R."""
        W, projected = self._halfway(R)
        solved = whiten(self.capacitance, projected, transpose=True)
        return self.factor.times(W - inner(self.features, solved)[: len(W)]).T

    def mean_square(self, R: Array) -> Array:
        """The mean of rᵀP⁻¹r."""
        W, projected = self._halfway(R)
        return (jnp.sum(W**2) - jnp.sum(projected**2)) / len(R)

    def probes(self, key: Array, count: int) -> Array:
        """Rows whose covariance is P, from random signs."""
        sizes, dtype = (len(self.factor.rows), len(self.capacitance)), self.features.dtype
        own, shared = (
            jnp.copysign(1, jax.random.normal(key, (size, count), dtype))
            for key, size in zip(jax.random.split(key), sizes, strict=True)
        )
        signs = own[self.factor.rows[:, -1]] + matmul(self.features, shared)[: len(own)]
        return self.factor.colour(signs).T
