"""The loss that one stage minimises, and its derivatives."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.data import Data
from jaxgp.inference.evidence import evidence
from jaxgp.inference.problems import build_problem
from jaxgp.model import GP
from jaxgp.transforms import withheld_log_prior
from jaxgp.tuning.callbacks import Callbacks
from jaxgp.tuning.floor import floored
from jaxgp.tuning.schedule import Stage, wants_curvature
from jaxgp.tuning.space import Space


class Objective(eqx.Module):
    """Minus the evidence, or a user's objective, and the log prior, as a function of a point.

    Attributes:
        space: What a point means.
        data: The stage's rows, or a batch of tasks.
        callbacks: The user's priors and objective.
        key: What a stochastic objective's keys derive from, one for each step.
        stage: The stage.
        has_curvature: Whether the solver's curvature is used.
    """

    space: Space
    data: Data
    callbacks: Callbacks
    key: Array | None
    stage: Stage = eqx.field(static=True)
    has_curvature: bool = eqx.field(static=True)

    def __init__(
        self, space: Space, data: Data, callbacks: Callbacks, key: Array | None, stage: Stage
    ):
        self.space, self.data, self.callbacks, self.key = space, data, callbacks, key
        self.stage, gp = stage, space.template
        is_wanted = gp.is_gaussian and wants_curvature(gp, stage.options)
        self.has_curvature = is_wanted and build_problem(gp, data.pooled()).has_curvature

    def model(self, point: Array) -> GP:
        """The model that is evaluated at a point."""
        return floored(self.space.decode(point), self.data, fixed_too=True)

    def _summed(self, function: Callable[[Data], Any]) -> Any:
        if not self.stage.options.has_tasks:
            return function(self.data)
        return jax.tree.map(lambda values: values.sum(axis=0), jax.vmap(function)(self.data))

    def _value(self, gp: GP, step: Array) -> Array:
        options, objective = self.stage.options, self.callbacks.objective
        if objective is None or not options.has_objective:
            return self._summed(lambda data: evidence(gp, data))
        key = (
            jax.random.fold_in(self.key, step)
            if self.key is not None and options.is_stochastic
            else None
        )
        return self._summed(lambda data: objective(gp, data, key))

    def _prior(self, point: Array) -> Array:
        return jnp.asarray(
            withheld_log_prior(self.model(point), self.callbacks.priors), point.dtype
        )

    def loss(self, point: Array, step: Array) -> Array:
        """Its value. A stochastic one is the same draw for all starts at one step."""
        return -self._value(self.model(point), step) - self._prior(point)

    def evaluate(self, point: Array, step: Array) -> tuple[Array, Array, Array | None]:
        """The loss, its gradient, and its curvature if that is used."""
        if not self.has_curvature:
            return *jax.value_and_grad(self.loss)(point, step), None

        def score(data: Data) -> tuple[Array, Array, Array]:
            regression = build_problem(self.space.template, data)
            return regression.score(lambda point: build_problem(self.model(point), data), point)

        value, gradient, curvature = self._summed(score)
        prior, pull = jax.value_and_grad(self._prior)(point)
        diagonal = jax.grad(lambda point: jax.grad(self._prior)(point).sum())(point)
        return -value - prior, -gradient - pull, curvature + jnp.diag(jnp.maximum(-diagonal, 0))
