"""The covariances of a function's derivatives, by autodiff of its kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgp.kernels.base import Kernel, walk
from jaxgp.kernels.radial import Matern12


def along(function: Callable[[Array], Array], column: Array) -> Callable[[Array], Array]:
    """The derivative of a row-wise function along a column: one for all rows, or one for each."""

    def derivative(X: Array) -> Array:
        direction = jax.nn.one_hot(column, X.shape[1], dtype=X.dtype)
        return jax.jvp(function, (X,), (jnp.broadcast_to(direction, X.shape),))[1]

    return derivative


def slope_variance(kernel: Kernel, X: Array, column: Array) -> Array:
    """The prior variance of the derivative at each point; NaN where the kernel has a kink."""

    def at(x: Array, column: Array) -> Array:
        def slope(z: Array) -> Array:
            return along(lambda x: kernel.cross(x, z), column)(x[None])[0, 0]

        variance = along(slope, column)(x[None])
        # Autodiff gives a kink some slope or other, but the slopes on either side give it away.
        eps = jnp.finfo(x.dtype).eps
        step = eps * (jnp.abs(x) + eps) * (jnp.arange(len(x)) == column)
        left, right = lax.stop_gradient((slope((x - step)[None]), slope((x + step)[None])))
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


def split_labels(rows: Array) -> tuple[Array, Array]:
    """The points and the outputs' numbers, of rows that end in the latter."""
    return rows[:, :-1], rows[:, -1].astype(jnp.int32)


def _observed(function: Callable[[Array], Array], rows: Array) -> Array:
    """What rows labelled 0 for a value, and k + 1 for a slope along column k, see of a function."""
    X, label = split_labels(rows)
    return jnp.where(label[:, None] == 0, function(X), along(function, label - 1)(X))


class Slopes(Kernel):
    """`Derivatives` on rows whose last column says which output they are."""

    kernel: Kernel

    def cross(self, X: Array, Z: Array) -> Array:
        return _observed(lambda X: _observed(lambda Z: self.kernel.cross(X, Z).T, Z).T, X)

    def diagonal(self, X: Array) -> Array:
        X, label = split_labels(X)
        slopes = slope_variance(self.kernel, X, jnp.maximum(label - 1, 0))
        return jnp.where(label == 0, self.kernel.diagonal(X), slopes)

    def white(self, X: Array) -> Array:
        return jnp.where(X[:, -1] == 0, self.kernel.white(X[:, :-1]), 0)

    def random_features(self, key: Array, X: Array, count: int) -> Array:
        return _observed(lambda X: self.kernel.random_features(key, X, count), X)

    def features(self, X: Array) -> tuple[Array, Array]:
        values = _observed(lambda X: self.kernel.features(X)[0], X)
        return values, self.kernel.features(X[:, :-1])[1]
