"""Expectations under a standard normal, of functions that may be far narrower or wider than it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.linalg.gaussian import LOG_2PI

# The line is cut at these multiples of each width that matters, with a Gauss rule in each piece.
_CUTS = np.sinh(np.linspace(-4, 4, 21))
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
# `normal_rule` has this Gauss rule on each side of a bend, out to this many deviations.
_SIDE_NODES, _SIDE_WEIGHTS = np.polynomial.legendre.leggauss(28)
_REACH = 7.5


def normal_rule(mean: Array, variance: Array, bend: Array, width: Array) -> tuple[Array, Array]:
    """Nodes and weights for expectations under N(mean, variance), of a function with one bend.

    The nodes crowd towards the bend, down to its width, so that it may be far narrower than the
    normal, or a kink. Gauss-Hermite's would step over it.
    """
    deviation = jnp.sqrt(variance + jnp.finfo(mean.dtype).tiny ** 0.25)
    centre = jnp.clip((bend - mean) / deviation, -_REACH, _REACH)
    # A bend far out in the tail matters little, and is given fewer nodes.
    scale = jnp.clip(width / deviation + (centre / 4) ** 4, 1e-4, _REACH)
    ends = jnp.arcsinh((jnp.array([[-_REACH], [_REACH]], mean.dtype) - centre) / scale)
    growth = jnp.exp(ends * (1 + _SIDE_NODES.astype(mean.dtype)) / 2).ravel()
    z = centre + scale * (growth - 1 / growth) / 2
    lengths = (ends * np.outer([-1, 1], _SIDE_WEIGHTS).astype(mean.dtype)).ravel()
    weights = lengths * (growth + 1 / growth) * jnp.exp(-(z**2) / 2)
    return mean + deviation * z, weights / weights.sum()


@functools.cache
def sobol_normals(dimension: int, count: int) -> np.ndarray:
    """At least `count` fixed quasi-random draws of standard normals, as columns.

    They come in opposite pairs and have exactly the right covariance, so cubics are exact.
    """
    from scipy.stats import qmc  # It is slow to import, and seldom needed.

    pairs = max(count // 2, 2 ** (2 * dimension).bit_length())
    z = qmc.MultivariateNormalQMC(np.zeros(dimension), seed=0).random(pairs).T
    values, vectors = np.linalg.eigh(z @ z.T / pairs)
    z = vectors / np.sqrt(values) @ vectors.T @ z
    return np.hstack([z, -z])


def normal_draws(mean: Array, variance: Array, count: int) -> Array:
    """`sobol_normals` with these means and variances."""
    deviation = jnp.sqrt(variance + jnp.finfo(mean.dtype).tiny ** 0.25)
    return mean[:, None] + deviation[:, None] * sobol_normals(len(mean), count).astype(mean.dtype)


def _edges(log_function: Callable[[Array], Array], peak: Array) -> Array:
    """Cuts around the normal, around the function's rough peak, and around their product's."""
    cuts = _CUTS.astype(peak.dtype)
    gradient = jax.grad(lambda z: log_function(z).sum())

    def around(z: Array, least: Array | float) -> Array:
        curvature = jax.jvp(gradient, (z,), (jnp.ones_like(z),))[1]
        return z + cuts * lax.rsqrt(jnp.abs(curvature) + least)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_rising = gradient(middle) > middle
        return jnp.where(is_rising, middle, ends[0]), jnp.where(is_rising, ends[1], middle)

    edges = jnp.concatenate([cuts + 0 * peak, around(peak, 1 / (1 + peak**2))], axis=-1).sort()
    best = jnp.nanargmax(log_function(edges) - edges**2 / 2, axis=-1, keepdims=True)
    ends = tuple(jnp.take_along_axis(edges, best + step, -1, mode="clip") for step in (-1, 1))
    mode = lax.fori_loop(0, 24, halve, ends)[0]
    return jnp.concatenate([edges, around(mode, 1.0)], axis=-1).sort()


def log_expectation(log_function: Callable[[Array], Array], peak: Array) -> Array:
    """log E[exp(log_function(z))] for each of a batch of functions.

    Args:
        log_function: Works entry by entry, on arrays of shape `(..., nodes)`.
        peak: Roughly where each function is greatest, or bends most, of shape `(..., 1)`.
    """
    edges = lax.stop_gradient(_edges(log_function, peak))[..., None]
    half = jnp.diff(edges, axis=-2) / 2
    z = (edges[..., :-1, :] + half * (1 + _NODES.astype(peak.dtype))).reshape(*peak.shape[:-1], -1)
    weights = (half * _WEIGHTS.astype(peak.dtype)).reshape(z.shape)
    # A node that overflows adds nothing, but would spoil a gradient.
    is_sound = jnp.isfinite(log_function(z))
    logs = log_function(jnp.where(is_sound, z, 0)) - z**2 / 2
    return jax.nn.logsumexp(logs, axis=-1, b=jnp.where(is_sound, weights, 0)) - LOG_2PI / 2
