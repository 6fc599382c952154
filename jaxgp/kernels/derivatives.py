"""The covariances of a function's derivatives, by autodiff of its kernel."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.data.scales import Scales
from jaxgp.kernels.base import Kernel, walk
from jaxgp.kernels.radial import Matern12
from jaxgp.modules import evolve
from jaxgp.parameters import Point, prefixed


def along(function: Callable[[Array], Array], column: Array) -> Callable[[Array], Array]:
    """The derivative of a row-wise function along a column: one for all rows, or one for each."""

    def derivative(X: Array) -> Array:
        direction = jax.nn.one_hot(column, X.shape[1], dtype=X.dtype)
        return jax.jvp(function, (X,), (jnp.broadcast_to(direction, X.shape),))[1]

    return derivative


def derivative_variance(kernel: Kernel, X: Array, column: Array) -> Array:
    """The prior variance of the derivative at each point; NaN where the kernel has a kink."""

    def at(x: Array, column: Array) -> Array:
        def derivative(z: Array) -> Array:
            return along(lambda x: kernel.cross(x, z), column)(x[None])[0, 0]

        variance = along(derivative, column)(x[None])
        # Autodiff gives a kink some value or other, but those on either side give it away.
        eps = jnp.finfo(x.dtype).eps
        step = eps * (jnp.abs(x) + eps) * (jnp.arange(len(x)) == column)
        left, right = lax.stop_gradient(
            (derivative((x - step)[None]), derivative((x + step)[None]))
        )
        allowed = 4 * step.sum() * variance + eps**0.5 * (
            jnp.abs(left) + jnp.sqrt(variance * kernel.cross(x[None], x[None])[0, 0])
        )
        return jnp.where(jnp.abs(right - left) <= allowed, variance, jnp.nan)

    return jax.vmap(at)(X, jnp.broadcast_to(column, len(X)))


def too_rough(kernel: Kernel) -> ValueError:
    """The refusal of a kernel whose draws have no derivative."""
    return ValueError(
        f"{kernel!r} is too rough: its draws have no derivative, or autodiff cannot find the "
        "kernel's at x = z. Use Matern32, Matern52, RBF or another smooth kernel."
    )


def require_smooth(kernel: Kernel) -> None:
    """Refuses a kernel with a part that is known to be rough."""
    for part in walk(kernel):
        if isinstance(part, Matern12):
            raise too_rough(part)


class Derivatives(Kernel):
    """A function and its gradient as 1 + d outputs: y has the columns f, ∂f/∂x₁, ..., ∂f/∂x_d.

    It must be the whole of a model's kernel. `mask` marks what was not observed, each column has
    its own noise, and the prior mean is differentiated too.

    >>> gp = jaxgp.GP(kernels.Derivatives(kernels.RBF()), noise_variance=0.0)
    >>> jaxgp.posterior(gp, [0.0], [[0.0, 1.0]]).mean([1.0]).round(4).tolist()  # f and its slope
    [[0.6065, 0.0]]
    """

    kernel: Kernel

    def __check_init__(self) -> None:
        require_smooth(self.kernel)

    def cross(self, X: Array, Z: Array) -> Array:
        raise TypeError(
            "Derivatives describes several outputs, so it must be the whole kernel of a GP, as in "
            "GP(Derivatives(RBF() + Linear()))."
        )

    def starting_values(self, scales: Scales) -> dict[str, Any]:
        return prefixed("kernel", self.kernel.starting_values(scales))

    def traced(self, point: Point) -> Self:
        return evolve(self, kernel=self.kernel.traced(point))

    def function_scales(
        self, centre: Array, deviation: Array, widths: Array
    ) -> tuple[Array, Array]:
        """Those of the first output, whose size the gradients may have to tell."""
        rise = jnp.linalg.norm(jnp.hypot(centre, deviation)[1:] * widths)
        return centre[:1], jnp.where(deviation[:1] > 0, deviation[:1], rise)


def split_labels(rows: Array) -> tuple[Array, Array]:
    """The points and the outputs' numbers, of rows that end in the latter."""
    return rows[:, :-1], rows[:, -1].astype(jnp.int32)


def _observed(function: Callable[[Array], Array], rows: Array) -> Array:
    """A function's value in rows labelled 0, and its derivative along k in those labelled k + 1."""
    X, label = split_labels(rows)
    return jnp.where(label[:, None] == 0, function(X), along(function, label - 1)(X))


class StackedDerivatives(Kernel):
    """`Derivatives` on rows whose last column says which output they are."""

    kernel: Kernel

    def cross(self, X: Array, Z: Array) -> Array:
        return _observed(lambda X: _observed(lambda Z: self.kernel.cross(X, Z).T, Z).T, X)

    def diagonal(self, X: Array) -> Array:
        X, label = split_labels(X)
        derivatives = derivative_variance(self.kernel, X, jnp.maximum(label - 1, 0))
        return jnp.where(label == 0, self.kernel.diagonal(X), derivatives)

    def white(self, X: Array) -> Array:
        return jnp.where(X[:, -1] == 0, self.kernel.white(X[:, :-1]), 0)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return _observed(lambda X: self.kernel.random_features(key, X, count), X)

    def features(self, X: Array) -> tuple[Array, Array]:
        values = _observed(lambda X: self.kernel.features(X)[0], X)
        return values, self.kernel.features(X[:, :-1])[1]
