"""What a likelihood is, and how it is applied to many observations."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgp.data import as_real
from jaxgp.likelihoods.moments import moments_of_density
from jaxgp.likelihoods.quadrature import log_expectation, normal_draws, normal_rule
from jaxgp.linalg.streaming import map_rows
from jaxgp.marks import Role, require_role
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized

# How many draws a prediction averages, over several latent functions.
PREDICTIVE_DRAWS = 4096
_PLAIN_ROW = {"role": "real", "per_row": None}


def per_row(role: Role, default: float | None = None) -> Any:
    """Declares a field of a likelihood that is data, such as an exposure, and is never tuned.

    It is one number, or one for each row. A `Posterior`'s methods take it by name for new rows.

    Args:
        role: As for `hyperparameter`: "positive", "real", or "limit", which may be infinite.
        default: Its value if it is left out. Without one it must be given.
    """
    about = {"role": role, "per_column": False, "per_row": default}
    return (
        eqx.field(metadata=about) if default is None else eqx.field(default=default, metadata=about)
    )


class Likelihood(Parameterized):
    """p(y | f). A subclass need only define `log_density`.

    Its methods are given one observation, and see that observation's value of any `per_row` field.

    Attributes:
        latents: How many latent functions y depends on. With several, f is a vector.
        has_noise: Whether y is f plus an error whose scale is the model's `noise_variance`.
        is_concave: Whether the log density is concave in f, which makes inference quicker.
        has_outliers: Whether a few y may lie far from f, and so must not set a fit's scales.
        overdispersion: If its variance follows from its mean: what to do when y scatters more.
    """

    latents: ClassVar[int] = 1
    has_noise: ClassVar[bool] = False
    is_concave: ClassVar[bool] = False
    has_outliers: ClassVar[bool] = True
    overdispersion: ClassVar[str] = ""

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        """log p(y | f)."""

    def arguments(self) -> dict[str, Any]:
        """The values of its per-row arguments, by name."""
        return {name: getattr(self, name) for name in _per_row_fields(type(self))}

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        """The likelihood with other values of those."""
        return evolve(self, **arguments)

    def check(self, y: np.ndarray) -> None:
        """Refuses observations that cannot occur. Masked ones are 0, in a masked array."""

    def doubts(self, y: np.ndarray) -> list[str]:
        """What a fit's summary should say of these observations, if they cannot settle f."""
        return []

    def latent(self, y: Array) -> Array:
        """A rough f for a y, from which starting values are taken."""
        return y

    def safe_curvature(self, y: Array, f: Array, noise: Array, curvature: Array) -> Array:
        """A positive stand-in for minus the log density's second derivative, far from the mode."""
        return jnp.abs(curvature)

    def expected_log_density(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """E[log p(y | f)], where f is N(mean, variance). By default it is found by quadrature."""
        if self.latents > 1:
            draws = normal_draws(mean, variance, 256)
            return jax.vmap(self.log_density, (None, 1, None))(y, draws, noise).mean()
        bend = self.latent(y)
        curvature = jax.grad(jax.grad(self.log_density, 1), 1)(y, bend, noise)
        width = lax.rsqrt(lax.stop_gradient(jnp.abs(curvature)) + jnp.finfo(y.dtype).tiny ** 0.25)
        f, weights = normal_rule(mean, variance, bend, width)
        return jnp.sum(weights * jax.vmap(self.log_density, (None, 0, None))(y, f, noise))

    def conditional_moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        """The mean and variance of y given f. By default they are found from the density."""
        return moments_of_density(lambda y, f: self.log_density(y, f, noise), f)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """The mean and variance of y, where f is N(mean, variance)."""
        if self.latents > 1:
            f = normal_draws(mean, variance, 256).T
            weights = jnp.full(len(f), 1 / len(f), f.dtype)
        else:  # A link bends near 0.
            f, weights = normal_rule(mean, variance, jnp.zeros_like(mean), jnp.full_like(mean, 2))
        means, variances = lax.map(lambda f: self.conditional_moments(f, noise), f)
        is_lost = jnp.isnan(means + variances) & (weights < 1e-6)  # A density may fail far out.
        mean = jnp.sum(weights * jnp.where(is_lost, 0, means))
        return mean, jnp.sum(weights * jnp.where(is_lost, 0, variances + (means - mean) ** 2))

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """log ∫ p(y | f) N(f; mean, variance) df, however narrow either is beside the other."""
        if self.latents > 1:
            draws = normal_draws(mean, variance, PREDICTIVE_DRAWS)
            logs = jax.vmap(self.log_density, (None, 1, None))(y, draws, noise)
            return jax.nn.logsumexp(logs) - math.log(len(logs))
        y, mean, variance, noise = (
            a[..., None] for a in jnp.broadcast_arrays(y, mean, variance, noise)
        )
        eps = jnp.finfo(mean.dtype).eps
        deviation = jnp.sqrt(variance + eps**2 * (noise + eps))
        return log_expectation(
            lambda z: jnp.vectorize(self.log_density)(y, mean + deviation * z, noise),
            (jnp.vectorize(self.latent)(y) - mean) / deviation,
        )


@functools.cache
def _per_row_fields(kind: type) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(kind) if "per_row" in field.metadata}


def new_arguments(likelihood: Likelihood, given: dict[str, Any], *, required: bool) -> dict:
    """Those of new rows: as given, or else its own if that is one number, or else any default."""
    fields, found, own = _per_row_fields(type(likelihood)), {}, likelihood.arguments()
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(given.keys() - own.keys()):
        raise ValueError(f"{likelihood!r} takes no {unknown[0]}.")
    for name, value in own.items():
        about: Any = fields[name].metadata if name in fields else _PLAIN_ROW
        if name in given:
            found[name] = as_real(given[name], name)
            if isinstance(found[name], np.ndarray):
                require_role(found[name], about["role"], name)
        elif value.ndim and (required or about["per_row"] is None):
            raise ValueError(
                f"The data had its own {name} for each row, so pass {name}= for these."
            )
        else:
            found[name] = about["per_row"] if value.ndim else value
    return found


def each(
    likelihood: Likelihood, method: str | Callable, arguments: dict[str, Array], *columns: Array
) -> Any:
    """A method's result for each observation, with a row for each and a column for each output.

    Args:
        likelihood: Whose method to call.
        method: Its name, or a function that takes the likelihood first.
        arguments: The values of the per-row arguments.
        *columns: The method's arguments. Like those, each has the shape `(n, 1)` or `(n, p)`.
    """
    function = getattr(type(likelihood), method) if isinstance(method, str) else method

    def of_one(arguments: dict[str, Array], *values: Array) -> Any:
        return function(likelihood.with_arguments(arguments), *values)

    leaves, structure = jax.tree.flatten((arguments, *columns))
    if likelihood.latents == 1:
        return jax.vmap(jax.vmap(of_one))(
            *jax.tree.unflatten(structure, jnp.broadcast_arrays(*leaves))
        )
    rows = jax.tree.unflatten(structure, [a[:, 0] if a.shape[1] == 1 else a for a in leaves])
    return jax.tree.map(lambda a: a[:, None] if a.ndim == 1 else a, jax.vmap(of_one)(*rows))


def in_chunks(
    likelihood: Likelihood, method: str | Callable, arguments: dict[str, Array], *columns: Array
) -> Any:
    """`each`, some rows at a time, for a method whose quadrature takes room."""

    def of_rows(rows: Array) -> Any:
        return each(likelihood, method, *jax.tree.map(lambda a: a[rows], (arguments, *columns)))

    width = 256 * max(column.shape[1] for column in columns)
    return map_rows(of_rows, jnp.arange(len(columns[0])), width)
