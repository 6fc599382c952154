"""ΦᵀΦ and ΦᵀR for a tall matrix Φ that is never held, with a derivative of two more products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp.linalg.primitives import inner, matmul, whiten
from jaxgp.linalg.streaming import accumulate, by_chunk_size, chunks, devices

# A pytree that maps t points to an `(h, t)` array. Products run fastest with the points last.
Features = Callable[[Array], Array]


def whitener(U: Array) -> Array:
    """U⁻ᵀ, so that whitening many rows is a matrix product."""
    return whiten(U, jnp.eye(len(U), dtype=U.dtype), transpose=True)


def _summed(
    term: Callable, like: tuple, X: Any, weighted: Any, shared: Any, mesh: Mesh | None
) -> tuple:
    """The sum of `term(X, weighted, *shared)` over chunks. `weighted` is padded with zeros."""
    shares = devices(mesh)

    def add(total: tuple, item: list, shared: tuple) -> tuple:
        return jax.tree.map(jnp.add, total, term(*item, *shared))

    def run(size: int) -> tuple:
        items = [
            jax.tree.map(partial(chunks, size=size, mode=mode, multiple=shares), rows)
            for rows, mode in ((X, "edge"), (weighted, "constant"))
        ]
        return accumulate(add, like, items, shared, mesh)

    return by_chunk_size(run, len(jax.tree.leaves(X)[0]), len(like[0]), 1024, shares)


@eqx.filter_custom_jvp
def gram(
    features: Features, U: Array | None, X: Array, weight: Array, R: Array, *, mesh: Mesh | None
) -> tuple[Array, Array]:
    """ΦᵀΦ and ΦᵀR, where row i of Φ is weightᵢ U⁻ᵀ features(xᵢ).

    It takes 4 n h² flops and as many again for a gradient; half of that without U. Whitening comes
    before squaring, which would otherwise square U's condition number.
    """
    V, h = None if U is None else whitener(U), jax.eval_shape(features, X[:1]).shape[0]

    def term(X: Array, weighted: tuple, features: Features, V: Array | None) -> tuple[Array, Array]:
        tile = _times(V, features(X) * weighted[0])
        return inner(tile, tile), matmul(tile, weighted[1])

    like = tuple(jax.ShapeDtypeStruct((h, width), R.dtype) for width in (h, R.shape[1]))
    return _summed(term, like, X, (weight, R), (features, V), mesh)


def _times(V: Array | None, B: Array) -> Array:
    return B if V is None else matmul(V, B)


@gram.def_jvp
def _gram_jvp(primals: tuple, tangents: tuple, *, mesh: Mesh | None) -> tuple:
    (features, U, *rows), (dfeatures, dU, *drows) = primals, tangents
    G, b = gram(*primals, mesh=mesh)
    V = None if U is None else whitener(U)

    def raw(features: Features, X: Array, weight: Array, R: Array) -> tuple[Array, Array]:
        tile = features(X) * weight
        return tile, matmul(tile, R)

    def term(X: tuple, weighted: tuple, features: tuple, V: Array | None) -> tuple[Array, Array]:
        values, changes = zip(features, X, *weighted, strict=True)
        (tile, _), (dtile, db) = eqx.filter_jvp(raw, values, changes)
        return inner(dtile, _times(V, tile)), db

    # Naming one tangent always keeps the others' absence from leaving the sums without any.
    drows[1] = jnp.zeros_like(rows[1]) if drows[1] is None else drows[1]
    X, *weighted = zip(rows, drows, strict=True)
    sums = _summed(term, (G, b), X, weighted, ((features, dfeatures), V), mesh)
    half, db = (_times(V, part) for part in sums)
    if V is not None and dU is not None:
        drift = matmul(V, dU.T)
        half, db = half - matmul(drift, G), db - matmul(drift, b)
    return (G, b), (half + half.T, db)
