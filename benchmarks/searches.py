"""The problems of `optimisation.py`, and each library's way to ask for points and tell results."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from functions import branin, hartmann


class Problem(NamedTuple):
    """A function to minimise in a box. It gives the objective, and then any constraints."""

    function: Callable[[np.ndarray], np.ndarray]
    upper: list[float]
    least: float
    initial: int
    steps: int
    q: int = 1
    noise: float = 0.0
    integers: tuple[int, ...] = ()
    categories: tuple[int, ...] = ()


def constrained_ackley(X: np.ndarray) -> np.ndarray:
    """Eriksson and Poloczek's (2021) problem, in five columns."""
    Z = 15 * X - 5
    value = -20 * np.exp(-0.2 * np.sqrt((Z**2).mean(1))) - np.exp(np.cos(2 * np.pi * Z).mean(1))
    return np.c_[value + 20 + np.e, Z.sum(1), np.linalg.norm(Z, axis=1) - 5]


def mixed(X: np.ndarray) -> np.ndarray:
    """Branin's function, with two integers whose best values depend on two categories."""
    first, second = X[:, 4].astype(int), X[:, 5].astype(int)
    depth = (X[:, 2] - np.take([3, 11, 7, 14], first)) / 8
    size = np.log((1 + X[:, 3]) / np.take([20, 70, 6], second))
    offset = np.take([0.6, 0, 1.1, 0.3], first) + np.take([0.4, 0.8, 0], second)
    return np.log(branin(X) / 0.397887) + depth**2 + 0.5 * size**2 + offset


PROBLEMS = {
    "hartmann": Problem(hartmann, [1] * 6, -3.32237, 10, 50),
    "hidden": Problem(hartmann, [1] * 100, -3.32237, 20, 60),
    "noisy": Problem(hartmann, [1] * 6, -3.32237, 10, 15, q=4, noise=0.1),
    "constrained": Problem(constrained_ackley, [1] * 5, 0, 10, 40),
    "mixed": Problem(mixed, [1, 1, 15, 99, 3, 2], 0, 10, 40, integers=(2, 3), categories=(4, 5)),
}


class Jaxgp:
    def __init__(self, problem: Problem, seed: int):
        from jaxgp.acquisition import Search

        kinds = {"integers": problem.integers, "categories": problem.categories}
        self.search = Search([0] * len(problem.upper), problem.upper, **kinds, seed=seed)
        self.ask = self.search.ask

    def tell(self, X: np.ndarray, Y: np.ndarray) -> None:
        self.search.tell(X, Y[:, 0], constraints=Y[:, 1:] if Y.shape[1] > 1 else None)


class Optuna:
    def __init__(self, problem: Problem, seed: int):
        import optuna
        from optuna import distributions

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore")
        self.space: dict[str, Any] = {}
        for column, upper in enumerate(problem.upper):
            kind: Any = distributions.FloatDistribution(0, upper)
            if column in problem.integers:
                kind = distributions.IntDistribution(0, int(upper))
            if column in problem.categories:
                kind = distributions.CategoricalDistribution(range(int(upper) + 1))
            self.space[f"x{column:03}"] = kind
        is_constrained = problem.function(np.zeros((1, len(problem.upper)))).ndim > 1
        sampler = optuna.samplers.GPSampler(
            seed=seed,
            n_startup_trials=problem.initial,
            deterministic_objective=not problem.noise,
            constraints_func=(lambda trial: trial.user_attrs["c"]) if is_constrained else None,
        )
        self.study, self.trials = optuna.create_study(sampler=sampler), []
        self.discrete = problem.integers + problem.categories

    def ask(self, q: int) -> np.ndarray:
        self.trials = [self.study.ask(self.space) for _ in range(q)]
        return np.array([[trial.params[name] for name in self.space] for trial in self.trials])

    def tell(self, X: np.ndarray, Y: np.ndarray) -> None:
        if not self.trials:
            for x in X.tolist():
                values = [int(v) if i in self.discrete else v for i, v in enumerate(x)]
                self.study.enqueue_trial(dict(zip(self.space, values, strict=True)))
            self.ask(len(X))
        for trial, (value, *constraints) in zip(self.trials, Y.tolist(), strict=True):
            trial.set_user_attr("c", constraints)
            self.study.tell(trial, value)


class BoTorch:
    """BoTorch, or botorch-rust, which has the same names. Both maximise."""

    def __init__(self, package: str, problem: Problem, seed: int):
        import torch

        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        self.torch, self.package, self.problem = torch, package, problem
        self.bounds = torch.tensor([[0] * len(problem.upper), problem.upper], dtype=torch.float64)
        self.X, self.Y = [], []

    def _module(self, name: str) -> Any:
        is_gpytorchs = (self.package, name) == ("botorch", "mlls")
        return importlib.import_module(f"{'gpytorch' if is_gpytorchs else self.package}.{name}")

    def tell(self, X: np.ndarray, Y: np.ndarray) -> None:
        self.X.append(self.torch.tensor(X))
        self.Y.append(self.torch.tensor(-Y))

    def _fitted(self, X: Any, y: Any) -> Any:
        models, transforms, upper = (
            self._module("models"),
            self._module("models.transforms.input"),
            self.problem.upper,
        )
        levels = {i: int(upper[i]) + 1 for i in self.problem.categories}
        numbers = [i for i in range(X.shape[1]) if i not in levels]
        some = {"indices": numbers} if levels else {}
        transform = transforms.Normalize(X.shape[1], bounds=self.bounds[:, numbers], **some)
        if not levels:
            model = models.SingleTaskGP(X, y, input_transform=transform)
        elif self.package == "botorch_rs":
            model = models.MixedSingleTaskGP(X, y, list(levels), input_transform=transform)
        else:  # BoTorch's own mixed model takes some 8 s for each fit.
            one_hot = self.torch.nn.functional.one_hot
            encoders = {i: functools.partial(one_hot, num_classes=n) for i, n in levels.items()}
            encoding = transforms.NumericToCategoricalEncoding(X.shape[1], levels, encoders)
            transform = transforms.ChainedInputTransform(scale=transform, encode=encoding)
            model = models.SingleTaskGP(X, y, input_transform=transform)
        evidence = self._module("mlls").ExactMarginalLogLikelihood(model.likelihood, model)
        self._module("fit").fit_gpytorch_mll(evidence)
        return model

    def _score(self, X: Any, Y: Any) -> Any:
        models, analytic = [self._fitted(X, y[:, None]) for y in Y.T], "acquisition.analytic"
        if self.problem.noise:
            return self._module("acquisition").qLogNoisyExpectedImprovement(models[0], X)
        if len(models) == 1:
            return self._module(analytic).LogExpectedImprovement(models[0], Y.max())
        feasible = Y[(Y[:, 1:] >= 0).all(dim=1), 0]
        model = self._module("models").ModelListGP(*models)
        limits = dict.fromkeys(range(1, len(models)), (0.0, None))
        if not len(feasible):
            return self._module(analytic).LogProbabilityOfFeasibility(model, limits)
        return self._module(analytic).LogConstrainedExpectedImprovement(
            model, feasible.max(), 0, limits
        )

    def ask(self, q: int) -> np.ndarray:
        problem = self.problem
        score = self._score(self.torch.cat(self.X), self.torch.cat(self.Y))
        effort = {"q": q, "num_restarts": 10, "raw_samples": 512}
        if not problem.categories:
            options = {"sample_around_best": True} if len(problem.upper) > 20 else None
            found = self._module("optim").optimize_acqf(
                score, self.bounds, **effort, options=options
            )
            return found[0].numpy()
        values = [[float(v) for v in range(int(upper) + 1)] for upper in problem.upper]
        found = self._module("optim.optimize_mixed").optimize_acqf_mixed_alternating(
            score,
            self.bounds,
            discrete_dims={i: values[i] for i in problem.integers},
            cat_dims={i: values[i] for i in problem.categories},
            **effort,
        )
        return found[0].numpy()


LIBRARIES = {
    "jaxgp": Jaxgp,
    "botorch": functools.partial(BoTorch, "botorch"),
    "optuna": Optuna,
    "botorch-rust": functools.partial(BoTorch, "botorch_rs"),
}
