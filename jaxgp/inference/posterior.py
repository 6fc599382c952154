"""The posterior: factorised once, immutable, and a pytree."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp.data import Data, Schema, arrays, padded_size, rounding
from jaxgp.data.door import Table, as_arguments, locate, require_shape, tabulate
from jaxgp.data.frames import require_aligned
from jaxgp.data.groups import as_sets
from jaxgp.data.padding import at_shared_size, on_host
from jaxgp.functions import Code, bound, code_of, frozen, thawed
from jaxgp.inference import programs
from jaxgp.inference.evidence import has_failed, require_success
from jaxgp.inference.minibatch import InducingValues
from jaxgp.inference.problems import count_latents
from jaxgp.inference.programs import Conditioned, Prediction
from jaxgp.kernels.base import terms
from jaxgp.kernels.derivatives import require_smooth, too_rough
from jaxgp.likelihoods.base import new_arguments
from jaxgp.linalg import boundary, meshes
from jaxgp.model import GP, active_rows, admit_table, checked, count, surveyed
from jaxgp.modules import Module, assemble, evolve, pytree_method
from jaxgp.parameters import as_given
from jaxgp.precision import Program, exemplar, for_caller, has_x64, is_bare, on_device, to_host
from jaxgp.solvers import PathwiseUpdate

# So that a function that returns one can be exported.
jax.export.register_namedtuple_serialization(Prediction, serialized_name="jaxgp.Prediction")


def _by_rows(method: Callable) -> Any:
    """A `pytree_method` on test points, which stay divided among devices if they are given so."""

    @functools.wraps(method)
    def run(self: "Posterior", X: Any = None, *args: Any, **options: Any) -> Any:
        split = meshes.split_over(X)
        if not split or options.get("full_cov"):
            return method(self, X, *args, **options)
        if not arrays.is_traced(X):
            self._locate(X)  # Each device's share is traced, and cannot be checked.

        def of_share(self: "Posterior", X: Array, args: tuple, rows: dict) -> Any:
            return method(self, X, *args, **options | rows)

        rows = {name: value for name, value in options.items() if np.ndim(value)}
        return meshes.divided(of_share, split, (None, 0, 0, 0), self, X, args, rows)

    return pytree_method(run)


class Posterior(Conditioned):
    """A Gaussian process conditioned on data. Made by `posterior` or `optimize_hyperparams`.

    With p outputs, every result has a last axis of length p.

    Attributes:
        prior: The model, in the dtype of the computation, and with its functions as they were
            when it was made. `gp` is the one to go on with.
        data: The observations, followed by any spare rows.
        solution: The solver's factorisation, and any sites.
        active: The rows that were factorised, if masked ones were left out.
        used: How many rows are in use, or None if there are no spare ones.
        schema: The names, units and levels of the columns, unless X and y were plain arrays.
        exemplar: An empty array of the data's kind, JAX or NumPy, for calls that are given none.
        code: The user's own functions and priors.
    """

    used: Array | None = None
    schema: Schema | None = eqx.field(static=True, default=None)
    exemplar: Any = None
    code: Code = eqx.field(static=True, default=())
    active: Data | None = None

    @staticmethod
    def from_data(
        gp: GP,
        data: Data,
        size: Any = None,
        columns: tuple[str, ...] | None = None,
        values: InducingValues | None = None,
    ) -> "Posterior":
        """A model conditioned on the `data`, `size` and `columns` of a posterior, or of a batch.

        The data is not checked again, as `posterior` would check it. One that was learned from
        minibatches also needs its `solution.values`.
        """
        dtype, X, mask = gp.compute_dtype, data.X, data.mask
        schema = gp.schema or (Schema.named(columns) if columns else None)
        if X.ndim == 2:
            X = rounding.cast_points(X, dtype, "X", None if mask is None else mask.any(axis=1))
        data = jax.tree.map(lambda a: rounding.cast(a, dtype), evolve(data, X=X, mask=None))
        freeze = functools.partial(frozen, shape=data.shape or X.shape[-1:], dtype=dtype)
        for _ in X.shape[:-2]:
            freeze = jax.vmap(freeze)
        with jax.enable_x64(has_x64(dtype)):
            model = evolve(freeze(gp), schema=schema and schema.anonymous())
        parts = model, code_of(gp), evolve(data, mask=mask)
        if values is None:
            result = condition(*parts, None, None, schema, ())
        else:
            result = from_values(*parts[:2], placed(parts[2]), values, schema, ())
        require_success(gp, result.solution.evidence)
        return evolve(result, used=None if size is None else jnp.asarray(size))

    @property
    def gp(self) -> GP:
        """The model."""
        return evolve(as_given(thawed(self.prior, self.code)), schema=self.schema)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of X's columns, if it was a table."""
        return self.schema.inputs.names if self.schema else None

    @property
    def jitter(self) -> Array:
        """What had to be added to the diagonal; 0 when nothing had."""
        return for_caller(self.solution.jitter, self.exemplar)

    @property
    def log_marginal_likelihood(self) -> Array:
        """The evidence of the data. It is NaN if conditioning failed under tracing."""
        return for_caller(self.solution.evidence, self.exemplar)

    @property
    def diagnostics(self) -> dict[str, Array]:
        """How good an approximation is. It is empty for exact inference.

        `Inducing` gives the `gap` to an upper bound on the evidence; `Iterative` its `residual`,
        `iterations` and `converged`; `Variational` its `natural_gradient_steps` and `converged`;
        and `Laplace` its `newton_steps` and `converged`.
        """
        return for_caller(self.solution.diagnostics, self.exemplar)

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

    def _run(self, program: Program, *args: Any, given: tuple | None = (None,)) -> Any:
        """A program's results, in the form for a caller who has given these data."""
        dtype = self.prior.compute_dtype
        if self.solution.evidence.dtype != dtype:
            raise ValueError(
                f"This posterior was made in {dtype}, and has since become "
                f"{self.solution.evidence.dtype}, as NumPy arrays do when they enter JAX with x64 "
                "off. Pass it on as it was made, or use jaxgp.save or pickle."
            )
        if given is not None and given[0] is None:
            given = (self.exemplar,)
        data = self.data if self.active is None else self.active
        model = assemble(Conditioned, prior=self.prior, data=data, solution=self.solution)
        return program(dtype, model, *args, given=given)

    def _at(
        self,
        program: Program,
        rows: tuple,
        *args: Any,
        given: tuple,
        axes: Callable = lambda _: (0,),
    ) -> Any:
        """`_run`, for a program that takes test points, and gives results for each."""
        return at_shared_size(
            lambda *rows: self._run(program, *rows, *args, given=given), rows, axes
        )

    def _with_all_rows(self) -> "Posterior":
        return condition(self.prior, self.code, self.data, None, None, self.schema, ())

    def _locate(self, X: ArrayLike | None) -> Array:
        if self.data.X.ndim > 2:
            raise ValueError("This is a batch of posteriors. Call it under jax.vmap.")
        if X is None:
            return self._in_use(self.data.X)
        points = locate(X, self.data, self.schema)
        self._require_usable(points, None)
        return points

    def _require_usable(self, X: Array, mask: Array | None) -> None:
        bound(self.prior, (self.schema or self.prior.schema or Schema()).inputs, X, mask)

    def _in_use(self, rows: Array) -> Array:
        """Drops the spare rows, unless their number is traced."""
        if self.used is None or arrays.is_traced(self.used):
            return rows
        used = int(to_host(self.used))
        return rows[:used] if arrays.is_traced(rows) else on_host(lambda a: a[:used], rows)

    def _checked(self, result: Any) -> Any:
        """Raises in a bare call if a solver's iterations have left NaN in the result."""
        if self.prior.solver.cost.iterates:
            require_success(self.prior, jax.tree.leaves(result)[-1])
        return result

    def _with_moments(self, result: Prediction, means: Array) -> Prediction:
        """Raises in a bare call if the moments of y could not be found from a user's density."""
        if (
            not self.prior.is_gaussian
            and has_failed(means)
            and not has_failed(self.solution.evidence)
        ):
            raise ValueError(
                f"The mean of y cannot be found from {self.gp.likelihood!r}, whose density does "
                "not sum to 1. Include its normalising constant, or subclass Likelihood and define "
                "conditional_moments."
            )
        return result

    def _observe(self, X: Any, y: Any, y_var: Any, mask: Any, arguments: dict) -> Data:
        """New rows, checked against the old. One row may be given without its axis."""
        given = X, y
        points, y, y_var, mask, schema = tabulate(X, y, y_var, mask, self.schema, is_new=False)
        is_one_row = y.ndim == (self.data.y.shape[1] > 1) and (points.ndim < 2 or len(points) == 1)
        is_one_row |= y.ndim == (self.data.y.shape[1] > 1) and points.shape == self.data.shape
        if is_one_row and (y.ndim == 0 or points.size == self.data.X.shape[1]):
            points, y = points.reshape(1, -1), y[None]
            y_var, mask = (
                None if value is None else arrays.as_real(value, name).reshape(1, -1)
                for name, value in (("y_var", y_var), ("mask", mask))
            )
        arguments = new_arguments(self.prior.likelihood, arguments, required=True)
        new = checked(self.prior, Table(points, y, y_var, mask, schema), given, arguments)
        require_shape(new.shape, self.data)
        for name, ours, theirs in (("X", self.data.X, new.X), ("y", self.data.y, new.y)):
            if ours.shape[1] != theirs.shape[1]:
                raise ValueError(
                    f"{name} has {theirs.shape[1]} columns, but the posterior has {ours.shape[1]}."
                )
        self._require_usable(new.X, new.mask)
        return evolve(new, shape=self.data.shape)

    @_by_rows
    def mean(self, X: ArrayLike | None = None) -> Float[Array, " m"]:
        """The posterior mean alone, in O(n) a point. Without X, at the training points."""
        return self._at(programs.mean, (self._locate(X),), given=(X,))

    @_by_rows
    def predict(
        self, X: ArrayLike | None = None, *, full_cov: bool = False, include_noise: bool = False
    ) -> Prediction:
        """The mean and variance of the latent function, in O(n²) a point.

        Args:
            X: Test points, of shape `(m,)` or `(m, d)`. By default, the training points.
            full_cov: Return the `(m, m)` covariance in place of the variances. It is `(m, m, p)`
                for independent outputs, and `(m, p, m, p)` for correlated ones.
            include_noise: Add the model's noise, to predict a new observation.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> mean, variance = jaxgp.posterior(gp, [0.0], [2.0]).predict([0.0])
        >>> round(mean.item(), 6), round(variance.item(), 6)
        (1.0, 0.5)
        """
        if include_noise and not self.prior.is_gaussian:
            raise ValueError("include_noise is for Gaussian noise. Use predict_observation.")
        flags = bool(full_cov), bool(include_noise)

        def axes(count: int) -> tuple[int, ...]:
            is_covariance = count > 1 + (count_latents(self.prior, self.data) > 1)
            return (0, 1 + (count == 4)) if is_covariance else (0,)

        found = self._at(programs.predict, (self._locate(X),), *flags, given=(X,), axes=axes)
        return self._checked(found)

    @_by_rows
    def predict_observation(self, X: ArrayLike | None = None, **arguments: ArrayLike) -> Prediction:
        """The mean and variance of a new y, under any likelihood.

        For two labels the mean is P(1), and with `Categorical` each class's probability.

        A per-row argument of the likelihood, such as `exposure=`, is as given here, or else the
        likelihood's own if that is one number, or else its default.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> round(posterior.predict_observation([0.0]).variance.item(), 6)
        1.5
        """
        points = self._locate(X)
        found = new_arguments(self.prior.likelihood, arguments, required=False)
        found = as_arguments(found, len(points), self.data.y.shape[1], points.dtype)
        result = self._checked(self._at(programs.observation, (points, found), given=(X,)))
        return self._with_moments(result, result.mean)

    @_by_rows
    def log_predictive_density(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        y_var: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        **arguments: ArrayLike,
    ) -> Float[Array, " m"]:
        """log p(y | data) for each new observation on its own, and 0 where `mask` is false.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> round(posterior.log_predictive_density([0.0], [1.0]).item(), 4)  # log N(1; 1, 1.5)
        -1.1217
        """
        new = self._observe(X, y, y_var, mask, arguments)
        return self._checked(self._at(programs.log_predictive, (new,), given=(X, y)))

    @_by_rows
    def gradient(self, X: ArrayLike | None = None) -> Prediction:
        """The mean and variance of each partial derivative of the latent function, as `(m, d)`.

        >>> gp = jaxgp.GP(kernels.RBF(lengthscale=2.0))
        >>> jaxgp.posterior(gp, [0.0], [0.0]).gradient([50.0]).variance.tolist()
        [[0.25]]
        """
        require_smooth(self.prior.kernel)
        result = self._at(programs.gradient, (self._locate(X),), given=(X,))
        if not self.prior.solver.cost.iterates and has_failed(result.variance):
            raise too_rough(self.prior.kernel)
        return self._checked(result)

    @pytree_method
    def total(self, X: ArrayLike, *, groups: Any = None, weights: Any = None) -> Prediction:
        """The mean and variance of Σᵢ wᵢ f(xᵢ), in one solve and with no `(m, m)` array.

        Args:
            X: The points.
            groups: A label for each. There is then a result for each label, in sorted order
                or in a categorical column's own.
            weights: One for each point, such as its area. By default 1.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> [a.item() for a in jaxgp.posterior(gp, [99.0], [0.0]).total([0, 0, 50])]
        [0.0, 5.0]
        """
        return self._sums(X, groups, weights, normalise=False)

    @pytree_method
    def average(self, X: ArrayLike, *, groups: Any = None, weights: Any = None) -> Prediction:
        """`total`, with each group's weights scaled to add up to 1: block kriging."""
        return self._sums(X, groups, weights, normalise=True)

    def _sums(self, X: ArrayLike, groups: Any, weights: Any, *, normalise: bool) -> Prediction:
        require_aligned(X=X, groups=groups, weights=weights)
        points = self._locate(X)
        sets = as_sets(groups, weights, len(points), normalise=normalise)
        found = self._checked(self._run(programs.sums, points, *sets, given=(X,)))
        return Prediction(*(part[0] for part in found)) if groups is None else found

    def weights(self) -> Prediction:
        """With `WeightSpace`, the mean `(h,)` and covariance `(h, h)` of the features' weights."""
        return self._run(programs.weights)

    @pytree_method
    def sample(self, key: Array, X: ArrayLike | None = None, num: int = 1) -> Float[Array, "num m"]:
        """Joint draws of the latent function, in O(m³) with the default solver.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> posterior.sample(jax.random.key(0), [1.0, 2.0], num=3).shape
        (3, 2)
        """
        draws = self._run(programs.sample, key, self._locate(X), count(num), given=(X,))
        return self._checked(draws)

    def sample_paths(self, key: Array, num: int = 1) -> "Paths":
        """Draws of the latent function that can be evaluated anywhere, and differentiated.

        Each is a random-feature draw from the prior, moved onto the data by the exact update. The
        result maps `(m, d)` points to `(num, m)` values, in time linear in m.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> posterior.sample_paths(jax.random.key(0))([1.0, 2.0]).shape
        (1, 2)
        """
        update = self._run(programs.pathwise_update, key, count(num), given=None)
        return Paths(self, update, key, count(num))

    @_by_rows
    def components(self, X: ArrayLike | None = None) -> dict[str, Prediction]:
        """The prediction of each term of a sum kernel, and of the prior mean.

        The keys are "mean", and each term's position and type, as in "0: RBF". The means add up to
        the prediction. The variances do not, since the terms are correlated given the data.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> list(posterior.components([0.0]))
        ['0: RBF', 'mean']
        """
        names = [f"{i}: {type(term).__name__}" for i, term in enumerate(terms(self.prior.kernel))]
        parts = map(self._checked, self._at(programs.components, (self._locate(X),), given=(X,)))
        return dict(zip([*names, "mean"], parts, strict=True))

    def loo(self) -> Prediction:
        """The mean and variance, noise included, of each observation given all the others.

        Masked rows are NaN. So are spare rows, which are kept only when the posterior is traced.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> round(posterior.loo().variance.item(), 6)  # With no other rows, the prior.
        2.0
        """
        found = self._run(programs.loo, None if self.active is None else self.data.observed())
        is_checked = self.prior.solver.cost.iterates or not self.prior.is_gaussian
        if is_checked and not arrays.is_traced(found):
            seen, variance = map(to_host, (self.data.observed(), found.variance))
            self._with_moments(
                found, self._checked(np.where(seen, variance.reshape(len(seen), -1), 0))
            )
        return Prediction(*map(self._in_use, found))

    @pytree_method
    def update(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        y_var: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        **arguments: ArrayLike,
    ) -> "Posterior":
        """The posterior with more rows and the same hyperparameters: by default, in O(n²) a row.

        Shapes stay the same within `capacity`, so this works inside `lax.scan`. Past it, a bare
        call enlarges the posterior, and a traced one sets `overflowed`. One row may be given as a
        point and a number.

        >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
        >>> posterior = jaxgp.posterior(gp, [0.0], [2.0])
        >>> int(posterior.update(1.0, 3.0).size)
        2
        """
        new = self._observe(X, y, y_var, mask, arguments)
        capacity = self.capacity
        if self.active is not None:  # New rows follow the old, masked ones included.
            self = evolve(self, solution=self._with_all_rows().solution, active=None)
        if not arrays.is_traced(self.used) and self.used is not None and int(self.used) > capacity:
            raise ValueError("This posterior lost rows when a traced update outgrew its capacity.")
        if not arrays.is_traced(self.used) and (size := int(self.size) + len(new.X)) > capacity:
            capacity = size if arrays.is_traced(self, new) else padded_size(size)
        elif len(new.X) > capacity:
            raise ValueError(f"{len(new.X)} more rows cannot fit in a capacity of {capacity}.")
        old = evolve(self, prior=surveyed(self.prior, self.data, new))
        data, solution, used = old._run(programs.update, self.size, new, capacity, given=None)
        require_success(self.prior, solution.evidence)
        is_full = self.used is None and arrays.is_traced(self, new)
        return evolve(old, data=data, solution=solution, used=None if is_full else used)


class Paths(Module):
    """Sample paths of a posterior: a pytree, and a function from X to `(num, m)`."""

    posterior: Posterior
    update: PathwiseUpdate
    key: Array
    num: int = eqx.field(static=True)

    def __call__(self, X: ArrayLike) -> Float[Array, "num m"]:
        points = self.posterior._locate(X)
        values = self.posterior._at(
            programs.paths,
            (points,),
            self.update,
            self.key,
            self.num,
            given=(X,),
            axes=lambda _: (1,),
        )
        return self.posterior._checked(values)


def condition(
    gp: GP,
    code: Code,
    data: Data,
    used: int | None,
    capacity: int | None,
    schema: Schema | None,
    given: tuple,
    program: Program = programs.condition,
) -> Posterior:
    """`posterior` for a frozen model and checked data, or a batch. A failure leaves NaN in it."""
    size = None if used is None else np.int32(used)
    found, size = program(data.X.dtype, gp, data, size, int(capacity or data.X.shape[-2]))
    kind = exemplar(data.X.shape[:-2], *given)
    fields = {"used": size, "schema": schema, "exemplar": kind, "code": code, "active": None}
    return assemble(Posterior, **vars(found), **fields)


def placed(data: Data) -> Data:
    """The data on the device, with no copy on the way."""
    if not is_bare():
        return on_device(data, data.X.dtype)
    with boundary.settings(has_x64(data.X.dtype)):
        return jax.tree.map(
            lambda a: a if isinstance(a, Array) else jax.device_put(a, may_alias=False), data
        )


def from_values(
    gp: GP,
    code: Code,
    data: Data,
    values: InducingValues,
    schema: Schema | None,
    given: tuple,
    *,
    refine: bool = False,
) -> Posterior:
    """`condition`, for `placed` data and the posterior of the inducing values."""
    prior, solution = programs.from_values(gp.compute_dtype, gp, data, values, refine)
    fields = {"used": None, "schema": schema, "exemplar": exemplar((), *given), "code": code}
    return assemble(Posterior, prior=prior, data=data, solution=solution, active=None, **fields)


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

    >>> gp = jaxgp.GP(kernels.RBF(), noise_variance=1.0)
    >>> round(jaxgp.posterior(gp, [0.0], [2.0]).mean([0.0]).item(), 6)
    1.0
    """
    (model, data, schema), used = admit_table(gp, X, y, y_var, mask), None
    if capacity is not None:
        used = len(data.X)
        if not isinstance(capacity, int | np.integer) or capacity < used:
            raise ValueError(
                f"capacity must be a whole number, at least {used}, but is {capacity}."
            )
        if is_bare() and capacity <= 2**20:  # A solver may yet refuse a larger one.
            data = data.padded(capacity)
    active = active_rows(gp, data) if capacity is None else data
    result = condition(model, code_of(gp), active, used, capacity, schema, (X, y))
    if active is not data:
        result = evolve(result, data=on_device(data, data.X.dtype), active=result.data)
    require_success(gp, result.solution.evidence)
    return result
