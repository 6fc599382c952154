"""The exact solver for a time series, in O(n): the kernel as a linear state-space model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import jax.random
import numpy as np
from jax import Array, lax

from jaxgp.data.arrays import is_traced
from jaxgp.kernels import Periodic
from jaxgp.kernels.base import Kernel, terms
from jaxgp.modules import evolve
from jaxgp.parameters import slots
from jaxgp.solvers.base import Cost, Resolution, Solver
from jaxgp.solvers.limits import float32_limit
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import (
    State,
)
from jaxgp.solvers.state_space.chunks import Dynamics
from jaxgp.solvers.state_space.density import log_density
from jaxgp.solvers.state_space.filter import simulate
from jaxgp.solvers.state_space.loadings import Reflected, is_loaded
from jaxgp.solvers.state_space.series import (
    Stationary,
    as_column,
    in_time_order,
    jitter_of,
    restored,
    series_of,
    steps_of,
    times_of,
    varying_rows,
)
from jaxgp.solvers.state_space.state import StateSpaceState, smoothed

# Each row costs the square of this, and each chunk its cube.
MOST_STATES = 512


class StateSpace(Solver):
    """Exact inference for a time series, in O(n) time and memory.

    It takes the Matérn kernels, `SHO`, `Cosine`, `Periodic`, `Constant`, `White`, and their sums
    and products. Times may be unsorted or repeated. The cost grows with the square of the number of
    states, which add up in a sum and multiply in a product.

    Those kernels see one column. Others may serve the mean and the noise, and terms or factors with
    basis functions, such as `Linear`, `Categorical` and `Coregion`. Those make the cost cubic.

    A noise variance of at least (100 + n / 16) machine epsilons of the prior variance is safe.
    Less often is, and a call is refused if rounding errors are found to rival the error bars.

    Attributes:
        harmonics: The fewest cosines that stand for a `Periodic` kernel; each adds two states. They
            are doubled, up to 64, for a short periodic lengthscale whose value can be read.
        tolerance: The largest share of the variance that they may miss before a call is refused.

    >>> gp = jaxgp.GP(kernels.Matern32(), solver=jaxgp.solvers.StateSpace())
    """

    harmonics: int = eqx.field(static=True, default=16)
    tolerance: float = eqx.field(static=True, default=1e-9)

    def dynamics(self, kernel: Kernel, X: Array) -> Dynamics:
        """The kernel, on rows like these, as a state-space model."""
        return (Reflected if is_loaded(kernel, X.shape[1]) else Stationary)(kernel, self.harmonics)

    def suited_to(self, kernel: Kernel) -> Solver:
        harmonics = self.harmonics
        for name, value, _, owner in slots(kernel):
            if (
                isinstance(owner, Periodic)
                and name.endswith("lengthscale")
                and not is_traced(value)
            ):
                # The shares fall off nearly as a Gaussian of width 1 / lengthscale.
                needed = np.sqrt(-2 * np.log(self.tolerance)) / np.min(np.asarray(value)) + 3
                while harmonics < min(needed, 64):
                    harmonics = max(2 * harmonics, 1)
        return evolve(self, harmonics=harmonics)

    @property
    def cost(self) -> Cost:
        return Cost(advice="Use a kernel with fewer states, or solvers.Inducing(512).")

    def resolution(self, rows: Array) -> Resolution:
        noise = (100 + rows / 16) * jnp.finfo(rows.dtype).eps
        return super().resolution(rows)._replace(noise=noise)

    def prepare(self, problem: Problem) -> Solver:
        def observation_row(X: Array) -> Array:
            dynamics = self.dynamics(problem.kernel, X)
            return dynamics(
                steps_of(dynamics, times_of(problem.kernel, X), X, jnp.zeros(1, int))[0].T
            ).H

        states = jax.eval_shape(observation_row, problem.X[:1]).size
        if states > MOST_STATES:
            raise ValueError(
                f"{problem.kernel!r} has {states:,} states, and StateSpace takes {MOST_STATES} at "
                "most. States multiply in a product, and Periodic has two for each harmonic. Use "
                "Cosine in place of a Periodic factor, or solvers.Dense()."
            )
        return self

    def _truncation(self, kernel: Kernel, point: Array) -> Array:
        """0, or NaN if the harmonics miss too much of any term's variance."""
        kernel, eps = lax.stop_gradient(kernel), jnp.finfo(point.dtype).eps
        held = jnp.array(True)
        for term in terms(kernel):
            dynamics: Any = self.dynamics(term, point)
            varies = isinstance(dynamics, Reflected)
            kept = jnp.sum(
                (dynamics.rows(point)[1] if varies else dynamics.probe(None, point.dtype)) ** 2
            )
            held &= kept >= (1 - self.tolerance - 64 * eps) * term.cross(point, point)[0, 0]
        return jnp.where(held, 0, jnp.nan).astype(point.dtype)

    def evidence(self, problem: Problem) -> Array:
        # The smoother's errors are about three times the filter's, and should be under a tenth of
        # a deviation. With jitter the error bars are arbitrary, and need only cover the errors.
        tolerance = jnp.where(jitter_of(problem) > 0, 1, 0.03).astype(problem.X.dtype)
        dynamics = self.dynamics(problem.kernel, problem.X)
        series, _, units = series_of(dynamics, problem)
        value = log_density(dynamics, series, tolerance)
        if isinstance(dynamics, Reflected):
            value -= series.y.shape[1] * jnp.sum(jnp.log(units), where=series.mask)
        if (limit := float32_limit(problem)) is not None:
            value *= jnp.where(jnp.isfinite(limit) & (jitter_of(problem) > 0), jnp.nan, 1)
        return value * (1 + self._truncation(problem.kernel, lax.stop_gradient(problem.X[:1])))

    def condition(self, problem: Problem) -> State:
        return StateSpaceState(
            self.evidence(problem), problem.residual, self, jitter=jitter_of(problem)
        )

    def fitted(self, problem: Problem) -> tuple[Array, Array]:
        found = smoothed(self, problem, problem.residual)
        return found.mean + problem.kernel.white(varying_rows(problem.kernel, problem.X))[
            :, None
        ] * found.weights, found.weights

    def sample_prior(self, kernel: Kernel, key: Array, X: Array, num: int) -> Array:
        keys, (order, times) = jax.random.split(key), in_time_order(times_of(kernel, X))
        dynamics = self.dynamics(kernel, X)
        steps, units = steps_of(dynamics, times, X, order)
        draws = simulate(dynamics, steps, keys[0], num) * as_column(units)
        white = jnp.sqrt(kernel.white(varying_rows(kernel, X)))[:, None]
        white = white * jax.random.normal(keys[1], draws.shape, X.dtype)
        return (restored(draws, order) + white).T + self._truncation(kernel, X[:1])

    def failure(self) -> str:
        return (
            "StateSpace gave NaN. The noise may be too small a share of the kernel's variance for "
            "this precision: use float64, or raise the noise. If the kernel is Periodic, its "
            f"lengthscale may need more than {self.harmonics} harmonics: use "
            "StateSpace(harmonics=h), with h about 6.5 / lengthscale + 3. Otherwise check that the "
            "mean and the noise are finite."
        )
