"""The derivative of a fit's optimum, by the implicit function theorem.

The loss's gradient g is 0 there, so the point moves by -H⁻¹ dg, where H is the loss's Hessian.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.linalg.primitives import batch_safely, matmul
from jaxgp.tuning.objective import Objective
from jaxgp.tuning.schedule import MOST_DIFFERENTIATED


def _solve(H: Array, b: Array) -> Array:
    """H⁻¹b, damped for directions that change nothing, as a product's variances have."""
    size = lax.stop_gradient(jnp.abs(jnp.diagonal(H)))
    unit = lax.rsqrt(jnp.where(size > 0, size, 1))
    A = unit[:, None] * H * unit + jnp.finfo(H.dtype).eps ** 0.7 * jnp.eye(len(H), dtype=H.dtype)
    solve = batch_safely(jnp.linalg.solve)
    return unit * lax.custom_linear_solve(
        lambda x: matmul(A, x), unit * b, lambda _, b: solve(A, b), symmetric=True
    )


@eqx.filter_custom_jvp
def optimum(objective: Objective, point: Array, has_converged: Array) -> Array:
    """The point, as a function of the objective's arrays. Coordinates at a bound are held there.

    Its derivatives are NaN unless it has converged, since it is then no optimum.
    """
    return point


@optimum.def_jvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (objective, _, has_converged), point = primals, optimum(*primals)
    if objective.stage.options.is_stochastic or len(point) > MOST_DIFFERENTIATED:
        raise TypeError(
            f"A fit with a stochastic objective, or over {MOST_DIFFERENTIATED} tuned values, has "
            "no derivative. To hold its values constant, give it jax.lax.stop_gradient of the data."
        )
    sides = objective.space.at_bounds(point)
    is_free = jnp.concatenate([side.ravel() == 0 for side in jax.tree.leaves(sides)])

    def gradient(objective: Objective, point: Array) -> Array:
        return jnp.where(is_free, jax.grad(objective.loss)(point, jnp.int32(0)), 0)

    change = eqx.filter_jvp(gradient, (objective, point), (tangents[0], None))[1]
    if change is None:
        return point, jnp.zeros_like(point)
    ways = jnp.diag(is_free).astype(point.dtype)
    H = lax.map(jax.linearize(lambda point: gradient(objective, point), point)[1], ways)
    return point, _solve(H, change) * jnp.where(has_converged, -1, jnp.nan)
