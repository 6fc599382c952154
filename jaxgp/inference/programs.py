"""The compiled programs behind `Posterior`'s methods. Points are already checked."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.data import Data, log_exposure
from jaxgp.inference.evidence import pose
from jaxgp.kernels.base import terms
from jaxgp.kernels.derivatives import along
from jaxgp.linalg.streaming import map_rows
from jaxgp.model import GP, squeezed
from jaxgp.modules import Module, evolve
from jaxgp.precision import Program, program
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import Moments, State


class Prediction(NamedTuple):
    """A mean and a variance for each point, or a covariance matrix under `full_cov`."""

    mean: Array
    variance: Array


class Conditioned(Module):
    """A model, its data, and what its solver made of them."""

    prior: GP
    data: Data
    state: State


def _problem(model: Conditioned) -> Problem:
    return pose(model.prior, model.data)[1]


def _poison(model: Conditioned) -> Array:
    """0, or NaN if conditioning failed."""
    return jnp.where(jnp.isnan(model.state.evidence), jnp.nan, 0).astype(model.data.X.dtype)


def _prior_mean(model: Conditioned, X: Array) -> Array:
    return model.prior.mean_at(X, model.data.y.shape[1]) + _poison(model)


def _noise(model: Conditioned, X: Array) -> Array:
    return model.prior.noise_at(X, model.data.y.shape[1])


def _by_output(mean: Array, variance: Array) -> Moments:
    """A solver's moments, both as `(m, p)`."""
    return mean, jnp.broadcast_to(variance[:, None] if variance.ndim == 1 else variance, mean.shape)


def _prediction(model: Conditioned, mean: Array, spread: Array) -> Prediction:
    return Prediction(squeezed(mean), squeezed(spread + _poison(model)))


def _latent(model: Conditioned, X: Array) -> Moments:
    mean, variance = model.state.predict(_problem(model), X)
    return _by_output(mean + _prior_mean(model, X), variance)


@Program
def mean(model: Conditioned, X: Array) -> Array:
    return squeezed(model.state.mean(_problem(model), X) + _prior_mean(model, X))


@program(static=(2, 3))
def predict(model: Conditioned, X: Array, full_cov: bool, include_noise: bool) -> Prediction:
    noise = _noise(model, X) if include_noise else jnp.zeros_like(X[:, :1])
    if not full_cov:
        mean, variance = _latent(model, X)
        return _prediction(model, mean, variance + noise)
    mean, covariance = model.state.predict(_problem(model), X, full_cov=True)
    noise = jnp.broadcast_to(noise, mean.shape)
    if covariance.ndim == 4:
        covariance += jnp.diag(noise.ravel()).reshape(covariance.shape)
    else:
        covariance = jnp.atleast_3d(covariance) + jnp.eye(len(X), dtype=X.dtype)[..., None] * noise
    return _prediction(model, mean + _prior_mean(model, X), covariance)


def _through_likelihood(
    model: Conditioned, method: str, moments: Moments, noise: Array, exposure: Any, *y: Array
) -> Any:
    """A likelihood's method, from the latent moments of many points. Quadrature takes room."""
    function = getattr(model.prior.likelihood, method)
    columns = jnp.broadcast_arrays(*y, moments[0] + log_exposure(exposure), moments[1], noise)
    rows = jnp.stack(columns, axis=1, dtype=moments[0].dtype)
    return map_rows(lambda rows: function(*rows.swapaxes(0, 1)), rows, 512 * rows.shape[2])


@Program
def observation(model: Conditioned, X: Array, exposure: Array | None) -> Prediction:
    found = _through_likelihood(model, "moments", _latent(model, X), _noise(model, X), exposure)
    return _prediction(model, *found)


@Program
def log_predictive(model: Conditioned, new: Data) -> Array:
    new = new.cleaned()
    moments = _latent(model, new.X)
    noise = _noise(model, new.X) + (0 if new.y_var is None else new.y_var)
    densities = _through_likelihood(model, "log_predictive", moments, noise, new.exposure, new.y)
    return squeezed(jnp.where(new.observed(), densities, 0))


@Program
def gradient(model: Conditioned, X: Array) -> Prediction:
    problem = _problem(model)

    def of_column(column: Array) -> Moments:
        mean, variance = model.state.slope(problem, X, column)
        prior = along(partial(_prior_mean, model), column)(X) + _poison(model)
        return _by_output(mean + prior, variance)

    found = lax.map(of_column, jnp.arange(X.shape[1]))
    return _prediction(model, *(values.swapaxes(0, 1) for values in found))


@Program
def weights(model: Conditioned) -> Prediction:
    mean, covariance = model.state.weight_posterior(_problem(model))
    covariance = jnp.atleast_3d(covariance) + jnp.zeros_like(mean)
    return _prediction(model, mean + _poison(model), covariance)


@program(static=(3,))
def sample(model: Conditioned, key: Array, X: Array, num: int) -> Array:
    return squeezed(model.state.sample(_problem(model), key, X, num) + _prior_mean(model, X))


@program(static=(2,))
def drawn(model: Conditioned, key: Array, num: int) -> State:
    return model.state.drawn(_problem(model), key, num)


@program(static=(4,))
def paths(model: Conditioned, drawn: State, key: Array, X: Array, num: int) -> Array:
    return squeezed(drawn.paths(_problem(model), key, X, num) + _prior_mean(model, X))


@Program
def components(model: Conditioned, X: Array) -> list[Prediction]:
    problem = _problem(model)
    parts = [model.state.predict(problem, X, term=i) for i in range(len(terms(problem.kernel)))]
    zeros = jnp.zeros_like(parts[0][0])
    parts.append((zeros + _prior_mean(model, X), zeros))
    return [_prediction(model, *_by_output(*part)) for part in parts]


@Program
def loo(model: Conditioned) -> Prediction:
    problem, data = _problem(model), model.data.cleaned()
    mean, variance = model.state.leave_one_out(problem)
    moments = _by_output(mean + _prior_mean(model, problem.X), variance)
    if not model.prior.is_gaussian:
        noise = problem.noise.reshape(len(mean), -1)
        moments = _through_likelihood(model, "moments", moments, noise, data.exposure)
    return _prediction(model, *(jnp.where(data.observed(), a, jnp.nan) for a in moments))


@program(static=(3,))
def condition(gp: GP, data: Data, used: Any, capacity: int) -> tuple[Conditioned, Array | None]:
    """The model, the data and `used` come back on the device."""
    data = data if len(data.X) == capacity else data.padded(capacity)
    solver, problem = pose(gp, data)
    return Conditioned(gp, data, solver.condition(problem)), used


@program(static=(3,))
def update(model: Conditioned, size: Array, new: Data, capacity: int) -> tuple[Data, State, Array]:
    start, added = jnp.asarray(size, jnp.int32), len(new.X)
    old, new = model.data.padded(capacity), new.padded(added)
    if old.y_var is not None or new.y_var is not None:
        old, new = (d if d.y_var is not None else _without_variances(d) for d in (old, new))

    def append(rows: Array, more: Array) -> Array:
        width = max(rows.shape[1], more.shape[1])
        rows, more = (jnp.broadcast_to(a, (len(a), width)) for a in (rows, more))
        return lax.dynamic_update_slice_in_dim(rows, more, start, 0)

    data = old.map_rows(append, new)
    solver, problem = pose(model.prior, data)
    is_alike = len({jax.tree.structure(s) for s in (solver, pose(model.prior, model.data)[0])}) == 1
    state = is_alike and model.state.extended(problem, start, added) or solver.condition(problem)
    failed = (start + added > capacity) | jnp.isnan(model.state.evidence)
    return data, evolve(state, evidence=jnp.where(failed, jnp.nan, state.evidence)), start + added


def _without_variances(data: Data) -> Data:
    return evolve(data, y_var=jnp.zeros_like(data.y[:, :1]))
