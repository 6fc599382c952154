"""A Nyström preconditioner, P = ΦΦᵀ + D."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxgp.linalg.cholesky import log_determinant
from jaxgp.linalg.primitives import inner, matmul
from jaxgp.linalg.rows import scattered
from jaxgp.linalg.streaming import devices, map_rows
from jaxgp.solvers.low_rank.gram import whitener
from jaxgp.solvers.low_rank.inducing import InducingBasis
from jaxgp.solvers.low_rank.regression import precision_factor
from jaxgp.solvers.problem import Covariance


def nystrom(matrix: Covariance, rank: int) -> tuple[InducingBasis, Array, Array]:
    """The basis, its U, and D^-½, of P = ΦΦᵀ + D: a Nyström approximation on scattered rows.

    The rows do not depend on the hyperparameters, so the evidence is smooth in those.
    """
    observed = jnp.ones(len(matrix.X), bool) if matrix.mask is None else matrix.mask
    rows, found = scattered(lax.stop_gradient(matrix.X), observed, rank)
    basis = InducingBasis(matrix.kernel, matrix.X[rows], found).spread_out()
    # Inverting P subtracts, so its condition number is held to what the dtype can bear.
    floor = jnp.finfo(matrix.X.dtype).eps ** 0.68 * observed.sum() * matrix.scale()
    noise = jnp.maximum(matrix.noise + matrix.kernel.white(matrix.X), floor)
    U, _ = basis.factor(1e-3 * floor[rows] * rank / len(observed))
    return basis, U, jnp.where(observed, lax.rsqrt(jnp.where(observed, noise, 1)), 0)


def _whitened(basis: InducingBasis, V: Array, rows: Array) -> Array:
    """Rows of D^-½ Φ, from rows of X that end in their D^-½."""
    return inner(basis(rows[:, :-1]).T * rows[:, -1:], V)


def nystrom_log_det(factor: Array, weight: Array) -> Array:
    """log |P|."""
    logs = jnp.log(jnp.where(weight > 0, weight, 1))
    return log_determinant(factor) - 2 * jnp.sum(logs)


class Preconditioner(eqx.Module):
    """P⁻¹ by Woodbury's identity, from D^-½, D^-½ Φ, and the inverse factor of I + ΦᵀD⁻¹Φ."""

    weight: Array
    features: Array
    root: Array

    def __call__(self, R: Array) -> Array:
        R = R * self.weight
        n, extra = R.shape[1], len(self.features) - R.shape[1]
        projected = matmul(jnp.pad(R, ((0, 0), (0, extra))), self.features)
        solved = matmul(inner(projected, self.root), self.root)
        return (R - inner(solved, self.features)[:, :n]) * self.weight


def preconditioner(
    matrix: Covariance, rank: int, mesh: Mesh | None
) -> tuple[Preconditioner, Array]:
    """P⁻¹ and log |P|, as constants."""
    matrix, n = lax.stop_gradient(matrix), len(matrix.X)
    basis, U, weight = nystrom(matrix, rank)
    rows = jnp.pad(jnp.c_[matrix.X, weight], ((0, -n % devices(mesh)), (0, 0)), "edge")
    whiten = Partial(_whitened, basis, whitener(U))
    features = map_rows(whiten, rows.at[n:, -1].set(0), len(U), 1024, mesh)
    factor = precision_factor(matmul(features.T, features))
    return Preconditioner(weight, features, whitener(factor)), nystrom_log_det(factor, weight)
