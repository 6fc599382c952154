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
from jaxgp.extend import Program, arguments_of, each, stacked
from jaxgp.storage.archive import Refusal

# Points also go these shares of the way from one row to the next, to show any lengthscale.
_SHARES = np.array([0, 1e-3, 0.03, 0.3])[:, None, None]


@Program
def _evaluate(gp: GP, X: Array) -> dict[str, Array]:
    kernel, rows = stacked(gp.kernel, X)
    y = jnp.tile(jnp.array([0.5, 1, 2], X.dtype), 3)[:, None]
    f = jnp.linspace(-0.7, 1.3, len(y) * gp.likelihood.latents, dtype=X.dtype).reshape(len(y), -1)
    per_row = {name: value.ravel()[:1, None] for name, value in arguments_of(gp.likelihood).items()}
    found = {
        "kernel": kernel.square(rows),
        "likelihood": each(gp.likelihood, "log_density", per_row, y, f, jnp.ones_like(y)),
        "prior": jnp.asarray(log_prior(gp), X.dtype),
    }
    parts = {"mean": gp.mean, "noise": gp.noise_variance}
    return found | {name: jax.vmap(part)(X) for name, part in parts.items() if callable(part)}


def _model_and_rows(obj: Any) -> tuple[GP, np.ndarray | None]:
    """The model, and its observed rows if it has data. Of a batch, the first."""
    if isinstance(obj, GP):
        return obj, None
    posterior = getattr(obj, "posterior", obj)
    first = (0,) * (posterior.data.X.ndim - 2)
    gp, data = jax.tree.map(lambda a: np.asarray(a)[first], (posterior.prior, posterior.data))
    return gp, data.X if data.mask is None else data.X[data.mask.any(axis=1)]


def _values(gp: GP, X: np.ndarray) -> dict[str, np.ndarray]:
    return jax.tree.map(np.asarray, _evaluate(gp.compute_dtype, gp, X))


def record(obj: Any) -> dict[str, Any] | None:
    """Some points and the model's values there, or None if it can be evaluated on none of them."""
    gp, rows = _model_and_rows(obj)
    if rows is None or not len(rows):
        # A model does not know how many columns it takes, but its arrays are a good guess.
        widths = {1, 2, 3} | {size for leaf in jax.tree.leaves(gp) for size in np.shape(leaf)}
        candidates = [np.random.default_rng(0).uniform(0.1, 2, (4, d)) for d in sorted(widths)]
    else:
        candidates = [rows[np.linspace(0, len(rows) - 1, 4).astype(int)]]
    for rows in candidates:
        X = np.concatenate(rows + _SHARES * (np.roll(rows, 1, axis=0) - rows))
        with contextlib.suppress(Exception):  # A user's code may refuse a guess in any way.
            return {"X": X, "values": _values(gp, X)}
    return None


def require_same(obj: Any, probe: dict[str, Any]) -> None:
    """Refuses a loaded model that does not reproduce what `record` found."""
    found = _values(_model_and_rows(obj)[0], probe["X"])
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
