"""Minibatch variational inference (SVGP) as pure functions, for a training loop of your own.

The model's solver is `Inducing`, with its points given, or chosen by `initialize`. Its
hyperparameters follow the gradient of `elbo`, and the state follows `natural_step`. X and y are a
batch, and `y_var`, `mask` and the likelihood's per-row arguments are that batch's.

>>> X = np.linspace(0, 6, 200)
>>> gp = jaxgp.GP(kernels.RBF(), 0.1, solver=jaxgp.solvers.Inducing(X[::20]))
>>> state = jaxgp.svgp.init(gp, X, np.sin(X))
>>> state = jaxgp.svgp.natural_step(gp, state, X[::2], np.sin(X[::2]), num_data=200)
>>> round(jaxgp.svgp.posterior(gp, state, X, np.sin(X)).mean([np.pi / 2]).item(), 1)
1.0
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import Data, arrays
from jaxgp.functions import code_of
from jaxgp.inference import minibatch, programs
from jaxgp.inference.evidence import require_success
from jaxgp.inference.minibatch import InducingValues as State
from jaxgp.inference.posterior import Posterior, from_values, placed
from jaxgp.likelihoods.base import new_arguments
from jaxgp.model import GP, admit_table, smaller
from jaxgp.parameters import slots
from jaxgp.precision import program

__all__ = ["State", "elbo", "init", "natural_step", "posterior"]


def _admit(gp: GP, X: Any, y: Any, y_var: Any = None, mask: Any = None, **given: Any) -> tuple:
    arguments = None
    if isinstance(gp, GP):
        minibatch.require_support(gp)
        if not any(slot.mark.role == "points" for slot in slots(gp.solver)):
            raise ValueError(
                "Inducing has no points yet. Give it some, or use gp = jaxgp.initialize(gp, X, y)."
            )
        if given:
            arguments = new_arguments(gp.likelihood, given, required=True)
    return admit_table(gp, X, y, y_var, mask, arguments)


def _scale(num_data: Any, data: Data) -> Any:
    """How many rows each of a batch's stands for."""
    if not arrays.is_traced(num_data) and not num_data >= len(data.X):
        raise ValueError(
            f"num_data counts all the rows, but is {num_data} with a batch of {len(data.X)}."
        )
    return num_data / len(data.X)


def init(gp: GP, X: ArrayLike, y: ArrayLike, **rows: ArrayLike) -> State:
    """A first state, from one batch. It is a pytree of O(m²) numbers for each latent function."""
    model, data, _ = _admit(gp, X, y, **rows)
    return programs.first_values(data.X.dtype, model, data)


@program(advise=smaller)
def _elbo(gp: GP, state: State, data: Data, scale: Array) -> Array:
    batch = minibatch.reader(gp, state, data)(data)
    return (
        scale * batch.observations.expected(batch.mean, batch.variance).sum() - state.divergence()
    )


def elbo(
    gp: GP, state: State, X: ArrayLike, y: ArrayLike, num_data: Any, **rows: ArrayLike
) -> Float[Array, ""]:
    """An unbiased estimate, from a batch of b rows, of the ELBO of all `num_data` rows.

    It is num_data / b · Σ E[log p(y | f)] - KL(q ‖ prior), and costs O(b m² + m³) for each latent
    function. It is differentiable in `gp` and in X, so a network may come before it.

    >>> X = np.linspace(0, 6, 200)
    >>> gp = jaxgp.GP(kernels.RBF(), 0.1, solver=jaxgp.solvers.Inducing(X[::20]))
    >>> bound = jaxgp.svgp.elbo(gp, jaxgp.svgp.init(gp, X, np.sin(X)), X, np.sin(X), 200)
    >>> np.allclose(bound, jaxgp.log_marginal_likelihood(gp, X, np.sin(X)))
    True
    """
    model, data, _ = _admit(gp, X, y, **rows)
    value = _elbo(data.X.dtype, model, state, data, _scale(num_data, data), given=(X, y))
    require_success(gp, value)
    return value


@program(advise=smaller)
def _natural_step(gp: GP, state: State, data: Data, scale: Array, rate: Array) -> State:
    batch = minibatch.reader(gp, state, data)(data)
    derivatives = batch.observations.expected_derivatives(batch.mean, batch.variance)
    rate = jnp.where((rate > 0) & (rate <= 1), rate, jnp.nan).astype(scale.dtype)
    return minibatch.natural_step(state, batch, derivatives, scale, rate)


def natural_step(
    gp: GP,
    state: State,
    X: ArrayLike,
    y: ArrayLike,
    num_data: Any,
    *,
    rate: Any = None,
    **rows: ArrayLike,
) -> State:
    """The state after one natural-gradient step on a batch, out of `num_data` rows.

    The state forgets a share `rate` of what it knew, so it averages over about 1 / rate batches.
    By default that is enough to hold 8 m √p rows, for p latent functions, and is at most 0.2.
    """
    model, data, _ = _admit(gp, X, y, **rows)
    rate = minibatch.usual_rate(len(data.X), state) if rate is None else rate
    if not arrays.is_traced(rate) and not 0 < rate <= 1:
        raise ValueError(f"rate must be above 0 and at most 1, but is {rate}.")
    return _natural_step(data.X.dtype, model, state, data, _scale(num_data, data), rate)


def posterior(
    gp: GP, state: State, X: ArrayLike, y: ArrayLike, *, refine: bool = True, **rows: ArrayLike
) -> Posterior:
    """The `Posterior` of a state. X and y are now all the rows, which it reads in chunks.

    With `refine`, steps on all the rows first take out the noise that batches have left in the
    state. That is two passes with Gaussian noise, and a few more otherwise. Without it, one pass
    finds the ELBO, and predictions are the state's own.
    """
    model, data, schema = _admit(gp, X, y, **rows)
    parts = model, code_of(gp), placed(data), state
    result = from_values(*parts, schema, (X, y), refine=refine)
    require_success(gp, result.solution.evidence)
    return result
