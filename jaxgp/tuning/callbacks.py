"""A fit's priors, objective and optimiser, known by what they compute and not by identity."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgp.data import Data
from jaxgp.functions import Code, thawed
from jaxgp.linalg import boundary
from jaxgp.model import GP, squeezed
from jaxgp.parameters import slots
from jaxgp.precision import has_x64
from jaxgp.tracing import Signature, Traced, signature, trace
from jaxgp.transforms import traced_priors
from jaxgp.tuning.optimizers import full_update
from jaxgp.tuning.schedule import Options
from jaxgp.tuning.starts import initialized


class Callbacks(NamedTuple):
    """The priors by name, and any objective as a function of a frozen model, its data and a key."""

    priors: dict[str, Traced]
    objective: Traced | None


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax transformation that equals any other that does the same."""

    transformation: optax.GradientTransformationExtraArgs = dataclasses.field(compare=False)
    signature: Signature


def takes_key(objective: Callable) -> bool:
    """Whether an objective is stochastic."""
    key = inspect.signature(objective).parameters.get("key")
    return key is not None and key.default is key.empty


def _evaluated(objective: Callable, code: Code, gp: GP, data: Data, key: Array | None) -> Array:
    optional = {"y_var": data.y_var, "mask": data.mask}
    given = {name: squeezed(array) for name, array in optional.items() if array is not None}
    given |= {} if key is None else {"key": key}
    value = objective(thawed(gp, code), data.points(), squeezed(data.y), **given)
    if jnp.ndim(value):
        raise ValueError(f"objective must return one number, but returned shape {value.shape}.")
    return jnp.asarray(value, data.y.dtype)


def _keyed(optimizer: optax.GradientTransformation, start: GP) -> Optimizer:
    transformation = optax.with_extra_args_support(optimizer)

    def one_step(params: Any) -> tuple:
        loss = partial(optax.tree.norm, squared=True)
        return full_update(
            transformation, params, transformation.init(params), params, loss(params), loss
        )

    try:
        params = {slot.name: slot.value for slot in slots(start) if not slot.mark.fixed}
        return Optimizer(transformation, signature(one_step, params))
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"optimizer cannot step a plain dict of parameters ({error}). One that wraps them, as "
            "optax.lookahead does, needs your own loop over jaxgp.unconstrain(gp)."
        ) from error


def traced_request(
    gp: GP, code: Code, data: Data, key: Any, objective: Callable | None, options: Options
) -> tuple[Callbacks, Options]:
    """What the user's code now computes, on the shapes that a frozen model has once initialised."""
    dtype, has_priors = data.X.dtype, any(priors for *_, priors in code)
    if not (has_priors or objective or options.optimizer):
        return Callbacks({}, None), options
    with boundary.tracing(has_x64(dtype)):
        start = initialized.shapes(dtype, gp, data)
        if options.optimizer:
            options = options._replace(optimizer=_keyed(options.optimizer, start))
    task = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[-2:], a.dtype), data)
    key = key if options.is_stochastic else None
    body = (
        trace(partial(_evaluated, objective, code), "", dtype, start, task, key)
        if objective
        else None
    )
    return Callbacks(traced_priors(thawed(start, code), dtype), body), options
