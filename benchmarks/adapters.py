"""The cases of `operations.py` in each library's own terms.

Each adapter returns a call that blocks and gives an array to compare, or None if the library cannot
do the case. Peers have no masks, so they get the observed rows alone. The JAX peers are always
compiled, as their users would have them, and are handed NumPy arrays where we are called bare.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

NOISE, POINTS, BATCH = 0.1, 64, 32
COLUMNS = {"wide": 100, "seasonal": 1, "own": 3, "masked": 5, "plain": 5, "series": 1, "linear": 40}
Call = Callable[[], Any] | None


class Case(NamedTuple):
    operation: str
    kernel: str
    n: int
    solver: str = "Dense"
    interface: str = "bare"
    dtype: str = "float64"

    def data(self, *, dropped: bool = True) -> tuple:
        """X, y, the test points, and the lengthscales. "masked" hides every fifth row."""
        rng, d = np.random.default_rng(1), COLUMNS[self.kernel]
        many = 10_007 if self.n > 1000 and self.solver != "Iterative" else 203
        m = {"point": 1, "covariance": 203, "sample": 203}.get(self.operation, many)
        X, Z = rng.normal(size=(self.n, d)), rng.normal(size=(m, d))
        X = np.sort(X, axis=0) if d == 1 else X
        y = np.sin(X.sum(axis=1) / d**0.5) + 0.3 * rng.normal(size=self.n)
        rows = np.arange(self.n) % 5 > 0 if dropped and self.kernel == "masked" else slice(None)
        arrays = X[rows], y[rows], Z, d**0.5 * np.linspace(0.7, 1.3, d)
        return tuple(array.astype(self.dtype) for array in arrays)


def cauchy(x: Any, z: Any, scale: Any) -> Any:
    return 1 / (1 + (((x - z) / scale) ** 2).sum())


def _jax_call(
    case: Case, condition: Callable, ask: dict, *, bare: bool = False, loop: bool = False
) -> Call:
    """`condition(scale, noise, X, y)` gives a state, and each of `ask` takes that state and Z."""
    import jax

    X, y, Z, scale = case.data(dropped=not bare)
    args, operation = (scale, scale.dtype.type(NOISE), X, y), case.operation
    compiled = (lambda f: f) if bare and case.interface == "bare" else jax.jit
    if operation not in ask and operation not in ("gradient", "condition", "point"):
        return None
    if operation == "gradient":
        function, compiled = lambda *a: jax.grad(ask["evidence"], (0, 1))(*a)[0], jax.jit
    elif operation == "evidence":
        function = ask["evidence"]
    elif operation == "condition":
        function = condition
    elif case.interface == "vmap":
        function, args = lambda Z, *a: ask[operation](condition(*a), Z), (Z, *args)
    else:
        function = ask["predict" if operation == "point" else operation]
        args = compiled(condition)(*args), Z
    if case.interface == "vmap":
        one, args = function, [np.stack([a] * BATCH) for a in args]
        function = (lambda *a: jax.lax.map(lambda a: one(*a), a)) if loop else jax.vmap(one)
    args = args if case.interface == "bare" else jax.device_put(args)
    function = compiled(function)

    def call() -> Any:
        result = jax.block_until_ready(function(*args))
        return 1.0 if operation == "condition" else result

    return call


def jaxgp(case: Case) -> Call:
    import jax

    jax.config.update("jax_enable_x64", True)
    import jaxgp
    from jaxgp import kernels as k

    X, _, _, given = case.data(dropped=False)
    mask = np.arange(case.n) % 5 > 0 if case.kernel == "masked" else None
    solver = getattr(jaxgp.solvers, case.solver)(*[X[:POINTS]] * (case.solver == "Inducing"))

    def build(scale: Any, noise: Any) -> Any:
        kernel = {
            "wide": lambda: k.Matern32(scale),
            "seasonal": lambda: k.RBF(scale) * k.Periodic(1, 1, 0.7) + k.RationalQuadratic(2, 1, 1),
            "own": lambda: k.from_function(cauchy, scale=scale),
            "series": lambda: k.Matern52(scale),
            "linear": lambda: k.Linear(scale),
        }.get(case.kernel, lambda: k.RBF(scale, 1))()
        return jaxgp.GP(kernel, noise, 0.0, solver=solver, dtype=case.dtype)

    ready, key = build(given, NOISE), jax.random.key(0)
    if case.interface == "estimator":
        regressor = jaxgp.sklearn.GPRegressor(
            ready.kernel, noise_variance=NOISE, mean=0, optimize=False
        )
        return _estimator(case, regressor, lambda: jax.block_until_ready(regressor.posterior_))

    def model(scale: Any, noise: Any) -> Any:
        return ready if isinstance(scale, np.ndarray) else build(scale, noise)

    def condition(scale: Any, noise: Any, X: Any, y: Any) -> Any:
        capacity = case.n + 1 if case.operation == "update" else None
        return jaxgp.posterior(model(scale, noise), X, y, mask=mask, capacity=capacity)

    ask = {
        "evidence": lambda s, v, X, y: jaxgp.log_marginal_likelihood(model(s, v), X, y, mask=mask),
        "mean": lambda p, Z: p.mean(Z),
        "predict": lambda p, Z: p.predict(Z),
        "covariance": lambda p, Z: p.predict(Z, full_cov=True).variance,
        "sample": lambda p, Z: p.sample(key, Z, 8),
        "loo": lambda p, Z: p.loo().mean,
        "update": lambda p, Z: p.update(Z[:1], Z[0, :1]).log_marginal_likelihood,
        "paths": lambda p, Z: p.sample_paths(key, 8)(Z),
        "slopes": lambda p, Z: p.gradient(Z[:203]),
    }
    return _jax_call(case, condition, ask, bare=True)


def tinygp(case: Case) -> Call:
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    import tinygp
    from tinygp import kernels as k

    if case.solver not in ("Dense", "StateSpace") or case.interface == "estimator":
        return None
    is_series, l2 = case.solver == "StateSpace", k.L2Distance()

    class Own(k.Kernel):
        scale: jax.Array

        def evaluate(self, x: Any, z: Any) -> Any:
            return cauchy(x, z, self.scale)

    def process(scale: Any, noise: Any, X: Any) -> Any:
        if is_series:
            kernel = k.quasisep.Matern52(scale[0])
            return tinygp.GaussianProcess(kernel, X[:, 0], diag=noise, assume_sorted=True)
        kernel = {
            "wide": lambda: tinygp.transforms.Linear(1 / scale, k.Matern32(distance=l2)),
            "seasonal": lambda: (
                k.ExpSquared(scale[0]) * k.ExpSineSquared(0.7, gamma=2.0)
                + k.RationalQuadratic(2.0, l2, alpha=1.0)
            ),
            "own": lambda: Own(scale),
        }.get(case.kernel, lambda: tinygp.transforms.Linear(1 / scale, k.ExpSquared()))()
        return tinygp.GaussianProcess(kernel, X, diag=noise)

    def conditioned(state: tuple, Z: Any) -> Any:
        return state[0].condition(state[1], Z[:, 0] if is_series else Z, diag=1e-12).gp

    def moments(state: tuple, Z: Any) -> Any:
        """In chunks, since its conditioned process forms the covariance of its points."""
        size = min(len(Z), 1024)
        pieces = jnp.resize(Z, (-(-len(Z) // size), size, Z.shape[1]))
        found = jax.lax.map(lambda Z: ((gp := conditioned(state, Z)).loc, gp.variance), pieces)
        return [part.ravel()[: len(Z)] for part in found]

    ask = {
        "evidence": lambda s, v, X, y: process(s, v, X).log_probability(y),
        "mean": lambda state, Z: conditioned(state, Z).loc,
        "predict": moments,
        "covariance": lambda state, Z: conditioned(state, Z).covariance,
        "sample": lambda state, Z: conditioned(state, Z).sample(jax.random.key(0), (8,)),
    }
    if is_series and case.n > 1000:
        del ask["predict"]  # Its error bars take n numbers for each point.
    return _jax_call(case, lambda s, v, X, y: (process(s, v, X), y), ask)


def gpjax(case: Case) -> Call:
    import jax

    jax.config.update("jax_enable_x64", True)
    import gpjax as gpx
    from gpjax import kernels as k

    if (
        case.kernel == "own"
        or case.solver not in ("Dense", "Inducing")
        or case.interface == "estimator"
    ):
        return None
    points = case.data()[0][:POINTS]

    def model(scale: Any, noise: Any) -> Any:
        kernel = (k.Matern32 if case.kernel == "wide" else k.RBF)(
            lengthscale=scale, n_dims=len(scale)
        )
        if case.kernel == "seasonal":  # Its periodic lengthscale is half of ours.
            kernel *= k.Periodic(lengthscale=0.5, period=0.7, n_dims=1)
            kernel += k.RationalQuadratic(lengthscale=2.0, alpha=1.0, n_dims=1)
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=1e-12)
        joint = prior * gpx.likelihoods.Gaussian(obs_stddev=noise**0.5)
        if case.solver == "Dense":
            return joint
        return gpx.variational_families.CollapsedVariationalGaussian(joint, points)

    objective = (
        gpx.objectives.conjugate_mll if case.solver == "Dense" else gpx.objectives.collapsed_elbo
    )
    ask = {
        "evidence": lambda s, v, X, y: objective(model(s, v), gpx.Dataset(X, y[:, None])),
        "mean": lambda p, Z: p(Z, covariance="diagonal").mean,
        "predict": lambda p, Z: ((found := p(Z, covariance="diagonal")).mean, found.variance),
        "covariance": lambda p, Z: p(Z).covariance(),
        "sample": lambda p, Z: p(Z).sample(jax.random.key(0), (8,)),
    }
    # Under `vmap` its batched LAPACK calls deadlock, so it loops.
    return _jax_call(
        case, lambda s, v, X, y: model(s, v).condition(gpx.Dataset(X, y[:, None])), ask, loop=True
    )


def _estimator(case: Case, model: Any, block: Callable = lambda: None) -> Call:
    X, y, Z, _ = case.data()

    def fit() -> float:
        model.fit(X, y)
        block()
        return 1.0

    def moments() -> Any:
        mean, deviation = model.predict(Z, return_std=True)
        return mean, deviation**2

    if case.operation != "condition":
        fit()
    return {
        "condition": fit,
        "mean": lambda: model.predict(Z),
        "predict": moments,
        "point": moments,
        "covariance": lambda: model.predict(Z, return_cov=True)[1],
        "sample": lambda: model.sample_y(Z, 8),
    }.get(case.operation)


def sklearn(case: Case) -> Call:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process import kernels as k

    is_usual = case.solver == "Dense" and case.interface != "vmap" and case.dtype == "float64"
    if case.kernel == "own" or not is_usual:
        return None
    X, y, _, scale = case.data()
    kernel = k.Matern(scale, nu=1.5) if case.kernel == "wide" else k.RBF(scale)
    if case.kernel == "seasonal":
        kernel = kernel * k.ExpSineSquared(1, 0.7, "fixed", "fixed")
        kernel += k.RationalQuadratic(2, 1, "fixed", "fixed")
    model = GaussianProcessRegressor(kernel, alpha=NOISE, optimizer=None)
    if case.operation not in ("evidence", "gradient"):
        return _estimator(case, model)
    model.fit(X, y)
    if case.operation == "evidence":
        return lambda: model.log_marginal_likelihood(kernel.theta, clone_kernel=False)
    return lambda: model.log_marginal_likelihood(kernel.theta, True, clone_kernel=False)[1] / scale


def gpytorch(case: Case) -> Call:
    import gpytorch as gpt
    import torch
    from gpytorch import kernels as k

    is_usual = case.solver in ("Dense", "Iterative", "WeightSpace") and case.kernel != "own"
    if not is_usual or case.interface in ("estimator", "vmap"):
        return None
    torch.set_default_dtype(getattr(torch, case.dtype))
    X, y, Z, scale = map(torch.as_tensor, case.data())
    if case.kernel == "linear":
        first = kernel = k.LinearKernel(ard_num_dims=len(scale))
        first.variance, raw = scale, first.raw_variance
    else:
        kind = (lambda **o: k.MaternKernel(1.5, **o)) if case.kernel == "wide" else k.RBFKernel
        first = kernel = kind(ard_num_dims=len(scale))
        first.lengthscale, raw = scale, first.raw_lengthscale
    if case.kernel == "seasonal":
        wave, rough = k.PeriodicKernel(), k.RQKernel()
        wave.lengthscale, wave.period_length, rough.lengthscale, rough.alpha = 1.0, 0.7, 2.0, 1.0
        kernel = kernel * wave + rough

    class Model(gpt.models.ExactGP):
        def forward(self, X: Any) -> Any:
            return gpt.distributions.MultivariateNormal(0 * X[:, 0], self.kernel(X))

    model = Model(X, y, gpt.likelihoods.GaussianLikelihood())
    model.kernel, model.likelihood.noise = kernel, NOISE

    def evidence() -> Any:
        return model.likelihood(model.forward(X)).log_prob(y)

    def gradient() -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(evidence(), raw)[0] / raw.sigmoid()

    def mean() -> Any:
        with gpt.settings.skip_posterior_variances():
            return model(Z).mean

    def moments() -> Any:
        return torch.stack([(found := model(Z)).mean, found.variance])

    model.eval()
    function = {
        "evidence": evidence,
        "gradient": gradient,
        "mean": mean,
        "predict": moments,
        "point": moments,
        "covariance": lambda: model(Z).covariance_matrix,
        "sample": lambda: model(Z).sample(torch.Size([8])),
    }.get(case.operation)
    # Cholesky is forced where we are exact, and its conjugate gradients are taken to our tolerance.
    largest, settings = 10**9 if case.solver == "Dense" else 800, gpt.settings

    @torch.no_grad()
    def call() -> Any:
        with (
            settings.max_cholesky_size(largest),
            settings.cg_tolerance(1e-4),
            settings.eval_cg_tolerance(1e-4),
        ):
            return function().numpy()

    is_too_large = case.kernel == "linear" and case.n > 1000 and case.operation == "predict"
    return call if function and not is_too_large else None


LIBRARIES = {f.__name__: f for f in (jaxgp, tinygp, gpjax, gpytorch, sklearn)}
