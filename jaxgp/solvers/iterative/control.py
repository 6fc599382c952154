"""Control variates for the gradient of log |A|, which probes z estimate as (P⁻¹z)ᵀ dA (A⁻¹z).

The gradient of each is that estimate's error with P in place of A: 0 on average, and much alike.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxgp.linalg.primitives import lengths, matmul, whiten
from jaxgp.linalg.streaming import accumulate, by_chunk_size, chunks, devices
from jaxgp.solvers.iterative.preconditioner import Preconditioner, nystrom_basis
from jaxgp.solvers.problem import Covariance
from jaxgp.solvers.vecchia.search import Pattern

# Differentiating all of P holds about eight arrays of the size of Φ, so that is limited to this.
MOST_ENTRIES = 2**23


def _whole(matrix: Covariance, P: Preconditioner, probes: Array, mesh: Mesh | None) -> Array:
    pattern = Pattern(P.factor.rows[:, -1], P.factor.rows[:, :-1])
    P = Preconditioner.of(matrix, pattern, len(P.capacitance), mesh)
    return P.log_det() + P.mean_square(probes)


def _low_rank(matrix: Covariance, P: Preconditioner, probes: Array, mesh: Mesh | None) -> Array:
    """For the change of ΦΦᵀ and of the noise alone, a chunk at a time."""
    (n, rank), dual = (len(matrix.X), len(P.capacitance)), P(probes)
    basis, U, floor = nystrom_basis(matrix, P.factor.rows[:rank, -1])
    noise = jnp.maximum(matrix.noise + matrix.kernel.white(matrix.X), floor)

    def add(totals: tuple, index: Array, shared: tuple) -> tuple:
        basis, U, X, noise, dual, mixed, capacitance = shared
        features = whiten(U, basis(X[index]).T) * (index >= 0)[:, None]
        W = whiten(capacitance, mixed[index])  # P⁻¹ is U Uᵀ - W Wᵀ, and P⁻¹Φ is W over the factor.
        trace = 2 * jnp.sum(whiten(capacitance, W, transpose=True) * features)
        trace -= jnp.sum(lengths(W, 1) * noise[index] * (index >= 0))
        return totals[0] + trace, totals[1] + matmul(dual[:, index], features)

    def run(size: int) -> tuple[Array, Array]:
        index = chunks(jnp.arange(1, n + 1), size, "constant", devices(mesh)) - 1
        shared = basis, U, matrix.X, noise, dual, P.factor.times(P.features[:n]), P.capacitance
        return accumulate(add, (noise[0], dual[:, :rank]), index, shared, mesh)

    trace, projected = by_chunk_size(run, n, rank, 512, devices(mesh))
    trace += jnp.sum(noise * (P.factor.precisions() - jnp.mean(dual**2, axis=0)))
    return trace - jnp.sum(projected**2) / len(dual)


def control(matrix: Covariance, P: Preconditioner, probes: Array, mesh: Mesh | None) -> Array:
    """The better one that memory allows. P is that of this matrix, as a constant."""
    method = _whole if P.features.size <= MOST_ENTRIES else _low_rank
    return method(matrix, *lax.stop_gradient((P, probes)), mesh)
