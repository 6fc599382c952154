"""Kernels with a period."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import as_real
from jaxgp.data.scales import Scales
from jaxgp.kernels.base import Kernel, Stationary, Sum, per_column, scalar
from jaxgp.kernels.elementary import sine
from jaxgp.kernels.radial import RBF
from jaxgp.kernels.state_space import StateSpaceModel
from jaxgp.linalg.primitives import inner
from jaxgp.marks import Mark, Marked, fixed, hyperparameter

_TURN = np.array([[0, 1], [-1, 0]])


def phases(X: Array, period: Array) -> Array:
    """2π x / period for each column. The remainder is exact, so distant points lose nothing.

    Working on phases takes O(n) sines in place of one for each pair.
    """
    period = per_column(period, X, "period")
    return 2 * jnp.pi * jnp.fmod(X, period) / period


class Periodic(Stationary):
    """variance · exp(-2 Σₖ sin²(π (xₖ - zₖ) / period) / lengthscale²).

    The lengthscale has no units: it is the smoothness within one period.

    >>> round(float(kernels.Periodic(period=7)(1, 15)), 4)
    1.0
    """

    lengthscale: Array = hyperparameter("shape", per_column=True)
    variance: Array = hyperparameter("variance")
    period: Array = hyperparameter("period", per_column=True)

    def couplings(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(column,) for column in columns]

    def _on_circles(self, *sets: Array) -> tuple:
        """This kernel as an RBF on columns wrapped round circles, and the wrapped points."""
        lengthscale = jnp.tile(per_column(self.lengthscale, sets[0], "lengthscale"), 2)
        angles = [phases(points, self.period) for points in sets]
        rbf = RBF(lengthscale, self.variance)
        return rbf, *(jnp.hstack([jnp.cos(angle), jnp.sin(angle)]) for angle in angles)

    def correlation(self, X: Array, Z: Array) -> Array:
        return RBF.correlation(*self._on_circles(X, Z))

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        rbf, points = self._on_circles(X)
        return rbf.random_features(key, points, count)

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        # The jth harmonic has the share 2 exp(-z) Iⱼ(z) of the variance, where z = 1/lengthscale².
        z = per_column(self.lengthscale, lag[:, None], "lengthscale") ** -2
        j, k = (
            np.arange(harmonics + 1, dtype=lag.dtype)[:, None],
            np.arange(harmonics**2 // 16 + 24),
        )
        log_factorial = np.vectorize(lambda n: math.lgamma(n + 1))
        factors = (np.log(2) * (j > 0) - log_factorial(k) - log_factorial(k + j)).astype(lag.dtype)
        powers = (2 * k + j).astype(lag.dtype)
        log_share = jax.nn.logsumexp(powers * jnp.log(z / 2) + factors, axis=1) - z
        angle = j * phases(lag[:, None], self.period)[:, 0]
        return [_rotations(angle, self.deviation * jnp.exp(log_share / 2))]

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        found = super().starting_values(scales)
        if "lengthscale" in found:
            found["lengthscale"] = found["lengthscale"].value * jnp.sqrt(scales.dimension())
        return found


def _rotations(angle: Array, deviation: Array) -> StateSpaceModel:
    """Undamped waves: a pair of states for each row of `angle`."""
    D = _pairs(-2 * sine(angle / 2) ** 2, sine(angle), _TURN.astype(angle.dtype))
    return StateSpaceModel(D, deviation[:, None] * np.eye(1, 2, dtype=angle.dtype), damped=False)


def _pairs(even: Array, odd: Array, generator: Array | np.ndarray) -> Array:
    """even · I + odd · generator, as `(blocks, 2, 2, batch)`."""
    eye = np.eye(2, dtype=even.dtype)[..., None]
    return even[:, None, None] * eye + odd[:, None, None] * generator[..., None]


class Cosine(Stationary):
    """A pure wave: variance · cos(2π Σₖ (xₖ - zₖ) / periodₖ).

    >>> round(float(kernels.Cosine(period=4)(0, 2)), 4)
    -1.0
    """

    period: Array = hyperparameter("period", per_column=True)
    variance: Array = hyperparameter("variance")

    def correlation(self, X: Array, Z: Array) -> Array:
        return inner(self.features(X)[0], self.features(Z)[0])

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return self.wave(key, jnp.tile(phases(X, self.period).sum(1, keepdims=True), count))

    def features(self, X: Array) -> tuple[Array, Array]:
        angle = phases(X, self.period).sum(axis=1)
        return jnp.c_[jnp.cos(angle), jnp.sin(angle)], jnp.full(2, self.diagonal(X[:1]))

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        return [_rotations(phases(lag[:, None], self.period).T, self.deviation[None])]


def _damped_waves(damping: Array, lag: Array) -> tuple[Array, Array]:
    """exp(-aτ) cosh(ητ) - 1 and exp(-aτ) sinh(ητ) / η, where η² = a² - 1 may have either sign."""
    gap = (damping - 1) * (damping + 1)
    t = gap * lag**2
    near = jnp.abs(t) < 0.01
    # Near critical damping the closed forms are 0/0, and their common series takes over.
    t, root = jnp.where(near, t, 0), jnp.sqrt(jnp.where(gap == 0, 1, jnp.abs(gap)))
    even = t / 2 * (1 + t / 12 * (1 + t / 30 * (1 + t / 56)))
    odd = lag * (1 + t / 6 * (1 + t / 20 * (1 + t / 42 * (1 + t / 72))))
    even = jnp.where(near, even, -2 * sine(root * lag / 2) ** 2)
    odd = jnp.where(near, odd, sine(root * lag) / root)
    decay, creeps = jnp.exp(-damping * lag), (gap > 0) & ~near
    slow, fast = jnp.expm1(-lag / (damping + root)), jnp.expm1(-lag * (damping + root))
    return (
        jnp.where(creeps, (slow + fast) / 2, jnp.expm1(-damping * lag) + decay * even),
        jnp.where(creeps, (slow - fast) / (2 * root), decay * odd),
    )


class SHO(Stationary):
    """A damped harmonic oscillator driven by white noise, for one column.

    With ω = 2π / period, a = ω / (2 quality), η² = a² - ω² and τ = |x - z|, it is
    variance · exp(-aτ) (cosh ητ + a sinh(ητ) / η). It rings if quality > ½, and is a Matérn 3/2
    at ½.

    >>> round(float(kernels.SHO(period=1, quality=10)(0, 1)), 4)
    0.7301
    """

    takes_indicators: ClassVar[bool] = True

    period: Array = hyperparameter("period")
    quality: Array = hyperparameter("shape")
    variance: Array = hyperparameter("variance")

    def _scaled(self, X: Array) -> tuple[Array, Array]:
        """a / ω, and ωx."""
        if X.shape[1] != 1:
            raise ValueError(f"SHO takes one column, but got {X.shape[1]}. Use SHO().on(column).")
        return 0.5 / scalar(self.quality, "quality"), 2 * jnp.pi * X / scalar(self.period, "period")

    def correlation(self, X: Array, Z: Array) -> Array:
        damping, lag = self._scaled(jnp.abs(X[:, None] - Z).reshape(-1, X.shape[1]))
        even, odd = _damped_waves(damping, lag)
        return (1 + even + damping * odd).reshape(len(X), len(Z))

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        # Frequencies come from two Cauchy distributions: one on the resonance and one about 0.
        (damping, angle), keys = self._scaled(X), jax.random.split(key)
        widths = jnp.minimum(damping, 1), jnp.minimum(0.5 / damping, 1)
        cauchy = jax.random.cauchy(keys[0], (count,), X.dtype)
        w = jnp.where(jnp.arange(count) % 2, 1 + widths[0] * cauchy, widths[1] * cauchy)
        peaks = ((1, widths[0]), (-1, widths[0]), (0, widths[1]), (0, widths[1]))
        proposal = sum(width / (width**2 + (w - centre) ** 2) for centre, width in peaks)
        spectrum = 1 / ((1 - w**2) ** 2 + (2 * damping * w) ** 2)
        return self.wave(keys[1], angle * w, spectrum / proposal)

    def modes(self, lag: Array, harmonics: int) -> list[StateSpaceModel]:
        damping, angle = self._scaled(lag[:, None])
        generator = damping * np.diag([1, -1]).astype(lag.dtype) + _TURN.astype(lag.dtype)
        D = _pairs(*_damped_waves(damping, angle.T), generator)
        return [StateSpaceModel(D, self.deviation * np.eye(1, 2, dtype=lag.dtype))]

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        found = super().starting_values(scales)
        if "period" in found:  # It forgets its phase, so the data's span does not pin its period.
            found["period"] = found["period"]._replace(unit=0.0)
        return found | {"quality": 2 * 10 ** (1 - 2 * jnp.abs(scales.guess.detail))}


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

    >>> kernel = kernels.SpectralMixture(lengthscale=1, variance=[1, 2], period=[3, 5])
    >>> round(float(kernel(0, 0)), 4)
    3.0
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
