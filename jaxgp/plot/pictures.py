"""The pictures."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxgp import Fit, Posterior, encoded
from jaxgp.plot.view import PLAIN, View, half_width


def _axes(ax: Any, count: int = 1, **figure: Any) -> np.ndarray:
    """The given axes as a flat array, or those of a new figure."""
    found = np.ravel(plt.subplots(layout="constrained", **figure)[1] if ax is None else ax)
    if len(found) != count or not all(isinstance(each, Axes) for each in found):
        raise ValueError(f"ax must be {count} matplotlib Axes, but is {ax!r}.")
    return found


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
    view, reach = View(model, output, columns=1), half_width(coverage)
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


def _finished(axes: Axes, view: View, column: int) -> Axes:
    view.label(axes.xaxis, column)
    axes.set_ylabel(view.y_label, **PLAIN)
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
    view = View(model, output)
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
            half_width(coverage),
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
    view = View(model, output, columns=2)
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
        axes.set_title(title, **PLAIN)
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
    view, reach = View(model, output, columns=1), half_width(coverage)
    x = view.line(X)
    parts = view.posterior.components(encoded(x))
    count = len(parts)
    stack = _axes(ax, count, nrows=count, sharex=True, figsize=(6.4, 0.6 + 1.5 * count))
    for axes, (name, part) in zip(stack, parts.items(), strict=True):
        mean, deviation = view.moments(part)
        _ribbon(axes, x, mean, mean - reach * deviation, mean + reach * deviation, coverage)
        axes.set_ylabel(name, **PLAIN)
    view.label(stack[-1].xaxis, 0)
    return stack


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The best objective after each evaluation of the winning start."""
    if not isinstance(fit, Fit):
        raise TypeError(
            f"trace needs the Fit from optimize_hyperparams, but got a {type(fit).__name__}."
        )
    View(fit, 0)  # It refuses a batch.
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
    view = View(model, output)
    if not view.posterior.gp.is_gaussian:
        raise ValueError("calibration draws normal intervals, so it needs Gaussian noise.")
    mean, deviation = (values[view.rows] for values in view.moments(view.posterior.loo()))
    distances = np.sort(np.abs(view.y - mean) / deviation)
    nominal = np.linspace(0, 1, 201)
    reaches = [0, *map(half_width, nominal[1:-1]), np.inf]
    error = 2 * np.sqrt(nominal * (1 - nominal) / len(distances))
    (axes,) = _axes(ax, figsize=(4.8, 4.8))
    axes.plot(nominal, np.searchsorted(distances, reaches) / len(distances), label="leave-one-out")
    axes.plot([0, 1], [0, 1], "k--", linewidth=0.8, label="calibrated")
    axes.fill_between(nominal, nominal - error, nominal + error, color="k", alpha=0.1, linewidth=0)
    axes.set(xlabel="probability of the interval", ylabel="share of observations within it")
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="upper left", frameon=False)
    return axes
