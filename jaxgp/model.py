"""The model: hyperparameters and no data."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp import means
from jaxgp.data import Data, arrays
from jaxgp.data.door import Table, as_inputs, observe, tabulate
from jaxgp.data.schema import Schema, read
from jaxgp.functions import Function, bound, frozen
from jaxgp.kernels import Derivatives, Kernel
from jaxgp.kernels.base import flat_points
from jaxgp.kernels.outputs import count_outputs, stacked
from jaxgp.likelihoods import Gaussian, Likelihood
from jaxgp.marks import hyperparameter
from jaxgp.modules import evolve
from jaxgp.noise import Interpolated
from jaxgp.parameters import Parameterized, Point, count_own_outputs
from jaxgp.precision import as_dtype, default_dtype, program
from jaxgp.solvers import Dense, Solver, paths, protocols


class GP(Parameterized):
    """A Gaussian process prior with its noise: y = f(x) + ε, where f ~ GP(mean, kernel).

    Attributes:
        kernel: The covariance function.
        noise_variance: The variance of ε: a number, one for each output, or a function of one
            point. 0 is noise-free, and is never tuned.
        mean: A number, or a function of one point. `fixed(0.0)` is the textbook zero mean.
        solver: How to compute.
        likelihood: How y arises from f, if not with Gaussian noise.
        inference: How such a likelihood is approximated. None is `Variational()`.
        dtype: What to compute in, whatever JAX's x64 flag and the data's dtype are. None is
            float64, but on a TPU float32, which is quicker and refuses what it cannot hold.
        schema: The columns that a fitted model was given: their names, units and levels.

    >>> jaxgp.GP(kernels.RBF(lengthscale=2.0), noise_variance=0.1).noise_variance.item()
    0.1
    """

    kernel: Kernel
    noise_variance: Any = hyperparameter("noise")
    mean: Any = hyperparameter("level")
    solver: Solver = eqx.field(default=Dense(), kw_only=True)
    likelihood: Likelihood = eqx.field(default=Gaussian(), kw_only=True)
    inference: Any = eqx.field(default=None, kw_only=True)
    dtype: Any = eqx.field(static=True, default=None, kw_only=True, converter=as_dtype)
    schema: Schema | None = eqx.field(static=True, default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self.likelihood = Gaussian() if self.likelihood is None else self.likelihood
        for name, kind, example in (
            ("kernel", Kernel, "RBF()"),
            ("solver", Solver, "Dense()"),
            ("likelihood", Likelihood, "Bernoulli()"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(
                    f"{name} must be an object such as {name}s.{example}, "
                    f"but is {getattr(self, name)!r}."
                )
        is_method = isinstance(self.inference, Parameterized) and hasattr(self.inference, "sites")
        if not (self.inference is None or is_method):
            raise TypeError(
                f"inference must be Variational() or Laplace(), but is {self.inference!r}."
            )
        self.solver = protocols.suited_to(self.solver, self.kernel)
        if not self.likelihood.has_noise:
            given = getattr(self.noise_variance, "value", self.noise_variance)
            if not arrays.is_traced(given) and np.any(given):
                raise ValueError(
                    f"{self.likelihood!r} has no noise_variance. Leave it out, or for extra "
                    "scatter add kernels.White() to the kernel."
                )
            self.noise_variance = 0.0
        for name in ("noise_variance", "mean"):
            given = getattr(self, name)
            if callable(given) and not isinstance(given, means.Mean | Interpolated | Function):
                object.__setattr__(self, name, Function(given, {}))

    @property
    def is_gaussian(self) -> bool:
        """Whether the likelihood is."""
        return isinstance(self.likelihood, Gaussian)

    @property
    def compute_dtype(self) -> np.dtype:
        """`dtype`, or the platform's default."""
        return default_dtype() if self.dtype is None else self.dtype

    @property
    def full_kernel(self) -> Kernel:
        """The kernel as it is computed, with any categories encoded."""
        return self.kernel.with_levels(self.schema.inputs.counts()) if self.schema else self.kernel

    def with_solver(self, solver: Solver) -> Self:
        """The same model, marks and all, computed in another way."""
        return evolve(self, solver=GP(self.kernel, solver=solver).solver)

    def mean_at(self, X: Float[Array, "n d"], outputs: int) -> Float[Array, "n p"]:
        """The prior mean of each output, or of all, at each point."""
        if not isinstance(self.kernel, Derivatives):
            return _at(self.mean, X, outputs, "mean")
        values, back = jax.vjp(lambda X: _at(self.mean, X, outputs, "mean")[:, :1], X)
        return jnp.hstack([values, *back(jnp.ones_like(values))])

    def noise_at(self, X: Float[Array, "n d"], outputs: int) -> Float[Array, "n p"]:
        """The noise variance of each output, or of all, at each point."""
        return _at(self.noise_variance, X, outputs, "noise_variance")

    def sample(self, key: Array, X: ArrayLike, num: int = 1) -> Float[Array, "num m"]:
        """Joint draws of f from the prior, in O(m³) with the default solver."""
        points, inputs = read(X, "X", (self.schema or Schema()).inputs, is_new=True)
        points = arrays.beside(as_inputs(points, self.compute_dtype), X)
        model = bound(self, inputs, flat_points(self.kernel, points), None)
        model = evolve(model, schema=Schema(inputs).anonymous())
        model, points = (
            frozen(model, points.shape[1:], points.dtype),
            flat_points(self.kernel, points),
        )
        return _sample(points.dtype, model, points, key, count(num), given=(X,))

    def traced(self, point: Point) -> Self:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Parameterized)}
        return evolve(self, **{name: part.traced(point) for name, part in parts.items()})


def _require_model(gp: Any) -> None:
    if not isinstance(gp, GP):
        raise TypeError(f"gp must be a jaxgp.GP, as in GP(kernel), but is a {type(gp).__name__}.")


def checked(gp: GP, table: Table, given: tuple, arguments: dict[str, Any] | None) -> Data:
    """Observations for a model, through the door."""
    likelihood = gp.likelihood
    if table.y_var is not None and not likelihood.has_noise:
        raise ValueError(f"{likelihood!r} has no noise, so it takes no y_var.")

    def check(y: np.ndarray, arguments: dict[str, Any]) -> None:
        likelihood.with_arguments(arguments).check(y)

    arguments = likelihood.arguments() if arguments is None else arguments
    data = observe(table, given, arguments, dtype=gp.compute_dtype, check=check)
    if data.shape:
        flat_points(gp.kernel, data.points())
    return data


def surveyed(gp: GP, *parts: Data) -> GP:
    """The model, with what its solver must know of all these rows before a program is traced.

    A solver whose shapes depend on the values of X has `surveyed(kernel, X, observed)`.
    """
    if not hasattr(gp.solver, "surveyed"):
        return gp
    if count_outputs(gp.kernel, parts[0].X.shape[1]):
        raise TypeError(f"{type(gp.solver).__name__} takes no correlated outputs. Use Vecchia().")

    def joined(pieces: list) -> Any:
        is_traced = arrays.is_traced(pieces)
        return next(filter(arrays.is_traced, pieces)) if is_traced else np.concatenate(pieces)

    masks = [np.ones((len(d.X), 1), bool) if d.mask is None else d.mask for d in parts]
    rows = joined([data.X for data in parts]), joined([mask.any(axis=1) for mask in masks])
    return evolve(gp, solver=gp.solver.surveyed(gp.kernel, *rows))


def admit_table(
    gp: GP, X: Any, y: Any, y_var: Any, mask: Any, arguments: dict[str, Any] | None = None
) -> tuple[GP, Data, Schema | None]:
    """A call's model and data as programs take them, and the schema, which those are spared."""
    _require_model(gp)
    table = tabulate(X, y, y_var, mask, gp.schema, is_new=True)
    data, schema = checked(gp, table, (X, y), arguments), table.schema
    gp = bound(gp, schema.inputs, data.X, data.mask)
    if gp.schema or schema.inputs.each:
        gp = evolve(gp, schema=schema.anonymous())
    gp = frozen(surveyed(gp, data), data.shape or data.X.shape[1:], data.X.dtype)
    return gp, data, None if schema == Schema() else schema


def admit(
    gp: GP, X: Any, y: Any, y_var: Any, mask: Any, arguments: dict[str, Any] | None = None
) -> tuple[GP, Data]:
    """The model `frozen`, and the data through the door."""
    return admit_table(gp, X, y, y_var, mask, arguments)[:2]


def admit_tasks(gp: GP, X: Any, y: Any, y_var: Any, mask: Any) -> tuple[GP, Data, None]:
    """`admit_table`, for arrays with a leading axis of tasks."""
    X = arrays.as_real(X, "X")

    def pooled(name: str, value: Any) -> Any:
        if value is None or (array := arrays.as_real(value, name)).ndim == 0:
            return value
        if array.ndim < 2 or array.shape[:2] != X.shape[:2]:
            raise ValueError(
                f"With tasks=True, each array has the shape (tasks, n, ...), but X has {X.shape} "
                f"and {name} has {array.shape}. Pad short tasks, and pass a mask."
            )
        return array.reshape(-1, *array.shape[2:])

    rows = [pooled(*item) for item in {"X": X, "y": y, "y_var": y_var, "mask": mask}.items()]
    own = gp.likelihood.arguments() if isinstance(gp, GP) else {}
    model, data = admit(gp, *rows, arguments={name: pooled(name, v) for name, v in own.items()})  # type: ignore[misc]
    return model, jax.tree.map(lambda array: array.reshape(*X.shape[:2], -1), data), None


def active_rows(gp: GP, data: Data) -> Data:
    """The data without its masked rows, where those would add to a cubic cost."""
    return data.without_masked() if data.mask is not None and gp.solver.cost.order >= 3 else data


def smaller(gp: GP, *_: Any) -> str:
    """What to do if a model's solver needs too much memory."""
    return gp.solver.cost.advice


def count(num: Any) -> int:
    """Checks a number of draws."""
    if not isinstance(num, int | np.integer) or num < 1:
        raise ValueError(f"num must be a positive whole number, fixed under jit, but is {num!r}.")
    return int(num)


def squeezed(values: Array) -> Array:
    """Drops the last axis, that of the outputs, if there is only one."""
    return values[..., 0] if values.shape[-1] == 1 else values


def _per_output(values: Array, outputs: int, name: str) -> Array:
    if values.ndim > 2 or values[0].size not in (1, outputs):
        hint = " For a variance at each row, pass y_var." if name == "noise_variance" else ""
        wanted = (
            "one number" if outputs == 1 else f"one number, or one for each of {outputs} outputs"
        )
        raise ValueError(f"{name} must give {wanted}, but gives shape {values.shape[1:]}.{hint}")
    return values.reshape(len(values), -1)


def _at(value: Any, X: Array, outputs: int, name: str) -> Array:
    values = jax.vmap(value if callable(value) else lambda _: value)(X)
    return _per_output(values, outputs, name) if len(X) else jnp.zeros((0, 1), X.dtype)


@program(static=(3,), advise=lambda *_: "Draw at fewer points, or use solvers.StateSpace().")
def _sample(gp: GP, X: Array, key: Array, num: int) -> Array:
    if own := count_own_outputs(gp.kernel):

        def of_output(item: tuple[Array, Array]) -> Array:
            return protocols.sample_prior(
                gp.solver, gp.full_kernel.for_output(item[0]), item[1], X, num
            )

        draws = jax.lax.map(of_output, (jnp.arange(own), jax.random.split(key, own)))
        return gp.mean_at(X, own) + jnp.moveaxis(draws, 0, -1)
    correlated = count_outputs(gp.kernel, X.shape[1])
    outputs, (kernel, rows) = correlated or gp.likelihood.latents, stacked(gp.full_kernel, X)
    draws = protocols.sample_prior(
        gp.solver, kernel, key, rows, num if correlated else num * outputs
    )
    draws = draws.reshape(num, -1, outputs) if correlated else paths.by_draw(draws.T, num)
    return squeezed(gp.mean_at(X, outputs) + draws)
