"""The model: hyperparameters and no data."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxgp import arrays, means
from jaxgp.arrays import beside
from jaxgp.data import Data, observe
from jaxgp.kernels import Derivatives, Kernel
from jaxgp.kernels.outputs import count_outputs, stacked
from jaxgp.likelihoods import Gaussian, Likelihood, Poisson
from jaxgp.modules import evolve
from jaxgp.noise import Interpolated
from jaxgp.parameters import Function, Parameterized, hyperparameter
from jaxgp.solvers import Dense, Solver


class GP(Parameterized):
    """A Gaussian process prior with its noise: y = f(x) + ε, where f ~ GP(mean, kernel).

    Attributes:
        kernel: The covariance function.
        noise_variance: The variance of ε: a number, one for each output, or a function of one
            point. 0 is noise-free, and is never tuned.
        mean: A number, or a function of one point. `fixed(0.0)` is the textbook zero mean.
        solver: How to compute.
        likelihood: How y arises from f, if not with Gaussian noise.

    >>> jaxgp.GP(kernels.RBF(lengthscale=2.0), noise_variance=0.1).noise_variance.item()
    0.1
    """

    kernel: Kernel
    noise_variance: Any = hyperparameter("noise")
    mean: Any = hyperparameter("level")
    solver: Solver = eqx.field(default=Dense(), kw_only=True)
    likelihood: Likelihood = eqx.field(default=Gaussian(), kw_only=True)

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
        self.solver = self.solver.suited_to(self.kernel)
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
    def exposure(self) -> Array | None:
        """That of the likelihood, if it has one."""
        return self.likelihood.exposure if isinstance(self.likelihood, Poisson) else None

    @property
    def shiftable(self) -> bool:
        """Whether the model can work on inputs with an origin taken off."""
        known = not any(isinstance(part, Function) for part in (self.mean, self.noise_variance))
        return known and self.kernel.shiftable

    def observe(self, X: Any, y: Any, y_var: Any = None, mask: Any = None, **new: Any) -> Data:
        """Checks observations and converts them for this model. `new` goes to `data.observe`."""
        centred = slice(1 if isinstance(self.kernel, Derivatives) else None)
        if isinstance(self.mean, Function) or not self.likelihood.has_noise:
            centred = slice(0)
        if y_var is not None and not self.likelihood.has_noise:
            raise ValueError(f"{self.likelihood!r} has no noise, so it takes no y_var.")
        options: dict[str, Any] = {"exposure": self.exposure, "check": self.likelihood.check} | new
        return observe(X, y, y_var, mask, shiftable=self.shiftable, centred=centred, **options)

    def framed(self, data: Data) -> "GP":
        """The same model in the dtype of the data, and with its offsets taken off."""
        if data.X.dtype.itemsize > arrays.default_float().itemsize:
            raise ValueError(
                "This posterior holds float64, but JAX's x64 flag is off. Make the call inside "
                "`with jax.enable_x64(True):`."
            )
        gp = arrays.cast_floats(self, data.X.dtype)
        if data.origin is None or data.level is None:
            return gp
        mean = gp.mean
        if isinstance(mean, means.Mean):
            mean = mean.shifted(data.origin, data.level)
        elif not isinstance(mean, Function):
            mean = _per_output(mean[None], data.level.size, "mean")[0] - data.level
        noise, solver = gp.noise_variance, gp.solver.moved(None, data.origin)
        noise = noise.shifted(data.origin) if isinstance(noise, Interpolated) else noise
        kernel = gp.kernel.shifted(data.origin)
        return evolve(gp, kernel=kernel, noise_variance=noise, mean=mean, solver=solver)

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
        points = arrays.as_points(X)
        frame = observe(points, np.zeros(len(points), bool), shiftable=self.shiftable)
        return _sample(self, beside(frame, X), key, count(num))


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


@partial(jax.jit, static_argnums=3)
def _sample(gp: GP, frame: Data, key: Array, num: int) -> Array:
    gp, outputs = gp.framed(frame), count_outputs(gp.kernel, frame.X.shape[1]) or 1
    kernel, rows = stacked(gp.kernel, frame.X)
    draws = gp.solver.sample_prior(kernel, key, rows, num).reshape(num, len(frame.X), outputs)
    return squeezed(gp.mean_at(frame.X, outputs) + draws)
