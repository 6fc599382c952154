"""Minimises the Branin function, whose least value is 0.3979, in 35 evaluations."""

import numpy as np

from jaxgp import acquisition


def branin(X):
    a, b = X.T
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


search = acquisition.Search(lower=[-5, 0], upper=[10, 15])
for _ in range(35):
    X = search.ask()
    search.tell(X, branin(X))

best = branin(search.best())
print(f"least value {best:.4f}, at {search.best().round(3)}")
