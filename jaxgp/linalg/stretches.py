"""Joining stretches of a Kalman filter exactly, in log(lanes) steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.modes import eye, flip, product, root


class Summary(NamedTuple):
    """A stretch, given the state x before it.

    Its last state is N(Ax + b, C), and its data has a likelihood in x of exp(ηᵀx - ½ xᵀJx).
    """

    A: Array
    b: Array
    C: Array
    J: Array
    eta: Array


def empty(size: int, outputs: int, lanes: int, dtype: np.dtype, *, anchored: bool) -> Summary:
    """Stretches of no length. If `anchored`, the first starts from the stationary distribution."""
    identity, first = eye(size, dtype), (jnp.arange(lanes) == 0) & anchored
    zeros = jnp.zeros((size, outputs, lanes), dtype)
    return Summary(identity * ~first, zeros, identity * first, 0 * identity * first, zeros)


@jax.jit
def _discount(C: Array, J: Array) -> Array:
    """(I + CJ)⁻¹, by rank-one updates whose denominators are at least 1."""

    def update(T: Array, z: Array) -> tuple[Array, None]:
        column = product(T, product(C, z[:, None]))
        return T - column * product(z[None], T) / (1 + product(z[None], column)), None

    return lax.scan(update, eye(len(C), C.dtype) + 0 * C, root(J))[0]


def _join(first: Summary, second: Summary) -> Summary:
    T = _discount(first.C, second.J)
    ahead, back = product(second.A, T), flip(product(T, first.A))
    C = product(product(ahead, first.C), flip(second.A))
    J = product(back, product(second.J, first.A))
    return Summary(
        product(ahead, first.A),
        product(ahead, first.b + product(first.C, second.eta)) + second.b,
        (C + flip(C)) / 2 + second.C,
        (J + flip(J)) / 2 + first.J,
        product(back, second.eta - product(second.J, first.b)) + first.eta,
    )


def _shifted(summaries: Summary, by: Array | int) -> Summary:
    """Each lane gets the summary `by` lanes before it, or an empty one."""
    size, outputs, lanes = summaries.b.shape
    source = jnp.arange(lanes) - by
    inside = (source >= 0) & (source < lanes)
    blank = empty(size, outputs, lanes, summaries.b.dtype, anchored=False)
    return jax.tree.map(lambda a, e: jnp.where(inside, jnp.roll(a, by, -1), e), summaries, blank)


@jax.jit(static_argnames="later")
def _beyond(summaries: Summary, *, later: bool) -> Summary:
    """For each lane, the summary of all earlier stretches, or of all later ones."""
    sign, lanes = -1 if later else 1, summaries.b.shape[-1]

    def double(total: Summary, reach: Array) -> tuple[Summary, None]:
        other = _shifted(total, sign * reach)
        return _join(total, other) if later else _join(other, total), None

    reaches = 2 ** jnp.arange((lanes - 1).bit_length(), dtype=jnp.int32)
    return _shifted(lax.scan(double, summaries, reaches)[0], sign)


def entry(summaries: Summary) -> tuple[Array, Array]:
    """The mean and covariance of the state before each stretch."""
    past = _beyond(summaries, later=False)
    return past.b, past.C + eye(len(past.C), past.C.dtype) * (jnp.arange(past.C.shape[-1]) == 0)


def outlook(summaries: Summary, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """The slope, and minus the curvature, of the later data's log density in the final mean."""
    future = _beyond(summaries, later=True)
    T = flip(_discount(covariance, future.J))
    curvature = product(T, future.J)
    return product(T, future.eta - product(future.J, mean)), (curvature + flip(curvature)) / 2
