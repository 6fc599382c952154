"""The uncertainty of a constant or linear mean that was estimated: universal kriging.

Its coefficients have a flat prior. With basis functions H at the rows, A = K + noise, and the
residual r, they move by M⁻¹HᵀA⁻¹r and have the precision M = HᵀA⁻¹H. A prediction depends on them
through h(x) less the posterior mean of h (Rasmussen and Williams 2006, section 2.7).

Each independent output has its own coefficients, so there are g = p sets of q. Correlated outputs
have one set. Arrays of basis functions have the shape `(q, m, p)`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp import means
from jaxgp.inference.outputs import Layout
from jaxgp.linalg.cholesky import cholesky
from jaxgp.linalg.gaussian import LOG_2PI
from jaxgp.linalg.matrices import Explicit
from jaxgp.linalg.primitives import einsum, whiten
from jaxgp.marks import Mark
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.parameters import map_slots, slots
from jaxgp.solvers import Query, State, protocols
from jaxgp.solvers.state import Moments


def marked(gp: GP) -> GP:
    """The model with its mean's free coefficients marked as estimated, if its noise is Gaussian."""

    def mark(module: Any, *names: str) -> Any:
        def is_free(name: str, mark: Mark) -> bool:
            return name in names and not (mark.fixed or mark.prior or mark.bounds)

        marks = ((k, dataclasses.replace(m, estimated=is_free(k, m))) for k, m in module.marks)
        return evolve(module, marks=tuple(marks))

    if not gp.is_gaussian:
        return gp
    if type(gp.mean) in (means.Constant, means.Linear):
        return evolve(gp, mean=mark(gp.mean, "value", "intercept", "slope"))
    return gp if callable(gp.mean) else mark(gp, "mean")


def has_trend(gp: GP) -> bool:
    """Whether any coefficient is marked as estimated."""
    return gp.is_gaussian and any(slot.mark.estimated for slot in slots(gp))


def _directions(gp: GP, regression: Layout) -> dict[str, np.ndarray]:
    """By name, how each of the q coefficients moves the estimated values."""
    own = {
        name: np.eye(value.size)
        if mark.role == "slope" or regression.is_correlated
        else np.ones((1, value.size))
        for name, value, mark, _ in slots(gp)
        if mark.estimated
    }
    return {
        name: np.vstack(
            [
                block if k == name else np.zeros((len(block), own[name].shape[1]))
                for k, block in own.items()
            ]
        )
        for name in own
    }


def _shifted(gp: GP, changes: dict[str, Array]) -> GP:
    return map_slots(
        lambda s: (
            s.value + changes[s.name].reshape(s.value.shape) if s.name in changes else s.value
        ),
        gp,
    )


def basis(gp: GP, regression: Layout, X: Array) -> Array:
    """h(X)."""
    outputs, directions = regression.residual.shape[1], _directions(gp, regression)

    def along(direction: dict[str, Array]) -> Array:
        def mean(step: Array) -> Array:
            return _shifted(gp, {k: step * v for k, v in direction.items()}).mean_at(X, outputs)

        return jax.jvp(mean, (jnp.zeros((), X.dtype),), (jnp.ones((), X.dtype),))[1]

    found = jax.vmap(along)({k: jnp.asarray(v, X.dtype) for k, v in directions.items()})
    return jnp.broadcast_to(found, (len(found), len(X), outputs))


def _at_rows(gp: GP, regression: Layout) -> Array:
    H = basis(gp, regression, regression.X)
    return H if regression.mask is None else jnp.where(regression.mask, H, 0)


def _inverse_root(M: Array) -> Array:
    """L⁻¹ for M = L Lᵀ. A coefficient that no row depends on gets no variance."""
    diagonal = jnp.diagonal(M)
    is_seen = ~(diagonal <= 0)
    diagonal = jnp.where(is_seen, diagonal, 1)
    if len(M) == 1:
        return lax.rsqrt(diagonal)[None] * is_seen
    # Columns that repeat each other leave directions that the data does not determine.
    ridged = diagonal * (1 + jnp.finfo(M.dtype).eps ** 0.7)
    U, _ = cholesky(Explicit((M + M.T) / 2, ridged, diagonal, is_seen))
    return whiten(U, jnp.diag(is_seen).astype(M.dtype)).T


def _times(matrices: Array, functions: Array) -> Array:
    """Each output's matrix, or the one that they share, times its `(q, m, p)` functions."""
    matrices = jnp.broadcast_to(matrices, (functions.shape[2], *matrices.shape[1:]))
    return einsum("pab,bmp->amp", matrices, functions)


def _estimate(regression: Layout, H: Array, weights: Array) -> tuple[Array, Array]:
    """L⁻¹ for each M, and L⁻¹HᵀA⁻¹r, from A⁻¹H."""
    M, b = einsum("anp,bnp->pab", H, weights), einsum("anp,np->pa", weights, regression.residual)
    if regression.is_correlated:
        M, b = M.sum(axis=0, keepdims=True), b.sum(axis=0, keepdims=True)
    root = jax.vmap(_inverse_root)(M)
    return root, einsum("gab,gb->ga", root, b)


class Trend(NamedTuple):
    """The posterior of the coefficients.

    Attributes:
        change: From the model's own values to their estimates, of shape `(g, q)`.
        root: L⁻¹ for each M, of shape `(g, q, q)`.
        fields: Those of the solver's state if the residual were each basis function.
        weights: A⁻¹H.
    """

    change: Array
    root: Array
    fields: dict[str, Any]
    weights: Array

    def shift(self, h: Array) -> Array:
        """What the estimates add to the model's own mean, given its `basis` at some points."""
        return _times(self.change[:, None], h)[0]

    def whitened(self, functions: Array) -> Array:
        """What independent standard normals multiply, in place of the coefficients."""
        return _times(self.root, functions)

    def smoothed(self, state: State, function: Callable[[State], Any]) -> Any:
        """A function of the state, for each basis function as the residual."""
        return jax.vmap(lambda fields: function(evolve(state, **fields)))(self.fields)

    def predict(self, regression: Layout, state: State, query: Query, h: Array) -> tuple:
        """The state's answer to a query, and how it depends on those normals, in one pass.

        h is the basis's own answer.
        """
        own = {name: getattr(state, name) for name in self.fields}
        fields = jax.tree.map(lambda a, more: jnp.concatenate([a[None], more]), own, self.fields)
        means, spreads = self._replace(fields=fields).smoothed(
            state, lambda state: regression.predict(state, query)
        )
        return means[0], spreads[0], self.whitened(h - means[1:])

    def drawn(self, key: Array, loadings: Array, num: int) -> Array:
        """The trend's share of `num` draws, as `(num, m, p)`."""
        shape = len(self.root), num, len(loadings)
        return _times(
            jax.random.normal(jax.random.fold_in(key, 3), shape, loadings.dtype), loadings
        )

    def left_out(self, residual: Array, found: Moments, missed: Array) -> Moments:
        """Leave-one-out moments for which the coefficients too are estimated without each row."""
        mean, variance = found
        own = variance - missed
        leverage = own * jnp.sum(self.whitened(self.weights) ** 2, axis=0)
        gain = leverage / jnp.maximum(1 - leverage, jnp.finfo(own.dtype).eps)
        return mean - gain * (residual - mean), variance + gain * own


def estimated(gp: GP, regression: Layout, state: State) -> tuple[Trend, State]:
    """The trend, and the state of the residual that its estimates leave."""
    H = _at_rows(gp, regression)
    fields, weights = jax.vmap(lambda h: regression.given(h, regression.noise).solved(state))(H)
    root, whitened = _estimate(regression, H, weights)
    trend = Trend(einsum("gab,ga->gb", root, whitened), root, fields, weights)
    return trend, regression.moved(state, -trend.shift(H))


def with_estimates(gp: GP, regression: Layout, trend: Trend) -> GP:
    """The model with the estimates as its values. One that outputs share takes their mean."""
    changes, roles = {}, {slot.name: slot.mark.role for slot in slots(gp)}
    for name, directions in _directions(gp, regression).items():
        each = einsum("gq,qs->gs", trend.change, jnp.asarray(directions, trend.change.dtype))
        is_per_output = roles[name] == "level" and each.shape[0] == each.shape[1]
        changes[name] = jnp.diagonal(each) if is_per_output else each.mean(axis=0)
    return _shifted(gp, changes)


def integrated_out(gp: GP, regression: Layout) -> Array:
    """What integrating over the coefficients adds to the evidence at the model's own."""
    H = _at_rows(gp, regression)

    def solve(h: Array) -> Array:
        return regression.by_row(regression.given(h, regression.noise).solve(protocols.fitted))[1]

    root, whitened = _estimate(regression, H, jax.vmap(solve)(H))
    pivots = jnp.diagonal(root, axis1=1, axis2=2)
    volume = jnp.where(pivots == 0, 0, jnp.log(jnp.where(pivots == 0, 1, pivots)) + LOG_2PI / 2)
    return jnp.sum(whitened**2) / 2 + volume.sum()
