"""Casting users' arrays to a computation's dtype, and refusing those that float32 blurs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import AnyArray, is_traced, require
from jaxgp.precision import FLOAT32, program

USE_FLOAT64 = "Compute in float64, with GP(..., dtype=np.float64)"
_RESCALE = f"{USE_FLOAT64}, or first subtract a round number and rescale."


def _is_narrow(array: AnyArray) -> bool:
    return array.dtype.kind in "fV" and array.dtype.itemsize < 8


def _blurred(points: AnyArray, held_in: np.dtype) -> AnyArray:
    """Which columns are so far from 0, for their detail, that a narrow float merges their values.

    Only columns of large numbers, such as times, are judged. Small ones that differ by no more than
    rounding are common and harmless: a saturated network gives them.
    """
    xp: Any = np if isinstance(points, np.ndarray) else jnp
    size, span = xp.abs(points).max(axis=0), xp.ptp(points, axis=0)
    step = float(jnp.finfo(held_in).eps) * size
    least = xp.where(size < 2**24, 256, 1e5)  # From there on, even whole numbers have been rounded.
    is_short = xp.where(span > 0, span < least * step, (size >= 2**20) & (len(points) > 1))
    gaps = xp.abs(xp.diff(points, axis=0))
    close = xp.where(gaps <= 4 * step, gaps, 0)
    # Rows that are a few steps apart do no harm only where they fill most of the float's range.
    is_crowded = (2 * (close > 0).sum(0) > (gaps > 0).sum(0)) & (close.sum(0) < 1e6 * step)
    return (size >= 1024) & (is_short | is_crowded)


def _require_sharp(points: np.ndarray, held_in: np.dtype, name: str) -> None:
    if not points.size or np.abs(points).max() < 1024:
        return
    ordered = np.sort(points, axis=0) if points.shape[1] == 1 else points
    if len(columns := np.flatnonzero(_blurred(ordered.astype(float), held_in))):
        size = float(np.abs(points[:, columns[0]]).max())
        raise ValueError(
            f"{name} is {held_in}, which merges values near {size:.6g} that are under about "
            f"{float(jnp.finfo(held_in).eps) * size:.3g} apart: too coarse for column "
            f"{columns[0]}. Pass NumPy float64 or integers, or first subtract a round number. With "
            "x64 off, JAX rounds to float32 whatever goes into jnp.array, or into an argument of "
            "jit, grad or vmap."
        )


def _require_held(points: np.ndarray, name: str) -> None:
    """Refuses points that a cast to float32 would blur or merge."""
    exact = points.astype(float)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    error, spread = np.abs(rounded - exact).max(axis=0), np.ptp(exact, axis=0)
    blurred = (error > 1e-4 * spread) & (spread > 1e-14 * np.abs(exact).max(axis=0))

    def distinct(rows: np.ndarray) -> int:
        mix = np.sqrt(np.arange(1, rows.shape[1] + 1)) / np.where(spread > 0, spread, 1)
        return len(np.unique(np.einsum("nd,d->n", rows - rows[0], mix).round(13)))

    if blurred.any() or distinct(rounded.astype(float)) < 0.75 * distinct(exact):
        raise ValueError(f"float32 cannot tell the rows of {name} apart. {_RESCALE}")


@program(static=(1,))
def _cast(array: Array, dtype: np.dtype) -> Array:
    return array.astype(dtype)


@program(static=(3,))
def _sharp_or_nan(points: Array, judged: Array, observed: Array | None, held_in: np.dtype) -> Array:
    if observed is not None:
        judged = jnp.where(observed[:, None], judged, judged[jnp.argmax(observed)])
    return jnp.where(_blurred(judged, held_in).any(), jnp.nan, points)


def cast(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """The array in `dtype`. Concrete values stay on the host."""
    if array.dtype == dtype:
        return array
    return array.astype(dtype) if isinstance(array, np.ndarray) else _cast(dtype, array, dtype)


def _checked(
    points: AnyArray, judged: AnyArray, observed: Any, dtype: np.dtype, name: str
) -> AnyArray:
    """Narrow points in `dtype`, unless their own would blur the observed rows of `judged`."""
    if is_traced(judged, observed):
        return _sharp_or_nan(dtype, points, judged, observed, points.dtype)
    rows = np.asarray(judged)
    _require_sharp(rows if observed is None else rows[np.asarray(observed)], points.dtype, name)
    return cast(points, dtype)


def cast_points(points: AnyArray, dtype: np.dtype, name: str, observed: Any = None) -> AnyArray:
    """`(n, d)` points in `dtype`. If float32 blurs observed ones, an error, or if traced NaN."""
    if _is_narrow(points):
        return (
            _checked(points, points, observed, dtype, name) if len(points) else cast(points, dtype)
        )
    result = cast(points, dtype)
    if not isinstance(points, np.ndarray):
        return result
    if points.dtype.kind == "u":
        advice = f"{dtype} would round it. Split a bit pattern into columns of 16 bits."
        with np.errstate(invalid="ignore"):
            require(result.astype(points.dtype) == points, points, name, advice)
    if dtype == FLOAT32:
        seen = points[
            np.isfinite(points).all(axis=1) if observed is None or is_traced(observed) else observed
        ]
        if seen.size:
            _require_held(seen, name)
    return result


def cast_test_points(points: AnyArray, X: Array, mask: Array | None) -> AnyArray:
    """Test points in the dtype of the training points X, which their own must be able to hold."""
    is_small = isinstance(points, np.ndarray) and _is_narrow(points) and np.all(abs(points) < 1024)
    if not _is_narrow(points) or is_small or points.dtype == X.dtype:
        return cast(points, X.dtype)
    observed = None if mask is None else (mask if is_traced(mask) else np.asarray(mask)).any(axis=1)
    return _checked(points, X, observed, X.dtype, "X")


def cast_outputs(y: AnyArray, dtype: np.dtype, mask: Any) -> AnyArray:
    """`(n, p)` outputs in `dtype`. Those whose predictions float32 would blur are refused."""
    if dtype == FLOAT32 and isinstance(y, np.ndarray):
        seen = np.isfinite(y) if mask is None or is_traced(mask) else np.broadcast_to(mask, y.shape)
        for output in np.flatnonzero(seen.any(axis=0)):
            values = y[seen[:, output], output].astype(float)
            size, spread = np.abs(values).max(), values.std()
            if size > 1e30 or 1e-14 * size < spread < 1e3 * np.finfo(dtype).eps * size:
                raise ValueError(
                    f"float32 cannot hold y, which varies by {spread:.3g} around {size:.6g}. "
                    + _RESCALE
                )
    if _is_narrow(y) and isinstance(y, np.ndarray) and len(y) > 1:
        size, span = np.abs(y.astype(float)).max(axis=0), np.ptp(y.astype(float), axis=0)
        if np.any((size >= 2**24) & (span < 16 * float(jnp.finfo(y.dtype).eps) * size)):
            raise ValueError(
                f"y is {y.dtype}, which has rounded away its changes around {size.max():.6g}. "
                "Pass NumPy float64, or first subtract a round number."
            )
    return cast(y, dtype)
