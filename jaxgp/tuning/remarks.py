"""What a fit's summary says in plain words, when there is cause to doubt it."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.data.schema import encoded
from jaxgp.functions import is_guessed_positive
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.problems import build_problem, observations_of
from jaxgp.inference.programs import Conditioned, latent_moments
from jaxgp.kernels.base import walk
from jaxgp.kernels.columns import columns_seen
from jaxgp.likelihoods.base import in_chunks
from jaxgp.parameters import slots
from jaxgp.precision import Program
from jaxgp.solvers import protocols
from jaxgp.tuning.table import Row

# Checks look at a sample of this many rows, and for neighbours among at most so many.
_ROWS, _MOST_NEIGHBOURS = 256, 20_000


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _lengthscales(posterior: Posterior, table: list[Row]) -> tuple[dict[str, float], list[Row]]:
    """By name, how many lengthscales lie between neighbours; and the rows that outreach X."""
    from scipy.spatial import KDTree  # It is slow to import.

    data = jax.device_get(posterior.data).pooled()
    X = data.X if data.mask is None else data.X[data.mask.any(axis=1)]
    seen, spacings, long = columns_seen(posterior.prior, tuple(map(str, range(X.shape[1])))), {}, []
    for name, value, mark, _ in slots(posterior.prior):
        if mark.role != "length" or mark.fixed or not seen.get(name):
            continue
        columns, scales = list(map(int, seen[name] or ())), np.asarray(value)
        own = [row for row in table if row.slot.name == name]
        shortest = scales.min(axis=0) if mark.per_output else scales
        points = np.unique(X[:_MOST_NEIGHBOURS, columns], axis=0) / shortest
        if len(points) > 1:
            asked = points[:: -(-len(points) // _ROWS)]
            spacings[own[0].name.partition("[")[0]] = float(
                np.median(KDTree(points).query(asked, [2])[0])
            )
        ranges = np.ptp(X, axis=0)[columns]
        for row in own:
            is_one_column = len(row.place) > mark.per_output and scales.shape[-1] > 1
            reach = ranges[row.place[-1]] if is_one_column else ranges.max()
            long += [row] if not row.value.ndim and row.value > 10 * reach else []
    return spacings, long


def _undetermined(table: list[Row], explained: list[Row]) -> Iterator[str]:
    names = {row.name for row in explained}
    loose = [r for r in table if r.name not in names and not r.value.ndim and not r.slot.mark.fixed]
    loose = [r for r in loose if r.slot.mark.role != "mixing"]  # Only their products mean anything.
    bound = [
        r.name for r in loose if is_guessed_positive(r.slot) and (r.side < 0 or r.error > r.value)
    ]
    if bound:
        yield (
            f"Held positive only because it started so, and now not told from 0: {_listed(bound)}. "
            "If it may be negative, give it as param(value, bounds=(None, None))."
        )
    # For a positive value, this is a factor of 20 either way at two standard errors.
    limits = {r.name: 1.5 * r.value if r.slot.mark.positive else np.finfo(float).max for r in loose}
    if vague := [r.name for r in loose if r.error > limits[r.name] and r.name not in bound]:
        yield f"The data does not determine {_listed(vague)}."


@Program
def _dispersion(model: Conditioned) -> Array:
    """The mean square of y's standardised residuals, on a sample."""
    data, gp = model.data.cleaned(), model.prior
    sample = data.batch(0, min(_ROWS, len(data.X)))[0]
    seen, moments = observations_of(gp, sample), latent_moments(model, sample.X)
    mean, variance = in_chunks(gp.likelihood, "moments", sample.arguments, *moments, seen.noise)
    return jnp.mean((sample.y - mean) ** 2 / variance, where=sample.observed())


@Program
def _missed(model: Conditioned) -> Array:
    """The variance that the solver's basis misses, over the noise, on a sample."""
    sample = model.data.cleaned().batch(0, min(4 * _ROWS, len(model.data.X)))[0]
    regression = build_problem(model.prior, sample)
    missed = regression.gather(
        regression.each(protocols.missed, model.solution.state), len(sample.X)
    )
    noise = regression.noise if model.prior.likelihood.has_noise else 1
    return jnp.mean(missed / noise, where=sample.observed())


def _has_pattern(posterior: Posterior) -> bool:
    """Whether the first output's residuals are alike at neighbouring rows, as noise's are not."""
    from scipy.spatial import KDTree

    data = jax.device_get(posterior.data)
    rows = np.flatnonzero(np.ones(len(data.X)) if data.mask is None else data.mask[:, 0])[
        :_MOST_NEIGHBOURS
    ]
    if not posterior.prior.is_gaussian or len(rows) < 2:
        return False
    points = data.X[rows] / np.where((spread := data.X[rows].std(axis=0)) > 0, spread, 1)
    pairs = rows[KDTree(points).query(points[:: -(-len(rows) // (4 * _ROWS))], 2)[1]]
    means = np.asarray(posterior.mean(encoded(data.X[pairs.ravel()]))).reshape(*pairs.shape, -1)[
        ..., 0
    ]
    residuals = data.y[pairs, 0] - means
    least = max(0.15, 5 / np.sqrt(len(pairs)))
    return bool(np.mean(residuals.prod(axis=1)) > least * np.mean(residuals**2))


def _unseen(posterior: Posterior) -> Iterator[str]:
    """The likelihood's own doubts about the observed rows."""
    data = jax.device_get(posterior.data).pooled()
    seen = (
        np.ones(data.y.shape, bool)
        if data.mask is None
        else np.broadcast_to(data.mask, data.y.shape)
    )
    arguments = {name: np.broadcast_to(a, seen.shape)[seen] for name, a in data.arguments.items()}
    yield from posterior.prior.likelihood.with_arguments(arguments).doubts(data.y[seen])


def _ellipses(kernel: Any) -> Iterator[str]:
    """A rotation in two columns, as a map's reader would have it."""
    parts: Any = walk(kernel)
    for part in parts:
        sizes = [slot.value.size for slot in slots(part) if slot.mark.role == "length"]
        if hasattr(part, "ellipse") and part.angle.size == 1 and sizes[:1] == [2]:
            angle, longer, shorter = part.ellipse()
            yield (
                f"The range, as a lengthscale, is {longer:.4g} along {angle:.1f}°, anticlockwise "
                f"from the first column, and {shorter:.4g} across."
            )


def _correlations(kernel: Any) -> Iterator[str]:
    """Those that a kernel has learned between a few levels."""
    parts: Any = walk(kernel)
    for part in parts:
        levels = getattr(part, "levels", None) or ()
        if 1 < len(levels) <= 5 and part.rank and part.variance.ndim < 2:
            B = np.asarray(part.matrix)
            B = B / np.sqrt(np.outer(np.diag(B), np.diag(B)))
            pairs = zip(*np.triu_indices(len(B), 1), strict=True)
            found = ", ".join(f"{levels[i]!r} and {levels[j]!r} {B[i, j]:.2f}" for i, j in pairs)
            yield f"Correlations between levels: {found}."


def _coverage(posterior: Posterior) -> Iterator[str]:
    data = jax.device_get(posterior.data)
    mean, variance = (np.asarray(a).reshape(len(a), -1) for a in posterior.loo())
    scores = np.abs(data.y[: len(mean)] - mean)[~np.isnan(mean)] / np.sqrt(
        variance[~np.isnan(mean)]
    )
    for nominal, reach in ((0.95, 1.96), (0.5, 0.6745)):
        share = np.mean(scores < reach)
        least = max(
            3 * np.sqrt(nominal * (1 - nominal) / scores.size), 0.04 if nominal > 0.9 else 0.2
        )
        if abs(share - nominal) > least:
            fault = "too narrow" if share < nominal else "too wide for most rows"
            yield (
                f"Leave-one-out {nominal:.0%} intervals cover {share:.0%} of the rows, so they are "
                f"{fault}. The noise may vary, or have outliers."
            )
            return


def remarks(posterior: Posterior, table: list[Row], *, is_quick: bool) -> Iterator[str]:
    """The sentences. Those that would take as long as a fit's step need it to be quick."""
    gp, is_single = posterior.prior, posterior.data.X.ndim == 2
    spacings, long = _lengthscales(posterior, table)
    if short := [name for name, spacing in spacings.items() if spacing > 3]:
        yield f"Far below the rows' spacing, so standing in for noise: {_listed(short)}."
    if long:
        names = _listed([row.name for row in long])
        yield f"Far above the data's range, so the function is nearly flat or straight: {names}."
    yield from _undetermined(table, long)
    yield from _unseen(posterior)
    yield from _ellipses(gp.kernel)
    yield from _correlations(gp.kernel)
    if not is_single:
        return
    if advice := gp.likelihood.overdispersion:
        is_noise = min(spacings.values(), default=0) > 0.6
        if is_noise or float(posterior._run(_dispersion)) > 1.5:
            yield f"The counts look overdispersed. {advice}"
    if gp.solver.cost.rank and (float(posterior._run(_missed)) > 0.05 or _has_pattern(posterior)):
        yield (
            f"The {gp.solver.cost.rank:,} inducing points are too few for the data's detail, so "
            "the lengthscale and the noise are too large. Use more, or solvers.Vecchia()."
        )
    if is_quick and gp.is_gaussian:
        yield from _coverage(posterior)
