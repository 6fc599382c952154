"""The exact solver for kernels with finitely many basis functions."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels.base import terms
from jaxgp.linalg.primitives import all_in_batch, matmul, whiten
from jaxgp.linalg.streaming import map_rows
from jaxgp.modules import evolve
from jaxgp.solvers import paths
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.low_rank.gram import whitener
from jaxgp.solvers.low_rank.regression import (
    Basis,
    LowRankState,
    effective_noise,
    is_resolved,
    regress,
)
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    Moments,
    PathwiseUpdate,
    State,
)


def _deviations(variances: Array) -> Array:
    """Square roots with a finite slope at 0."""
    return jnp.where(variances > 0, jnp.sqrt(jnp.where(variances == 0, 1, variances)), variances)


class _Own(Basis):
    """The kernel's own features, each scaled by the prior deviation of its weight."""

    def __call__(self, X: Array, term: int | None = None) -> Array:
        parts = [part.features(X) for part in terms(self.kernel)]
        return jnp.vstack(
            [
                (term in (None, i)) * (values * _deviations(v)).T
                for i, (values, v) in enumerate(parts)
            ]
        )


def _refined(problem: Problem, basis: Basis, factor: Array, weights: Array) -> tuple[Array, Array]:
    """The weights and the quadratic form again, from what those weights leave unexplained.

    With little noise, `Regression.solved` subtracts two huge numbers. For any w, with e = r - Φw
    and c = ΦᵀN⁻¹e - w, the form is eᵀN⁻¹e + wᵀw - cᵀB⁻¹c, which is also true of its derivatives.
    """

    def explained(weights: Array) -> Array:
        return map_rows(lambda rows: matmul(weights, basis(rows)).T, problem.X, len(factor), 1024)

    weights = lax.stop_gradient(weights)
    fitted, back = jax.vjp(explained, weights)
    error = problem.residual - fitted
    scaled = error * problem.masked(1 / effective_noise(problem)[0])[:, None]
    half = whiten(factor, back(scaled)[0] - weights)
    quadratic = jnp.sum(error * scaled) + jnp.sum(weights**2) - jnp.sum(half**2)
    return weights + whiten(factor, half, transpose=True), quadratic


class WeightSpaceState(LowRankState):
    """Its sample paths are exact, since they are draws of the weights."""

    def sample_paths(self, problem: Problem, key: Array, num: int) -> PathwiseUpdate:
        weights = jnp.tile(self.weights, num) + self.scatter(key, num).T
        return PathwiseUpdate(evolve(self, weights=weights), None)

    def sample(self, problem: Problem, key: Array, X: Array, num: int) -> Array:
        draws = self.sample_paths(problem, key, num).update.mean(problem, X)
        return paths.by_draw(paths.perturbed(draws, problem.kernel.white(X), key), num)

    def weight_posterior(self, problem: Problem) -> Moments:
        deviations = _deviations(problem.kernel.features(problem.X[:1])[1])
        root = whitener(self.cholesky) * deviations
        return deviations[:, None] * self.weights, matmul(root.T, root)


class WeightSpace(Solver):
    """Exact inference as Bayesian linear regression on h basis functions, in O(n h²).

    It takes `Features`, `RandomFeatures`, `Linear`, `Polynomial`, `Cosine`, `Constant`, `White`,
    and their sums and products. `Posterior.weights` gives the posterior of the weights.

    >>> gp = jaxgp.GP(kernels.Linear(), solver=jaxgp.solvers.WeightSpace())
    """

    @property
    def cost(self) -> Cost:
        return Cost(advice="Use a kernel with fewer features, or solvers.Dense().")

    def prepare(self, problem: Problem) -> Solver:
        if not jax.eval_shape(_Own(problem.kernel), problem.X[:1]).size:
            raise ValueError(
                "WeightSpace needs a kernel with at least one feature, not White alone."
            )
        return self

    def condition(self, problem: Problem) -> State:
        basis = _Own(problem.kernel)
        regression = regress(problem, basis, None, None)
        factor, weights, quadratic = regression.solved()
        eps = jnp.finfo(quadratic.dtype).eps
        weights, quadratic = lax.cond(
            all_in_batch(eps * regression.squares < 1e-5),
            lambda: (weights, quadratic),
            lambda: _refined(problem, basis, factor, weights),
        )
        # The weights' own rounding must be small beside their error bars too.
        holds = is_resolved(regression.G, factor) & (eps**2 * regression.squares <= 0.1)
        evidence = regression.evidence(factor, quadratic) * jnp.where(holds, 1, jnp.nan)
        return WeightSpaceState(evidence, weights.T, basis, None, factor, jitter=regression.jitter)

    def resolution(self, rows: Array) -> Resolution:
        noise, gain = super().resolution(rows)
        return Resolution(2 * noise, gain)  # Enough for `is_resolved`, however alike the features.

    def failure(self) -> str:
        return (
            "WeightSpace gave NaN. Its features may be too alike to tell apart with so little "
            "noise: raise the noise, or use fewer. Otherwise check that the features, the mean and "
            "the noise are finite."
        )
