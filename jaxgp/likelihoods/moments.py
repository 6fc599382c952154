"""The mean and variance of y given f, from nothing but its log density."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.primitives import all_in_batch

# The sets that y may range over. Of those on which a density sums to 1, the first is taken.
_LABELS, _SIGNS, _COUNTS, _REALS, _POSITIVES, _SHARES = range(6)


def _by_score(log_density: Callable, f: Array) -> tuple[Array, Array, Array]:
    """The moments of an exponential family, and whether it is one. It need not be normalised.

    Its score ∂ log p / ∂f is linear in y, has mean 0, and has minus its own mean slope as variance.
    """
    ys, score = jnp.array([1, 2, 0, 7, 1e6, -1e6], f.dtype), jax.grad(log_density, 1)
    scores, slopes = jax.vmap(jax.value_and_grad(score, 1), (0, None))(ys, f)
    can_occur, gain = jnp.isfinite(jax.vmap(log_density, (0, None))(ys, f)), scores[1] - scores[0]
    rounding = 100 * jnp.finfo(f.dtype).eps * jnp.abs(scores[:2]).max() * (1 + jnp.abs(ys))
    is_on_line = jnp.abs(scores - scores[0] - (ys - 1) * gain) <= rounding
    is_linear = jnp.all(is_on_line | ~can_occur) & can_occur[:2].all() & (gain != 0)
    origin = jnp.where(is_on_line[2], 2, 0)  # Only the score at 0 keeps a small mean's digits.
    offset = -scores[origin] / gain
    variance = -(slopes[origin] + offset * (slopes[1] - slopes[0])) / gain**2
    return ys[origin] + offset, jnp.maximum(variance, 0), is_linear


def _by_sum(log_density: Callable[[Array], Array], support: Array, dtype: np.dtype) -> tuple:
    """The moments and the total mass on one support, by a grid in t that closes in on the mode."""
    top, is_whole = jnp.where(support == _COUNTS, jnp.inf, 1).astype(dtype), support <= _COUNTS

    def place(t: Array) -> Array:
        whole = jnp.round(t).clip(0, top)
        return lax.select_n(support, whole, 2 * whole - 1, whole, t, jnp.exp(t), jax.nn.sigmoid(t))

    @jax.vmap
    def log_mass(t: Array) -> Array:
        y, stretch = jax.jvp(place, (t,), (jnp.ones_like(t),))
        is_outside = (t < -0.5) | (t > top + 0.5)
        value = log_density(y) + jnp.where(
            is_whole, jnp.where(is_outside, -jnp.inf, 0), jnp.log(stretch)
        )
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def zoom(centre: Array, reach: Array) -> tuple[Array, None]:
        grid = centre + reach * jnp.linspace(-1, 1, 33, dtype=dtype)
        return grid[jnp.argmax(log_mass(jnp.sinh(grid)))], None

    reaches = jnp.asarray(32 / 16.0 ** np.arange(9), dtype)
    mode = jnp.sinh(lax.scan(zoom, jnp.zeros((), dtype), reaches)[0])
    steps = np.outer([-1, 1], 4.0 ** np.arange(-15, 20)).astype(dtype).ravel()
    is_near = log_mass(mode + steps) > log_mass(mode[None]) - 2
    width = jnp.max(jnp.abs(steps), where=is_near, initial=0)
    u = np.linspace(-7, 7, 257, dtype=dtype)
    t = lax.stop_gradient(mode + jnp.maximum(width, is_whole) * np.sinh(u))
    t = jnp.where(is_whole, jnp.round(t).clip(0, top), t)
    gaps = jnp.diff(t, prepend=t[:1] - is_whole, append=t[-1:] + is_whole)
    y, masses = jax.vmap(place)(t), jnp.exp(log_mass(t)) * (gaps[1:] + gaps[:-1]) / 2
    y, total = jnp.where(masses > 0, y, 0), masses.sum()
    mean = jnp.sum(masses * y) / total
    squares = masses * (y - mean) ** 2 / total
    # Tails that still matter at the end of the grid have no variance.
    has_none = ~is_whole & (squares[0] + squares[-1] > 1e-3 * squares.sum())
    return mean, jnp.where(has_none, jnp.inf, squares.sum()), total


def moments_of_density(log_density: Callable[[Array, Array], Array], f: Array) -> tuple:
    """They are NaN unless `log_density(y, f)` is an exponential family's, or is normalised."""

    def summed() -> tuple:
        mean, variance, total = jax.vmap(
            lambda support: _by_sum(lambda y: log_density(y, f), support, f.dtype)
        )(jnp.arange(_SHARES + 1, dtype=jnp.int32))
        errors = jnp.nan_to_num(jnp.abs(total - 1), nan=1)
        best = jnp.argmin(errors)
        return tuple(jnp.where(errors[best] < 0.01, a[best], jnp.nan) for a in (mean, variance))

    if f.ndim:
        return summed()
    *exact, is_exact = _by_score(log_density, f)
    return lax.cond(
        all_in_batch(is_exact),
        lambda: tuple(exact),
        lambda: tuple(jnp.where(is_exact, a, b) for a, b in zip(exact, summed(), strict=True)),
    )
