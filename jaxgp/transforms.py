"""Hyperparameters on the real line, for any optimiser or sampler."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.functions import withheld
from jaxgp.marks import Mark
from jaxgp.modules import Module
from jaxgp.parameters import as_given, slots
from jaxgp.precision import FLOAT64, Program, is_float64, usual, usual_dtype
from jaxgp.tracing import Traced, trace


def _interval(mark: Mark) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The ends of a value's range, with 0 for an open end, and whether each end is closed."""
    low, high = map(np.asarray, mark.bounds or (-np.inf, np.inf))
    low = np.maximum(low, 0) if mark.positive else low
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    return np.where(has_low, low, 0), np.where(has_high, high, 0), has_low, has_high


def _to_natural(free: Array, mark: Mark) -> Array:
    if mark.bounds is None:
        return jnp.exp(free) if mark.positive else free
    low, high, has_low, has_high = _interval(mark)
    gap = jnp.exp(jnp.where(has_low ^ has_high, free, 0))
    between = low + (high - low) * jax.nn.sigmoid(free)
    value = jnp.select(
        [has_low & has_high, has_low, has_high], [between, low + gap, high - gap], free
    )
    return value.astype(free.dtype)


def _to_free(value: Array, mark: Mark) -> Array:
    if mark.bounds is None:
        return jnp.log(value) if mark.positive else value
    low, high, has_low, has_high = _interval(mark)
    # A value on its bound would be at infinity, where no gradient could bring it back.
    least = jnp.finfo(value.dtype).eps * jnp.where(value == 0, 1, jnp.abs(value))
    above = jnp.where(has_low, jnp.log(jnp.maximum(value - low, least)), 0)
    below = jnp.where(has_high, jnp.log(jnp.maximum(high - value, least)), 0)
    free = jnp.where(has_low, above - below, jnp.where(has_high, below, value))
    return free.astype(value.dtype)


def _would_round(model: Any) -> bool:
    """Whether JAX's usual dtype would lose digits of a tunable value that has to keep them."""
    return usual_dtype() != FLOAT64 and any(
        mark.stays_float64 and not mark.fixed and is_float64(value)
        for _, value, mark, _ in slots(model)
    )


class Builder(Module):
    """The way back from `unconstrain`'s free values to a model. It is a pytree."""

    template: Any

    def __call__(self, free: dict[str, Array]) -> Any:
        """The model with these free values."""
        if _would_round(self.template):
            return as_given(_built(FLOAT64, self, free))
        return self.natural(free)

    def natural(self, free: dict[str, Array]) -> Any:
        """The same, in the dtype of the free values."""
        found = slots(self.template)
        names = [slot.name for slot in found if not slot.mark.fixed]
        if not isinstance(free, dict) or set(free) != set(names):
            given = list(free) if isinstance(free, dict) else type(free).__name__
            raise ValueError(f"build needs a dict with the keys {names}, but got {given}.")
        leaves = [
            value if mark.fixed else _to_natural(jnp.asarray(free[name]), mark)
            for name, value, mark, _ in found
        ]
        return jax.tree.unflatten(jax.tree.structure(self.template), leaves)

    def log_jacobian(self, free: dict[str, Array]) -> Array:
        """log |∂ natural / ∂ free|, which turns a density of natural values into one of `free`."""
        marks = {slot.name: slot.mark for slot in slots(self.template)}
        slopes = jax.grad(lambda f: sum(jnp.sum(_to_natural(f[k], marks[k])) for k in f))(free)
        return jnp.asarray(sum(jnp.sum(jnp.log(jnp.abs(slope))) for slope in slopes.values()))


def _free_values(gp: Any) -> dict[str, Array]:
    return {
        name: _to_free(jnp.asarray(usual(value)), mark)
        for name, value, mark, _ in slots(gp)
        if not mark.fixed
    }


_unconstrained = Program(_free_values)


@Program
def _built(build: Builder, free: dict[str, Array]) -> Any:
    """Free values are float32 here, so each gets back the digits that its start lost."""

    def restored(value: Array, start: Array) -> Array:
        lost, most = start - lax.reduce_precision(start, 8, 23), 2**-24 * jnp.abs(value)
        return value + lax.stop_gradient(lost.clip(-most, most))

    starts = _free_values(build.template)
    return build.natural({k: restored(v, starts.get(k, v)) for k, v in free.items()})


def unconstrain(gp: Any) -> tuple[dict[str, Array], Builder]:
    """Splits a model into its tunable values on the real line, and the function back.

    Positive values go through the logarithm, and bounded ones through the logit. Fixed values are
    not in the dict.

    >>> free, build = jaxgp.unconstrain(jaxgp.GP(kernels.RBF(lengthscale=3.0)))
    >>> list(free)
    ['kernel.lengthscale', 'kernel.variance', 'noise_variance', 'mean']
    >>> build(free).kernel
    RBF(lengthscale=3, variance=1)
    """
    free = _unconstrained(FLOAT64, gp) if _would_round(gp) else _free_values(gp)
    names = (name for name, _, mark, _ in slots(gp) if not mark.fixed)
    return {name: usual(free[name]) for name in names}, Builder(gp)


def log_prior(gp: Any) -> Array | float:
    """The sum of the log priors at the natural values: those given with `param`, or defaults.

    >>> kernel = kernels.RBF(jaxgp.param(3.0, prior=lambda value: -value))
    >>> float(jaxgp.log_prior(jaxgp.GP(kernel)))
    -3.0
    """
    return sum(
        jnp.sum(mark.prior(usual(value))) if mark.prior else owner.default_prior(name)
        for name, value, mark, owner in slots(gp)
        if mark.prior or not (owner is None or mark.fixed)
    )


def traced_priors(gp: Any, dtype: np.dtype) -> dict[str, Traced]:
    """By name, what the priors given with `param` now compute."""
    return {s.name: trace(s.mark.prior, "", dtype, s.value) for s in slots(gp) if s.mark.prior}


def withheld_log_prior(gp: Any, priors: dict[str, Traced]) -> Array | float:
    """`log_prior` of a frozen model, given its `traced_priors`."""
    given = (jnp.sum(priors[s.name](s.value)) for s in slots(gp) if s.mark.prior is withheld)
    return sum(given, log_prior(gp))
