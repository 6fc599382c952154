"""Variational inference: the Gaussian that is nearest the posterior, and its bound on the evidence.

That Gaussian is the prior times a site for each latent value (Opper and Archambeau 2009). The ELBO
is then the sites' own evidence, plus Σ E[log p(y | f) - log site(f)].
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.inference import look_ahead, natural_gradient
from jaxgp.inference.natural_gradient import (
    Point,
    as_observations,
    evaluate,
    first_sites,
    unevaluated,
)
from jaxgp.inference.outputs import Layout
from jaxgp.inference.sites import Inference, Observations, Sites
from jaxgp.likelihoods import Gaussian


class _Optimum(NamedTuple):
    """The sites as observations, and the posterior's moments at the rows."""

    residual: Array
    noise: Array
    mean: Array
    variance: Array


def _optimum_at(point: Point) -> _Optimum:
    return _Optimum(*as_observations(point.sites), point.mean, point.variance)


def _gmres(linear: Callable[[Array], Array], target: Array) -> Array:
    """Solves linear(x) = target. It is NaN if that fails."""
    eps, size = jnp.finfo(target.dtype).eps, jnp.abs(target).max()
    unit = target / jnp.where(size > 0, size, 1)
    x, _ = jax.scipy.sparse.linalg.gmres(
        linear, unit, tol=eps**0.55, restart=60, maxiter=5, solve_method="incremental"
    )
    has_failed = jnp.linalg.norm(linear(x) - unit) > eps**0.2 * jnp.linalg.norm(unit)
    return jnp.where(has_failed, jnp.nan, size * x)


@eqx.filter_custom_jvp
def _optimum(regression: Layout, observations: Observations, found: Point) -> _Optimum:
    """What a search found, with the derivatives of a point at which the step stays 0."""
    return _optimum_at(found)


@_optimum.def_jvp
def _optimum_jvp(primals: tuple, tangents: tuple) -> tuple:
    found: Point = primals[2]

    def followed(regression: Layout, observations: Observations) -> _Optimum:
        marginals = regression.marginals()

        def at(change: Array) -> Point:
            return evaluate(marginals, observations, found.sites + found.natural(change))

        def error(change: Array) -> Array:
            step = found.standardised(at(change).step)
            return jnp.where(observations.data.observed(), -step, change)

        def solve(linear: Callable, target: Array) -> Array:
            return lax.custom_linear_solve(linear, target, _gmres, _gmres)

        zeros = jnp.zeros_like(found.sites)
        return _optimum_at(at(lax.custom_root(error, zeros, lambda _, x: x, solve)))

    return eqx.filter_jvp(followed, primals[:2], tangents[:2])


def _correction(observations: Observations, optimum: _Optimum) -> Array:
    """What the ELBO adds to the sites' own evidence."""
    residual, noise, mean, variance = optimum
    of_sites = Gaussian().expected_log_density(residual, mean, variance, noise)
    of_sites = jnp.sum(of_sites, where=observations.data.observed())
    return observations.expected(mean, variance).sum() - of_sites


def _elbo(regression: Layout, observations: Observations, optimum: _Optimum) -> Array:
    return regression.given(*optimum[:2]).evidence() + _correction(observations, optimum)


@eqx.filter_custom_jvp
def _greatest_elbo(regression: Layout, observations: Observations, found: Point) -> Array:
    """The ELBO at its maximum, where one derivative can hold the sites (Adam et al. 2021)."""
    return _elbo(regression, observations, _optimum_at(found))


@_greatest_elbo.def_jvp
def _greatest_elbo_jvp(primals: tuple, tangents: tuple) -> tuple:
    held = _optimum(*primals)
    value, change = eqx.filter_jvp(partial(_elbo, optimum=held), primals[:2], tangents[:2])
    return value, jnp.zeros_like(value) if change is None else change


def _shifted(sites: Array, observations: Observations, sign: int) -> Array:
    """Sites on f from those on f less its prior mean, or back. The first outlast a change of it."""
    mean = jnp.where(observations.data.observed(), lax.stop_gradient(observations.mean), 0)
    return sites.at[0].add(sign * sites[1] * mean)


def _least_gain(gain: Array, rows: Array, latents: int) -> Array:
    """A fit is patient while its evaluations are cheap. A fifth of a nat changes no prediction."""
    return jnp.maximum(gain, jnp.minimum(gain * latents * (rows / 500) ** 2, 0.2))


def _search(regression: Layout, observations: Observations, start: Array | None) -> tuple:
    regression, observations, start = lax.stop_gradient((regression, observations, start))
    dtype = regression.residual.dtype
    rows, eps = observations.data.observed().sum(dtype=dtype), jnp.finfo(dtype).eps
    gain, latents = regression.solver.resolution(rows).gain, observations.likelihood.latents
    if start is None:
        # Small problems are taken nearly to rounding, so that their results are smooth.
        tolerance = jnp.minimum(
            eps**1.2 * rows * jnp.maximum(latents * rows / 100, 1) ** 6, eps**0.25
        )
        start = first_sites(observations)
    else:
        start, tolerance = _shifted(start, observations, -1), _least_gain(gain, rows, latents) / 20
    rounding = jnp.maximum(eps**0.5 * rows, gain / 100)
    limits = unevaluated(observations, start), tolerance, rounding
    if len(regression.X) >= look_ahead.LEAST_ROWS and (covariances := regression.covariances()):
        return look_ahead.search(covariances, observations, *limits)
    return natural_gradient.search(partial(evaluate, regression.marginals(), observations), *limits)


def _evidence(regression: Layout, observations: Observations, found: Point, holds: Array) -> Array:
    # A site cannot have a negative precision, so only with a concave density is it at a maximum.
    if observations.likelihood.is_concave:
        value = _greatest_elbo(regression, observations, found)
    else:
        value = _elbo(regression, observations, _optimum(regression, observations, found))
    return value * jnp.where(holds, 1, jnp.nan)


class Variational(Inference):
    """Gaussian variational inference, the default. The evidence is its lower bound, the ELBO.

    Each natural-gradient step is one regression by the model's solver. Several latent functions
    have a site each, and where the log likelihood curves upwards a site has no precision.

    >>> labels = jaxgp.likelihoods.Bernoulli()
    >>> gp = jaxgp.GP(kernels.RBF(), likelihood=labels, inference=jaxgp.Variational())
    """

    def sites(self, regression: Layout, observations: Observations) -> Sites:
        found, steps, converged = _search(regression, observations, None)
        evidence = _evidence(regression, observations, found, converged)
        diagnostics = {"converged": converged, "natural_gradient_steps": steps}
        optimum = _optimum(regression, observations, found)
        return Sites(optimum.residual, optimum.noise, evidence, diagnostics)

    def least_gain(self, gain: Array, rows: Array, latents: int) -> Array:
        return _least_gain(gain, rows, latents)

    def start(self, observations: Observations) -> Array:
        return _shifted(first_sites(observations), observations, 1)

    def evidence(
        self, regression: Layout, observations: Observations, start: Array | None = None
    ) -> tuple[Array, Array]:
        found, _, converged = _search(regression, observations, start)
        value = _evidence(regression, observations, found, converged)
        return value, _shifted(found.sites, observations, 1)

    def failure(self) -> str:
        return (
            "The variational search did not converge. Check that the likelihood's log density is "
            "finite for every f, and that the kernel's variance is not absurdly large for it."
        )
