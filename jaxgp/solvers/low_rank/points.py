"""Inducing points: their basis functions, and how they are chosen from the rows."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels import Kernel
from jaxgp.kernels.base import terms
from jaxgp.linalg.blocks import invert_by_halves
from jaxgp.linalg.cholesky import cholesky
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import inner, matmul, whiten
from jaxgp.linalg.rows import scattered
from jaxgp.solvers.low_rank.regression import Basis

# Points are chosen in rounds, each from a pool of fresh rows and the last round's runners-up.
_POOL, _KEPT, _ROUNDS, _BATCH = 768, 256, 32, 64


class InducingBasis(Basis):
    """Kuf: k(z, ·) for some points z, of which those count where `mask` is true."""

    points: Array
    mask: Array | None = None

    def __call__(self, X: Array, term: int | None = None) -> Array:
        kernel = self.kernel if term is None else terms(self.kernel)[term]
        values = kernel.cross(self.points, X)
        return values if self.mask is None else jnp.where(self.mask[:, None], values, 0)

    def order(self) -> Array:
        """The order in which each point is the farthest from those before.

        U's pivots then fall steadily. A small one early on would cost a gradient all its digits.
        """
        K = lax.stop_gradient(self.kernel.cross(self.points, self.points))
        return per_platform(
            lambda in_rounds: (_farthest_in_rounds if in_rounds else _farthest_in_turn)(K),
            lambda plan: plan.is_wide,
        )

    def spread_out(self, order: Array | None = None) -> "InducingBasis":
        """The same points in their `order`, or in one that they had."""
        order = self.order() if order is None else order
        return InducingBasis(
            self.kernel, *jax.tree.map(lambda a: a[order], (self.points, self.mask))
        )

    def factor(self, nugget: Array | float = 0.0) -> tuple[Array, Array]:
        """U, and all that was added to the diagonal of k(Z, Z) for it.

        Pivots near rounding error would let the basis claim more variance than the kernel has, so
        some is always added. That makes the points noisy, which leaves the bound a bound.
        """
        K = self.kernel.cross(self.points, self.points)
        scale = jnp.mean(jnp.diagonal(K))
        eps = jnp.finfo(K.dtype).eps
        added = nugget + 8 * eps * (jnp.diagonal(K) + eps * scale)
        U, jitter = cholesky(Explicit(K, jnp.diagonal(K) + added, scale, self.mask))
        return U, added + jitter


@eqx.filter_custom_jvp
def inverse_root(basis: InducingBasis) -> Array:
    """U⁻ᵀ for the basis's `factor`, with a derivative of three products and no solve."""
    U = basis.factor()[0]
    return per_platform(partial(invert_by_halves, U), lambda plan: plan.leaf).T


@inverse_root.def_jvp
def _inverse_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    V = inverse_root(*primals)
    change = eqx.filter_jvp(lambda b: b.kernel.cross(b.points, b.points), primals, tangents)[1]
    if change is None:
        return V, jnp.zeros_like(V)
    lower = jnp.tri(len(V), dtype=V.dtype) - jnp.eye(len(V), dtype=V.dtype) / 2
    return V, -matmul(lower * inner(matmul(V, change), V), V)


def _farthest_in_turn(K: Array) -> Array:
    """The farthest-first order of points with this kernel matrix."""
    variances = jnp.diagonal(K)

    def take(nearest: Array, _: None) -> tuple[Array, Array]:
        pick = jnp.argmax(nearest)
        distances = variances[pick] + variances - 2 * K[pick]
        return jnp.minimum(nearest, distances).at[pick].set(-jnp.inf), pick

    return lax.scan(take, jnp.full_like(K[0], jnp.inf), length=len(K))[1].astype(jnp.int32)


def _farthest_in_rounds(K: Array) -> Array:
    """The same order in a few dozen steps, each of which settles many points.

    The order is by distance to the nearest earlier point. A point's is settled once no open point
    that may yet precede it is nearer than that.
    """
    distances, index = jnp.diagonal(K)[:, None] + jnp.diagonal(K) - 2 * K, jnp.arange(len(K))

    def settle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest, is_open = carry
        precedes = jnp.where(index[:, None] < index, nearest[:, None] >= nearest, False)
        precedes = (precedes | (nearest[:, None] > nearest)) & (distances < nearest)
        waits = is_open & jnp.any(precedes & is_open[:, None], axis=0)
        closer = jnp.where(precedes & (is_open & ~waits)[:, None], distances, nearest)
        return closer.min(axis=0), waits

    start = jnp.full_like(K[0], jnp.inf), jnp.ones(len(K), bool)
    nearest = lax.while_loop(lambda carry: carry[1].any(), settle, start)[0]
    return jnp.argsort(-nearest).astype(jnp.int32)


def _greedy(schur: Array, observed: Array, count: int) -> tuple[Array, Array]:
    """The first pivots of a Cholesky factorisation, largest first, and the diagonal left."""

    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple, Array]:
        rows, left = carry
        pivot = jnp.argmax(left)
        scale = jnp.where(left[pivot] > 0, lax.rsqrt(left[pivot]), 0)
        row = scale * (schur[pivot] - matmul(rows[:, pivot], rows))
        return (rows.at[k].set(row), (left - row**2).at[pivot].set(-jnp.inf)), pivot

    start = jnp.zeros_like(schur[:count]), jnp.where(observed, jnp.diagonal(schur), -jnp.inf)
    (_, left), pivots = lax.scan(step, start, jnp.arange(count))
    return pivots, left


def choose_rows(kernel: Kernel, X: Array, observed: Array, count: int) -> Array:
    """Rows by pivoted Cholesky: each is, of its pool, the least explained by those before."""
    if count >= len(X):
        return jnp.arange(len(X))
    (kernel, X), size = lax.stop_gradient((kernel, X)), _KEPT + _POOL
    if len(X) <= size:
        order, found = scattered(X, observed, len(X))
        return order[_greedy(kernel.cross(X[order], X[order]), found, count)[0]]
    batch = min(-(-count // min(-(-len(X) // _POOL), _ROUNDS)), _BATCH)
    rounds = -(-count // batch)
    order, found = scattered(X, observed, min(len(X), rounds * _POOL + _KEPT))

    def fresh(start: Array | int, rows: int) -> Array:
        return order[(start + jnp.arange(rows)) % found.sum().clip(1)]

    def add(carry: tuple[Array, Array], turn: Array) -> tuple[tuple, None]:
        rows, pool = carry[0], jnp.append(carry[1], fresh(_KEPT + turn * _POOL, _POOL))
        chosen = InducingBasis(kernel, X[rows], jnp.arange(len(rows)) < turn * batch)
        explained = whiten(chosen.factor()[0], chosen(X[pool]).T)
        schur = kernel.cross(X[pool], X[pool]) - inner(explained, explained)
        pivots, left = _greedy(schur, jnp.ones(size, bool), batch)
        rows = lax.dynamic_update_slice_in_dim(rows, pool[pivots], turn * batch, 0)
        return (rows, pool[lax.top_k(left, _KEPT)[1]]), None

    empty = jnp.full(rounds * batch, order[0])
    return lax.scan(add, (empty, fresh(0, _KEPT)), jnp.arange(rounds))[0][0][:count]
