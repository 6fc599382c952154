"""Pictures of a posterior or a fit, in the caller's units. They need matplotlib.

Each function draws on the axes given as `ax`, or on a new figure, and returns them. Axes take the
names, units, dates and levels of the columns that the model was fitted on.
"""

from statistics import NormalDist
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import MaxNLocator
from scipy import special

from jaxgp import Fit, Posterior, Prediction, encoded, likelihoods
from jaxgp.extend import Column, Schema, as_points, read

# A column's name is not a formula, whatever dollar signs it has.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
# What a date axis adds in its corner, by its ticks' unit. Days show their month where it changes.
_OFFSETS = ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d %H:%M"]


class _View:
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
            _label(column, "x" if len(self.columns) == 1 else f"column {index}"), **_PLAIN
        )
        if column.levels:
            axis.set_ticks(range(len(column.levels)), list(map(str, column.levels)), **_PLAIN)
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
        reach = _reach(coverage)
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


def _axes(ax: Any, count: int = 1, **figure: Any) -> np.ndarray:
    """The given axes as a flat array, or those of a new figure."""
    found = np.ravel(plt.subplots(layout="constrained", **figure)[1] if ax is None else ax)
    if len(found) != count or not all(isinstance(each, Axes) for each in found):
        raise ValueError(f"ax must be {count} matplotlib Axes, but is {ax!r}.")
    return found


def _reach(coverage: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be between 0 and 1, as in 0.95, but is {coverage!r}.")
    return NormalDist().inv_cdf((1 + coverage) / 2)


def _ribbon(ax: Axes, x: np.ndarray, mean: Any, low: Any, high: Any, coverage: float) -> Any:
    """Draws a mean with its interval, and returns their colour."""
    colour = ax.plot(x, mean, label="mean")[0].get_color()
    style: dict[str, Any] = {"color": colour, "alpha": 0.25, "linewidth": 0}
    ax.fill_between(x.ravel(), low, high, label=f"{100 * coverage:g}%", **style)
    ax.margins(x=0)
    return colour


def band(
    model: Posterior | Fit,
    X: Any = None,
    *,
    ax: Axes | None = None,
    draws: int = 3,
    key: Array | None = None,
    coverage: float = 0.95,
    include_noise: bool = False,
    output: int | str = 0,
) -> Axes:
    """The mean and its interval along one column, with the data and some draws.

    For labels the curves are probabilities, and for counts they are rates for a unit of exposure.

    Args:
        model: A posterior or a fit.
        X: Where to draw the curves. By default, across the data.
        ax: The axes to draw on.
        draws: How many draws of the latent function to show.
        key: Their random key.
        coverage: The probability within the band, and within the error bars of any `y_var`.
        include_noise: Make the band that of a new observation.
        output: Which column of y, by position or name, or which class.
    """
    view, reach = _View(model, output, columns=1), _reach(coverage)
    x = view.line(X)
    curves = view.interval(
        view.posterior.predict(encoded(x), include_noise=include_noise), coverage
    )
    (axes,) = _axes(ax)
    colour = _ribbon(axes, x, curves[0], curves[1], curves[2], coverage)
    if draws:
        paths = view.posterior.sample(jax.random.key(0) if key is None else key, encoded(x), draws)
        lines = axes.plot(x, view.response(paths).T, color=colour, lw=0.6, alpha=0.6)
        lines[0].set_label("draws")
    view.scatter(axes, view.X[:, 0], view.y, reach)
    return _finished(axes, view, 0)


def _finished(axes: Axes, view: _View, column: int) -> Axes:
    view.label(axes.xaxis, column)
    axes.set_ylabel(view.y_label, **_PLAIN)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return axes


def effect(
    model: Posterior | Fit,
    column: int | str,
    *,
    ax: Axes | None = None,
    coverage: float = 0.95,
    output: int | str = 0,
) -> Axes:
    """One column's effect: the function along it, averaged over the data's other columns.

    This is the partial dependence, over at most 64 rows. The dots are each row's residual about it.
    With another likelihood, it is the latent function that is averaged, and there are no dots.

    Args:
        model: A posterior or a fit.
        column: Its position or name.
        ax: The axes to draw on.
        coverage: The probability within the band.
        output: Which column of y, by position or name, or which class.
    """
    view = _View(model, output)
    names = view.inputs.names or ()
    index = names.index(column) if column in names else column
    if not isinstance(index, int | np.integer) or not 0 <= index < len(view.columns):
        raise ValueError(
            f"column must be among {names or range(len(view.columns))}, but is {column!r}."
        )
    x, levels = view.X[:, index], view.columns[index].levels
    line = np.arange(len(levels)) if levels else np.linspace(x.min(), x.max(), 64)
    rows = view.X[np.random.default_rng(0).permutation(len(x))[:64]]
    points = np.tile(rows, (len(line), 1))
    points[:, index] = line.repeat(len(rows))
    found = view.posterior.average(encoded(points), groups=np.arange(len(line)).repeat(len(rows)))
    middle, low, high = view.interval(found, coverage)
    (axes,) = _axes(ax)
    if levels:
        axes.errorbar(
            line,
            middle,
            [middle - low, high - middle],
            fmt="o",
            capsize=4,
            label=f"mean, {100 * coverage:g}%",
        )
    else:
        _ribbon(axes, line, middle, low, high, coverage)
    if view.posterior.gp.is_gaussian:
        residual = view.y - view.pick(view.posterior.mean(encoded(view.X)))
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(x)) * bool(levels)
        view.scatter(
            axes,
            x + spread,
            np.interp(x, line, middle) + residual,
            _reach(coverage),
            "partial residuals",
        )
    axes.margins(x=0.15 if levels else 0.02)
    return _finished(axes, view, index)


def maps(
    model: Posterior | Fit, *, ax: Any = None, resolution: int = 80, output: int | str = 0
) -> np.ndarray:
    """The mean and the standard deviation over two columns, with the data's locations.

    The axes have equal scales if the columns are of one kind and unit, and within a factor of five
    in their ranges.

    Args:
        model: A posterior or a fit.
        ax: The two axes to draw on.
        resolution: The number of cells along each side.
        output: Which column of y, by position or name.
    """
    view = _View(model, output, columns=2)
    grid = np.meshgrid(view.grid(0, resolution), view.grid(1, resolution))
    is_globe = (0, 1) in view.posterior.prior.kernel.globes((0, 1))
    grid = (grid[0], grid[1].clip(-90, 90)) if is_globe else grid
    fields = view.moments(view.posterior.predict(encoded(np.stack(grid, axis=-1).reshape(-1, 2))))
    width, height = np.ptp(grid, axis=(1, 2))
    is_map = view.columns[0][1:] == view.columns[1][1:] and 1 / 5 < width / height < 5
    aspect = 1 / np.cos(np.radians(grid[1].mean())) if is_globe else 1
    both = _axes(ax, 2, ncols=2, figsize=(10, 4))
    styles = ((f"mean of {view.y_label}", "viridis"), ("standard deviation", "magma"))
    for axes, values, (title, colours) in zip(both, fields, styles, strict=True):
        mesh = axes.pcolormesh(*grid, values.reshape(grid[0].shape), cmap=colours, rasterized=True)
        axes.figure.colorbar(mesh, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        if len(view.y) <= 3000:  # More would hide the map, and the deviation shows where they are.
            size = np.clip(2000 / len(view.y), 1, 16)
            axes.scatter(*view.X.T, s=size, c="white", edgecolors="black", linewidths=size / 32)
        axes.set_title(title, **_PLAIN)
        axes.locator_params(axis="x", nbins=4)
        axes.set_aspect(aspect if is_map or is_globe else "auto")
        view.label(axes.xaxis, 0)
        view.label(axes.yaxis, 1)
    return both


def components(
    model: Posterior | Fit,
    X: Any = None,
    *,
    ax: Any = None,
    coverage: float = 0.95,
    output: int | str = 0,
) -> np.ndarray:
    """Each term of a sum kernel and then the prior mean, along one column, on axes of its own.

    Args:
        model: A posterior or a fit.
        X: Where to draw the curves. By default, across the data.
        ax: The axes to draw on: one for each term, and one more.
        coverage: The probability within each band.
        output: Which column of y, by position or name.
    """
    view, reach = _View(model, output, columns=1), _reach(coverage)
    x = view.line(X)
    parts = view.posterior.components(encoded(x))
    count = len(parts)
    stack = _axes(ax, count, nrows=count, sharex=True, figsize=(6.4, 0.6 + 1.5 * count))
    for axes, (name, part) in zip(stack, parts.items(), strict=True):
        mean, deviation = view.moments(part)
        _ribbon(axes, x, mean, mean - reach * deviation, mean + reach * deviation, coverage)
        axes.set_ylabel(name, **_PLAIN)
    view.label(stack[-1].xaxis, 0)
    return stack


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The best objective after each evaluation of the winning start."""
    if not isinstance(fit, Fit):
        raise TypeError(
            f"trace needs the Fit from optimize_hyperparams, but got a {type(fit).__name__}."
        )
    _View(fit, 0)  # It refuses a batch.
    (axes,) = _axes(ax)
    axes.plot(np.arange(1, len(fit.history) + 1), fit.history, ".-")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="evaluation", ylabel="best objective", title=fit.status)
    return axes


def calibration(model: Posterior | Fit, *, ax: Axes | None = None, output: int | str = 0) -> Axes:
    """The share of observations within their leave-one-out interval, against its probability.

    A curve below the diagonal means that the intervals are too narrow. The shading is two binomial
    standard errors either side.

    Args:
        model: A posterior or a fit.
        ax: The axes to draw on.
        output: Which column of y, by position or name.
    """
    view = _View(model, output)
    if not view.posterior.gp.is_gaussian:
        raise ValueError("calibration draws normal intervals, so it needs Gaussian noise.")
    mean, deviation = (values[view.rows] for values in view.moments(view.posterior.loo()))
    distances = np.sort(np.abs(view.y - mean) / deviation)
    nominal = np.linspace(0, 1, 201)
    reaches = [0, *map(_reach, nominal[1:-1]), np.inf]
    error = 2 * np.sqrt(nominal * (1 - nominal) / len(distances))
    (axes,) = _axes(ax, figsize=(4.8, 4.8))
    axes.plot(nominal, np.searchsorted(distances, reaches) / len(distances), label="leave-one-out")
    axes.plot([0, 1], [0, 1], "k--", linewidth=0.8, label="calibrated")
    axes.fill_between(nominal, nominal - error, nominal + error, color="k", alpha=0.1, linewidth=0)
    axes.set(xlabel="probability of the interval", ylabel="share of observations within it")
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="upper left", frameon=False)
    return axes
