"""Laplace's approximation: a Gaussian at the mode of the latent values' posterior.

With g and -W the gradient and curvature of the log likelihood at f, Newton's next f is the
posterior mean of sites f + g / W with noise 1 / W.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.inference.outputs import Layout
from jaxgp.inference.sites import Inference, Observations, Sites
from jaxgp.linalg.gaussian import LOG_2PI
from jaxgp.solvers import protocols

MAX_STEPS = 200


class _Point(NamedTuple):
    """The latent values less their prior mean, f, and the weights K⁻¹f, each `(n, p)`."""

    f: Array
    weights: Array


def _repeat(linear: Callable[[Any], Any], target: _Point) -> _Point:
    """Solves linear(x) = target, where `linear` is the identity less a contraction. NaN if slow."""
    eps = jnp.finfo(target.f.dtype).eps

    def size(point: _Point) -> Array:
        return jnp.array([jnp.abs(part).max() for part in point])

    def step(carry: tuple) -> tuple:
        count, total, term = carry
        term = jax.tree.map(jnp.subtract, term, linear(term))
        return count + 1, jax.tree.map(jnp.add, total, term), term

    def is_open(carry: tuple) -> Array:
        return jnp.any(size(carry[2]) > eps**0.6 * size(carry[1]))

    last = lax.while_loop(lambda c: is_open(c) & (c[0] < 5 * MAX_STEPS), step, (0, target, target))
    return jax.tree.map(lambda part: jnp.where(is_open(last), jnp.nan, part), last[1])


def _is_exact(observations: Observations) -> bool:
    """Whether the sites hold all the curvature, so that each step is Newton's own."""
    return observations.likelihood.is_concave and observations.likelihood.latents == 1


def _objective(observations: Observations, point: _Point) -> Array:
    """Each row's share of log p(y | f) - ½ fᵀK⁻¹f."""
    return observations.log_densities(point.f).sum(1) - 0.5 * jnp.sum(point.weights * point.f, 1)


def _at(regression: Layout, observations: Observations, f: Array, caution: Any = 0.0) -> Layout:
    """The regression on the sites at f. `caution`, up to 1, moves W towards a safe, larger one."""
    (g, W), likelihood = observations.derivatives(f), observations.likelihood
    if not likelihood.is_concave:
        W = jnp.maximum(W, caution * observations.apply("safe_curvature", f, observations.noise, W))
    observed = observations.data.observed()
    noise = jnp.where(observed, 1 / jnp.maximum(W, observations.least_curvature()), 1)
    return regression.given(jnp.where(observed, f + g * noise, 0), noise)


def _fitted(regression: Layout) -> _Point:
    return _Point(*regression.by_row(regression.solve(protocols.fitted)))


def _search(regression: Layout, observations: Observations) -> tuple[_Point, Array]:
    """The mode by damped Newton steps, and how many: negated if they did not converge."""
    zeros, observed = jnp.zeros_like(regression.residual), observations.data.observed()
    dtype, eps = zeros.dtype, jnp.finfo(zeros.dtype).eps
    # Exact Newton steps square the error, so the one after this is at rounding level.
    tolerance = eps ** (0.5 if _is_exact(observations) else 0.8)
    rounding = eps**0.5 * jnp.broadcast_to(observed, zeros.shape).sum()

    def step(carry: tuple) -> tuple:
        count, point, last, _ = carry
        sites = _at(regression, observations, point.f, jnp.minimum(last, 1))
        move = jax.tree.map(jnp.subtract, _fitted(sites), point)
        promise = jnp.sum(move.f * (move.weights + move.f / sites.noise), where=observed)
        before = observations.log_densities(point.f)

        def at(length: Array) -> _Point:
            return jax.tree.map(lambda here, way: here + length * way, point, move)

        def is_too_long(length: Array) -> Array:
            # In this form the prior's term holds for a solver whose K is not quite symmetric.
            prior = length * jnp.sum(move.f * at(length / 2).weights)
            gain = jnp.sum(observations.log_densities(at(length).f) - before) - prior
            return ~(gain >= 0.1 * length * promise - rounding) & (length > eps**2)

        length = lax.while_loop(is_too_long, lambda length: length / 2, jnp.ones_like(promise))
        promise = jnp.abs(promise)
        is_noise = (last <= promise) & (promise < rounding)
        return count + 1, at(length), promise, (promise < tolerance) | is_noise

    count, point, promise, settled = lax.while_loop(
        lambda carry: ~carry[3] & (carry[0] < MAX_STEPS) & ~jnp.isnan(carry[2]),
        step,
        (jnp.zeros((), dtype), _Point(zeros, zeros), jnp.full((), jnp.inf, dtype), False),
    )
    return point, jnp.where(settled, count, -count)


def _mode(regression: Layout, observations: Observations) -> tuple[_Point, Array]:
    """`_search`, differentiated implicitly, as a fixed point of Newton's step."""

    def change(point: _Point) -> _Point:
        return jax.tree.map(jnp.subtract, point, _fitted(_at(regression, observations, point.f)))

    def invert(linear: Callable, target: _Point) -> _Point:
        # At the mode, an exact Newton step does not depend on where it starts.
        if _is_exact(observations):
            return target
        return lax.custom_linear_solve(linear, target, _repeat, _repeat)

    mode, steps = _search(*lax.stop_gradient((regression, observations)))
    return lax.custom_root(change, mode, lambda _, point: point, invert), steps


class Laplace(Inference):
    """Laplace's approximation. Each Newton step is one regression by the model's solver.

    Where the log likelihood curves upwards, as Student's does at an outlier, its curvature is taken
    as 0. So is any between several latent functions.

    >>> labels = jaxgp.likelihoods.Bernoulli()
    >>> gp = jaxgp.GP(kernels.RBF(), likelihood=labels, inference=jaxgp.Laplace())
    """

    def sites(self, regression: Layout, observations: Observations) -> Sites:
        mode, steps = _mode(regression, observations)
        found = _at(regression, observations, mode.f)
        # This is -½ log |I + K W|. The sites' own density would cancel badly.
        spread = found.given(jnp.zeros_like(found.residual), found.noise).evidence()
        spread += 0.5 * jnp.sum(jnp.log(found.noise) + LOG_2PI, where=observations.data.observed())
        evidence = (_objective(observations, mode).sum() + spread) * jnp.where(
            steps > 0, 1, jnp.nan
        )
        diagnostics = {"converged": steps > 0, "newton_steps": jnp.abs(steps).astype(jnp.int32)}
        return Sites(found.residual, found.noise, evidence, diagnostics)

    def failure(self) -> str:
        return "The search for the likelihood's mode did not converge."
