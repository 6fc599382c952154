"""A reference for long series: a sequential Kalman filter and smoother in `np.longdouble`.

It shares no code with the package. Its states are plain derivatives, and its process noise is
integrated from a series, so that nothing cancels in a short step.

    kernel = matern(2, lengthscale=9, variance=25) + matern(0, 1, 0.1)
    found = solve(kernel, t, y, noise=[1e-2, 1e-8], points=z)
    found.evidence[1], found.mean[1], found.variance[1]  # at noise 1e-8

Variances are good to about 1e-4 of themselves down to a noise of 1e-12 of the prior variance. The
exception is just before the data, in a kernel with a `cosine`: solve at -t for those points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LD = np.longdouble
PI = 4 * np.arctan(LD(1))
# On some platforms a long double is only a double, and is no reference.
IS_EXTENDED = bool(np.finfo(LD).eps < 1e-18)


def _block_diagonal(a, b):
    return np.block([[a, np.zeros((len(a), b.shape[1]))], [np.zeros((len(b), a.shape[1])), b]])


@dataclass(frozen=True)
class Model:
    """dx = Fx dt + noise of covariance W dt, with stationary covariance P. Use `+` and `*`.

    H has a row for each term of a sum, and the function is the sum of Hx.
    """

    F: np.ndarray
    W: np.ndarray
    P: np.ndarray
    H: np.ndarray

    def __add__(self, other):
        return Model(*map(_block_diagonal, vars(self).values(), vars(other).values()))

    def __mul__(self, other):
        return Model(
            np.kron(self.F, np.eye(len(other.F))) + np.kron(np.eye(len(self.F)), other.F),
            np.kron(self.W, other.P) + np.kron(self.P, other.W),
            np.kron(self.P, other.P),
            np.kron(self.H.sum(0), other.H.sum(0))[None],
        )


def _companion(rate, last_row, intensity, P):
    """A value and its derivatives by `rate` times the time, with noise driving the last."""
    F, W = np.eye(len(P), k=1, dtype=LD), np.zeros((len(P), len(P)), LD)
    F[-1], W[-1, -1] = last_row, intensity
    return Model(rate * F, rate * W, P, np.eye(1, len(P), dtype=LD))


def matern(order, lengthscale, variance=1.0):
    """Matérn 1/2, 3/2 or 5/2, for an `order` of 0, 1 or 2."""
    third = 1 / LD(3)
    last_row, intensity, P = [
        ([-1], 2, [[1]]),
        ([-1, -2], 4, [[1, 0], [0, 1]]),
        ([-1, -3, -3], 16 * third, [[1, 0, -third], [0, third, 0], [-third, 0, 1]]),
    ][order]
    rate = np.sqrt(LD(2 * order + 1)) / lengthscale
    return _companion(rate, last_row, LD(variance) * intensity, variance * np.array(P, LD))


def sho(period, quality, variance=1.0):
    """A damped harmonic oscillator."""
    damping, P = 1 / LD(quality), variance * np.eye(2, dtype=LD)
    return _companion(2 * PI / period, [-1, -damping], 2 * damping * variance, P)


def cosine(period, variance=1.0):
    """An undamped wave."""
    return sho(period, np.inf, variance)


def constant(variance=1.0):
    """An unknown level."""
    return _companion(0, [0], 0, np.full((1, 1), variance, LD))


def _with_sum_first(model):
    """The model with the function as its first state, since data fixes it better than its terms."""
    T, inverse = np.eye(len(model.F), dtype=LD), np.eye(len(model.F), dtype=LD)
    T[0, 1:], inverse[0, 1:] = model.H.sum(0)[1:], -model.H.sum(0)[1:]
    return Model(T @ model.F @ inverse, T @ model.W @ T.T, T @ model.P @ T.T, model.H @ inverse)


def _discretise(model, lags):
    """The transition and process noise for each lag: a Taylor series, and then doubling."""
    size = np.abs(model.F).sum(1).max()
    halvings = np.ceil(np.log2(np.maximum(16 * size * lags, 1))).astype(int)
    short = (lags / LD(2) ** halvings)[:, None, None]
    A_terms, Q_terms = [np.eye(len(model.F), dtype=LD)], [model.W]
    for k in range(1, 16):
        A_terms.append(model.F @ A_terms[-1] / k)
        Q_terms.append((model.F @ Q_terms[-1] + Q_terms[-1] @ model.F.T) / (k + 1))
    A = Q = 0
    for A_term, Q_term in zip(A_terms[::-1], Q_terms[::-1], strict=True):
        A, Q = A * short + A_term, (Q + Q_term) * short
    for done in range(halvings.max()):
        more = halvings > done
        Q[more] += A[more] @ Q[more] @ A[more].swapaxes(1, 2)
        A[more] = A[more] @ A[more]
    return A, Q


class Solution(NamedTuple):
    """Results in float64, each with a first axis for the noise levels.

    Attributes:
        evidence: The log marginal likelihood, `(levels,)`.
        mean: The latent mean at the points, `(levels, m)`.
        variance: The latent variance there.
        term_means: The mean of each term of the sum at the points, `(levels, m, terms)`.
        term_variances: The variance of each.
        loo_mean: The mean of each observation given the others, `(levels, n)`.
        loo_variance: Its variance, with the noise.
    """

    evidence: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    term_means: np.ndarray
    term_variances: np.ndarray
    loo_mean: np.ndarray
    loo_variance: np.ndarray


def solve(model, t, y, noise, points=()):
    """Zero-mean regression at several noise levels at once.

    Args:
        model: The kernel, from `matern`, `sho`, `cosine` and `constant`.
        t: The times, `(n,)`, in any order. Leave out masked rows.
        y: The values less the prior mean, `(n,)`, or `(levels, n)` for a series at each level.
        noise: The noise variances, `(levels,)`, or one number for one level.
        points: The times to predict at, `(m,)`.
    """
    model, noise = _with_sum_first(model), np.array(noise, LD).reshape(-1, 1, 1)
    n, levels, size = len(t), len(noise), len(model.F)
    y = np.broadcast_to(np.asarray(y, LD), (levels, n)).T[..., None, None]
    times = np.concatenate([np.asarray(t, LD), np.asarray(points, LD)])
    order = np.argsort(times, kind="stable")
    lags, which = np.unique(np.diff(times[order], prepend=times.min()), return_inverse=True)
    transitions, process_noises = _discretise(model, lags)
    h, identity = model.H.sum(0, keepdims=True), np.eye(size, dtype=LD)
    probes = np.concatenate([h, model.H])

    gains = np.empty((n, levels, size, 1), LD)
    errors, spreads = np.empty((2, n, levels, 1, 1), LD)
    mean, P, filtered = np.zeros((levels, size, 1), LD), np.tile(model.P, (levels, 1, 1)), {}
    for row, lag in zip(order.tolist(), which.tolist(), strict=True):
        A = transitions[lag]
        mean, P = A @ mean, A @ P @ A.T + process_noises[lag]
        if row >= n:
            filtered[row] = probes @ mean, probes @ P
            continue
        cross = P @ h.T
        spreads[row] = spread = h @ cross + noise
        errors[row] = error = y[row] - h @ mean
        gains[row] = gain = cross / spread
        # Joseph's form, one side at a time.
        mean, P = mean + gain * error, P - gain * (h @ P)
        P = P - (P @ h.T - noise * gain) * gain.swapaxes(1, 2)

    # The modified Bryson-Frazier smoother.
    weights, precisions = errors / spreads, 1 / spreads
    means, variances = np.empty((2, levels, len(times) - n, len(probes)), LD)
    adjoint, curvature, outer = np.zeros_like(mean), np.zeros_like(P), h.T * h
    for row, lag in zip(order[::-1].tolist(), which[::-1].tolist(), strict=True):
        if row >= n:
            mean, cross = filtered[row]
            means[:, row - n] = (mean + cross @ adjoint)[..., 0]
            variances[:, row - n] = ((probes - cross @ curvature) * cross).sum(-1)
        else:
            gain, own = gains[row], outer * precisions[row]
            weights[row] -= gain.swapaxes(1, 2) @ adjoint
            precisions[row] += gain.swapaxes(1, 2) @ curvature @ gain
            kept = identity - gain * h
            adjoint = adjoint + h.T * weights[row]
            curvature = kept.swapaxes(1, 2) @ curvature @ kept + own
        A = transitions[lag]
        adjoint, curvature = A.T @ adjoint, A.T @ curvature @ A

    results = (
        -(errors**2 / spreads + np.log(2 * PI * spreads)).sum(0)[:, 0, 0] / 2,
        means[..., 0],
        variances[..., 0],
        means[..., 1:],
        variances[..., 1:],
        (y - weights / precisions)[..., 0, 0].T,
        1 / precisions[..., 0, 0].T,
    )
    return Solution(*(result.astype(np.float64) for result in results))
