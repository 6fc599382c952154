"""A kernel of one column as a linear state-space model, and the sums and products of those."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class StateSpaceModel(NamedTuple):
    """Independent blocks of states, of one size, each with unit stationary covariance.

    Attributes:
        D: A - I, for the transition matrix A, of shape `(blocks, size, size, batch)`.
            Leaving the identity out keeps very short steps accurate.
        H: The observation row: what each state adds to f, of shape `(blocks, size)`.
        damped: Whether the states forget: one flag, or after `merge` one for each state.
    """

    D: Array
    H: Array
    damped: Any = True

    def times(self, other: "StateSpaceModel") -> "StateSpaceModel":
        """The model of the product of two kernels: each pair of blocks' Kronecker product."""
        (p, a), (q, b) = self.H.shape, other.H.shape
        left, right = self.D[:, None, :, None, :, None], other.D[:, None, :, None]
        left_eye = np.eye(a, dtype=left.dtype)[:, None, :, None, None]
        right_eye = np.eye(b, dtype=left.dtype)[:, None, :, None]
        D = left * right_eye + (left_eye + left) * right
        H = self.H[:, None, :, None] * other.H[:, None]
        D = D.reshape(p * q, a * b, a * b, -1)
        return StateSpaceModel(D, H.reshape(p * q, a * b), self.damped or other.damped)


def merge(groups: list[StateSpaceModel]) -> StateSpaceModel:
    """The model of a sum. Smaller blocks get idle states, since uniform arrays run far faster."""
    size = max(group.H.shape[1] for group in groups)

    def padded(group: StateSpaceModel) -> StateSpaceModel:
        extra = (0, size - group.H.shape[1])
        D = jnp.pad(group.D, ((0, 0), extra, extra, (0, 0)))
        damped = jnp.full(len(D) * size, group.damped)
        return StateSpaceModel(D, jnp.pad(group.H, ((0, 0), extra)), damped)

    return StateSpaceModel(*map(jnp.concatenate, zip(*map(padded, groups), strict=True)))
