"""The models whose files, as each release wrote them, are kept in `data/version_N`.

When a new format is released, run this script with that release to write its files, and what it
found for each. Never rewrite those of an earlier format.
"""

import json
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxgp
from jaxgp import GP, fixed, likelihoods, means, noise, param, solvers
from jaxgp import kernels as k

ROWS = np.arange(24)
X = np.c_[np.sqrt(ROWS), np.cos(2.4 * ROWS)]
Y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.1 * np.cos(7.0 * ROWS**2)
BETWEEN = (X[2::5] + X[3::5]) / 2


def cauchy(x, z, scale):
    return 1 / (1 + jnp.sum((x - z) ** 2) / scale**2)


def drift(x, rate):
    return rate * x[0]


def scatter(x):
    return 0.1 + x[1] ** 2


def waves(x):
    return jnp.sin(x[0] * jnp.arange(1, 4))


def exponential(y, f):
    return -f - y * jnp.exp(-f)


def belief(value):
    return -value


class Cauchy(k.Radial):
    power: float = jaxgp.hyperparameter("shape")

    def profile(self, squared):
        return (1 + squared) ** -self.power


def own_model(seed, width=3):
    """Every kind of code that a user can supply. Each value depends on the seed."""
    network = eqx.nn.MLP(2, 1, width, 1, jnp.tanh, key=jax.random.key(seed))
    kernel = k.from_function(cauchy, scale=1 + seed) + k.Warp(network, Cauchy(power=2 + seed))
    kernel = kernel * k.Constant(param(1 + seed, prior=belief))
    return GP(kernel, scatter, means.from_function(drift, rate=0.3 + seed))


def frame(points):
    return pd.DataFrame({"day": points[:, 0], "depth": points[:, 1]})


def cases(shift, level):
    """By name: a model, how to make the saved object from it, and test points.

    X's first column is moved by `shift`, and y by `level`, in all that could take that in float32.
    """
    far, there, y = X + [shift, 0], BETWEEN + [shift, 0], Y + level
    t, seen, both = far[:, 0], ROWS % 7 != 3, np.c_[y, 2 * level - 3 * Y]
    counts, labels = np.round(4 * np.exp(Y)), Y > 0
    smooth = k.RBF([1, 2]) + k.RationalQuadratic(2, 0.3, fixed(3)) + k.White(0.01)
    planes = k.Linear(0.1, shift).on(0) + k.Polynomial(2, 0.1, 0.5).on(slice(1, None))
    series = k.Matern12(3, 0.1) * k.Cosine(4) + k.Matern32() + k.SHO(2, 3, 0.2) + 0.5
    knots = noise.Interpolated(3, 0, [0.02, 0.1, 0.05], shift + 2, 4)
    trend = means.Linear([0.1, 0.4], level, [shift, 0])

    def on(*data, **options):
        return lambda gp: jaxgp.posterior(gp, *data, **options)

    def fit(*data):
        return lambda gp: jaxgp.optimize_hyperparams(gp, *data)

    def batch(gp):
        return jax.vmap(lambda y: jaxgp.posterior(gp, X, y, capacity=26))(jnp.stack([Y, -Y]))

    def inducing(points):
        return GP(k.Matern52(), 0.1, level, solver=solvers.Inducing(points))

    return {
        "dense": (
            GP(smooth + planes, knots, trend),
            on(frame(far), np.where(seen, y, np.nan), y_var=ROWS / 99, mask=seen, capacity=30),
            frame(there)[["depth", "day"]],
        ),
        "dense_fit": (
            GP(k.Matern52(param(bounds=(0.1, 1.5))), mean=means.Constant()),
            fit(frame(far), y),
            there,
        ),
        "state_space": (
            GP(series, 0.1, level, solver=solvers.StateSpace()),
            on(t, y),
            there[:, 0],
        ),
        "weight_space": (
            GP(
                k.RandomFeatures(k.RBF(), 32, 5) + k.Features(waves),
                0.1,
                level,
                solver=solvers.WeightSpace(),
            ),
            on(X, y),
            BETWEEN,
        ),
        "inducing_points": (inducing(far[::3] + 0.01), on(far, y), there),
        "inducing_count": (inducing(8), on(far, y), there),
        "inducing_fit": (inducing(fixed(8)), fit(far, y), there),
        "iterative": (
            GP(k.Matern32(), 0.1, level, solver=solvers.Iterative(1e-6, rank=8, seed=3)),
            on(far, y),
            there,
        ),
        "bernoulli": (GP(k.RBF(1, 4), likelihood=likelihoods.Bernoulli()), on(far, labels), there),
        "poisson": (
            GP(k.RBF(), likelihood=likelihoods.Poisson(1 + ROWS % 3)),
            on(far, counts),
            there,
        ),
        "student": (
            GP(k.RBF(), 0.1, level, likelihood=likelihoods.StudentT(5)),
            on(far, y + 5 * (ROWS == 9)),
            there,
        ),
        "own_likelihood": (
            GP(k.RBF(), likelihood=likelihoods.from_function(exponential)),
            on(far, np.exp(Y)),
            there,
        ),
        "coregion": (
            GP(k.Coregion(2, 1, [[1], [-3]], 0.2) * k.RBF(), [0.1, 0.2], [level, 2 * level]),
            on(far, both),
            there,
        ),
        "derivatives": (
            GP(k.Derivatives(k.RBF()), [0.1, 0.2], level),
            on(t, np.c_[y, 2 * np.cos(2 * X[:, 0])]),
            there[:, 0],
        ),
        "own_code": (own_model(0), on(X, Y), BETWEEN),
        "batch": (GP(k.Periodic(1, 2, 3) + k.SpectralMixture(2), 0.1), batch, BETWEEN),
        "model": (inducing(far[::3] + 0.01), lambda gp: gp, there),
    }


def findings(saved, points, shift, level):
    """What a saved object says, as lists and text."""
    if isinstance(saved, GP):
        saved = jaxgp.posterior(saved, X + [shift, 0], Y + level)
    posterior = getattr(saved, "posterior", saved)
    is_batch = np.ndim(posterior.log_marginal_likelihood) > 0
    predict = jax.vmap(lambda p: p.predict(points)) if is_batch else lambda p: p.predict(points)
    mean, variance = predict(posterior)
    found = {
        "mean": mean,
        "variance": variance,
        "evidence": posterior.log_marginal_likelihood,
        "size": posterior.size,
        "capacity": posterior.capacity,
        "tunable": list(jaxgp.unconstrain(posterior.gp)[0]),
        "kernel": repr(posterior.gp.kernel),
    }
    if isinstance(saved, jaxgp.Fit):
        bounds = np.concatenate([np.ravel(side) for side in saved.at_bounds.values()])
        found |= {"status": saved.status, "history": saved.history, "at_bounds": bounds}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


# With x64 off, version 1 computed in float32 and stored the data less these offsets.
FRAMES = {"float64": (0.0, 0.0), "float32": (2_460_000.0, 3000.0)}

if __name__ == "__main__":
    folder, record = Path(sys.argv[1]), {}
    folder.mkdir(parents=True)
    for dtype, offsets in FRAMES.items():
        with jax.enable_x64(dtype == "float64"):
            for name, (gp, make, points) in cases(*offsets).items():
                jaxgp.save(folder / f"{name}_{dtype}.npz", saved := make(gp))
                record[f"{name}_{dtype}"] = findings(saved, points, *offsets)
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in record.items())
    (folder / "findings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
