"""The loss that one stage minimises, and its derivatives."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data import Data
from jaxgp.inference.evidence import evidence
from jaxgp.inference.problems import build_problem
from jaxgp.model import GP, squeezed
from jaxgp.transforms import log_prior
from jaxgp.tuning.floor import floored
from jaxgp.tuning.schedule import Stage, wants_curvature
from jaxgp.tuning.space import Space


class Objective(eqx.Module):
    """Minus the evidence, or a user's objective, and the log prior, as a function of a point.

    Attributes:
        space: What a point means.
        data: The stage's rows.
        key: What a stochastic objective's keys derive from, one for each step.
        stage: The stage.
        has_curvature: Whether the solver's curvature is used.
    """

    space: Space
    data: Data
    key: Array | None
    stage: Stage = eqx.field(static=True)
    has_curvature: bool = eqx.field(static=True)

    def __init__(self, space: Space, data: Data, key: Array | None, stage: Stage):
        self.space, self.data, self.key, self.stage = space, data, key, stage
        gp = space.template
        is_wanted = gp.is_gaussian and wants_curvature(gp, stage.options)
        self.has_curvature = is_wanted and build_problem(gp, data).has_curvature

    def model(self, point: Array) -> GP:
        """The model that is evaluated at a point."""
        return floored(self.space.decode(point), self.data, fixed_too=True)

    def _value(self, gp: GP, step: Array) -> Array:
        options, data = self.stage.options, self.data
        if options.objective is None:
            return evidence(gp, data)
        optional = {"y_var": data.y_var, "mask": data.mask}
        given = {name: squeezed(a) for name, a in optional.items() if a is not None}
        if options.is_stochastic:
            assert self.key is not None
            given["key"] = jax.random.fold_in(self.key, step)
        value = jnp.asarray(options.objective(gp, data.X, squeezed(data.y), **given), data.y.dtype)
        if value.ndim:
            raise ValueError(f"objective must return one number, but returned shape {value.shape}.")
        return value

    def _prior(self, point: Array) -> Array:
        return jnp.asarray(log_prior(self.model(point)), point.dtype)

    def loss(self, point: Array, step: Array) -> Array:
        """Its value. A stochastic one is the same draw for all starts at one step."""
        return -self._value(self.model(point), step) - self._prior(point)

    def evaluate(self, point: Array, step: Array) -> tuple[Array, Array, Array | None]:
        """The loss, its gradient, and its curvature if that is used."""
        if not self.has_curvature:
            return *jax.value_and_grad(self.loss)(point, step), None
        value, gradient, curvature = build_problem(self.space.template, self.data).score(
            lambda point: build_problem(self.model(point), self.data), point
        )
        prior, pull = jax.value_and_grad(self._prior)(point)
        diagonal = jax.grad(lambda point: jax.grad(self._prior)(point).sum())(point)
        return -value - prior, -gradient - pull, curvature + jnp.diag(jnp.maximum(-diagonal, 0))
