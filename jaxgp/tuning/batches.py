"""The objective of a fit by minibatches: Adam on the hyperparameters, and natural steps beside."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.data import Data
from jaxgp.inference import minibatch
from jaxgp.inference.minibatch import InducingValues
from jaxgp.inference.problems import count_latents
from jaxgp.parameters import slots
from jaxgp.tuning.objective import Objective
from jaxgp.tuning.optimizers import guarded, halving

# Adam's first steps, by role. In a `Space` they mean the same for any data.
_RATES, _USUAL_RATE = {"points": 0.03, "weight": 0.003}, 0.06
# Steps are halved when the mean of this many has gained fewer than these nats a row.
_WINDOW, _LEAST_GAIN = 50, 2e-3


class Stream(NamedTuple):
    """What one step hands on to the next: the posterior, and the row that starts the next batch."""

    values: InducingValues
    row: Array


class BatchObjective(Objective):
    """Minus the ELBO, estimated from one batch at each step. Its `data` is a sample.

    Attributes:
        everything: All the rows. They are attached last, so that no program copies them.
    """

    everything: Data | None

    def __init__(self, *args: Any):
        super().__init__(*args)
        self.everything = None

    def rows(self) -> Array:
        return jnp.asarray(len((self.everything or self.data).X), self.data.X.dtype)

    def _taper(self, step: Array) -> Array:
        """Steps shrink as `max_steps` nears, so a fit that is cut short ends without noise."""
        left = 1 - step.astype(self.data.X.dtype) / self.stage.options.max_steps
        return jnp.clip(2.5 * left, 0.05, 1)

    def first_sites(self, point: Array) -> Stream:
        assert self.key is not None
        row = jax.random.randint(self.key, (), 0, 2**30, jnp.int32)
        return Stream(minibatch.init(self.model(point), self.data), row)

    def _stochastic(
        self, limits: tuple[Array, Array, Array]
    ) -> optax.GradientTransformationExtraArgs:
        given, space = self.stage.options.optimizer, self.space
        rates = {
            slot.name: _RATES.get(slot.mark.role, _USUAL_RATE) for slot in slots(space.template)
        }

        def scaled(updates: Any, point: Any) -> dict[str, Array]:
            strides = space.unravel(space.strides(ravel_pytree(point)[0]))
            return {name: -rates[name] * strides[name] * step for name, step in updates.items()}

        adam = optax.chain(
            optax.scale_by_adam(0.9, 0.9),
            optax.stateless(scaled),
            optax.scale_by_schedule(self._taper),
        )
        rows = len((self.everything or self.data).X)
        plateaus = halving(_WINDOW, _LEAST_GAIN * rows)
        return guarded(given.transformation if given else adam, *limits, space.unravel, plateaus)

    def evaluate(self, point: Array, step: Array, sites: Stream, pace: Any) -> tuple:
        size, state = self.stage.options.batch_size, sites.values
        assert self.everything is not None and size
        data, row = self.everything.batch(sites.row, size)
        scale = len(self.everything.X) / size

        def loss(point: Array, shifts: Array) -> tuple[Array, tuple]:
            """The gradient by the shifts, which are 0, is the one that a natural step needs."""
            batch = minibatch.reader(self.model(point), state, data)(data)
            expected = batch.observations.expected(
                batch.mean + shifts[0], batch.variance + shifts[1]
            )
            return -scale * expected.sum() - self._prior(point), (batch, expected)

        outputs = count_latents(self.space.template, data)
        both = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, (batch, expected)), (gradient, slopes) = both(
            point, jnp.zeros((2, size, outputs), point.dtype)
        )
        derivatives = expected, -slopes[0] / scale, 2 * slopes[1] / scale
        rate = (
            minibatch.usual_rate(size, state)
            * jnp.maximum(jnp.asarray(pace, point.dtype), 1 / 8)
            * self._taper(step)
        )
        moved = minibatch.natural_step(state, batch, derivatives, scale, rate)
        return value + state.divergence(), gradient, None, Stream(moved, row)
