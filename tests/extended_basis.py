"""Regression in extended precision, by orthogonal factors, for a kernel with basis functions."""

import numpy as np

WIDE = np.longdouble
PI = 4 * np.arctan(WIDE(1))


def rbf_basis(lengthscale, period=40, count=26):
    """Waves whose products sum to an RBF kernel, within 1e-19 on [0, 10] at a lengthscale of 3."""
    frequency = 2 * PI * np.arange(count, dtype=WIDE) / period
    density = np.exp(-((frequency * lengthscale) ** 2) / 2) * np.where(frequency > 0, 2, 1)
    size = np.sqrt(density * np.sqrt(2 * PI) * lengthscale / period)

    def basis(x):
        angle = np.asarray(x, WIDE).reshape(-1, 1) * frequency
        return np.hstack([size * np.cos(angle), (size * np.sin(angle))[:, 1:]])

    return basis


def _triangle(A):
    """R of A = QR, by modified Gram-Schmidt."""
    columns, R = np.array(A.T, WIDE, order="C"), np.zeros((A.shape[1],) * 2, WIDE)
    for i, column in enumerate(columns):
        R[i, i] = np.sqrt(column @ column)
        column /= R[i, i] or 1
        R[i, i + 1 :] = columns[i + 1 :] @ column
        columns[i + 1 :] -= R[i, i + 1 :, None] * column
    return R


def regress(basis, x, ys, noises, points):
    """For each y and its noise variance: the evidence, and the means and variances at the points.

    The weights of the basis functions are standard normal.
    """
    features, there = basis(x), basis(points)
    n, h = features.shape
    reduced = _triangle(np.c_[features, np.transpose(ys)])
    for index, noise in enumerate(np.asarray(noises, WIDE)):
        rows = reduced[:, [*range(h), h + index]] / np.sqrt(noise)
        R = _triangle(np.r_[rows, np.eye(h, h + 1)])
        whitened = there.copy()
        for i in range(h):
            whitened[:, i] = (there[:, i] - whitened[:, :i] @ R[:i, i]) / R[i, i]
        log_det = 2 * np.log(np.diag(R)[:h]).sum() + n * np.log(2 * PI * noise)
        found = -(R[h, h] ** 2 + log_det) / 2, whitened @ R[:h, h], (whitened**2).sum(axis=1)
        yield tuple(np.asarray(value, float) for value in found)
