"""Kernels with a period."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxgp.arrays import as_real
from jaxgp.kernels.base import Kernel, Stationary, Sum, per_column, scalar
from jaxgp.kernels.radial import RBF
from jaxgp.linalg.distances import squared_distances
from jaxgp.parameters import Mark, Marked, fixed, hyperparameter


def phases(X: Array, period: Array) -> Array:
    """2π x / period for each column. The remainder is exact, so distant points lose nothing.

    Working on phases takes O(n) sines in place of one for each pair.
    """
    period = per_column(period, X, "period")
    return 2 * jnp.pi * jnp.fmod(X, period) / period


class Periodic(Stationary):
    """variance · exp(-2 Σₖ sin²(π (xₖ - zₖ) / period) / lengthscale²).

    The lengthscale has no units: it is the smoothness within one period.
    """

    lengthscale: Array = hyperparameter("shape", per_column=True)
    variance: Array = hyperparameter("variance")
    period: Array = hyperparameter("period", per_column=True)

    def correlation(self, X: Array, Z: Array) -> Array:
        def on_circle(points: Array) -> Array:
            angle = phases(points, self.period)
            return jnp.hstack([jnp.cos(angle), jnp.sin(angle)])

        lengthscale = jnp.tile(per_column(self.lengthscale, X, "lengthscale"), 2)
        return jnp.exp(-0.5 * squared_distances(on_circle(X), on_circle(Z), lengthscale))


class Cosine(Stationary):
    """A pure wave: variance · cos(2π Σₖ (xₖ - zₖ) / periodₖ)."""

    period: Array = hyperparameter("period", per_column=True)
    variance: Array = hyperparameter("variance")

    def correlation(self, X: Array, Z: Array) -> Array:
        a, b = (phases(points, self.period).sum(axis=1) for points in (X, Z))
        return jnp.cos(a)[:, None] * jnp.cos(b) + jnp.sin(a)[:, None] * jnp.sin(b)


def damped_waves(damping: Array, frequency: Array, lag: Array) -> tuple[Array, Array]:
    """exp(-aτ) cosh(ητ) and exp(-aτ) sinh(ητ) / η, where η² = a² - ω² may have either sign."""
    gap = (damping - frequency) * (damping + frequency)
    t = gap * lag**2
    near = jnp.abs(t) < 0.01
    # Near critical damping both closed forms are 0/0, and their common series takes over.
    t, root = jnp.where(near, t, 0), jnp.sqrt(jnp.where(gap == 0, 1, jnp.abs(gap)))
    even = 1 + t / 2 * (1 + t / 12 * (1 + t / 30 * (1 + t / 56)))
    odd = lag * (1 + t / 6 * (1 + t / 20 * (1 + t / 42 * (1 + t / 72))))
    decay = jnp.exp(-damping * lag)
    slow, fast = jnp.exp(-(frequency**2) / (damping + root) * lag), jnp.exp(-(damping + root) * lag)
    cosh = jnp.where(gap > 0, (slow + fast) / 2, decay * jnp.cos(root * lag))
    sinh = jnp.where(gap > 0, (slow - fast) / 2, decay * jnp.sin(root * lag)) / root
    return jnp.where(near, decay * even, cosh), jnp.where(near, decay * odd, sinh)


class SHO(Stationary):
    """A damped harmonic oscillator driven by white noise, for one column.

    With ω = 2π / period, a = ω / (2 quality), η² = a² - ω² and τ = |x - z|, it is
    variance · exp(-aτ) (cosh ητ + a sinh(ητ) / η). It rings if quality > ½, and is a Matérn 3/2
    at ½.
    """

    period: Array = hyperparameter("period")
    quality: Array = hyperparameter("shape")
    variance: Array = hyperparameter("variance")

    def _damping(self) -> Array:
        """a / ω."""
        return 0.5 / scalar(self.quality, "quality")

    def _angle(self, lag: Array) -> Array:
        """ωτ."""
        return 2 * jnp.pi * lag / scalar(self.period, "period")

    def correlation(self, X: Array, Z: Array) -> Array:
        if X.shape[1] != 1:
            raise ValueError(f"SHO takes one column, but got {X.shape[1]}. Use SHO().on(column).")
        damping = self._damping()
        cosh, sinh = damped_waves(damping, jnp.ones_like(damping), self._angle(jnp.abs(X - Z.T)))
        return cosh + damping * sinh


def SpectralMixture(
    components: int | None = None,
    *,
    lengthscale: Any = None,
    variance: Any = None,
    period: Any = None,
) -> Kernel:
    """A Gaussian mixture in frequency: Σ_q RBF(lengthscale_q, variance_q) · Cosine(period_q).

    The result is that sum, so its terms are in `parts`.

    Args:
        components: How many terms. By default, as many as the values given, or else 3.
        lengthscale: One value for all terms, or shape `(q,)` or `(q, d)`.
        variance: One value for all terms, or shape `(q,)`.
        period: One value for all terms, or shape `(q,)` or `(q, d)`.
    """
    given = {"lengthscale": lengthscale, "variance": variance, "period": period}
    marked = {k: v if isinstance(v, Marked) else Marked(v, Mark()) for k, v in given.items()}
    values = {k: as_real(m.value, k) for k, m in marked.items() if m.value is not None}
    counts = {len(value) for value in values.values() if value.ndim}
    counts |= set() if components is None else {components}
    if len(counts) > 1 or not all(isinstance(count, int) and count > 0 for count in counts):
        raise ValueError(f"SpectralMixture needs one number of components, but got {counts}.")

    def of(name: str, q: int) -> Any:
        value = values.get(name)
        return Marked(value[q] if value is not None and value.ndim else value, marked[name].mark)

    return Sum(
        tuple(
            RBF(of("lengthscale", q), of("variance", q)) * Cosine(of("period", q), fixed(1.0))
            for q in range(counts.pop() if counts else 3)
        )
    )
