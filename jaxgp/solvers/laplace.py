"""Laplace's approximation, as Gaussian pseudo-observations for any other solver.

With g and -W the slope and curvature of the log likelihood at f, Newton's next f is the posterior
mean of observations f + g / W with noise 1 / W (Wilkinson, Särkkä and Solin 2023).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.gaussian import LOG_2PI
from jaxgp.modules import evolve
from jaxgp.solvers.base import Solver
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import Moments, Relay, State

MAX_STEPS = 200


class _Point(NamedTuple):
    """The latent values less their prior mean, f, and the weights K⁻¹f, each `(n, p)`."""

    f: Array
    weights: Array


def _entries(values: Array) -> Array:
    """A noise or a mask, as `(n, 1)` or `(n, p)`."""
    return values.reshape(len(values), -1)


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


class LaplaceState(Relay):
    """The pseudo-observations at the mode, and the other solver's state for them."""

    residual: Array
    noise: Array
    converged: Array
    steps: Array

    def ask(self, problem: Problem, question: Callable, X: Array, key: Array | None = None) -> Any:
        sites = evolve(problem, residual=self.residual, noise=self.noise)
        return question(self.inner, sites, X, key)

    def leave_one_out(self, problem: Problem) -> Moments:
        """Of the latent values."""
        return self.cavity(problem)

    def diagnostics(self) -> dict[str, Array]:
        return self.inner.diagnostics() | {"converged": self.converged, "newton_steps": self.steps}


class Laplace(Solver):
    """A Gaussian at the mode of the posterior of the latent values.

    Where the log likelihood curves upwards, as Student's does at an outlier, W is taken as 0.

    Attributes:
        inner: Solves each Gaussian problem.
        likelihood: p(y | f).
        y: The observations, of shape `(n, p)`.
        offset: What the likelihood sees added to the zero-mean latent values.
    """

    inner: Solver
    likelihood: Likelihood
    y: Array
    offset: Array

    def _log_likelihoods(self, problem: Problem, f: Array) -> Array:
        live = _entries(problem.live)
        seen = jnp.max(self.y, where=live, initial=-jnp.inf)  # A user's density may fail on 0.
        y = jnp.where(live, self.y, jnp.where(live.any(), seen, 0))
        noise = jnp.where(live, _entries(problem.noise), 1)
        return jnp.where(live, self.likelihood.log_density(y, f + self.offset, noise), 0)

    def _objective(self, problem: Problem, point: _Point) -> Array:
        """Each entry's share of log p(y | f) - ½ fᵀK⁻¹f."""
        return self._log_likelihoods(problem, point.f) - 0.5 * point.weights * point.f

    def _sites(self, problem: Problem, f: Array, caution: Array | float = 0.0) -> Problem:
        """The pseudo-observations at f. `caution`, up to 1, moves W towards a safe, larger one."""
        slope = jax.grad(lambda f: self._log_likelihoods(problem, f).sum())
        g, bend = jax.jvp(slope, (f,), (jnp.ones_like(f),))
        W, live = -bend, _entries(problem.live)
        if not self.likelihood.is_concave:
            safe = self.likelihood.safe_curvature(
                self.y, f + self.offset, _entries(problem.noise), W
            )
            W = jnp.maximum(W, caution * safe)
        unit = lax.stop_gradient(_entries(problem.noise)) if self.likelihood.has_noise else 1
        noise = unit / jnp.maximum(W * unit, jnp.finfo(f.dtype).eps ** 1.5)
        noise = jnp.where(live, noise, 1)
        residual = jnp.where(live, f + g * noise, 0)
        return evolve(problem, residual=residual, noise=noise.reshape(problem.noise.shape))

    def _search(self, problem: Problem) -> tuple[_Point, Array]:
        """The mode by damped Newton steps, and how many: negated if they did not converge."""
        dtype, start = self.y.dtype, _Point(jnp.zeros_like(self.y), jnp.zeros_like(self.y))
        eps = jnp.finfo(dtype).eps
        # Exact Newton steps square the error, so the one after this is at rounding level.
        tolerance = eps ** (0.5 if self.likelihood.is_concave else 0.8)
        rounding = eps**0.5 * problem.live.sum()

        def step(carry: tuple) -> tuple:
            count, point, last, _ = carry
            sites = self._sites(problem, point.f, jnp.minimum(last, 1))
            move = jax.tree.map(jnp.subtract, _Point(*self.inner.fitted(sites)), point)
            promise = jnp.sum(
                move.f * (move.weights + move.f / _entries(sites.noise)),
                where=_entries(problem.live),
            )
            before = self._objective(problem, point)

            def at(length: Array) -> _Point:
                return jax.tree.map(lambda here, way: here + length * way, point, move)

            def is_too_long(length: Array) -> Array:
                gain = jnp.sum(self._objective(problem, at(length)) - before)
                return ~(gain >= 0.1 * length * promise - rounding) & (length > eps**2)

            length = lax.while_loop(is_too_long, lambda length: length / 2, jnp.ones_like(promise))
            promise = jnp.abs(promise)
            is_noise = (last <= promise) & (promise < rounding)
            return count + 1, at(length), promise, (promise < tolerance) | is_noise

        count, point, promise, settled = lax.while_loop(
            lambda carry: ~carry[3] & (carry[0] < MAX_STEPS) & ~jnp.isnan(carry[2]),
            step,
            (jnp.zeros((), dtype), start, jnp.full((), jnp.inf, dtype), False),
        )
        return point, jnp.where(settled, count, -count)

    def _mode(self, problem: Problem) -> tuple[_Point, Array]:
        """`_search`, differentiated implicitly, as a fixed point of Newton's step."""

        def change(point: _Point) -> _Point:
            stepped = _Point(*self.inner.fitted(self._sites(problem, point.f)))
            return jax.tree.map(jnp.subtract, point, stepped)

        def invert(linear: Callable, target: _Point) -> _Point:
            # At the mode, an exact Newton step does not depend on where it starts.
            if self.likelihood.is_concave:
                return target
            return lax.custom_linear_solve(linear, target, _repeat, _repeat)

        mode, steps = Laplace._search(*lax.stop_gradient((self, problem)))
        return lax.custom_root(change, mode, lambda _, point: point, invert), steps

    def _evidence(self, problem: Problem, mode: _Point, steps: Array) -> tuple[Array, Problem]:
        sites = self._sites(problem, mode.f)
        # This is -½ log |I + K W|. The pseudo-observations' own density would cancel badly.
        spread = self.inner.evidence(evolve(sites, residual=jnp.zeros_like(sites.residual)))
        spread += 0.5 * jnp.sum(jnp.log(sites.noise) + LOG_2PI, where=problem.live)
        value = self._objective(problem, mode).sum() + spread
        return value * jnp.where(steps > 0, 1, jnp.nan), sites

    def evidence(self, problem: Problem) -> Array:
        return self._evidence(problem, *self._mode(problem))[0]

    def condition(self, problem: Problem) -> State:
        mode, steps = self._mode(problem)
        value, sites = self._evidence(problem, mode, steps)
        inner, count = self.inner.condition(sites), jnp.abs(steps).astype(jnp.int32)
        return LaplaceState(
            value, inner.jitter, inner, sites.residual, sites.noise, steps > 0, count
        )

    def placed(self, problem: Problem) -> Solver:
        return self.inner.placed(problem)
