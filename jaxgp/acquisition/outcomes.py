"""The posteriors that a score reads: the objective's, and one for each constraint."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr

from jaxgp import Posterior
from jaxgp.extend import Module, evolve

Constraints = Posterior | Sequence[Posterior]


def _count_draws(posterior: Posterior) -> int | None:
    return len(posterior.data.X) if posterior.data.X.ndim > 2 else None


class Outcomes(Module):
    """Independent posteriors, signed so that less is better, and a constraint holds at or below 0.

    Attributes:
        posteriors: The objective's, and then the constraints'. Any may be a batch of draws of its
            hyperparameters.
        sign: 1 to minimise the objective, or -1 to maximise it.
    """

    posteriors: tuple[Posterior, ...]
    sign: Any

    def __init__(self, posterior: Posterior, constraints: Constraints, minimize: bool):
        others = constraints if isinstance(constraints, Sequence) else [constraints]
        for each in (posterior, *others):
            if not isinstance(each, Posterior):
                raise TypeError(
                    f"Expected a Posterior, such as fit.posterior, but got {type(each)}."
                )
            if each.data.y.shape[-1] != 1:
                raise ValueError(
                    "An acquisition function needs a posterior of one output, and one more for "
                    "each constraint."
                )
        if len({_count_draws(each) for each in (posterior, *others)} - {None}) > 1:
            raise ValueError("The batches of posteriors must have the same number of draws.")
        # Programs would be told apart by the identity of the user's functions.
        self.posteriors = tuple(evolve(p, code=(), schema=None) for p in (posterior, *others))
        self.sign = 1.0 if minimize else -1.0

    def each_draw(self, function: Callable, *per_draw: Any) -> Any:
        """`function(outcomes, *per_draw)`, with a leading axis over the draws."""
        axes = tuple(0 if _count_draws(posterior) else None for posterior in self.posteriors)
        if all(axis is None for axis in axes):
            found = function(self, *jax.tree.map(lambda array: array[0], per_draw))
            return jax.tree.map(lambda array: array[None], found)

        def of_draw(posteriors: tuple, per_draw: tuple) -> Any:
            return function(evolve(self, posteriors=posteriors), *per_draw)

        return jax.vmap(of_draw, (axes, 0))(self.posteriors, per_draw)

    def predict(self, X: Array, *, full_cov: bool = False) -> tuple[Array, Array]:
        """The means, and the variances or covariances, with a leading axis over the outcomes."""
        means, spreads = zip(
            *(p.predict(X, full_cov=full_cov) for p in self.posteriors), strict=True
        )
        return jnp.stack([self.sign * means[0], *means[1:]]), jnp.stack(spreads)

    def moments(self, X: Array) -> tuple[Array, Array]:
        """The means and the standard deviations, likewise."""
        means, variances = self.predict(X)
        return means, jnp.sqrt(variances + jnp.finfo(variances.dtype).tiny ** 0.7)

    def evaluated(self) -> tuple[Array, Array]:
        """The objective's rows, and which of them are observed."""
        data = self.posteriors[0].data
        return data.cleaned().X, data.observed()[:, 0]

    def standings(self, count: int) -> tuple[Array, Array, Array]:
        """The incumbent's value, a value worse than any, and the rows likeliest to be the best.

        The incumbent has the best mean among the rows that are believed feasible. Without one, any
        feasible point is a gain, so the worse value stands in.
        """
        X, observed = self.evaluated()
        means, deviations = self.moments(X)
        worst = jnp.max(means[0] + 3 * deviations[0], where=observed, initial=-jnp.inf)
        worst += jnp.std(means[0], where=observed)
        is_feasible = observed & jnp.all(means[1:] <= 0, axis=0)
        best = jnp.min(jnp.where(is_feasible, means[0], worst))
        chance = log_ndtr(-means.at[0].add(-best) / deviations).sum(axis=0)
        rows = lax.top_k(jnp.where(observed, chance, -jnp.inf), min(count, len(X)))[1]
        return best, worst, X[jnp.where(observed[rows], rows, rows[0])]
