"""Inducing points, conjugate gradients, several outputs and classification, beside the peers.

Each library runs in a process of its own, in float64, and it fails if their answers disagree.
`--also PYTHON` adds jaxgp under another interpreter. Install the `peers` extra.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import in_process, measure, peak_megabytes, print_row, serve, synthetic
from peers import NOISE, VARIANCE, compiled

# Each returns a call that gives two numbers to compare between libraries.
Call = Callable[[], tuple[Any, Any]]
POINTS, OUTPUTS, RESIDUAL = 512, 6, 1e-4


def _jaxgp() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)
    import jaxgp

    return jaxgp


def _torch_model(lengthscale: np.ndarray) -> tuple:
    import gpytorch as gpt
    import torch

    torch.set_default_dtype(torch.float64)
    kernel = gpt.kernels.ScaleKernel(gpt.kernels.MaternKernel(2.5, ard_num_dims=len(lengthscale)))
    likelihood = gpt.likelihoods.GaussianLikelihood()
    kernel.base_kernel.lengthscale = torch.as_tensor(lengthscale)
    kernel.outputscale, likelihood.noise = VARIANCE, NOISE
    return gpt, torch, kernel, likelihood


def inducing_jaxgp(n: int) -> Call:
    (X, y, lengthscale), jaxgp = synthetic(n, 8), _jaxgp()
    solver = jaxgp.solvers.Inducing(X[:POINTS])
    gp = jaxgp.GP(jaxgp.kernels.Matern52(lengthscale, VARIANCE), NOISE, solver=solver)
    return compiled(
        jaxgp.log_marginal_likelihood, lambda: gp, X, y, lambda g: g.solver.points[0, 0]
    )


def inducing_gpjax(n: int) -> Call:
    import gpjax as gpx

    def bound(p: Any, X: Any, y: Any) -> Any:
        kernel = gpx.kernels.Matern52(lengthscale=p[0], variance=p[1], n_dims=8)
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=1e-12)
        model = prior * gpx.likelihoods.Gaussian(obs_stddev=p[2] ** 0.5)
        family = gpx.variational_families.CollapsedVariationalGaussian(model, p[3])
        return gpx.objectives.collapsed_elbo(family, gpx.Dataset(X, y[:, None]))

    X, y, lengthscale = synthetic(n, 8)
    values = lengthscale, VARIANCE, NOISE, X[:POINTS]
    return compiled(bound, lambda: values, X, y, lambda g: g[3][0, 0])


def inducing_gpytorch(n: int) -> Call:
    X, y, lengthscale = synthetic(n, 8)
    gpt, torch, kernel, likelihood = _torch_model(lengthscale)
    X, y = torch.as_tensor(X), torch.as_tensor(y)
    sparse = gpt.kernels.InducingPointKernel(kernel, X[:POINTS].clone(), likelihood)

    def call() -> tuple[Any, Any]:
        sparse.zero_grad()
        prior = gpt.distributions.MultivariateNormal(0 * y, sparse(X))
        value = likelihood(prior).log_prob(y) + sum(t.loss() for t in sparse.added_loss_terms())
        value.backward()
        return value.item(), sparse.inducing_points.grad[0, 0].item()

    return call


def weights_jaxgp(n: int) -> Call:
    (X, y, lengthscale), jaxgp = synthetic(n, 8), _jaxgp()
    kernel = jaxgp.kernels.RandomFeatures(jaxgp.kernels.RBF(lengthscale), 256)
    gp = jaxgp.GP(kernel, NOISE, solver=jaxgp.solvers.WeightSpace())
    return compiled(jaxgp.log_marginal_likelihood, lambda: gp, X, y, lambda g: g.noise_variance)


def iterative_jaxgp(n: int) -> Call:
    """The evidence, and the plain relative residual of the weights."""
    (X, y, lengthscale), jaxgp = synthetic(n, 8), _jaxgp()
    solver = jaxgp.solvers.Iterative()
    gp = jaxgp.GP(jaxgp.kernels.Matern52(lengthscale, VARIANCE), NOISE, solver=solver)

    def call() -> tuple[Any, Any]:
        posterior = jaxgp.posterior(gp, X, y)
        residual = posterior.mean(X) + NOISE * posterior.solution.state.weights[:, 0] - y
        return posterior.log_marginal_likelihood, np.linalg.norm(residual) / np.linalg.norm(y)

    return call


def _iterative_gpytorch(n: int, rank: int) -> Call:
    X, y, lengthscale = synthetic(n, 8)
    gpt, torch, kernel, _ = _torch_model(lengthscale)
    X, y, settings = torch.as_tensor(X), torch.as_tensor(y), gpt.settings
    from linear_operator import utils

    solve, solved = utils.linear_cg, []

    def watched(*args: Any, **options: Any) -> Any:
        solved[:] = [solve(*args, **options)]
        return solved[0]

    utils.linear_cg = watched

    @torch.no_grad()
    def call() -> tuple[Any, Any]:
        with (
            settings.cg_tolerance(RESIDUAL),
            settings.max_preconditioner_size(rank),
            settings.num_trace_samples(15),
        ):
            A = kernel(X).evaluate_kernel().add_jitter(NOISE)
            value = gpt.distributions.MultivariateNormal(0 * y, A).log_prob(y)
        return value.item(), ((A @ solved[0][0][:, -1] - y).norm() / y.norm()).item()

    return call


def _outputs(n: int) -> tuple:
    X, y, lengthscale = synthetic(n, 8)
    rng = np.random.default_rng(1)
    mixing = rng.normal(size=(OUTPUTS, 2))
    return X, y[:, None] * mixing[:, 0] + rng.normal(size=(n, OUTPUTS)), lengthscale, mixing


def outputs_jaxgp(n: int) -> Call:
    (X, y, lengthscale, mixing), jaxgp = _outputs(n), _jaxgp()
    kernel = jaxgp.kernels.Coregion(OUTPUTS, 2, mixing, np.ones(OUTPUTS))
    gp = jaxgp.GP(kernel * jaxgp.kernels.Matern52(lengthscale), np.full(OUTPUTS, NOISE))
    pick = lambda g: g.kernel.parts[1].lengthscale[0]  # noqa: E731
    return compiled(jaxgp.log_marginal_likelihood, lambda: gp, X, y, pick)


def outputs_gpjax(n: int) -> Call:
    import equinox as eqx
    import gpjax as gpx
    import jax

    def evidence(p: Any, X: Any, y: Any) -> Any:
        matrix = gpx.parameters.CoregionalizationMatrix(OUTPUTS, 2, jax.random.key(0))
        matrix = eqx.tree_at(lambda m: (m.W, m.kappa), matrix, p[1:3])
        kernel = gpx.kernels.ICMKernel(gpx.kernels.Matern52(lengthscale=p[0], n_dims=8), matrix)
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=0.0)
        noise = gpx.likelihoods.MultiOutputGaussian(num_outputs=OUTPUTS, obs_stddev=p[3] ** 0.5)
        return gpx.objectives.conjugate_mll(prior * noise, gpx.Dataset(X, y))

    X, y, lengthscale, mixing = _outputs(n)
    values = lengthscale, mixing, np.ones(OUTPUTS), np.full(OUTPUTS, NOISE)
    return compiled(evidence, lambda: values, X, y, lambda g: g[0][0])


def outputs_gpytorch(n: int) -> Call:
    """Its Kronecker multitask kernel, which like ours takes eigenvectors of the two factors."""
    X, y, lengthscale, mixing = _outputs(n)
    gpt, torch, scaled, _ = _torch_model(lengthscale)
    X, y, matern = torch.as_tensor(X), torch.as_tensor(y), scaled.base_kernel
    kernel = gpt.kernels.MultitaskKernel(matern, OUTPUTS, rank=2).double()
    tasks = kernel.task_covar_module
    tasks.covar_factor.data, tasks.var = torch.as_tensor(mixing), torch.ones(OUTPUTS).double()
    noise = gpt.likelihoods.MultitaskGaussianLikelihood(OUTPUTS, has_global_noise=False).double()
    noise.task_noises = torch.full((OUTPUTS,), NOISE, dtype=torch.float64)

    def call() -> tuple[Any, Any]:
        kernel.zero_grad()
        prior = gpt.distributions.MultitaskMultivariateNormal(0 * y, kernel(X))
        with gpt.settings.max_cholesky_size(n):  # No less would be exact, and no more Kronecker.
            value = noise(prior).log_prob(y)
            value.backward()
        raw = matern.raw_lengthscale
        return value.item(), (raw.grad / raw.sigmoid())[0, 0].item()

    return call


def _labels(n: int) -> tuple:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2 * n, 4))
    odds = 4 * np.sin(2 * X[:, 0]) + 3 * X[:, 1] * X[:, 2]
    return *np.split(X, 2), *np.split(rng.logistic(size=2 * n) < odds, 2)


def classification_jaxgp(n: int) -> Call:
    """A whole fit: its evidence, and its accuracy on fresh rows."""
    (X, X_test, y, y_test), jaxgp = _labels(n), _jaxgp()
    likelihood = jaxgp.likelihoods.Bernoulli()
    gp = jaxgp.GP(jaxgp.kernels.RBF(), mean=jaxgp.fixed(0), likelihood=likelihood)

    def call() -> tuple[Any, Any]:
        fit = jaxgp.optimize_hyperparams(gp, X, y)
        return fit.log_marginal_likelihood, np.mean((fit.posterior.mean(X_test) > 0) == y_test)

    return call


def classification_sklearn(n: int) -> Call:
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels

    X, X_test, y, y_test = _labels(n)

    def call() -> tuple[Any, Any]:
        model = GaussianProcessClassifier(1.0 * kernels.RBF(np.ones(4))).fit(X, y)
        return model.log_marginal_likelihood_value_, model.score(X_test, y_test)

    return call


JOBS: dict[str, tuple[int, dict[str, Callable[[int], Call]]]] = {
    "inducing": (
        36_000,
        {"jaxgp": inducing_jaxgp, "GPJax": inducing_gpjax, "GPyTorch": inducing_gpytorch},
    ),
    "weights": (100_000, {"jaxgp": weights_jaxgp}),
    "iterative": (
        20_000,
        {
            "jaxgp": iterative_jaxgp,
            "GPyTorch": lambda n: _iterative_gpytorch(n, 15),
            "GPyTorch, rank 200": lambda n: _iterative_gpytorch(n, 200),
        },
    ),
    "outputs": (
        500,
        {"jaxgp": outputs_jaxgp, "GPJax": outputs_gpjax, "GPyTorch": outputs_gpytorch},
    ),
    "classification": (2000, {"jaxgp": classification_jaxgp, "sklearn": classification_sklearn}),
}


# How near the approximate methods' answers must be, relatively and absolutely.
AGREEMENT = {"iterative": (0.01, 10 * RESIDUAL), "classification": (0.02, 0)}


def worker(job: str, library: str, n: int) -> dict:
    call, began = JOBS[job][1][library](n), time.perf_counter()
    answer = [float(a) for a in call()]
    first = time.perf_counter() - began
    # A slow call that has nothing to compile is not repeated.
    warm = first if first > 20 and library != "jaxgp" else measure(call, first=False)[1]
    return {"first": first, "warm": warm, "peak": peak_megabytes(), "answer": answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--also", nargs="+", default=[], metavar="PYTHON")
    options = parser.parse_args()
    print_row(["job", "n", "library", "first (s)", "warm (s)", "peak (MB)", "answers"], header=True)
    has_agreed = True
    for job in options.jobs:
        n, peers = options.rows or JOBS[job][0], [] if options.alone else list(JOBS[job][1])[1:]
        entrants = [("jaxgp", python) for python in (sys.executable, *options.also)]
        ours = None
        for library, python in entrants + [(peer, sys.executable) for peer in peers]:
            found = in_process(__file__, {"job": job, "library": library, "n": n}, python)
            answers = found.get("failed") or ", ".join(f"{a:.8g}" for a in found["answer"])
            print_row([job, n, library, *map(found.get, ("first", "warm", "peak")), answers])
            ours = ours or found["answer"]
            if "answer" in found:
                has_agreed &= np.allclose(found["answer"], ours, *AGREEMENT.get(job, (1e-6, 0)))
    sys.exit(0 if has_agreed else "The answers disagree.")


if __name__ == "__main__":
    serve(worker)
    main()
