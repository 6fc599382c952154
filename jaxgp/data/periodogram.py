"""Candidate periods of unevenly sampled data."""

import jax.numpy as jnp
from jax import Array, lax

PEAKS = 8


def _detrended(t: Array, y: Array, weight: Array) -> Array:
    """y less its best parabola in t, which would otherwise hide the peaks."""
    basis: list[Array] = []
    for vector in (weight, weight * t, weight * t**2, weight * y):
        for unit in basis:
            vector = vector - jnp.sum(vector * unit) * unit
        size = jnp.sqrt(jnp.sum(vector**2))
        basis.append(vector / jnp.where(size > 0, size, 1))
    return basis[-1]


def strongest_periods(x: Array, y: Array, observed: Array) -> Array:
    """The periods of the `PEAKS` highest peaks, strongest first, in O(n log n).

    The data is spread onto a fine grid, whose Fourier transform is the periodogram.
    """
    low = jnp.min(x, where=observed, initial=jnp.inf)
    span = jnp.max(x, where=observed, initial=-jnp.inf) - low
    span = jnp.where(span > 0, span, 1)
    t = jnp.where(observed, (x - low) / span, 1)
    residual = _detrended(t - 0.5, y, observed.astype(x.dtype))

    cells, oversampling = 2 ** max(len(x).bit_length() + 1, 10), 4
    cell = jnp.round(t * cells).astype(jnp.int32)
    grid = jnp.zeros(oversampling * cells, x.dtype).at[cell].add(residual)
    power = jnp.abs(jnp.fft.rfft(grid)) ** 2

    # Past the Nyquist frequency of the usual gap lie aliases, as strong as the true peaks.
    gaps = jnp.diff(jnp.sort(t))
    gaps = jnp.sort(jnp.where(gaps > 0, gaps, jnp.inf))
    nyquist = 0.5 / gaps[jnp.sum(jnp.isfinite(gaps)) // 2] if len(gaps) else 1
    index = jnp.arange(len(power), dtype=x.dtype)
    before, after = jnp.roll(power, 1), jnp.roll(power, -1)
    usable = (index >= oversampling) & (index <= oversampling * nyquist)
    # A slow wave needs more power to count, since any smooth drift looks like one.
    scores = jnp.where(usable & (power > before) & (power >= after), power * jnp.sqrt(index), 0)

    def pick(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = jnp.argmax(scores)
        is_side_lobe = jnp.abs(index - best) < 3 * oversampling
        return jnp.where(is_side_lobe, 0, scores), (scores[best], best)

    height, peak = lax.scan(pick, scores, length=PEAKS)[1]
    vertex = (before - after) / jnp.where(power > before, 2 * (before + after) - 4 * power, 1)
    cycles = (index + jnp.clip(vertex, -0.5, 0.5))[peak] / oversampling
    return span / jnp.where(height > 0, cycles, 1 + jnp.arange(PEAKS, dtype=x.dtype))
