"""Stochastic variational inference (SVGP; Hensman, Fusi and Lawrence 2013), on checked data.

Each latent function is its prior mean plus Φᵀw, with whitened inducing values w ~ N(0, I), plus
whatever those miss. The posterior of w is Gaussian, and is moved by natural gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.data import Data
from jaxgp.inference.natural_gradient import first_sites
from jaxgp.inference.outputs import Layout
from jaxgp.inference.problems import build_problem, inference_of, observations_of
from jaxgp.inference.sites import Observations
from jaxgp.inference.variational import Variational
from jaxgp.linalg.cholesky import inverse_and_log_det
from jaxgp.linalg.platforms import even_split
from jaxgp.linalg.primitives import inner, matmul
from jaxgp.model import GP
from jaxgp.modules import Module, evolve
from jaxgp.parameters import count_own_outputs
from jaxgp.solvers import State, protocols

# A pass over all the data takes about this many rows at a time, and there are at most so many.
_ROWS_AT_ONCE, _MOST_PASSES = 1024, 100


class InducingValues(Module):
    """The Gaussian posterior of the whitened inducing values of each latent function.

    Attributes:
        order: That in which the points are whitened.
        mean: Of shape `(p, m)`.
        precision: Of shape `(p, m, m)`.
        covariance: Its inverse.
        log_det: Its log-determinant, summed over the functions.
    """

    order: Array
    mean: Array
    precision: Array
    covariance: Array
    log_det: Array

    @staticmethod
    def of(order: Array, mean: Array, precision: Array) -> "InducingValues":
        """The posterior with this mean and precision."""
        covariance, log_dets = lax.map(inverse_and_log_det, precision)
        return InducingValues(order, mean, precision, covariance, log_dets.sum())

    def divergence(self) -> Array:
        """The Kullback-Leibler divergence from the prior."""
        variances = jnp.diagonal(self.covariance, axis1=1, axis2=2)
        return (jnp.sum(self.mean**2 + variances - 1) + self.log_det) / 2

    def times_covariance(self, vectors: Array) -> Array:
        """Each function's covariance times its row of `vectors`."""
        return jnp.sum(self.covariance * vectors[:, None], axis=2)


def require_support(gp: GP) -> None:
    """Refuses a model that cannot learn from minibatches."""
    if not isinstance(gp.solver, protocols.Minibatches):
        raise ValueError(
            f"Minibatches need inducing points, but the solver is {gp.solver!r}. Give the model "
            "solver=solvers.Inducing(512), or as many points as you can afford."
        )
    if count_own_outputs(gp.kernel):
        raise ValueError(
            "Minibatches need outputs that share a kernel. Use kernels.Coregion for their scales."
        )
    if not (gp.is_gaussian or isinstance(inference_of(gp), Variational)):
        raise ValueError(f"Minibatches need Variational() inference, and not {gp.inference!r}.")


def _solver(regression: Layout) -> protocols.Minibatches:
    solver = regression.solver_for(regression.problem())
    assert isinstance(solver, protocols.Minibatches)
    return solver


@eqx.filter_custom_jvp
def _learned(covariance: Array, features: Array) -> Array:
    """φᵀ(Σ - I)φ for each function's Σ, and each column φ."""
    return jnp.sum(features * _pushed(covariance, features), axis=1)


def _pushed(covariance: Array, features: Array) -> Array:
    stacked = matmul(covariance.reshape(-1, len(features)), features)
    return stacked.reshape(-1, *features.shape) - features


@_learned.def_jvp
def _learned_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (_, features), (dcovariance, dfeatures) = primals, tangents
    pushed = _pushed(*primals)  # By symmetry this one product serves the derivative too.
    change = 0 if dfeatures is None else 2 * dfeatures * pushed
    if dcovariance is not None:
        change += features * matmul(dcovariance, features)
    return jnp.sum(features * pushed, axis=1), jnp.sum(change, axis=1)


class Batch(NamedTuple):
    """Some rows, with Φ, and the posterior's `(n, p)` means and variances there."""

    observations: Observations
    features: Array
    mean: Array
    variance: Array

    def statistics(self, state: InducingValues, gradient: Array, W: Array) -> tuple[Array, Array]:
        """Φ g and Φ W Φᵀ for each function. Curvature upwards counts as none."""
        gradient, W = (a.reshape(-1, len(state.mean)).T for a in (gradient, jnp.maximum(W, 0)))
        products = lax.map(lambda W: inner(self.features * W, self.features), W)
        return inner(gradient, self.features), products


def reader(gp: GP, state: InducingValues, like: Data) -> Callable[[Data], Batch]:
    """A function that evaluates the posterior on batches like this one."""
    regression = build_problem(gp, like)
    features = _solver(regression).features(regression.problem(), state.order)

    def read(data: Data) -> Batch:
        regression = build_problem(gp, data)
        problem, shape = regression.problem(), regression.residual.shape
        values, prior = features(problem.X), problem.kernel.diagonal(problem.X)
        variance = prior + _learned(state.covariance, values)
        variance = jnp.maximum(variance, jnp.finfo(prior.dtype).eps * prior)
        moments = (a.T.reshape(shape) for a in (matmul(state.mean, values), variance))
        return Batch(observations_of(gp, data), values, *moments)

    return read


def init(gp: GP, data: Data) -> InducingValues:
    """The posterior given one batch's `first_sites`."""
    regression = build_problem(gp, data)
    order, columns = _solver(regression).order(regression.problem()), regression.problem().residual
    eye = jnp.tile(jnp.eye(len(order), dtype=columns.dtype), (columns.shape[1], 1, 1))
    prior = InducingValues(order, 0 * eye[:, 0], eye, eye, 0 * eye[0, 0, 0])
    batch = reader(gp, prior, data)(data)
    sites = jnp.where(data.observed(), first_sites(batch.observations), 0)
    return _moved(prior, batch.statistics(prior, *sites), 1.0)


def _moved(state: InducingValues, statistics: Any, rate: Any) -> InducingValues:
    """A natural-gradient step, from the `statistics` of all the rows."""
    pull, curvature = statistics
    target = curvature + jnp.eye(state.mean.shape[1], dtype=curvature.dtype)
    new = InducingValues.of(state.order, state.mean, (1 - rate) * state.precision + rate * target)
    return evolve(new, mean=state.mean + rate * new.times_covariance(pull - state.mean))


def usual_rate(rows: int, state: InducingValues) -> float:
    """A step that averages over enough batches of this size to determine the values.

    A label says much of only a few classes, so more functions need more rows.
    """
    functions, points = state.mean.shape
    return min(0.2, rows / (8 * points * functions**0.5))


def natural_step(
    state: InducingValues, batch: Batch, derivatives: tuple, scale: Any, rate: Any
) -> InducingValues:
    """A step by a batch that stands for `scale` times its rows, from its `expected_derivatives`.

    The mean's move is halved while it would lower the batch's ELBO, as it may far from the optimum.
    """
    expected, *slopes = derivatives
    new = _moved(state, [scale * a for a in batch.statistics(state, *slopes)], rate)
    move = new.mean - state.mean
    shift = matmul(move, batch.features).T.reshape(batch.mean.shape)
    rounding = jnp.finfo(move.dtype).eps ** 0.5 * scale * expected.size

    def is_too_long(length: Array) -> Array:
        found = batch.observations.expected(batch.mean + length * shift, batch.variance)
        cost = length * jnp.sum(move * (state.mean + length * move / 2))
        return ~(scale * jnp.sum(found - expected) - cost > -rounding) & (length > 1e-12)

    length = lax.while_loop(is_too_long, lambda length: length / 2, jnp.ones((), move.dtype))
    return evolve(new, mean=state.mean + length * move)


def _one_pass(gp: GP, state: InducingValues, data: Data) -> tuple[Array, Array, Array]:
    """The ELBO of all the rows, and their `statistics`. It holds a chunk of them at a time."""
    n = len(data.X)
    size = min(even_split(n, _ROWS_AT_ONCE), n)

    def chunk(start: Array | int) -> Data:
        first = jnp.minimum(start, n - size)  # The last overlaps, and masks what it repeats.
        rows = jax.tree.map(
            partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=size), data
        )
        return evolve(rows, mask=rows.observed() & (first + jnp.arange(size) >= start)[:, None])

    def add(totals: tuple, start: Array) -> tuple[tuple, None]:
        batch = read(chunk(start))
        expected, *slopes = batch.observations.expected_derivatives(batch.mean, batch.variance)
        parts = expected.sum(), *batch.statistics(state, *slopes)
        return jax.tree.map(jnp.add, totals, parts), None

    read = reader(gp, state, chunk(0))
    start = -state.divergence(), jnp.zeros_like(state.mean), jnp.zeros_like(state.precision)
    return lax.scan(jax.checkpoint(add), start, jnp.arange(0, n, size))[0]


def elbo(gp: GP, state: InducingValues, data: Data) -> Array:
    """That of all the rows."""
    return _one_pass(gp, state, data)[0]


def refined(gp: GP, state: InducingValues, data: Data) -> tuple[InducingValues, Array]:
    """The state after steps on all the rows, and its ELBO, which is NaN if they did not converge.

    Minibatches leave noise in the mean that its error bars do not cover. These go on until it is
    about a tenth of a deviation. With Gaussian noise, one step is exact.
    """
    gp, state, data = lax.stop_gradient((gp, state, data))
    tolerance, dtype = 0.005 * state.mean.size, state.mean.dtype

    def step(carry: tuple) -> tuple:
        count, rate, old, found, _ = carry
        new = _moved(old, found[1:], jnp.where(count > 0, rate, 0))
        trial = _one_pass(gp, new, data)
        gain, gradient = trial[0] - found[0], trial[1] - new.mean
        is_kept = gain > -tolerance - 10 * jnp.finfo(dtype).eps * jnp.abs(trial[0])
        left = jnp.sum(gradient * new.times_covariance(gradient)) / 2
        is_done = is_kept & (count > 0) & ((left < tolerance) | (gain < rate * tolerance))
        kept = jax.tree.map(partial(jnp.where, is_kept), (new, trial), (old, found))
        return count + 1, jnp.where(is_kept, rate, rate / 2), *kept, is_done

    # The first pass only evaluates the start, so that a pass is compiled once.
    unknown = jnp.array(-jnp.inf, dtype), state.mean, state.precision
    *_, state, found, is_done = lax.while_loop(
        lambda carry: ~carry[4] & (carry[0] < _MOST_PASSES) & (carry[1] > 1e-3),
        step,
        (jnp.int32(0), jnp.ones((), dtype), state, unknown, jnp.array(False)),
    )
    return state, jnp.where(is_done, found[0], jnp.nan)


def solver_state(gp: GP, state: InducingValues, data: Data) -> State:
    """The posterior, as the solver would have it."""
    regression = build_problem(gp, data)
    solver = _solver(regression)
    return regression.each(
        lambda problem, *moments: solver.state(problem, state.order, *moments),
        *regression.shares(state.mean, state.precision),
    )
