"""What each picture shows: one output of a posterior, with its columns' names and units."""

from statistics import NormalDist
from typing import Any

import jax
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import ConciseDateFormatter
from scipy import special

from jaxgp import Fit, Posterior, Prediction, likelihoods
from jaxgp.extend import Column, Schema, as_points, read

# A column's name is not a formula, whatever dollar signs it has.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
# What a date axis adds in its corner, by its ticks' unit. Days show their month where it changes.
_OFFSETS = ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d %H:%M"]


class View:
    """One output of a posterior, with its observed rows in the caller's units."""

    def __init__(self, model: Posterior | Fit, output: Any, columns: int | None = None):
        posterior = model.posterior if isinstance(model, Fit) else model
        if not isinstance(posterior, Posterior):
            raise TypeError(f"model must be a Posterior or a Fit, but is a {type(model).__name__}.")
        data = jax.device_get(posterior.data)
        if data.X.ndim > 2:
            raise ValueError("This is a batch. Pick one with jax.tree.map(lambda a: a[i], model).")
        classes = posterior.gp.likelihood.latents
        width, self.outputs = data.X.shape[1], max(data.y.shape[1], classes)
        if columns not in (None, width):
            raise ValueError(
                f"This plot is for {columns}-column inputs, but X has {width}. band and components "
                "take one column, maps takes two, and effect and calibration take any number."
            )
        schema = posterior.schema or Schema()
        names = schema.outputs.names or ()
        output = names.index(output) if output in names else output
        if output not in range(self.outputs):
            raise ValueError(f"output must be from 0 to {self.outputs - 1}, but is {output!r}.")
        self.posterior, self.output = posterior, output

        def entries(array: Any) -> np.ndarray:
            return np.broadcast_to(array, (len(data.y), self.outputs))[:, output]

        self.rows = np.flatnonzero(entries(data.observed()))
        if not self.rows.size:
            raise ValueError("mask is false everywhere, so there is nothing to plot.")
        self.X = data.X[self.rows].astype(float)
        y = data.y == np.arange(classes) if classes > 1 else data.y
        per = data.arguments.get("exposure", np.maximum(data.arguments.get("trials", 1), 1))
        self.y = entries(y.astype(float))[self.rows] / entries(per)[self.rows]
        self.y_var = None if data.y_var is None else entries(data.y_var)[self.rows]
        self.inputs = schema.inputs
        self.columns = schema.inputs.each or (Column(),) * width
        self.y_label = (
            _label(schema.outputs.each[output % data.y.shape[1]], "y")
            if schema.outputs.each
            else "y"
        )

    def label(self, axis: Axis, index: int) -> None:
        """Names an axis, and gives it the dates or the levels of its column."""
        column = self.columns[index]
        axis.set_label_text(
            _label(column, "x" if len(self.columns) == 1 else f"column {index}"), **PLAIN
        )
        if column.levels:
            axis.set_ticks(range(len(column.levels)), list(map(str, column.levels)), **PLAIN)
        elif column.kind == "date":
            axis.axis_date()
            axis.set_major_formatter(
                ConciseDateFormatter(axis.get_major_locator(), offset_formats=_OFFSETS)
            )

    def scatter(
        self, axes: Axes, x: np.ndarray, y: np.ndarray, reach: float, label: str = "data"
    ) -> None:
        """The data, beneath the fit, and fainter the more there is."""
        size, alpha = np.clip(60 / np.sqrt(len(y)), 1, 5), np.clip(25 / np.sqrt(len(y)), 0.25, 1)
        style: dict[str, Any] = {"zorder": 0.5, "rasterized": len(y) > 2000}
        if self.y_var is not None:
            shown = slice(None, None, -(-len(y) // 300))
            bars = reach * np.sqrt(self.y_var)[shown]
            axes.errorbar(
                x[shown], y[shown], bars, fmt="none", ecolor="0.75", elinewidth=0.6, **style
            )
        axes.plot(x, y, "k.", ms=size, alpha=alpha, label=label, **style)

    def pick(self, values: Array) -> np.ndarray:
        """This output's part of a result."""
        array = np.asarray(values, float)
        return array if self.outputs == 1 else array[..., self.output]

    def moments(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        """This output's mean and standard deviation."""
        return self.pick(prediction.mean), np.sqrt(self.pick(prediction.variance))

    def response(self, f: Any) -> np.ndarray:
        """This output's mean of y at all the latent values: a probability, a rate, or its own."""
        likelihood = self.posterior.gp.likelihood
        if isinstance(likelihood, likelihoods.Categorical):
            return self.pick(special.softmax(f, axis=-1))
        if isinstance(likelihood, likelihoods.Bernoulli | likelihoods.Binomial):
            return special.expit(self.pick(f))
        is_log = isinstance(
            likelihood, likelihoods.Poisson | likelihoods.NegativeBinomial | likelihoods.Gamma
        )
        return np.exp(self.pick(f)) if is_log else self.pick(f)

    def interval(self, prediction: Prediction, coverage: float) -> np.ndarray:
        """The median of the `response`, and the ends of its central interval."""
        mean, deviation = np.asarray(prediction.mean), np.sqrt(prediction.variance)
        reach = half_width(coverage)
        if self.posterior.gp.likelihood.latents == 1:
            return self.response(mean + np.multiply.outer([0, -reach, reach], deviation))
        draws = np.random.default_rng(0).normal(size=(1000, 1, self.outputs))
        shares = [0.5, (1 - coverage) / 2, (1 + coverage) / 2]
        return np.quantile(self.response(mean + deviation * draws), shares, axis=0)

    def grid(self, column: int, count: int) -> np.ndarray:
        """Even points that reach a little past the data."""
        if levels := self.columns[column].levels:
            return np.linspace(-0.49, len(levels) - 0.51, count)
        low, high = self.X[:, column].min(), self.X[:, column].max()
        margin = 0.05 * (high - low) or 1
        return np.linspace(low - margin, high + margin, count)

    def line(self, X: Any) -> np.ndarray:
        """The points of a curve, in order."""
        if X is None:
            return self.grid(0, 512)
        return np.sort(as_points(read(X, "X", self.inputs, is_new=False)[0]), axis=0)


def _label(column: Column, unnamed: str) -> str:
    unit = column.unit or ("days" if column.kind == "duration" else None)
    return (column.name or unnamed) + (f" ({unit})" if unit else "")


def half_width(coverage: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, as in 0.95, but is {coverage!r}.")
    return NormalDist().inv_cdf((1 + coverage) / 2)
