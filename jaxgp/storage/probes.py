"""What a model with a user's code computes at a few points, which `like` has to reproduce.

A file has only the name of that code, and a relu network has the name and shapes of a tanh one.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp import GP, log_prior
from jaxgp.extend import Program, each, frozen, stacked
from jaxgp.storage.archive import Refusal

# Points also go these shares of the way from one row to the next, to show any lengthscale.
_SHARES = np.array([0, 1e-3, 0.03, 0.3])[:, None, None]


@Program
def _evaluate(gp: GP, X: Array) -> dict[str, Array]:
    kernel, rows = stacked(gp.kernel.for_output(0), X)
    y = jnp.tile(jnp.array([0.5, 1, 2], X.dtype), 3)[:, None]
    f = jnp.linspace(-0.7, 1.3, len(y) * gp.likelihood.latents, dtype=X.dtype).reshape(len(y), -1)
    per_row = {name: value.ravel()[:1, None] for name, value in gp.likelihood.arguments().items()}
    found = {
        "kernel": kernel.square(rows),
        "likelihood": each(gp.likelihood, "log_density", per_row, y, f, jnp.ones_like(y)),
    }
    parts = {"mean": gp.mean, "noise": gp.noise_variance}
    return found | {name: jax.vmap(part)(X) for name, part in parts.items() if callable(part)}


def _models_and_rows(obj: Any) -> tuple[GP, GP, np.ndarray | None]:
    """The model, its frozen form, and any observed rows. Of a batch, the first."""
    if isinstance(obj, GP):
        return obj, obj, None
    posterior = getattr(obj, "posterior", obj)
    parts, first = (
        (posterior.gp, posterior.prior, posterior.data),
        (0,) * (posterior.data.X.ndim - 2),
    )
    gp, prior, data = jax.tree.map(lambda a: a[first], jax.device_get(parts)) if first else parts
    X, mask = jax.device_get((data.X, data.mask))
    return gp, prior, X if mask is None else X[mask.any(axis=1)]


def _values(gp: GP, computing: GP, X: np.ndarray) -> dict[str, np.ndarray]:
    dtype = gp.compute_dtype
    found = _evaluate(dtype, frozen(computing, X.shape[1:], dtype), X)
    with jax.enable_x64(dtype == np.float64):
        return jax.tree.map(np.asarray, found | {"prior": jnp.asarray(log_prior(gp), dtype)})


def record(obj: Any) -> dict[str, Any] | None:
    """Some points and the model's values there, or None if it can be evaluated on none of them."""
    gp, computing, rows = _models_and_rows(obj)
    if rows is None or not len(rows):
        # A model does not know how many columns it takes, but its arrays are a good guess.
        widths = {1, 2, 3} | {size for leaf in jax.tree.leaves(gp) for size in np.shape(leaf)}
        candidates = [np.random.default_rng(0).uniform(0.1, 2, (4, d)) for d in sorted(widths)]
    else:
        candidates = [rows[np.linspace(0, len(rows) - 1, 4).astype(int)]]
    for rows in candidates:
        X = np.concatenate(rows + _SHARES * (np.roll(rows, 1, axis=0) - rows))
        with contextlib.suppress(Exception):  # A user's code may refuse a guess in any way.
            return {"X": X, "values": _values(gp, computing, X)}
    return None


def require_same(obj: Any, probe: dict[str, Any]) -> None:
    """Refuses a loaded model that does not reproduce what `record` found."""
    found = _values(*_models_and_rows(obj)[:2], probe["X"])
    for name, saved in probe["values"].items():
        tolerance = 1e-3 if np.float32 in (saved.dtype, found[name].dtype) else 1e-5
        size = np.ptp(finite) if (finite := saved[np.isfinite(saved)]).size else 0
        is_same = found[name].shape == saved.shape and np.allclose(
            found[name], saved, tolerance, tolerance * size, equal_nan=True
        )
        if not is_same:
            raise Refusal(
                f"was saved with other code: like's {name} gives different values from the same "
                "hyperparameters and weights. Build like exactly as the saved model was built."
            )
