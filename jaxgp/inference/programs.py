"""The compiled programs behind `Posterior`'s methods. Points are already checked."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.data import Data
from jaxgp.inference import minibatch, trend
from jaxgp.inference.minibatch import InducingValues
from jaxgp.inference.natural_gradient import as_observations, sites_for
from jaxgp.inference.outputs import Layout
from jaxgp.inference.problems import approximate, build_problem, count_latents, observations_of
from jaxgp.inference.sites import Sites, cavities
from jaxgp.inference.trend import Trend
from jaxgp.kernels.base import terms
from jaxgp.kernels.derivatives import along
from jaxgp.likelihoods.base import in_chunks
from jaxgp.linalg.primitives import einsum
from jaxgp.model import GP, smaller, squeezed
from jaxgp.modules import Module, evolve
from jaxgp.precision import Program, always, program
from jaxgp.solvers import PathwiseUpdate, Query, State, protocols
from jaxgp.solvers.state import Moments


class Prediction(NamedTuple):
    """A mean and a variance for each point, or a covariance matrix under `full_cov`."""

    mean: Array
    variance: Array


class Solution(NamedTuple):
    """What conditioning finds: the solver's state, any sites, and how it went over all outputs.

    A posterior that was learned from minibatches has `values` in place of sites. One whose mean
    was estimated has a `trend`, and its state is that of the residual which the estimates leave.
    """

    state: State
    sites: tuple[Array, Array] | None
    evidence: Array
    jitter: Array
    diagnostics: dict[str, Array]
    values: InducingValues | None = None
    trend: Trend | None = None


def _solution(gp: GP, regression: Layout, state: State, sites: Sites | None) -> Solution:
    jitter = jnp.max(state.jitter).astype(state.evidence.dtype)
    if sites is None:
        found = Solution(state, None, state.evidence.sum(), jitter, state.diagnostics)
        if not trend.has_trend(gp):
            return found
        estimates, state = trend.estimated(gp, regression, state)
        return found._replace(state=state, trend=estimates)
    return Solution(state, sites[:2], sites.evidence, jitter, state.diagnostics | sites.diagnostics)


class Conditioned(Module):
    """A model, its data, and what its solver made of them."""

    prior: GP
    data: Data
    solution: Solution


def _joint(*_: Any) -> str:
    return (
        "A joint result grows as the square of the number of points. Give it fewer, or use the "
        "variances from predict, or draws from sample_paths."
    )


def _smaller(model: GP | Conditioned, *_: Any) -> str:
    gp = model if isinstance(model, GP) else model.prior
    return (
        f"{smaller(gp)} Outputs with masks or noises of their own each keep a factorisation, so "
        "condition on a few of those at a time."
    )


def _regression(model: Conditioned) -> Layout:
    regression, sites = build_problem(model.prior, model.data), model.solution.sites
    if found := model.solution.trend:
        shift = found.shift(_basis(model, regression.X))
        sites = jnp.where(model.data.observed(), regression.residual - shift, 0), regression.noise
    return regression if sites is None else regression.given(*sites)


def _basis(model: Conditioned, X: Array) -> Array:
    return trend.basis(model.prior, build_problem(model.prior, model.data), X)


def _poison(model: Conditioned) -> Array:
    """0, or NaN if conditioning failed."""
    return jnp.where(jnp.isnan(model.solution.evidence), jnp.nan, 0).astype(model.data.X.dtype)


def _prior_mean(model: Conditioned, X: Array) -> Array:
    mean, found = (
        model.prior.mean_at(X, count_latents(model.prior, model.data)),
        model.solution.trend,
    )
    return mean + _poison(model) + (found.shift(_basis(model, X)) if found else 0)


def _weighted(weights: Array, values: Array) -> Array:
    """Each set's weighted sum, of values with a row for each point."""
    return einsum("gs,gsp->gp", weights, values.reshape(*weights.shape, -1))


def _with_trend(model: Conditioned, query: Query) -> tuple[Array, Array, Array]:
    """`Trend.predict`. A term of the kernel has none of the trend itself."""
    found, basis = model.solution.trend, partial(_basis, model)
    assert found is not None
    h = basis(query.X) if query.column is None else along(basis, query.column)(query.X)
    h = h if query.weights is None else jax.vmap(partial(_weighted, query.weights))(h)
    return found.predict(_regression(model), model.solution.state, query, h * (query.term is None))


def _loadings(model: Conditioned, query: Query) -> Array:
    return _with_trend(model, query)[2]


def _noise(model: Conditioned, X: Array) -> Array:
    return model.prior.noise_at(X, model.data.y.shape[1])


def _prediction(model: Conditioned, mean: Array, spread: Array) -> Prediction:
    return Prediction(squeezed(mean + _poison(model)), squeezed(spread + _poison(model)))


def _moments(model: Conditioned, query: Query, prior_mean: Array | float = 0.0) -> Moments:
    """The means and variances, both as `(m, p)`."""
    if model.solution.trend:
        mean, variance, loadings = _with_trend(model, query)
        variance += jnp.sum(loadings**2, axis=0)
    else:
        mean, variance = _regression(model).predict(model.solution.state, query)
    return mean + prior_mean, jnp.broadcast_to(variance, mean.shape)


def latent_moments(model: Conditioned, X: Array) -> Moments:
    """The means and variances of f, both as `(m, p)`."""
    return _moments(model, Query(X), _prior_mean(model, X))


@Program
def mean(model: Conditioned, X: Array) -> Array:
    regression = _regression(model)
    points = regression.points(X)
    found = regression.each(lambda problem, s: s.mean(problem, points), model.solution.state)
    return squeezed(regression.gather(found, len(X)) + _prior_mean(model, X))


@program(static=(2, 3), advise=_joint)
def predict(model: Conditioned, X: Array, full_cov: bool, include_noise: bool) -> Prediction:
    noise = _noise(model, X) if include_noise else jnp.zeros_like(X[:, :1])
    if not full_cov:
        mean, variance = latent_moments(model, X)
        return _prediction(model, mean, variance + noise)
    mean, covariance = _regression(model).predict(model.solution.state, Query(X, full_cov=True))
    noise = jnp.broadcast_to(noise, mean.shape)
    if model.solution.trend:
        pattern = "amp,anr->mpnr" if covariance.ndim == 4 else "amp,anp->mnp"
        covariance += einsum(pattern, *[_loadings(model, Query(X))] * 2)
    if covariance.ndim == 4:
        covariance += jnp.diag(noise.ravel()).reshape(covariance.shape)
    else:
        covariance += jnp.eye(len(X), dtype=X.dtype)[..., None] * noise
    return _prediction(model, mean + _prior_mean(model, X), covariance)


@Program
def sums(model: Conditioned, X: Array, members: Array, weights: Array) -> Prediction:
    X = X[members.ravel()]
    prior = _weighted(weights, _prior_mean(model, X))
    return _prediction(model, *_moments(model, Query(X, weights=weights), prior))


@Program
def observation(model: Conditioned, X: Array, arguments: dict[str, Array]) -> Prediction:
    found = in_chunks(
        model.prior.likelihood, "moments", arguments, *latent_moments(model, X), _noise(model, X)
    )
    return _prediction(model, *found)


@Program
def log_predictive(model: Conditioned, new: Data) -> Array:
    new = new.cleaned()
    noise = _noise(model, new.X) + (0 if new.y_var is None else new.y_var)
    columns = new.filled(new.y), *latent_moments(model, new.X), noise
    densities = in_chunks(model.prior.likelihood, "log_predictive", new.arguments, *columns)
    return squeezed(jnp.where(new.observed(), densities + _poison(model), 0))


@Program
def gradient(model: Conditioned, X: Array) -> Prediction:
    def of_column(column: Array) -> Moments:
        prior = along(partial(_prior_mean, model), column)(X) + _poison(model)
        return _moments(model, Query(X, column=column), prior)

    found = lax.map(of_column, jnp.arange(X.shape[1]))
    return _prediction(model, *(values.swapaxes(0, 1) for values in found))


@Program
def weights(model: Conditioned) -> Prediction:
    regression = _regression(model)
    mean, covariance = regression.each(protocols.weight_posterior, model.solution.state)
    count = covariance.shape[-1]
    mean = regression.gather(mean, count)
    covariance = regression.gather(covariance, count, count) + jnp.zeros_like(mean)
    if found := model.solution.trend:

        def means(state: State) -> Array:
            return regression.gather(regression.each(protocols.weight_posterior, state)[0], count)

        loadings = found.whitened(found.smoothed(model.solution.state, means))
        covariance += einsum("amp,anp->mnp", loadings, loadings)
    return _prediction(model, mean + _poison(model), covariance)


def _completed(model: Conditioned, draws: Array, key: Array, X: Array) -> Array:
    """The solver's `(num, m, p)` draws, with the mean and the draws of any trend."""
    if found := model.solution.trend:
        draws += found.drawn(key, _loadings(model, Query(X)), len(draws))
    return squeezed(draws + _prior_mean(model, X))


@program(static=(3,), advise=_joint)
def sample(model: Conditioned, key: Array, X: Array, num: int) -> Array:
    regression = _regression(model)
    points, shares = regression.points(X), (model.solution.state, regression.keys(key))
    draws = regression.each(lambda problem, s, key: s.sample(problem, key, points, num), *shares)
    return _completed(model, regression.gather(draws, num, len(X)), key, X)


@program(static=(2,), advise=lambda *_: "Draw fewer paths at a time.")
def pathwise_update(model: Conditioned, key: Array, num: int) -> PathwiseUpdate:
    regression = _regression(model)
    shares = model.solution.state, regression.keys(key)
    return regression.each(lambda problem, s, key: s.sample_paths(problem, key, num), *shares)


@program(static=(4,))
def paths(model: Conditioned, X: Array, update: PathwiseUpdate, key: Array, num: int) -> Array:
    regression = _regression(model)
    values = regression.each(lambda problem, paths: paths(problem, regression.points(X)), update)
    return _completed(model, regression.gather(values, num, len(X)), key, X)


@Program
def components(model: Conditioned, X: Array) -> list[Prediction]:
    parts = [_moments(model, Query(X, term=i)) for i in range(len(terms(model.prior.kernel)))]
    zeros = jnp.zeros_like(parts[0][0])
    found = model.solution.trend
    variance = jnp.sum(found.whitened(_basis(model, X)) ** 2, axis=0) if found else zeros
    parts.append((zeros + _prior_mean(model, X), variance))
    return [_prediction(model, *part) for part in parts]


@program(advise=_smaller)
def loo(model: Conditioned, observed: Array | None = None) -> Prediction:
    """`observed` is the mask of the whole data, if the model has only its observed rows."""
    regression, state = _regression(model), model.solution.state
    prior_mean = _prior_mean(model, regression.X)
    if model.prior.is_gaussian:
        found = regression.each(lambda problem, state: state.leave_one_out(problem), state)
        mean, variance = regression.by_row(found)
        if fitted := model.solution.trend:
            missed = regression.gather(regression.each(protocols.missed, state), len(mean))
            mean, variance = fitted.left_out(regression.residual, (mean, variance), missed)
        moments = mean + prior_mean, jnp.broadcast_to(variance, mean.shape)
    else:
        seen = observations_of(model.prior, model.data)
        if model.solution.sites is None:
            mean, variance = _moments(model, Query(regression.X))
            sites = sites_for(seen, mean, *seen.expected_derivatives(mean, variance)[1:])
            regression = regression.given(*as_observations(sites))
        mean, variance = cavities(regression, state)
        columns = mean + prior_mean, variance, seen.noise
        moments = in_chunks(model.prior.likelihood, "moments", seen.data.arguments, *columns)
    if observed is None:
        observed = model.data.observed()
    else:
        source = jnp.cumsum(observed.any(axis=1)) - 1
        moments = moments[0][source], moments[1][source]
    return _prediction(model, *(jnp.where(observed, a, jnp.nan) for a in moments))


def _conditioned(gp: GP, data: Data, capacity: int) -> Conditioned:
    if data.X.ndim > 2:
        return jax.vmap(partial(_conditioned, capacity=capacity))(gp, data)
    data = data if len(data.X) == capacity else data.padded(capacity)
    regression, sites = approximate(gp, data)
    return Conditioned(gp, data, _solution(gp, regression, regression.condition(), sites))


def _condition(gp: GP, data: Data, used: Any, capacity: int) -> tuple[Conditioned, Array | None]:
    """The model, the data and `used` come back on the device. They may be a batch."""
    return _conditioned(gp, data, capacity), used


condition = Program(_condition, static=(3,), advise=_smaller)
# Beside the many evaluations of a fit, its one conditioning takes no time.
condition_once = Program(_condition, static=(3,), advise=_smaller, is_brief=always)


@program(advise=_smaller)
def with_estimates(gp: GP, data: Data) -> GP:
    """The model with the generalised least-squares estimates of its trend."""
    regression = build_problem(gp, data)
    found, _ = trend.estimated(gp, regression, regression.condition())
    return trend.with_estimates(gp, regression, found)


first_values = Program(minibatch.init, advise=_smaller)


@program(static=(3,), advise=_smaller)
def from_values(gp: GP, data: Data, values: InducingValues, refine: bool) -> tuple[GP, Solution]:
    """`condition`, with the posterior of the inducing values given. It does not copy the data."""
    values = InducingValues.of(values.order, values.mean, values.precision)
    if refine:
        values, evidence = minibatch.refined(gp, values, data)
    else:
        evidence = minibatch.elbo(gp, values, data)
    state = minibatch.solver_state(gp, values, data.batch(0, 1)[0])
    return gp, Solution(state, None, evidence, jnp.zeros_like(evidence), {}, values)


@program(static=(3,), advise=_smaller)
def update(model: Conditioned, size: Array, new: Data, capacity: int) -> tuple:
    """The data, the solution and the size, with more rows."""
    start, added = jnp.asarray(size, jnp.int32), len(new.X)
    old, new = model.data.padded(capacity), new.padded(added)
    if old.y_var is not None or new.y_var is not None:
        old, new = (d if d.y_var is not None else _without_variances(d) for d in (old, new))

    def append(rows: Array, more: Array) -> Array:
        width = max(rows.shape[1], more.shape[1])
        rows, more = (jnp.broadcast_to(a, (len(a), width)) for a in (rows, more))
        return lax.dynamic_update_slice_in_dim(rows, more, start, 0)

    data = jax.tree.map(append, old, new)
    regression, sites = approximate(model.prior, data)
    if sites is None and type(regression) is type(_regression(model)):
        found = _solution(
            model.prior, regression, regression.extended(model.solution.state, start, added), None
        )
    else:
        found = _solution(model.prior, regression, regression.condition(), sites)
    failed = (start + added > capacity) | jnp.isnan(model.solution.evidence)
    return data, found._replace(evidence=jnp.where(failed, jnp.nan, found.evidence)), start + added


def _without_variances(data: Data) -> Data:
    return evolve(data, y_var=jnp.zeros_like(data.y[:, :1]))
