"""Standard test functions on the unit box, each with its columns and its few rows."""

import numpy as np


def branin(X: np.ndarray) -> np.ndarray:
    a, b = 15 * X[:, 0] - 5, 15 * X[:, 1]
    return (
        (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a)
        + 10
    )


def ishigami(X: np.ndarray) -> np.ndarray:
    a, b, c = np.pi * (2 * X.T - 1)
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def ackley(X: np.ndarray) -> np.ndarray:
    Z = 15 * X - 5
    return -20 * np.exp(-0.2 * np.sqrt((Z**2).mean(1))) - np.exp(np.cos(2 * np.pi * Z).mean(1))


def hartmann(X: np.ndarray) -> np.ndarray:
    """It reads the first six columns."""
    widths = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    squares = np.array(widths) * (X[:, None, :6] - 1e-4 * np.array(centres)) ** 2
    return -np.exp(-squares.sum(2)) @ [1, 1.2, 3, 3.2]


def borehole(X: np.ndarray) -> np.ndarray:
    low = np.array([0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045])
    rw, r, Tu, Hu, Tl, Hl, L, Kw = (low + X * (high - low)).T
    log = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def friedman(X: np.ndarray) -> np.ndarray:
    """It reads the first five columns."""
    return (
        10 * np.sin(np.pi * X[:, 0] * X[:, 1])
        + 20 * (X[:, 2] - 0.5) ** 2
        + 10 * X[:, 3]
        + 5 * X[:, 4]
    )


def rosenbrock(X: np.ndarray) -> np.ndarray:
    Z = 4 * X - 2
    return (100 * (Z[:, 1:] - Z[:, :-1] ** 2) ** 2 + (1 - Z[:, :-1]) ** 2).sum(1)


def sphere(X: np.ndarray) -> np.ndarray:
    return ((X - 0.3) ** 2).sum(1)


FEW_ROWS = [
    (branin, 2, 15),
    (ishigami, 3, 40),
    (ackley, 5, 40),
    (hartmann, 6, 30),
    (borehole, 8, 30),
    (friedman, 10, 50),
    (rosenbrock, 20, 60),
    (sphere, 50, 50),
    (friedman, 100, 64),
]


def sampled(function: object, d: int, n: int, noise: float, seed: int) -> tuple:
    """Training and test rows, in units of the function's deviation, with this much noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((n + 512, d))
    f = function(X)  # type: ignore[operator]
    y = (f - f.mean()) / f.std() + noise * rng.normal(size=len(f))
    return X[:n], y[:n], X[n:], y[n:]
