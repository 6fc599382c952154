"""The loss that one stage minimises, and its derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgp.data import Data
from jaxgp.inference.evidence import evidence_from
from jaxgp.inference.problems import build_problem, inference_of, observations_of
from jaxgp.model import GP
from jaxgp.modules import evolve
from jaxgp.solvers import Solver
from jaxgp.solvers.protocols import Local
from jaxgp.transforms import withheld_log_prior
from jaxgp.tuning.callbacks import Callbacks
from jaxgp.tuning.floor import floored
from jaxgp.tuning.optimizers import guarded, halving, quasi_newton
from jaxgp.tuning.priors import are_few, default_log_prior
from jaxgp.tuning.schedule import WINNER, Stage, wants_curvature
from jaxgp.tuning.space import Space


@jax.jit
def _model(space: Space, data: Data, point: Array) -> GP:
    """One evaluation uses it many times over, and `jit` then traces it only once."""
    return floored(space.decode(point), data, fixed_too=True)


class Objective(eqx.Module):
    """Minus the evidence, or a user's objective, and the log prior, as a function of a point.

    Attributes:
        space: What a point means.
        data: The stage's rows, or a batch of tasks.
        entries: How many observations count in deciding whether they are few.
        callbacks: The user's priors and objective.
        key: What a stochastic objective's keys derive from, one for each step.
        stage: The stage.
        has_curvature: Whether the solver's curvature is used.
        budget: That of the stage now running, which is not static.
    """

    space: Space
    data: Data
    entries: Array
    callbacks: Callbacks
    key: Array | None
    stage: Stage = eqx.field(static=True)
    has_curvature: bool = eqx.field(static=True)
    budget: Array | None

    def __init__(
        self,
        space: Space,
        data: Data,
        entries: Array,
        callbacks: Callbacks,
        key: Array | None,
        stage: Stage,
    ):
        self.space, self.data, self.callbacks, self.key = space, data, callbacks, key
        self.entries, self.stage, gp = entries, stage, space.template
        self.budget = None
        is_wanted = gp.is_gaussian and wants_curvature(gp, stage.options)
        self.has_curvature = is_wanted and build_problem(gp, data.pooled()).has_curvature

    def model(self, point: Array) -> GP:
        """The model that is evaluated at a point."""
        return _model(self.space, self.data, point)

    def _solver(self) -> Solver:
        solver = self.space.template.solver
        if self.budget is not None and isinstance(solver, Local):
            return solver.thinned(self.budget)
        return solver

    def _by_task(self, function: Callable, *more: Any) -> Any:
        """`function(data, *more)`, mapped over any tasks."""
        return (jax.vmap(function) if self.stage.options.has_tasks else function)(self.data, *more)

    def _summed(self, values: Any) -> Any:
        has_tasks = self.stage.options.has_tasks
        return jax.tree.map(lambda array: array.sum(axis=0), values) if has_tasks else values

    def rows(self) -> Array:
        """How many observations there are."""
        return self.data.observed().sum(dtype=self.data.X.dtype)

    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        """The transformation that each start follows."""
        space, options = self.space, self.stage.options
        gp, rows = space.template, self.rows()
        gain = self._solver().resolution(rows).gain
        if not gp.is_gaussian:
            # A sample's optimum is only a start, so it stops as a fit to more rows would.
            judged = 8 * rows if self.stage.rows else rows
            gain = inference_of(gp).least_gain(gain, judged, gp.likelihood.latents)
        limits = space.lower, space.upper, gain
        if options.is_stochastic:
            return self._stochastic(limits)
        if options.optimizer is None:
            # With no curvature, a first step goes to the edge. From a winner, that is too far.
            is_near = WINNER in self.stage.starts and not gp.is_gaussian
            radius = 0.4 if is_near else 1.5
            return quasi_newton(
                *limits, space.strides, curved=self.has_curvature, first_radius=radius
            )
        return guarded(options.optimizer.transformation, *limits, space.unravel)

    def _stochastic(
        self, limits: tuple[Array, Array, Array]
    ) -> optax.GradientTransformationExtraArgs:
        given = self.stage.options.optimizer.transformation
        return guarded(given, *limits, self.space.unravel, halving(20, 1e-12))

    def first_sites(self, point: Array) -> Any:
        """What the first evaluation's inference starts from, if it can be handed on."""
        gp = self.model(point)
        if gp.is_gaussian or not self.stage.options.is_default:
            return None
        return self._by_task(lambda data: inference_of(gp).start(observations_of(gp, data)))

    def _value(self, gp: GP, step: Array, sites: Any) -> tuple[Array, Any]:
        options, objective = self.stage.options, self.callbacks.objective
        if objective is None or not options.has_objective:
            values, sites = self._by_task(partial(evidence_from, gp), sites)
            return self._summed(values), sites
        key = (
            jax.random.fold_in(self.key, step)
            if self.key is not None and options.is_stochastic
            else None
        )
        return self._summed(self._by_task(lambda data: objective(gp, data, key))), None

    def has_default_priors(self) -> Array:
        """Whether the rows are few."""
        return are_few(self.space.template, self.stage.options.weak, self.entries)

    def _default_prior(self, point: Array) -> Array:
        options = self.stage.options
        if not are_few(
            self.space.template, options.weak, min(options.least_rows, self.data.y.size)
        ):
            return jnp.zeros((), point.dtype)  # Nothing need be compiled for it.
        prior = default_log_prior(
            self.space.template, self.stage.options.weak, self.space.from_typical(point)
        )
        return jnp.where(self.has_default_priors(), jnp.asarray(prior, point.dtype), 0)

    def _given_prior(self, point: Array) -> Array:
        return jnp.asarray(
            withheld_log_prior(self.model(point), self.callbacks.priors), point.dtype
        )

    def _prior(self, point: Array) -> Array:
        return self._given_prior(point) + self._default_prior(point)

    def _loss(self, point: Array, step: Array, sites: Any) -> tuple[Array, Any]:
        value, found = self._value(self.model(point), step, sites)
        return -value - self._prior(point), None if sites is None else found

    def loss(self, point: Array, step: Array) -> Array:
        """Its value. A stochastic one is the same draw for all starts at one step."""
        return self._loss(point, step, None)[0]

    def evaluate(self, point: Array, step: Array, sites: Any, pace: Any) -> tuple:
        """The loss, its gradient, its curvature if that is used, and the next `sites`.

        `pace` is the share of their first length that a stochastic optimiser's steps now have.
        """
        if not self.has_curvature:
            (value, sites), gradient = jax.value_and_grad(self._loss, has_aux=True)(
                point, step, sites
            )
            return value, gradient, None, sites

        def score(data: Data) -> tuple[Array, Array, Array]:
            regression = build_problem(evolve(self.space.template, solver=self._solver()), data)
            return regression.score(lambda point: build_problem(self.model(point), data), point)

        value, gradient, curvature = self._summed(self._by_task(score))
        prior, pull = jax.value_and_grad(self._prior)(point)
        diagonal = jax.grad(lambda point: jax.grad(self._given_prior)(point).sum())(point)
        curvature += jnp.diag(jnp.maximum(-diagonal, 0)) - jax.hessian(self._default_prior)(point)
        return -value - prior, -gradient - pull, curvature, None
