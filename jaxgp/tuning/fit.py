"""The record of a fit."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.arrays import is_traced
from jaxgp.data.rounding import USE_FLOAT64
from jaxgp.inference.posterior import Posterior
from jaxgp.kernels.columns import columns_seen
from jaxgp.model import GP
from jaxgp.modules import Module, evolve
from jaxgp.parameters import show, slots
from jaxgp.precision import FLOAT32, Program, program
from jaxgp.tuning.optimizers import CONVERGED, STATUSES
from jaxgp.tuning.remarks import remarks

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
    def gp(self) -> GP:
        """The tuned model."""
        if not self._has_tasks:
            return self.posterior.gp
        prior = _selected(
            self.posterior.prior.compute_dtype, self.posterior.prior, self.status_code.ndim
        )
        return evolve(self.posterior, prior=prior).gp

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

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.status_code):
            return (
                f"Fit(status={self.status}, log_marginal_likelihood={self.log_marginal_likelihood})"
            )
        posterior = self.posterior
        observed = np.asarray(posterior.data.observed()).any(axis=-1).sum()
        tasks = f" in {len(posterior.data.X):,} tasks" if self._has_tasks else ""
        lines = [
            f"Fit to {observed:,} rows{tasks}: {_REASONS[self.status]}, after {self.steps} steps",
            f"log marginal likelihood: {float(self.log_marginal_likelihood):.4f}",
        ]
        if self.at_precision_limit:
            dtype = posterior.prior.compute_dtype
            advice = f" {USE_FLOAT64}, to go further." if dtype == FLOAT32 else ""
            lines.append(f"The noise is at the least that {dtype} can resolve.{advice}")
        if self.has_default_priors:
            lines.append("With so few rows, a default prior holds the lengthscales together.")
        lines += remarks(posterior) if not self._has_tasks else []
        if (jitter := float(np.max(posterior.jitter))) > 0:
            lines.append(f"jitter added to the diagonal: {jitter:.3g}")
        found = posterior.diagnostics
        lines += [
            f"{text}: {show(np.array(np.max(found[key])))}"
            for key, text in _DIAGNOSTICS.items()
            if key in found
        ]
        rows = self._rows()
        widths = [min(max(len(row[column]) for row in rows), 40) for column in range(3)]
        table = ("  ".join([*map(str.ljust, row, widths), row[3]]).rstrip() for row in rows)
        return "\n".join([*lines, *("  " + line for line in table)])

    def _rows(self) -> list[tuple[str, str, str, str]]:
        """The name, owner, value and remarks of each hyperparameter."""
        width = self.posterior.data.X.shape[-1]
        names = self.posterior.columns or tuple(map(str, range(width)))
        gp = self.gp
        columns = columns_seen(gp, names)
        rows = []
        for name, value, mark, owner in slots(gp):
            if name == "noise_variance" and not gp.likelihood.has_noise:
                continue
            kind = "" if isinstance(owner, GP) else type(owner).__name__
            sides, labels = np.asarray(self.at_bounds.get(name, 0)), columns.get(name) or ()
            entries = [(name, value, sides)]
            if value.shape == (len(labels),) and len(labels) <= 64:
                sides = np.broadcast_to(sides, value.shape)
                entries = [
                    (f"{name}[{label if label.isprintable() else repr(label)}]", entry, side)
                    for label, entry, side in zip(labels, np.asarray(value), sides, strict=True)
                ]
            for label, entry, side in entries:
                notes = {
                    "fixed": mark.fixed,
                    "with a prior": mark.prior is not None,
                    "at its lower bound": np.any(side < 0),
                    "at its upper bound": np.any(side > 0),
                }
                text = ", ".join(note for note, holds in notes.items() if holds)
                rows.append((label, kind, show(np.asarray(entry)), text))
        return rows
