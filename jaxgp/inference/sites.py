"""The seam for other likelihoods: Gaussian pseudo-observations, or sites, that stand in for them.

Any solver can then regress on the sites (Wilkinson, Särkkä and Solin 2023).
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.data import Data
from jaxgp.inference.outputs import Layout
from jaxgp.likelihoods.base import Likelihood, each, in_chunks
from jaxgp.linalg.rows import winsorised
from jaxgp.modules import Module
from jaxgp.parameters import Parameterized
from jaxgp.solvers import Problem, Query, State, protocols
from jaxgp.solvers.state import Moments


class Observations(Module):
    """The data's likelihood, as a function of the `(n, p)` latent values less their prior mean.

    Attributes:
        likelihood: p(y | f).
        data: With harmless values wherever it is masked.
        mean: The prior mean at each row.
        noise: The model's noise at each row, which some likelihoods have as their scale.
    """

    likelihood: Likelihood
    data: Data
    mean: Array
    noise: Array

    @property
    def y(self) -> Array:
        """The observations. A density may fail on 0, so masked ones have another's value."""
        return self.data.filled(self.data.y)

    def apply(self, method: str | Callable, f: Array, *more: Array, over: Callable = each) -> Any:
        """A likelihood's method of y, f and then these, for each observation."""
        return over(self.likelihood, method, self.data.arguments, self.y, f + self.mean, *more)

    def rough_latents(self) -> Array:
        """An f for each y on its own."""
        latent = each(self.likelihood, "latent", self.data.arguments, self.y)
        if self.likelihood.has_outliers:
            latent = winsorised(latent, self.data.observed())
        shape = len(latent), max(self.y.shape[1], self.likelihood.latents)
        return jnp.broadcast_to(latent - self.mean, shape)

    def expected(self, mean: Array, variance: Array) -> Array:
        """E[log p(y | f)] for normal f, in the shape of y, and 0 where that is masked."""
        values = self.apply("expected_log_density", mean, variance, self.noise, over=in_chunks)
        return jnp.where(self.data.observed(), values, 0)

    def expected_derivatives(self, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        """That, and the expectations of both `derivatives`, from its slopes in the two moments."""
        both = jax.value_and_grad(type(self.likelihood).expected_log_density, (2, 3))
        value, slopes = self.apply(both, mean, variance, self.noise, over=in_chunks)
        found = value, slopes[0], -2 * slopes[1]
        return jax.tree.map(lambda a: jnp.where(self.data.observed(), a, 0), found)

    def least_curvature(self) -> Array:
        """The precision of a site that says nothing, so that its variance is finite."""
        unit = lax.stop_gradient(self.noise) if self.likelihood.has_noise else 1
        return jnp.finfo(self.noise.dtype).eps ** 1.5 / unit

    def log_densities(self, f: Array) -> Array:
        """log p(y | f), in the shape of y, and 0 where that is masked."""
        return jnp.where(self.data.observed(), self.apply("log_density", f, self.noise), 0)

    def derivatives(self, f: Array) -> tuple[Array, Array]:
        """The gradient of their sum, and minus the diagonal of its Hessian."""
        gradient = jax.grad(lambda f: self.log_densities(f).sum())
        if self.likelihood.latents == 1:
            value, second = jax.jvp(gradient, (f,), (jnp.ones_like(f),))
            return value, -second
        value, hessian = jax.linearize(gradient, f)
        units = jnp.eye(f.shape[1], dtype=f.dtype)[:, None] * jnp.ones_like(f)
        return value, -jnp.diagonal(jax.vmap(hessian)(units), axis1=0, axis2=2)


class Sites(NamedTuple):
    """What an inference method finds.

    Attributes:
        residual: The pseudo-observations less the prior mean, of shape `(n, p)`.
        noise: Their variances.
        evidence: The approximate log marginal likelihood, or NaN if the method failed.
        diagnostics: How it went.
    """

    residual: Array
    noise: Array
    evidence: Array
    diagnostics: dict[str, Array]


class Inference(Parameterized):
    """A way to approximate a likelihood that is not Gaussian."""

    @abc.abstractmethod
    def sites(self, regression: Layout, observations: Observations) -> Sites:
        """The sites, found by regressions `given` trial ones."""

    def least_gain(self, gain: Array, rows: Array, latents: int) -> Array:
        """The gain, in nats, at which a fit stops, given the solver's own."""
        return gain

    def start(self, observations: Observations) -> Any:
        """What a search begins from, if a fit's evaluations can hand that on to each other."""

    def evidence(
        self, regression: Layout, observations: Observations, start: Any = None
    ) -> tuple[Array, Any]:
        """The evidence alone, and a start for a nearby model. With a `start`, it is for a fit."""
        return self.sites(regression, observations).evidence, None

    @abc.abstractmethod
    def failure(self) -> str:
        """Why the evidence came out as NaN."""


def cavities(regression: Layout, state: State) -> Moments:
    """The moments of each latent value without its own site. They hold however vague that is."""

    def of_problem(problem: Problem, state: State) -> Moments:
        mean, variance = state.predict(problem, Query(problem.X))
        white = problem.kernel.white(problem.X)
        shared = variance - white - protocols.missed(problem, state)
        gain = shared / (problem.noise + white - shared)
        shift = gain[:, None] * (problem.residual - mean)
        return mean - shift, variance + gain * shared

    return regression.by_row(regression.each(of_problem, state))
