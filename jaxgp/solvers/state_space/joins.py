"""Joining the chunks of a Kalman filter exactly, in log(chunks) steps.

This is the scan of Särkkä and García-Fernández (2021), with another join. Theirs forms (I + CJ)⁻¹
and b + Cη, which cancel when the noise is small. Here the later chunk's information is factorised
into pseudo-observations, and the earlier chunk takes them one at a time, as a filter would.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.solvers.state_space.batched import diagonal, eye, flip, pivot, product


class Summary(NamedTuple):
    """A chunk, given the state x before it.

    Its last state is N(Ax + b, C), and its data has a likelihood in x of exp(ηᵀx - ½ xᵀJx).
    """

    A: Array
    b: Array
    C: Array
    J: Array
    eta: Array


def empty(size: int, outputs: int, batch: int, dtype: np.dtype) -> Summary:
    """Chunks of no length."""
    square, columns = (jnp.zeros((size, width, batch), dtype) for width in (size, outputs))
    return Summary(square + eye(size, dtype), columns, square, square, columns)


def _observed(chunk: Summary, row: Array, value: Array) -> Summary:
    """The chunk after seeing `value = row · state + N(0, 1)` at its end."""
    A, b, C, J, eta = chunk
    cross = product(row, C)
    deviation = jnp.sqrt(1 + jnp.maximum(product(cross, flip(row)), 0))
    cross, reach = flip(cross) / deviation, product(row, A) / deviation
    surprise = (value - product(row, b)) / deviation

    # Joseph's form. `residue` is 0 but for rounding, which may be all that is left of a variance
    # when a whole chunk of data follows a gap.
    C, gain = C - cross * flip(cross), cross / deviation
    residue = product(C, flip(row)) - gain
    return Summary(
        A - cross * reach,
        b + cross * surprise,
        C - residue * flip(gain),
        J + flip(reach) * reach,
        eta + flip(reach) * surprise,
    )


@jax.jit
def _informed(chunk: Summary, J: Array, eta: Array) -> Summary:
    """The chunk after its last state x is given the likelihood exp(ηᵀx - ½ xᵀJx).

    With J = ZᵀZ and η = Zᵀz, that is the likelihood of z = Zx + N(0, I).
    """
    # Dense data says far more of a value than of its derivatives, so each state has its own scale.
    eps = jnp.finfo(J.dtype).eps
    negligible = 4 * eps * diagonal(J) + eps**2

    def absorb(carry: tuple, _: None) -> tuple:
        chunk, J, eta = carry
        row, value = pivot(J, negligible, eta)
        return (_observed(chunk, row, value), J - flip(row) * row, eta - flip(row) * value), None

    (chunk, _, eta), _ = lax.scan(absorb, (chunk, J, eta), length=len(J))
    # Where J is negligible, η may still be as large as its square root.
    return chunk._replace(
        b=chunk.b + product(chunk.C, eta), eta=chunk.eta + product(flip(chunk.A), eta)
    )


def _join(first: Summary, second: Summary) -> Summary:
    A, b, C, J, eta = _informed(first, second.J, second.eta)
    C = product(product(second.A, C), flip(second.A))
    b = product(second.A, b) + second.b
    return Summary(product(second.A, A), b, (C + flip(C)) / 2 + second.C, J, eta)


def _shifted(summaries: Summary, by: Array | int) -> Summary:
    """Each chunk gets the summary `by` chunks before it, or an empty one."""
    size, outputs, batch = summaries.b.shape
    source = jnp.arange(batch) - by
    inside = (source >= 0) & (source < batch)
    blank = empty(size, outputs, batch, summaries.b.dtype)
    return jax.tree.map(lambda a, e: jnp.where(inside, jnp.roll(a, by, -1), e), summaries, blank)


@jax.jit(static_argnames="later")
def _beyond(summaries: Summary, *, later: bool) -> Summary:
    """For each chunk, the summary of all earlier chunks, or of all later ones."""
    sign, batch = -1 if later else 1, summaries.b.shape[-1]

    def double(total: Summary, reach: Array) -> tuple[Summary, None]:
        other = _shifted(total, sign * reach)
        return _join(total, other) if later else _join(other, total), None

    reaches = 2 ** jnp.arange((batch - 1).bit_length(), dtype=jnp.int32)
    return _shifted(lax.scan(double, summaries, reaches)[0], sign)


def entry(summaries: Summary) -> tuple[Array, Array]:
    """The mean and covariance of the state before each chunk, and zeros for the first.

    The first summary must include the prior, so that its A is 0.
    """
    past = _beyond(summaries, later=False)
    return past.b, past.C


def outlook(summaries: Summary, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """The gradient, and minus the Hessian, of the later data's log density by each final mean."""
    future = _beyond(summaries, later=True)
    size, outputs, batch = mean.shape
    belief = empty(size, outputs, batch, mean.dtype)._replace(b=mean, C=covariance)
    informed = _informed(belief, future.J, future.eta)
    return informed.eta, informed.J
