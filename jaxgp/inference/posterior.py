"""The posterior: factorised once, immutable, and a pytree."""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from jaxgp import arrays
from jaxgp.arrays import beside
from jaxgp.data import Data, bucket, in_order, locate, observe
from jaxgp.inference import paths
from jaxgp.inference.evidence import pose, prepare, require_success
from jaxgp.kernels.base import terms
from jaxgp.model import GP, count
from jaxgp.parameters import evolve
from jaxgp.solvers.base import State


class Prediction(NamedTuple):
    """A mean and a variance for each point, or a covariance matrix under `full_cov`."""

    mean: Array
    variance: Array


class Posterior(eqx.Module):
    """A Gaussian process conditioned on data. Made by `posterior` or `optimize_hyperparams`.

    Attributes:
        gp: The model.
        data: The observations, followed by any spare rows.
        state: The solver's factorisation.
        used: How many rows are in use, or None if there are no spare ones.
        columns: The names of the columns, if X was a data frame.
    """

    gp: GP
    data: Data
    state: State
    used: Array | None = None
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)

    @property
    def jitter(self) -> Array:
        """What had to be added to the diagonal; 0 when nothing had."""
        return self.state.jitter

    @property
    def log_marginal_likelihood(self) -> Array:
        """The evidence of the data. It is NaN if conditioning failed under tracing."""
        return self.state.evidence

    @property
    def capacity(self) -> int:
        """How many rows fit before any shape changes."""
        return self.data.X.shape[-2]

    @property
    def size(self) -> Array | int:
        """How many rows have been given, masked ones included."""
        return self.capacity if self.used is None else self.used

    @property
    def overflowed(self) -> Array | bool:
        """Whether a traced `update` ran out of capacity, which makes every result NaN."""
        return self.size > self.capacity

    def _locate(self, X: ArrayLike | None) -> Array:
        if self.data.X.ndim > 2:
            raise ValueError("This is a batch of posteriors. Call it under jax.vmap.")
        return self._in_use(self.data.X) if X is None else locate(X, self.data, self.columns)

    def _in_use(self, rows: Array) -> Array:
        """Drops the spare rows, unless their number is traced."""
        return rows if self.used is None or arrays.is_traced(self.used) else rows[: int(self.used)]

    def mean(self, X: ArrayLike | None = None) -> Float[Array, " m"]:
        """The posterior mean alone, in O(n) a point. Without X, at the training points."""
        return _mean(self, self._locate(X))

    def predict(
        self, X: ArrayLike | None = None, *, full_cov: bool = False, include_noise: bool = False
    ) -> Prediction:
        """The mean and variance of the latent function, in O(n²) a point.

        Args:
            X: Test points, of shape `(m,)` or `(m, d)`. By default, the training points.
            full_cov: Return the `(m, m)` covariance in place of the variances.
            include_noise: Add the model's noise, to predict a new observation.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> mean, variance = jaxgp.posterior(gp, [0.0], [2.0]).predict([0.0])
        >>> round(mean.item(), 6), round(variance.item(), 6)
        (1.0, 0.5)
        """
        return _predict(self, self._locate(X), bool(full_cov), bool(include_noise))

    def sample(self, key: Array, X: ArrayLike | None = None, num: int = 1) -> Float[Array, "num m"]:
        """Joint draws of the latent function, in O(m³) with the default solver."""
        return _sample(self, key, self._locate(X), count(num))

    def sample_paths(self, key: Array, num: int = 1) -> "Paths":
        """Draws of the latent function that can be evaluated anywhere, and differentiated.

        Each is a random-feature draw from the prior, moved onto the data by the exact update. The
        result maps `(m, d)` points to `(num, m)` values, in time linear in m.
        """
        return Paths(self, key, _path_updates(self, key, count(num)), count(num))

    def components(self, X: ArrayLike | None = None) -> dict[str, Prediction]:
        """The prediction of each term of a sum kernel, and of the prior mean.

        The keys are "mean", and each term's position and type, as in "0: RBF". The means add up to
        the prediction. The variances do not, since the terms are correlated given the data.
        """
        names = [f"{i}: {type(term).__name__}" for i, term in enumerate(terms(self.gp.kernel))]
        return dict(zip([*names, "mean"], _components(self, self._locate(X)), strict=True))

    def loo(self) -> Prediction:
        """The mean and variance, noise included, of each observation given all the others.

        Masked rows are NaN. So are spare rows, which are kept only when the posterior is traced.
        """
        return Prediction(*map(self._in_use, _loo(self)))

    def update(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        y_var: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> "Posterior":
        """The posterior with more rows and the same hyperparameters, in O(n²) a row.

        Shapes stay the same within `capacity`, so this works inside `lax.scan`. Past it, a bare
        call enlarges the posterior, and a traced one sets `overflowed`. One row may be given as a
        point and a number.
        """
        points, y = arrays.as_real(in_order(X, self.columns), "X"), arrays.as_real(y, "y")
        if y.ndim == 0:
            points, y = points.reshape(1, -1), y.reshape(1)
            mask = None if mask is None else arrays.as_real(mask, "mask").reshape(1)
        new = observe(points, y, y_var, mask, like=self.data)
        for name, ours, theirs in (("X", self.data.X, new.X), ("y", self.data.y, new.y)):
            if ours.shape[1] != theirs.shape[1]:
                raise ValueError(
                    f"{name} has {theirs.shape[1]} columns, but the posterior has {ours.shape[1]}."
                )
        capacity = self.capacity
        if not arrays.is_traced(self.used) and self.used is not None and int(self.used) > capacity:
            raise ValueError("This posterior lost rows when a traced update outgrew its capacity.")
        if not arrays.is_traced(self.used) and (size := int(self.size) + len(new.X)) > capacity:
            capacity = size if arrays.is_traced(self, new) else bucket(size)
        elif len(new.X) > capacity:
            raise ValueError(f"{len(new.X)} more rows cannot fit in a capacity of {capacity}.")
        self.gp.solver.check(capacity, new.X.dtype)
        data, state, used = _update(self, new, capacity)
        require_success(self.gp, state.evidence)
        is_full = self.used is None and arrays.is_traced(self, new)
        return Posterior(self.gp, data, state, None if is_full else used, self.columns)


class Paths(eqx.Module):
    """Sample paths of a posterior: a pytree, and a function from X to `(num, m)`."""

    posterior: Posterior
    key: Array
    updates: State
    num: int = eqx.field(static=True)

    def __call__(self, X: ArrayLike) -> Float[Array, "num m"]:
        return _evaluate_paths(self, self.posterior._locate(X))


def _shaped(values: Array) -> Array:
    """Drops the axis of outputs if there is only one."""
    return values[..., 0] if values.shape[-1] == 1 else values


def _prior_mean(posterior: Posterior, X: Array) -> Array:
    """The prior mean, in the caller's units. It is NaN if conditioning failed."""
    data = posterior.data
    mean = posterior.gp.framed(data).mean_at(X, data.y.shape[1]) + _poison(posterior)
    return mean if data.level is None else mean + data.level


def _poison(posterior: Posterior) -> Array:
    return jnp.where(jnp.isnan(posterior.state.evidence), jnp.nan, 0).astype(posterior.data.X.dtype)


def _prediction(posterior: Posterior, mean: Array, spread: Array) -> Prediction:
    spread = jnp.broadcast_to(spread, (*spread.shape[:-1], mean.shape[-1])) + _poison(posterior)
    return Prediction(_shaped(mean), _shaped(spread))


@jax.jit
def _mean(posterior: Posterior, X: Array) -> Array:
    _, problem = pose(posterior.gp, posterior.data)
    return _shaped(posterior.state.mean(problem, X) + _prior_mean(posterior, X))


@partial(jax.jit, static_argnums=(2, 3))
def _predict(posterior: Posterior, X: Array, full_cov: bool, include_noise: bool) -> Prediction:
    _, problem = pose(posterior.gp, posterior.data)
    mean, spread = posterior.state.predict(problem, X, full_cov=full_cov)
    spread = spread[..., None]
    if include_noise:
        noise = posterior.gp.framed(posterior.data).noise_at(X)
        spread += jnp.eye(len(X), dtype=X.dtype)[..., None] * noise if full_cov else noise
    return _prediction(posterior, mean + _prior_mean(posterior, X), spread)


@partial(jax.jit, static_argnums=3)
def _sample(posterior: Posterior, key: Array, X: Array, num: int) -> Array:
    _, problem = pose(posterior.gp, posterior.data)
    return _shaped(posterior.state.sample(problem, key, X, num) + _prior_mean(posterior, X))


@partial(jax.jit, static_argnums=2)
def _path_updates(posterior: Posterior, key: Array, num: int) -> State:
    solver, problem = pose(posterior.gp, posterior.data)
    return paths.updates(solver, problem, posterior.state, key, num)


@jax.jit
def _evaluate_paths(drawn: Paths, X: Array) -> Array:
    _, problem = pose(drawn.posterior.gp, drawn.posterior.data)
    values = paths.evaluate(problem, drawn.updates, drawn.key, drawn.num, X)
    return _shaped(values + _prior_mean(drawn.posterior, X))


@jax.jit
def _components(posterior: Posterior, X: Array) -> list[Prediction]:
    _, problem = pose(posterior.gp, posterior.data)
    parts = [
        posterior.state.predict(problem, X, term=term) for term in range(len(terms(problem.kernel)))
    ]
    zeros = jnp.zeros_like(parts[0][0])
    parts.append((zeros + _prior_mean(posterior, X), zeros[:, 0]))
    return [_prediction(posterior, mean, variance[:, None]) for mean, variance in parts]


@jax.jit
def _loo(posterior: Posterior) -> Prediction:
    _, problem = pose(posterior.gp, posterior.data)
    mean, variance = posterior.state.leave_one_out(problem)
    mean, variance = mean + _prior_mean(posterior, problem.X), variance[:, None]
    observed = posterior.data.observed()
    return _prediction(posterior, *(jnp.where(observed, a, jnp.nan) for a in (mean, variance)))


@partial(jax.jit, static_argnums=2)
def _update(posterior: Posterior, new: Data, capacity: int) -> tuple[Data, State, Array]:
    start, added = jnp.asarray(posterior.size, jnp.int32), len(new.X)
    old, new = posterior.data.padded(capacity), new.padded(added)
    if old.y_var is not None or new.y_var is not None:
        old, new = (d if d.y_var is not None else _without_variances(d) for d in (old, new))

    data = old.map_rows(
        lambda rows, more: lax.dynamic_update_slice_in_dim(rows, more, start, 0), new
    )
    state = posterior.state.extended(*pose(posterior.gp, data), start, added)
    failed = (start + added > capacity) | jnp.isnan(posterior.state.evidence)
    return data, evolve(state, evidence=jnp.where(failed, jnp.nan, state.evidence)), start + added


def _without_variances(data: Data) -> Data:
    return evolve(data, y_var=jnp.zeros_like(data.y[:, :1]))


@jax.jit
def _condition(gp: GP, data: Data) -> tuple[Data, State]:
    solver, problem = pose(gp, data)
    return data, solver.condition(problem)


def condition(gp: GP, data: Data, used: int | None, columns: tuple[str, ...] | None) -> Posterior:
    """`posterior` for data that is already checked. A failure leaves NaN in it."""
    size = None if used is None else jnp.asarray(np.int32(used))
    data, state = _condition(gp, data)
    return Posterior(gp, data, state, size, columns)


def posterior(
    gp: GP,
    X: ArrayLike,
    y: ArrayLike,
    *,
    y_var: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    capacity: int | None = None,
) -> Posterior:
    """Conditions a model on data: by default a Cholesky factorisation and `cho_solve`, n³/3 flops.

    Args:
        gp: The model.
        X: The inputs, of shape `(n,)` or `(n, d)`.
        y: The outputs, of shape `(n,)` or `(n, p)`.
        y_var: Known noise variances, added to the model's own.
        mask: True where y is observed. What lies under a false entry has no effect.
        capacity: Room for this many rows, so that `update` changes no shape.
    """
    data, used = prepare(gp, X, y, y_var, mask), None
    if capacity is not None:
        used = len(data.X)
        if not isinstance(capacity, int | np.integer) or capacity < used:
            raise ValueError(
                f"capacity must be a whole number, at least {used}, but is {capacity}."
            )
        gp.solver.check(capacity, data.X.dtype)
        data = data.padded(capacity)
    result = condition(gp, beside(data, X, y), used, arrays.column_names(X))
    require_success(gp, result.state.evidence)
    return result
