"""The record of a fit."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import is_traced
from jaxgp.data.rounding import USE_FLOAT64
from jaxgp.inference.posterior import Posterior
from jaxgp.linalg import boundary
from jaxgp.model import GP
from jaxgp.modules import Module, evolve
from jaxgp.parameters import show, slots
from jaxgp.precision import FLOAT32, Program, default_dtype, has_x64, program
from jaxgp.transforms import traced_priors
from jaxgp.tuning import errors, table
from jaxgp.tuning.optimizers import CONVERGED, STATUSES
from jaxgp.tuning.remarks import remarks

# A summary has standard errors if the flops of a gradient, times the values, are under this.
_QUICK = 3e10
_REASONS = {
    "converged": "converged",
    "max_steps": "not converged: max_steps was reached",
    "stalled": "not converged: no step helped, though the gradient is not zero",
    "non_finite": "failed: the objective was not finite at any start",
    "interrupted": "not converged: interrupted",
}
_DIAGNOSTICS = {
    "gap": "that is a lower bound; an upper one is higher by",
    "residual": "residual of the conjugate gradients",
    "natural_gradient_steps": "that is the ELBO; natural-gradient steps to it",
    "newton_steps": "Newton steps to the mode",
}


@program(static=(1,))
def _selected(batch: GP, axis: int) -> GP:
    return jax.tree.map(lambda leaf: leaf.take(0, axis), batch)


@Program
def _until(trace: Array, steps: Array) -> Array:
    return jnp.where(jnp.arange(trace.shape[-1]) < steps[..., None], trace, jnp.nan)


class Fit(Module):
    """What `optimize_hyperparams` found. `print` it for a summary.

    Attributes:
        posterior: The tuned model, conditioned on the data.
        status_code: An index into `Fit.STATUSES`.
        steps: How many evaluations the winning start had, on all the data.
        trace: `history`, with its last value repeated to `max_steps`.
        at_bounds: For each tuned hyperparameter: -1 at its lower bound, 1 at its upper, else 0.
        at_precision_limit: Whether the fit would have had less noise than its dtype can resolve.
        has_default_priors: Whether the rows were so few that it had default priors.

    >>> X = np.linspace(0, 6, 40)
    >>> jaxgp.optimize_hyperparams(jaxgp.GP(kernels.RBF()), X, np.sin(X)).status
    'converged'
    """

    STATUSES: ClassVar[tuple[str, ...]] = STATUSES

    posterior: Posterior
    status_code: Array
    steps: Array
    trace: Array
    at_bounds: dict[str, Array]
    at_precision_limit: Array | bool = False
    has_default_priors: Array | bool = False

    @property
    def _has_tasks(self) -> bool:
        return self.posterior.data.X.ndim > 2 + self.status_code.ndim

    @property
    def _prior(self) -> GP:
        """The tuned model, as programs take it."""
        prior = self.posterior.prior
        return (
            _selected(prior.compute_dtype, prior, self.status_code.ndim)
            if self._has_tasks
            else prior
        )

    @property
    def gp(self) -> GP:
        """The tuned model."""
        return evolve(self.posterior, prior=self._prior).gp

    @property
    def log_marginal_likelihood(self) -> Array:
        """The evidence of the tuned model, whatever the objective and priors were."""
        evidence = self.posterior.log_marginal_likelihood
        return evidence.sum(axis=-1) if self._has_tasks else evidence

    @property
    def converged(self) -> Any:
        """Whether the stopping rule was met."""
        if is_traced(self.status_code) or self.status_code.ndim:
            return self.status_code == CONVERGED
        return int(self.status_code) == CONVERGED

    @property
    def status(self) -> Any:
        """Why it stopped: one of `Fit.STATUSES`, an array of them, or under tracing the code."""
        if is_traced(self.status_code):
            return self.status_code
        names = np.array(STATUSES)[np.asarray(self.status_code)]
        return names if names.ndim else str(names)

    @property
    def history(self) -> Any:
        """The best objective, priors included, after each step. Traced or batched, NaN follows."""
        if is_traced(self.trace) or self.trace.ndim > 1:
            dtype = self.posterior.prior.compute_dtype
            return _until(dtype, self.trace, self.steps, given=(self.posterior.exemplar,))
        return np.asarray(self.trace)[: int(self.steps)]

    @property
    def standard_errors(self) -> dict[str, Any]:
        """Of each tuned value, in its own units, by its name in `unconstrain`.

        They come from the curvature of the evidence and any priors, and cost about six gradients a
        value each time. One is infinite if the data does not determine the value. It is NaN at a
        bound, and for inducing points and a network's weights.
        """
        posterior, dtype = self.posterior, default_dtype()
        prior = self._prior
        if self.status_code.ndim:
            raise ValueError("This is a batch of fits. Call standard_errors under jax.vmap.")
        with boundary.tracing(has_x64(dtype)):
            priors = traced_priors(self.gp, dtype)
        parts = (
            evolve(prior, dtype=None),
            posterior.data,
            priors,
            self.at_bounds,
            self.has_default_priors,
        )
        found = errors.standard_errors(dtype, *parts, given=(posterior.exemplar,))
        return {slot.name: found[slot.name] for slot in slots(prior) if slot.name in found}

    def _is_quick(self) -> bool:
        """Whether the standard errors would take no more than some seconds."""
        gp, shape = self.gp, self.posterior.data.y.shape
        cost, rows = gp.solver.cost, math.prod(shape)
        work = (
            rows * cost.rank**2 * 8
            if cost.rank
            else rows * (shape[-2] ** (cost.order - 1) + cost.overhead)
        )
        values = sum(slot.value.size for slot in slots(gp) if errors.is_judged(slot))
        return (
            not cost.iterates
            and work * values * (1 if gp.is_gaussian else 10 * gp.likelihood.latents) < _QUICK
        )

    def _table(self, *, with_errors: bool) -> list[table.Row]:
        width = self.posterior.data.X.shape[-1]
        known = self.standard_errors if with_errors else {}
        return table.rows(self.gp, width, *jax.device_get((self.at_bounds, known)))

    def to_frame(self) -> Any:
        """A pandas frame of each value, its standard error and its 95% interval, however slow."""
        import pandas as pd

        rows = self._table(with_errors=True)
        columns = {
            "value": [row.value[()] for row in rows],
            "standard_error": [row.error for row in rows],
            "lower": [row.interval[0] for row in rows],
            "upper": [row.interval[1] for row in rows],
            "note": [row.note for row in rows],
            "key": [row.slot.name for row in rows],
        }
        return pd.DataFrame(columns, pd.Index([row.name for row in rows], name="hyperparameter"))

    def _summary(self) -> tuple[list[str], list[table.Row]]:
        posterior, is_quick = self.posterior, self._is_quick()
        observed = np.asarray(posterior.data.observed()).any(axis=-1).sum()
        tasks = f" in {len(posterior.data.X):,} tasks" if self._has_tasks else ""
        lines = [
            f"Fit to {observed:,} rows{tasks}: {_REASONS[self.status]}, after {self.steps} steps",
            f"log marginal likelihood: {float(self.log_marginal_likelihood):.4f}",
        ]
        if posterior.solution.values is not None:
            lines.append("that is the ELBO, a lower bound")
        found = posterior.diagnostics
        lines += [
            f"{text}: {show(np.array(np.max(found[key])))}"
            for key, text in _DIAGNOSTICS.items()
            if key in found
        ]
        if (jitter := float(np.max(posterior.jitter))) > 0:
            lines.append(f"jitter added to the diagonal: {jitter:.3g}")
        if self.at_precision_limit:
            dtype = posterior.prior.compute_dtype
            advice = f" {USE_FLOAT64}, to go further." if dtype == FLOAT32 else ""
            lines.append(f"The noise is at the least that {dtype} can resolve.{advice}")
        if self.has_default_priors:
            lines.append("With so few rows, unset values have weak default priors.")
        if not is_quick:
            lines.append(
                "Standard errors would take a while here. Ask for standard_errors or to_frame()."
            )
        rows = self._table(with_errors=is_quick and self.status != "non_finite")
        if self.status != "non_finite":
            lines += remarks(evolve(posterior, prior=self._prior), rows, is_quick=is_quick)
        return lines, rows

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.status_code):
            return (
                f"Fit(status={self.status}, log_marginal_likelihood={self.log_marginal_likelihood})"
            )
        return table.as_text(*self._summary())

    def _repr_html_(self) -> str | None:
        return (
            None
            if is_traced(self) or np.ndim(self.status_code)
            else table.as_html(*self._summary())
        )
