"""The file format's vocabulary: a tag for each public name, and the arguments stored with it.

Tags and argument names never change. When a class does, only its row here follows it. A new
argument needs a default, and anything more needs a new version with a migration.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgp import (
    GP,
    Fit,
    Laplace,
    Posterior,
    Variational,
    kernels,
    likelihoods,
    means,
    noise,
    solvers,
    svgp,
)
from jaxgp.acquisition import Search
from jaxgp.extend import Column, Columns, Data, Function, Marked, Schema, as_leaf, evolve


class Tag(NamedTuple):
    """How one kind of object is stored.

    Attributes:
        kind: Its class.
        arguments: The names of what is stored, between spaces.
        build: Makes it from those that are not hyperparameters. By default, the class does.
        read: From the object to the arguments that are not its attributes of the same name.
    """

    kind: type
    arguments: str = ""
    build: Callable[..., Any] | None = None
    read: Callable[[Any], dict[str, Any]] = lambda _: {}


def _model(kernel: kernels.Kernel, **arguments: Any) -> GP:
    # The constructor may choose finer settings for the solver than those that were saved.
    gp = GP(kernel, **arguments)
    return evolve(gp, solver=arguments.get("solver", gp.solver))


def _function(function: Callable, parameters: dict[str, Marked]) -> Function:
    values = {name: as_leaf(given.value, given.mark) for name, given in parameters.items()}
    marks = tuple((name, given.mark) for name, given in parameters.items())
    return evolve(Function(function, {}), parameters=values, marks=marks)


def _of_function(function: Function) -> dict[str, Any]:
    parameters = {name: Marked(function.parameters[name], mark) for name, mark in function.marks}
    return {"function": function.callable, "parameters": parameters}


def _around(kind: type) -> Callable[..., Any]:
    """Builds a kernel whose first argument is a user's function, which keeps its parameters."""
    return lambda function, **rest: evolve(kind(function.callable, **rest), function=function)


def _posterior(
    gp: GP, X: Any, y: Any, size: Any = None, columns: Any = None, values: Any = None, **rows: Any
) -> Any:
    return Posterior.from_data(gp, Data(X, y, **rows), size, columns, values)


def _values(**stored: Any) -> svgp.State:
    derived: dict[str, Any] = {"covariance": None, "log_det": None}  # `from_data` finds these.
    return svgp.State(**stored, **derived)


def _of_posterior(posterior: Posterior) -> dict[str, Any]:
    return vars(posterior.data) | {"size": posterior.used, "values": posterior.solution.values}


def _fit(
    posterior: Posterior,
    status: Any,
    steps: Any,
    history: Any,
    at_bounds: dict,
    at_precision_limit: Any = False,
    has_default_priors: Any = False,
) -> Fit:
    codes = np.vectorize(Fit.STATUSES.index, [np.int32])(status)
    flags = (np.broadcast_to(a, codes.shape) for a in (at_precision_limit, has_default_priors))
    with jax.enable_x64(True):
        return Fit(posterior, *jax.device_put((codes, steps, history, at_bounds, *flags)))


def _of_fit(fit: Fit) -> dict[str, Any]:
    return {"status": np.asarray(fit.status).tolist(), "history": fit.trace}


def _on(kernel: kernels.Kernel, columns: Any, names: Any = None) -> kernels.Kernel:
    return kernel.on(columns) if names is None else kernels.On(kernel, columns, names=names)


def _of_columns(kernel: kernels.On) -> dict[str, Any]:
    return {"columns": slice(*kernel.columns) if kernel.is_slice else kernel.columns}


def _search(lower: Any, upper: Any, **stored: Any) -> Search:
    record = {name: stored.pop(name) for name in _RECORD.split()}
    search = Search(lower, upper, **stored)
    vars(search).update(record)
    return search


_RECORD = "X y constraints names constraint_names pending drawn steps hyperparameters"
TAGS = {
    "GP": Tag(GP, "kernel noise_variance mean solver likelihood inference dtype schema", _model),
    "Schema": Tag(Schema, "inputs outputs"),
    "Columns": Tag(Columns, "each is_table"),
    "Column": Tag(Column, "name kind unit levels"),
    "Laplace": Tag(Laplace),
    "Variational": Tag(Variational),
    "svgp.State": Tag(svgp.State, "order mean precision", _values),
    "Posterior": Tag(
        Posterior,
        "gp X y y_var mask arguments shape size columns values",
        _posterior,
        _of_posterior,
    ),
    "Fit": Tag(
        Fit,
        "posterior status steps history at_bounds at_precision_limit has_default_priors",
        _fit,
        _of_fit,
    ),
    "acquisition.Search": Tag(
        Search, f"lower upper integers categories seed minimize noisy initial {_RECORD}", _search
    ),
    "function": Tag(Function, "function parameters", _function, _of_function),
    "kernels.RBF": Tag(kernels.RBF, "lengthscale variance"),
    "kernels.Matern12": Tag(kernels.Matern12, "lengthscale variance"),
    "kernels.Matern32": Tag(kernels.Matern32, "lengthscale variance"),
    "kernels.Matern52": Tag(kernels.Matern52, "lengthscale variance"),
    "kernels.RationalQuadratic": Tag(kernels.RationalQuadratic, "lengthscale variance alpha"),
    "kernels.Matern": Tag(kernels.Matern, "lengthscale variance smoothness"),
    "kernels.Anisotropic": Tag(kernels.Anisotropic, "kernel angle"),
    "kernels.Sphere": Tag(kernels.Sphere, "kernel"),
    "kernels.ChangePoint": Tag(kernels.ChangePoint, "before after location width column"),
    "kernels.Tanimoto": Tag(kernels.Tanimoto, "variance"),
    "kernels.Categorical": Tag(
        kernels.Categorical,
        "levels rank mixing variance column",
        lambda levels, rank, column: evolve(kernels.Categorical(levels, rank), column=column),
    ),
    "kernels.Periodic": Tag(kernels.Periodic, "lengthscale variance period"),
    "kernels.Cosine": Tag(kernels.Cosine, "period variance"),
    "kernels.SHO": Tag(kernels.SHO, "period quality variance"),
    "kernels.Linear": Tag(kernels.Linear, "variance center"),
    "kernels.Polynomial": Tag(kernels.Polynomial, "degree variance offset center"),
    "kernels.Constant": Tag(kernels.Constant, "variance"),
    "kernels.White": Tag(kernels.White, "variance"),
    "kernels.Features": Tag(kernels.Features, "function variance", _around(kernels.Features)),
    "kernels.RandomFeatures": Tag(kernels.RandomFeatures, "kernel count seed dtype"),
    "kernels.Warp": Tag(kernels.Warp, "function kernel", _around(kernels.Warp)),
    "kernels.Coregion": Tag(kernels.Coregion, "outputs rank mixing variance"),
    "kernels.Derivatives": Tag(kernels.Derivatives, "kernel"),
    "kernels.Sum": Tag(kernels.Sum, "parts"),
    "kernels.Product": Tag(kernels.Product, "parts"),
    "kernels.on": Tag(kernels.On, "kernel columns names", _on, _of_columns),
    "kernels.from_function": Tag(kernels.FromFunction, "function"),
    "means.Constant": Tag(means.Constant, "value"),
    "means.Linear": Tag(means.Linear, "slope intercept center columns found"),
    "noise.Interpolated": Tag(noise.Interpolated, "knots column variance center span"),
    "likelihoods.Gaussian": Tag(likelihoods.Gaussian),
    "likelihoods.Bernoulli": Tag(likelihoods.Bernoulli),
    "likelihoods.Poisson": Tag(likelihoods.Poisson, "exposure"),
    "likelihoods.StudentT": Tag(likelihoods.StudentT, "df"),
    "likelihoods.Categorical": Tag(likelihoods.Categorical, "classes"),
    "likelihoods.Binomial": Tag(likelihoods.Binomial, "trials"),
    "likelihoods.NegativeBinomial": Tag(likelihoods.NegativeBinomial, "exposure dispersion"),
    "likelihoods.Gamma": Tag(likelihoods.Gamma, "shape"),
    "likelihoods.Censored": Tag(likelihoods.Censored, "lower upper"),
    "likelihoods.from_function": Tag(likelihoods.FromFunction, "function rows"),
    "solvers.Dense": Tag(solvers.Dense),
    "solvers.StateSpace": Tag(solvers.StateSpace, "harmonics tolerance"),
    "solvers.WeightSpace": Tag(solvers.WeightSpace),
    "solvers.Inducing": Tag(
        solvers.Inducing, "points count", lambda count: solvers.Inducing(count)
    ),
    "solvers.Vecchia": Tag(solvers.Vecchia, "neighbours lengthscale"),
    "solvers.Iterative": Tag(
        solvers.Iterative, "tolerance variance_tolerance probes rank max_iterations seed neighbours"
    ),
    "solvers.Grid": Tag(
        solvers.Grid,
        "tolerance variance_tolerance probes rank max_iterations seed neighbours lattice",
        read=lambda grid: {"lattice": grid.lattice and tuple(grid.lattice)},
    ),
}
