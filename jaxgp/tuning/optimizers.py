"""Optax transformations that know when to stop, stay within bounds, and keep their best point.

Both minimise, and take one evaluation a step. The parameters that they lead to are the next point
to try; the answer is `state.best`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxgp.linalg.primitives import matmul, native_cholesky, native_solve

STATUSES = ("max_steps", "converged", "stalled", "non_finite", "interrupted")
RUNNING, CONVERGED, STALLED, NON_FINITE, INTERRUPTED = range(len(STATUSES))


class Progress(NamedTuple):
    """The best point so far, its loss, an index into `STATUSES`, and the method's own state."""

    best: Array
    loss: Array
    status: Array
    memory: Any


class _Model(NamedTuple):
    """The local model of the loss, around the best point."""

    gradient: Array
    curvature: Array | None
    steps: Array
    changes: Array
    radius: Array
    promised: Array


def _select(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _start(params: Array, memory: Any) -> Progress:
    return Progress(params, jnp.array(jnp.inf, params.dtype), jnp.int32(RUNNING), memory)


def _can_move(point: Array, gradient: Array, lower: Array, upper: Array) -> Array:
    return ~((point <= lower) & (gradient > 0) | (point >= upper) & (gradient < 0))


def _direction(model: _Model, free: Array, radius: Array, strides: Array) -> Array:
    """The L-BFGS direction, with the damped curvature as its first guess of the Hessian."""
    gradient, steps, changes = (free * a for a in (model.gradient, model.steps, model.changes))
    products = jnp.sum(steps * changes, axis=1)
    weights = jnp.where(products > 0, 1 / products, 0)
    info = jnp.finfo(gradient.dtype)

    def precondition(vector: Array) -> Array:
        if model.curvature is None:
            steepest = radius / (jnp.max(jnp.abs(strides * gradient)) + info.tiny)
            secant = products[0] / jnp.sum((strides * changes[0]) ** 2)
            return vector * strides**2 * jnp.where(products[0] > 0, secant, steepest)
        # This damping holds each coordinate's step near the radius, and vanishes at an optimum.
        own = jnp.abs(jnp.diagonal(model.curvature))
        damping = jnp.abs(gradient) / radius + 100 * info.eps * own + 1e-8
        matrix = jnp.where(free[:, None] & free, model.curvature, 0) + jnp.diag(damping)
        U = native_cholesky(matrix).T
        solved = native_solve(U, native_solve(U, vector[None], transpose=False), transpose=True)[0]
        return jnp.where(jnp.isfinite(solved).all(), solved, vector / (own + damping))

    def remove(vector: Array, pair: tuple) -> tuple[Array, Array]:
        step, change, weight = pair
        amount = weight * matmul(step, vector)
        return vector - amount * change, amount

    def restore(vector: Array, pair: tuple) -> tuple[Array, None]:
        step, change, weight, amount = pair
        return vector + step * (amount - weight * matmul(change, vector)), None

    vector, amounts = lax.scan(remove, gradient, (steps, changes, weights))
    pairs = (steps, changes, weights, amounts)
    return -lax.scan(restore, precondition(vector), pairs, reverse=True)[0]


def quasi_newton(
    lower: Array,
    upper: Array,
    tolerance: Array,
    strides: Callable[[Array], Array],
    *,
    curved: bool,
    first_radius: float = 1.5,
) -> optax.GradientTransformationExtraArgs:
    """Damped quasi-Newton steps within a trust region and a box.

    `update` takes the loss as `value` and, if `curved`, a positive semi-definite stand-in for its
    Hessian as `curvature`; recent secant pairs correct that. Without one, `strides` gives
    the scale of each coordinate at a point. A step that does not lower the loss is taken back.
    It has converged when the next step promises less than `tolerance`, or no step helps and it
    promises less than `update`'s `resolution`.
    """
    largest = 2.0

    def init(params: Any) -> Progress:
        pairs = jnp.zeros((3 if curved else 20, len(params)), params.dtype)
        curvature = jnp.zeros((len(params),) * 2, params.dtype) if curved else None
        one = jnp.ones((), params.dtype)
        return _start(params, _Model(0 * params, curvature, pairs, pairs, first_radius * one, one))

    def update(
        gradient: Any,
        state: Any,
        params: Any = None,
        *,
        value: Array,
        curvature: Any = None,
        resolution: Any = 0.0,
        **_: Any,
    ) -> tuple[Array, Progress]:
        old: _Model = state.memory
        first = jnp.isinf(state.loss)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        step, change = params - state.best, gradient - old.gradient
        length, eps = jnp.max(jnp.abs(step)), jnp.finfo(value.dtype).eps
        # A gain that rounding could hide is taken from the gradients at the step's two ends.
        seen, implied = state.loss - value, -matmul(step, gradient - change / 2)
        is_hidden = jnp.maximum(jnp.abs(seen), jnp.abs(implied)) < 100 * eps * jnp.abs(value)
        gain = jnp.where(is_hidden, implied, seen)
        better = finite & (gain > 0)

        # Over a long step the curvature changes, and the one given at its end is the better guide.
        is_local = ~better | (length < 0.7) if curved else True
        remember = finite & (matmul(step, change) > 0) & is_local
        steps, changes = (
            jnp.where(
                remember, jnp.concatenate([new[None], past[:-1]]), 0 * past if curved else past
            )
            for new, past in ((step, old.steps), (change, old.changes))
        )
        radius = jnp.where(
            gain > 0.25 * old.promised, jnp.minimum(2 * old.radius, largest), old.radius
        )
        radius = jnp.where(first, old.radius, jnp.where(better, radius, length / 3))
        best, loss, gradient, curvature = _select(
            better,
            (params, jnp.minimum(value, state.loss), gradient, curvature),
            (state.best, state.loss, old.gradient, old.curvature),
        )
        model = _Model(gradient, curvature, steps, changes, radius, old.promised)

        free = _can_move(best, gradient, lower, upper)
        scales = strides(best)
        wish = _direction(model, free, radius, scales)
        move = wish * jnp.minimum(1, radius / jnp.max(jnp.abs(wish)))
        target = jnp.clip(best + move, lower, upper)
        promised = -0.5 * matmul(gradient, move)

        # What is left to gain, judged apart from a radius that failed steps may have shrunk.
        if curved:
            plain = model._replace(steps=steps[:0], changes=changes[:0])
            wish = _direction(plain, free, jnp.asarray(largest), scales)
        outlook = -0.5 * matmul(gradient, wish)
        is_flat = (
            outlook if curved else jnp.sum(jnp.abs(free * scales * gradient))
        ) < 10 * tolerance
        settled = (promised < tolerance) & (is_flat | better & (gain < tolerance) & (radius >= 1))
        # Steps too short to change the loss show how much of it is rounding error.
        stuck = ~better & (old.promised < tolerance) & (radius < 1e-2)
        rounding = jnp.abs(seen) + eps * jnp.abs(loss)
        drowned = finite & (outlook < jnp.maximum(10 * rounding, 1e-2 + resolution))
        status = jnp.select(
            [jnp.isinf(loss), settled | stuck & drowned, stuck],
            [NON_FINITE, CONVERGED, STALLED],
            RUNNING,
        )
        model = model._replace(promised=promised)
        return target - params, Progress(best, loss, status.astype(jnp.int32), model)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def full_update(
    optimizer: Any, gradient: Any, state: Any, params: Any, value: Array, loss: Callable
) -> tuple:
    """`optimizer.update`, given whichever it takes of all that optax's optimisers may ask for."""

    def value_fn(params: Any, obj_fn: Any = None, grad_fn: Any = None) -> Array:
        return loss(params)  # A line search hands on the arguments that it has no use for.

    extras = {"value": value, "grad": gradient, "value_fn": value_fn, "obj_fn": loss}
    extras["grad_fn"] = lambda params, _: jax.grad(loss)(params)
    taken = inspect.signature(optimizer.update).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in taken.values()):
        extras = {name: extra for name, extra in extras.items() if name in taken}
    return optimizer.update(gradient, state, params, **extras)


class _Halving(NamedTuple):
    plateau: Any
    last_best: Array
    has_ended: Array


def halving(window: int, least_gain: float) -> optax.GradientTransformationExtraArgs:
    """Halves the steps whenever a window's mean loss fails to gain this much on the best one's.

    It ends at the fifth halving, or at the first after it since which little has been gained.
    """
    inner = optax.contrib.reduce_on_plateau(
        0.5, 1, rtol=0, atol=least_gain, accumulation_size=window
    )

    def init(params: Any) -> _Halving:
        plateau: Any = inner.init(params)
        return _Halving(plateau, plateau.best_value, jnp.array(False))

    def update(updates: Any, state: Any, params: Any = None, *, value: Array, **_: Any) -> tuple:
        updates, plateau = inner.update(updates, state.plateau, params, value=value)
        now: Any = plateau
        is_halved = now.scale < state.plateau.scale
        is_spent = state.last_best - now.best_value < 5 * least_gain
        has_ended = is_halved & (now.scale <= 2**-5) & is_spent
        return updates, _Halving(
            now, jnp.where(is_halved, now.best_value, state.last_best), has_ended
        )

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def pace(state: Progress) -> Array:
    """What `halving` has left of the steps of a `guarded` optimiser."""
    return state.memory[0][-1].plateau.scale


def guarded(
    optimizer: optax.GradientTransformation,
    lower: Array,
    upper: Array,
    tolerance: Array,
    unravel: Callable[[Array], Any],
    plateaus: optax.GradientTransformationExtraArgs | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A user's optimiser, held in a box and taken back from non-finite points.

    It sees the parameters as `unravel` lays them out. It has converged when no entry of the
    gradient that could be followed is above √`tolerance`.

    A noisy loss comes with `plateaus`, from `halving`, which says when it has converged. Its lowest
    value is mostly luck, so the best point is the latest, and its loss a running mean.
    """
    inner, noisy = optax.with_extra_args_support(optimizer), plateaus is not None
    if plateaus is not None:
        inner = optax.chain(inner, plateaus)

    def ravel(tree: Any) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    def init(params: Any) -> Progress:
        return _start(params, (inner.init(unravel(params)), jnp.ones((), params.dtype)))

    def update(
        gradient: Any, state: Any, params: Any = None, *, value: Array, value_fn: Callable, **_: Any
    ) -> tuple[Array, Progress]:
        memory, caution = state.memory
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        smoothed = jnp.where(
            noisy & jnp.isfinite(state.loss), 0.9 * state.loss + 0.1 * value, value
        )
        best, loss = _select(finite & (noisy | (value < state.loss)), (params, smoothed), state[:2])
        gradient = gradient * _can_move(params, gradient, lower, upper)

        def loss_of(tree: Any) -> Array:
            return value_fn(jnp.clip(ravel(tree), lower, upper))

        updates, advanced = full_update(
            inner, unravel(gradient), memory, unravel(params), value, loss_of
        )
        target = jnp.clip(params + caution * ravel(updates), lower, upper)
        sound = finite & jnp.isfinite(target).all()
        flat = finite & (jnp.max(gradient**2) < tolerance) & (value < loss + tolerance)
        flat = advanced[-1].has_ended if noisy else flat
        status = jnp.select(
            [jnp.isinf(loss), flat, caution < 1e-6], [NON_FINITE, CONVERGED, STALLED], RUNNING
        )
        advanced = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), advanced, memory
        )
        target, memory = _select(
            sound, (target, (advanced, caution)), (best, (memory, caution / 2))
        )
        return target - params, Progress(best, loss, status.astype(jnp.int32), memory)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
