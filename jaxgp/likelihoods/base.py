"""What a likelihood is, and how it is applied to many observations."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data import as_real
from jaxgp.likelihoods.quadrature import log_expectation
from jaxgp.modules import evolve
from jaxgp.parameters import Parameterized, Role, require_role


def per_row(role: Role, default: float) -> Any:
    """Declares a field of a likelihood that is data, such as an exposure, and is never tuned.

    It is one number, or one for each row. A `Posterior`'s methods take it by name for new rows.

    Args:
        role: As for `hyperparameter`: "positive" or "real".
        default: Its value if it is left out.
    """
    return eqx.field(default=default, metadata={"role": role, "per_column": False, "per_row": True})


class Likelihood(Parameterized):
    """p(y | f). A subclass need only define `log_density`.

    Its methods are given one observation, and see that observation's value of any `per_row` field.

    Attributes:
        latents: How many latent functions y depends on. With several, f is a vector.
        has_noise: Whether y is f plus an error whose scale is the model's `noise_variance`.
        is_concave: Whether the log density is concave in f, which makes the mode quicker to find.
        has_outliers: Whether a few y may lie far from f, and so must not set a fit's scales.
    """

    latents: ClassVar[int] = 1
    has_noise: ClassVar[bool] = False
    is_concave: ClassVar[bool] = False
    has_outliers: ClassVar[bool] = True

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array, noise: Array) -> Array:
        """log p(y | f)."""

    def check(self, y: np.ndarray) -> None:
        """Refuses observations that cannot occur. It is given them all, with masked ones as 0."""

    def latent(self, y: Array) -> Array:
        """A rough f for a y, from which starting values are taken."""
        return y

    def safe_curvature(self, y: Array, f: Array, noise: Array, curvature: Array) -> Array:
        """A positive stand-in for minus the log density's second derivative, far from the mode."""
        return jnp.abs(curvature)

    def moments(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """The mean and variance of y, where f is N(mean, variance)."""
        raise TypeError(
            f"{type(self).__name__} does not know the mean and variance of y. Subclass Likelihood "
            "and define `moments`, or use log_predictive_density."
        )

    def log_predictive(self, y: Array, mean: Array, variance: Array, noise: Array) -> Array:
        """log ∫ p(y | f) N(f; mean, variance) df, however narrow either is beside the other."""
        if self.latents > 1:
            raise TypeError(
                f"{type(self).__name__} has several latent functions, so define `log_predictive`."
            )
        y, mean, variance, noise = (
            a[..., None] for a in jnp.broadcast_arrays(y, mean, variance, noise)
        )
        eps = jnp.finfo(mean.dtype).eps
        deviation = jnp.sqrt(variance + eps**2 * (noise + eps))
        return log_expectation(
            lambda z: jnp.vectorize(self.log_density)(y, mean + deviation * z, noise),
            (jnp.vectorize(self.latent)(y) - mean) / deviation,
        )


def arguments_of(likelihood: Likelihood) -> dict[str, Any]:
    """The values of its `per_row` fields."""
    return {name: getattr(likelihood, name) for name in _per_row_fields(type(likelihood))}


@functools.cache
def _per_row_fields(kind: type) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(kind) if "per_row" in field.metadata}


def new_arguments(likelihood: Likelihood, given: dict[str, Any], *, required: bool) -> dict:
    """Those of new rows: as given, or else its own if that is one number, or else the default."""
    fields, found = _per_row_fields(type(likelihood)), {}
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(given.keys() - fields.keys()):
        raise ValueError(f"{likelihood!r} takes no {unknown[0]}.")
    for name, own in arguments_of(likelihood).items():
        if name in given:
            found[name] = as_real(given[name], name)
            if isinstance(found[name], np.ndarray):
                require_role(found[name], fields[name].metadata["role"], name)
        elif own.ndim and required:
            raise ValueError(
                f"The data had its own {name} for each row, so pass {name}= for these."
            )
        else:
            found[name] = fields[name].default if own.ndim else own
    return found


def each(likelihood: Likelihood, method: str, arguments: dict[str, Array], *columns: Array) -> Any:
    """A method's result for each observation, with a row for each and a column for each output.

    Args:
        likelihood: Whose method to call.
        method: Its name.
        arguments: The values of the `per_row` fields.
        *columns: The method's arguments. Like those, each has the shape `(n, 1)` or `(n, p)`.
    """

    def of_one(arguments: dict[str, Array], *values: Array) -> Any:
        return getattr(evolve(likelihood, **arguments), method)(*values)

    leaves, structure = jax.tree.flatten((arguments, *columns))
    if likelihood.latents == 1:
        return jax.vmap(jax.vmap(of_one))(
            *jax.tree.unflatten(structure, jnp.broadcast_arrays(*leaves))
        )
    rows = jax.tree.unflatten(structure, [a[:, 0] if a.shape[1] == 1 else a for a in leaves])
    return jax.tree.map(lambda a: a[:, None] if a.ndim == 1 else a, jax.vmap(of_one)(*rows))
