"""Joining the chunks of a Kalman filter exactly, in log(chunks) steps.

This is the scan of Särkkä and García-Fernández (2021), with another join. Theirs forms (I + CJ)⁻¹
and b + Cη, which cancel when the noise is small. Here the later chunk's information is factorised
into pseudo-observations, and the earlier chunk takes them one at a time, as a filter would.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.platforms import per_platform
from jaxgp.linalg.primitives import all_in_batch, matmul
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


def _by_pivots(chunk: Summary, J: Array, eta: Array) -> Summary:
    """Takes one row of Z at a time, which holds however little noise there is."""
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


def _at_once(chunk: Summary, J: Array, eta: Array, *, raised: float) -> Summary:
    """Takes all of Z in a few batched products, with J's diagonal `raised` to make it definite."""
    (A, b, C, J_before, eta_before), J, eta = jax.tree.map(
        lambda M: jnp.moveaxis(M, -1, 0), (chunk, J, eta)
    )
    identity, eps = jnp.eye(J.shape[-1], dtype=J.dtype), jnp.finfo(J.dtype).eps
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    root = jnp.linalg.cholesky(J + identity * (raised * J + eps**2))
    L = jnp.linalg.cholesky(identity + matmul(matmul(root.mT, C), root))
    rows = solve(L, root.mT)
    cross, reach = matmul(C, rows.mT), matmul(rows, A)
    surprise = solve(L, solve(root, eta)) - matmul(rows, b)
    kept, gain = identity - matmul(cross, rows), solve(L, cross.mT, transpose_a=True)
    found = Summary(
        A - matmul(cross, reach),
        b + matmul(cross, surprise),
        matmul(matmul(kept, C), kept.mT) + matmul(gain.mT, gain),  # Joseph's form
        J_before + matmul(reach.mT, reach),
        eta_before + matmul(reach.mT, surprise),
    )
    return jax.tree.map(lambda M: jnp.moveaxis(M, 0, -1), found)


@jax.jit
def _informed(chunk: Summary, J: Array, eta: Array) -> Summary:
    """The chunk after its last state x is given the likelihood exp(ηᵀx - ½ xᵀJx).

    With J = ZᵀZ and η = Zᵀz, that is the likelihood of z = Zx + N(0, I).
    """
    raised = 8 * len(J) * float(jnp.finfo(J.dtype).eps)

    def run(is_pivoted: bool) -> Summary:
        if is_pivoted:
            return _by_pivots(chunk, J, eta)
        # Each state has a prior information of 1, beside which what is added must be nothing.
        is_harmless = all_in_batch(raised * lax.stop_gradient(J).max() < 1e-5)
        return lax.cond(is_harmless, partial(_at_once, raised=raised), _by_pivots, chunk, J, eta)

    return per_platform(run, lambda plan: len(J) <= plan.pivoted)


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
