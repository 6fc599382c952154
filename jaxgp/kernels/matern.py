"""The Matérn kernel of any smoothness, from a table of polynomials in log r² and log ν.

JAX has no Bessel function of real order, and a series or a quadrature for each pair of points would
cost tens of exponentials. The table is made once, on the host, and is good to about 1e-11.
"""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import polynomial

from jaxgp.data.arrays import is_traced, require
from jaxgp.kernels.base import scalar
from jaxgp.kernels.elementary import log1p
from jaxgp.kernels.radial import Radial, matern_mixture
from jaxgp.linalg.platforms import steered
from jaxgp.linalg.primitives import einsum
from jaxgp.marks import hyperparameter

# The ends of the table, whose cells have sides of 1, and the terms along each side of a cell.
_LOG_SQUARED, _LOG_SMOOTHNESS, _TERMS = (-72, 18), (-4, 8), (10, 14)
_BOUNDS = 0.02, 2000.0


def _by_bessel(squared: np.ndarray, nu: float, slope: int) -> np.ndarray:
    from scipy import special  # It is slow to import.

    x, order = np.sqrt(2 * nu * squared), nu - slope
    constant = (1 - nu) * np.log(2) - special.gammaln(nu) + slope * np.log(nu)
    return constant + np.log(x**order * special.kve(order, x)) - x


def _by_quadrature(squared: np.ndarray, nu: float, slope: int) -> np.ndarray:
    """As a mixture of RBFs, whose squared lengthscales eʸ are gamma. Bessel's would overflow."""
    root, steps = np.sqrt(1 + 2 * squared / nu)[:, None], np.linspace(-28, 12, 101)
    y = np.log((1 + root) / 2) + steps / np.sqrt(nu * root)
    logs = nu * (y - np.expm1(y)) - squared[:, None] * np.exp(-y) / 2 - slope * (y + np.log(2))
    peak, prior = logs.max(axis=1), steps / np.sqrt(nu)
    total = np.exp(logs - peak[:, None]).sum(axis=1) / np.sqrt(root[:, 0])
    return peak + np.log(total / np.exp(nu * (prior - np.expm1(prior))).sum())


@functools.cache
def _table(slope: int) -> np.ndarray:
    """Those of log k, or of log(-dk / dr²): by ν's cell and power, then r²'s power and cell."""
    across, along = (np.polynomial.chebyshev.chebpts1(count) / 2 for count in _TERMS)
    squared = np.exp(np.arange(*_LOG_SQUARED) + 0.5 + across[:, None]).ravel()
    logs = np.array(
        [
            (_by_bessel if nu < 6 else _by_quadrature)(squared, nu, slope)
            for nu in np.exp(np.arange(*_LOG_SMOOTHNESS)[:, None] + 0.5 + along).ravel()
        ]
    ).reshape(-1, _TERMS[1], _TERMS[0], len(squared) // _TERMS[0])
    logs = np.linalg.solve(polynomial.polyvander(across, _TERMS[0] - 1), logs)
    found = np.linalg.solve(polynomial.polyvander(along, _TERMS[1] - 1), logs.swapaxes(1, 2))
    return found.swapaxes(1, 2)


def _cell(value: Array, ends: tuple[int, int]) -> tuple[Array, Array]:
    """Which cell a value is in, and how far from its middle."""
    cell = jnp.floor(value).clip(ends[0], ends[1] - 1)
    return (cell - ends[0]).astype(jnp.int32), value.clip(*ends) - cell - 0.5


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _lookup(which: tuple[int, int, int], log_squared: Array, log_nu: Array) -> Array:
    """A table, differentiated so many times in each argument."""
    table = polynomial.polyder(
        polynomial.polyder(_table(which[0]), which[1], axis=2), which[2], axis=1
    )
    (row, offset), (cell, rest) = _cell(log_nu, _LOG_SMOOTHNESS), _cell(log_squared, _LOG_SQUARED)
    powers = jnp.cumprod(jnp.full(table.shape[1], offset).at[0].set(1))
    terms = einsum("a,abc->cb", powers, jnp.asarray(table, log_nu.dtype)[row])
    terms = terms.at[cell].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return functools.reduce(
        lambda total, k: total * rest + terms[..., k], range(table.shape[2])[::-1], 0 * rest
    )


@_lookup.defjvp
def _lookup_jvp(which: tuple[int, int, int], primals: tuple, tangents: tuple) -> tuple:
    slope, a, b = which
    change = _lookup((slope, a + 1, b), *primals) * tangents[0]
    return _lookup(which, *primals), change + _lookup((slope, a, b + 1), *primals) * tangents[1]


def _log(squared: Array) -> Array:
    """The logarithm, held within the table."""
    held = squared.clip(*np.exp(_LOG_SQUARED).astype(squared.dtype))
    is_small = held < 1
    size = log1p(jnp.where(is_small, 1 / held, held) - 1)
    return steered(lax.optimization_barrier, jnp.where(is_small, -size, size))


@jax.custom_jvp
def _correlation(squared: Array, log_nu: Array) -> Array:
    return jnp.where(squared == 0, 1, jnp.exp(_lookup((0, 0, 0), _log(squared), log_nu)))


@_correlation.defjvp
def _correlation_jvp(primals: tuple, tangents: tuple) -> tuple:
    (squared, log_nu), value = primals, _correlation(*primals)
    log_squared = _log(squared)
    # At 0 the slope is infinite unless ν > 1. It is taken as 0, as Matern12's is.
    slope = jnp.where(
        (squared > 0) | (log_nu > 0), jnp.exp(_lookup((1, 0, 0), log_squared, log_nu)), 0
    )
    by_nu = jnp.where(squared > 0, value * _lookup((0, 0, 1), log_squared, log_nu), 0)
    return value, by_nu * tangents[1] - slope * tangents[0]


class Matern(Radial):
    """variance · 2^(1-ν) / Γ(ν) · xᵛ Kᵥ(x), where x = √(2ν) r, for any smoothness ν.

    ν is tunable, from 0.02 to 2,000. Draws have fewer than ν derivatives. `Matern12`, `Matern32`
    and `Matern52` are quicker for ν = ½, 3/2 and 5/2, and `RBF` is the limit.

    >>> round(float(kernels.Matern(smoothness=0.5)(0.0, 1.0)), 6)
    0.367879
    """

    smoothness: Array = hyperparameter("smoothness")

    def __check_init__(self) -> None:
        given = getattr(self.smoothness, "value", self.smoothness)
        if given is not None and not is_traced(given):
            value = np.asarray(given)
            is_inside = (value >= _BOUNDS[0]) & (value <= _BOUNDS[1])
            require(is_inside, value, "smoothness", f"It must lie within {_BOUNDS}.")

    def profile(self, squared: Array) -> Array:
        return _correlation(squared, jnp.log(scalar(self.smoothness, "smoothness").clip(*_BOUNDS)))

    def mixture(self, uniform: Array) -> tuple[Array, Array]:
        return matern_mixture(uniform, scalar(self.smoothness, "smoothness"))
