"""The jobs of the examples, in jaxgp, tinygp and GPJax: first call and warm, in float64.

The peers have no optimiser that works under `jit` and `vmap`, so they are given optax's L-BFGS with
a stopping rule, on standardised data. Install the `peers` extra and BlackJAX.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import in_process, measure, print_row, serve, synthetic

import jaxgp
from jaxgp import acquisition

KEY = jax.random.key(0)


def start(d: int) -> np.ndarray:
    """The logarithms of d lengthscales, the variance and the noise."""
    return np.log(np.r_[np.ones(d + 1), 0.1])


class Ours:
    def gp(self, u: Any) -> jaxgp.GP:
        return jaxgp.GP(jaxgp.kernels.Matern52(jnp.exp(u[:-2]), jnp.exp(u[-2])), jnp.exp(u[-1]))

    def evidence(self, u: Any, X: Any, y: Any) -> Any:
        return jaxgp.log_marginal_likelihood(self.gp(u), X, y)

    def loo(self, u: Any, X: Any, y: Any) -> Any:
        return jaxgp.loo_log_density(self.gp(u), X, y)

    def draws(self, u: Any, X: Any, y: Any, Z: Any) -> Any:
        return jaxgp.posterior(self.gp(u), X, y).sample_paths(KEY, 16)(Z)

    def fit(self, X: Any, y: Any) -> Any:
        return jaxgp.optimize_hyperparams(jaxgp.GP(jaxgp.kernels.Matern52()), X, y)

    def stream(self, u: Any, X: Any, y: Any) -> Any:
        first = jaxgp.posterior(self.gp(u), X[:1], y[:1], capacity=len(X))
        return jax.lax.scan(lambda p, r: (p.update(*r), p.mean(r[0][None])), first, (X[1:], y[1:]))[
            1
        ]

    def propose(self, X: Any, y: Any, key: Any) -> Any:
        score = acquisition.log_expected_improvement(self.fit(X, y).posterior)
        return acquisition.maximize(score, [0, 0], [1, 1], key)


class Peer:
    """What a user has to write around a library's `evidence` and `predict`."""

    evidence: Callable
    predict: Callable

    def fit(self, X: Any, y: Any) -> Any:
        def loss(u: Any) -> Any:
            return -self.evidence(u.clip(-12, 8), X, y)

        def step(carry: tuple) -> tuple:
            u, state, _ = carry
            value, grad = optax.value_and_grad_from_state(loss)(u, state=state)
            updates, state = lbfgs.update(grad, state, u, value=value, grad=grad, value_fn=loss)
            return u + updates, state, value - optax.tree.get(state, "value")

        lbfgs, u = optax.lbfgs(), start(X.shape[1])
        carry = (u, lbfgs.init(u), jnp.inf)
        return jax.lax.while_loop(lambda c: c[2] > 1e-6 * len(y), step, carry)[0].clip(-12, 8)

    def stream(self, u: Any, X: Any, y: Any) -> Any:
        def at(i: Any) -> Any:  # Rows yet to come are moved out of the kernel's reach.
            hidden = jnp.where(jnp.arange(len(X))[:, None] < i, X, X + 1e3)
            return self.predict(u, hidden, y, X[i][None])[0]

        return jax.lax.map(at, jnp.arange(1, len(X)))

    def propose(self, X: Any, y: Any, key: Any) -> Any:
        return _propose(self, X, (y - y.mean()) / y.std(), key)


@jax.jit(static_argnums=0)
def _propose(peer: Peer, X: Any, y: Any, key: Any) -> Any:
    Z = jax.random.uniform(key, (1024, 2))
    mean, variance = peer.predict(peer.fit(X, y), X, y, Z)
    z, normal = (y.min() - mean) / jnp.sqrt(variance), jax.scipy.stats.norm
    return Z[jnp.nanargmax(jnp.sqrt(variance) * (z * normal.cdf(z) + normal.pdf(z)))]


class Tinygp(Peer):
    def gp(self, u: Any, X: Any) -> Any:
        from tinygp import GaussianProcess, kernels, transforms

        matern = kernels.Matern52(distance=kernels.distance.L2Distance())
        kernel = jnp.exp(u[-2]) * transforms.Linear(jnp.exp(-u[:-2]), matern)
        return GaussianProcess(kernel, X, diag=jnp.exp(u[-1]))

    def evidence(self, u: Any, X: Any, y: Any) -> Any:
        return self.gp(u, X).log_probability(y)

    def predict(self, u: Any, X: Any, y: Any, Z: Any) -> Any:
        return self.gp(u, X).predict(y, Z, return_var=True)

    def loo(self, u: Any, X: Any, y: Any) -> Any:
        inverse = jax.scipy.linalg.cho_solve(
            (self.gp(u, X).solver.scale_tril, True), jnp.eye(len(y))
        )
        precision = jnp.diag(inverse)
        return jax.scipy.stats.norm.logpdf(inverse @ y / precision, 0, precision**-0.5).sum()

    def draws(self, u: Any, X: Any, y: Any, Z: Any) -> Any:
        return self.gp(u, X).condition(y, Z).gp.sample(KEY, (16,))


class Gpjax(Peer):
    def parts(self, u: Any, X: Any, y: Any) -> tuple:
        import gpjax as gpx

        kernel = gpx.kernels.Matern52(
            lengthscale=jnp.exp(u[:-2]), variance=jnp.exp(u[-2]), n_dims=X.shape[1]
        )
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=jnp.exp(u[-1] / 2))
        return gpx.objectives, model, gpx.Dataset(X, y[:, None])

    def evidence(self, u: Any, X: Any, y: Any) -> Any:
        objectives, *rest = self.parts(u, X, y)
        return objectives.conjugate_mll(*rest)

    def loo(self, u: Any, X: Any, y: Any) -> Any:
        objectives, *rest = self.parts(u, X, y)
        return objectives.conjugate_loocv(*rest)

    def predict(self, u: Any, X: Any, y: Any, Z: Any) -> Any:
        _, model, data = self.parts(u, X, y)
        belief = model.predict(Z, data, covariance="diagonal")
        return belief.mean, belief.variance

    def draws(self, u: Any, X: Any, y: Any, Z: Any) -> Any:
        _, model, data = self.parts(u, X, y)
        return model.sample_approx(16, data, KEY, num_features=1024)(Z)


def _compiled(function: Callable, *args: Any) -> Callable:
    compiled, args = jax.jit(function), jax.device_put(args)
    return lambda: jax.block_until_ready(compiled(*args))


def deep_kernel(library: Any) -> Callable:
    """100 Adam steps on a network and a GP, n = 500."""

    def train(params: tuple, X: Any, y: Any) -> Any:
        def step(carry: tuple, _: None) -> tuple:
            grad = jax.grad(lambda p: -library.evidence(p[0], jnp.tanh(X @ p[1]) @ p[2], y))(
                carry[0]
            )
            updates, state = adam.update(grad, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        adam = optax.adam(0.01)
        return jax.lax.scan(step, (params, adam.init(params)), length=100)[0]

    params = start(2), synthetic(8, 32, seed=1)[0] / 3, synthetic(32, 2, seed=2)[0] / 6
    return _compiled(train, params, *synthetic(500, 8)[:2])


def growing_data(library: Any) -> Callable:
    """Predicting each of 300 rows from those before it."""
    return _compiled(library.stream, start(2), *synthetic(300, 2)[:2])


def bayesian_optimisation(library: Any) -> Callable:
    """30 steps on Branin, refitting at each."""

    def branin(U: np.ndarray) -> np.ndarray:
        a, b = 15 * U[:, 0] - 5, 15 * U[:, 1]
        return (b - 0.12918 * a**2 + 5 * a / np.pi - 6) ** 2 + 9.6021 * np.cos(a) + 10

    def run() -> None:
        X = np.random.default_rng(0).random((5, 2))
        for step in range(30):
            X = np.vstack([X, library.propose(X, branin(X), jax.random.key(step))])

    return run


def many_small_gps(library: Any) -> Callable:
    """200 fits of 50 rows. The peers loop in the program, since their `vmap` can hang."""
    X, y = map(np.stack, zip(*(synthetic(50, 2, seed=s)[:2] for s in range(200)), strict=True))
    if isinstance(library, Ours):
        return _compiled(jax.vmap(lambda X, y: library.fit(X, y).gp), X, y)
    return _compiled(lambda *data: jax.lax.map(lambda d: library.fit(*d), data), X, y)


def sample_paths(library: Any) -> Callable:
    """16 draws at 5,000 points, n = 500."""
    return _compiled(library.draws, start(2), *synthetic(500, 2)[:2], synthetic(5000, 2, seed=1)[0])


def model_checking(library: Any) -> Callable:
    """The leave-one-out density with its gradient, n = 1,000."""
    return _compiled(jax.value_and_grad(library.loo), start(4), *synthetic(1000, 4)[:2])


def uncertain_hyperparameters(library: Any) -> Callable:
    """200 NUTS draws, n = 200."""
    import blackjax

    def sample(u: Any, X: Any, y: Any) -> Any:
        nuts = blackjax.nuts(lambda u: library.evidence(u, X, y) - u @ u / 8, 0.1, jnp.ones(4))
        return blackjax.util.run_inference_algorithm(KEY, nuts, 200, initial_position=u)[0]

    return _compiled(sample, start(2), *synthetic(200, 2)[:2])


LIBRARIES = {"jaxgp": Ours, "tinygp": Tinygp, "GPJax": Gpjax}
JOBS = {
    job.__name__: job
    for job in (
        deep_kernel,
        growing_data,
        bayesian_optimisation,
        many_small_gps,
        sample_paths,
        model_checking,
        uncertain_hyperparameters,
    )
}


def worker(library: str, job: str) -> dict:
    __import__(library.lower())
    first, warm, _ = measure(JOBS[job](LIBRARIES[library]()), 0.2)
    return {"first": first, "warm": warm}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    serve(worker)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    options = parser.parse_args()
    print_row(
        [
            "job",
            *(f"{name}, {call} (s)" for name in options.libraries for call in ("first", "warm")),
        ],
        header=True,
    )
    for name in options.jobs:
        results = [in_process(__file__, {"library": lib, "job": name}) for lib in options.libraries]
        print_row(
            [name, *(r.get(call, r.get("failed")) for r in results for call in ("first", "warm"))]
        )
