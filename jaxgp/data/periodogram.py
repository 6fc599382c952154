"""Candidate periods of unevenly sampled data."""

import jax.numpy as jnp
from jax import Array, lax

PEAKS = 8
# How many frequencies resolve a peak, and how far past the average Nyquist limit they go.
_FINER, _PAST_NYQUIST = 4, 5


def _detrended(t: Array, y: Array, weight: Array) -> Array:
    """y less its best parabola in t, which would otherwise hide the peaks."""
    basis: list[Array] = []
    for vector in (weight, weight * t, weight * t**2, weight * y):
        for unit in basis:
            vector = vector - jnp.sum(vector * unit) * unit
        size = jnp.sqrt(jnp.sum(vector**2))
        basis.append(vector / jnp.where(size > 0, size, 1))
    return basis[-1]


def _lomb_scargle(cell: Array, residual: Array, weight: Array, length: int) -> tuple[Array, Array]:
    """The power at each frequency of a grid of this length; and the sampling's own coherence."""
    data, window = (
        jnp.fft.fft(jnp.zeros(length, a.dtype).at[cell].add(a)) for a in (residual, weight)
    )
    window /= weight.sum().clip(1)
    data, doubled = data[: length // 2], window[::2]
    # This is the least-squares fit of a sine and a cosine, which uneven times make unlike.
    power = jnp.abs(data) ** 2 - jnp.real(data**2 * jnp.conj(doubled))
    return power / jnp.maximum(1 - jnp.abs(doubled) ** 2, 0.05), jnp.abs(window[: length // 2])


def strongest_periods(x: Array, y: Array, observed: Array) -> Array:
    """The periods of the `PEAKS` highest peaks of the Lomb-Scargle periodogram, in O(n log n).

    The data is spread onto a fine grid, whose Fourier transform gives the periodogram.
    """
    low = jnp.min(x, where=observed, initial=jnp.inf)
    span = jnp.max(x, where=observed, initial=-jnp.inf) - low
    span, weight = jnp.where(span > 0, span, 1), observed.astype(x.dtype)
    t = jnp.where(observed, (x - low) / span, 1)

    # A short series is searched far past its average Nyquist frequency, and needs a finer grid.
    cells = 2 ** max(len(x).bit_length() + 1, min(len(x).bit_length() + 5, 15), 10)
    cell = jnp.round(t * cells).astype(jnp.int32)
    power, coherence = _lomb_scargle(cell, _detrended(t - 0.5, y, weight), weight, _FINER * cells)
    index = jnp.arange(len(power), dtype=x.dtype)
    cycles = index / _FINER

    # Times on a lattice have aliases as strong as the true peaks, past half of its frequency.
    gaps = jnp.diff(jnp.sort(t))
    gaps = jnp.sort(jnp.where(gaps > 0, gaps, jnp.inf))
    nyquist = 0.5 / gaps[jnp.sum(jnp.isfinite(gaps)) // 2] if len(gaps) else 1
    lattice = jnp.min(cycles, where=(cycles > nyquist) & (coherence > 0.85), initial=jnp.inf)
    reach = jnp.minimum(_PAST_NYQUIST * weight.sum() / 2, cells / 8)
    highest = jnp.maximum(nyquist, jnp.minimum(reach, lattice / 2))

    before, after = jnp.roll(power, 1), jnp.roll(power, -1)
    is_peak = (cycles >= 1) & (cycles <= highest) & (power > before) & (power >= after)

    def pick(left: Array, knee: Array) -> tuple[Array, tuple[Array, Array]]:
        # A slow wave needs more power to count, since any smooth drift looks like one.
        best = jnp.argmax(left * jnp.sqrt(jnp.minimum(cycles, knee)))
        is_side_lobe = jnp.abs(index - best) < 3 * _FINER
        return jnp.where(is_side_lobe, 0, left), (left[best], best)

    # Peaks are picked in turn as if the noise were white, and as if it were red.
    knees = jnp.where(jnp.arange(PEAKS) % 2 == 0, 4, nyquist).astype(x.dtype)
    height, peak = lax.scan(pick, jnp.where(is_peak, power, 0), knees)[1]
    vertex = (before - after) / jnp.where(power > before, 2 * (before + after) - 4 * power, 1)
    found = (index + jnp.clip(vertex, -0.5, 0.5))[peak] / _FINER
    return span / jnp.where(height > 0, found, 1 + jnp.arange(PEAKS, dtype=x.dtype))
