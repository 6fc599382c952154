"""scikit-learn estimators. They take raw data, and return NumPy arrays."""

import warnings
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state, check_X_y
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgp import GP, Fit, Posterior, encoded, initialize, kernels, optimize_hyperparams, posterior
from jaxgp.extend import Columns, Schema, column_names, padded_size, read, require_aligned, slots
from jaxgp.likelihoods import Bernoulli, Categorical
from jaxgp.solvers import Solver

# float32 is left as it is, so that times which it has merged can be refused.
_FLOATS = [np.float64, np.float32]


def _key(random_state: Any) -> Array:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def _padded(rows: np.ndarray) -> np.ndarray:
    """The rows with the last one repeated, so that nearby sizes share a compiled program."""
    return rows if len(rows) == 1 else rows.take(np.arange(padded_size(len(rows))), 0, mode="clip")


def _is_labelled(X: Any) -> bool:
    """Whether it is a table, dates or quantities, which scikit-learn would refuse or misread."""
    is_array = isinstance(X, np.ndarray) and X.dtype.kind in "Mm" or hasattr(X, "to")
    return is_array or np.ma.isMaskedArray(X) or column_names(X) is not None


def _is_plain(array: Any, axes: int) -> bool:
    """Whether it would pass scikit-learn's checks, which take longer than a small job does."""
    is_floats = type(array) is np.ndarray and array.dtype == np.float64 and array.ndim == axes
    return is_floats and array.size > 0 and np.isfinite(array).all()


class _Estimator(BaseEstimator):
    """What the estimators share."""

    kernel: kernels.Kernel | None
    solver: Solver | None
    optimize: bool
    max_steps: int
    restarts: int
    random_state: Any
    result_: Fit | Posterior

    @property
    def posterior_(self) -> Posterior:
        return self.result_.posterior if isinstance(self.result_, Fit) else self.result_

    @property
    def kernel_(self) -> kernels.Kernel:
        return self.result_.gp.kernel

    @property
    def log_marginal_likelihood_value_(self) -> float:
        return float(self.result_.log_marginal_likelihood)

    def _training_set(self, X: Any, y: Any, **checks: Any) -> tuple[np.ndarray, Any, Any, Any]:
        """Checks X and y, and records the features. It also gives any mask, and the schema."""
        points, values, mask, schema = X, y, None, None
        if np.ma.isMaskedArray(y) or hasattr(y, "unmasked"):
            mask = ~np.ma.getmaskarray(np.ma.array(np.zeros(y.shape), mask=y.mask))
            values = np.array(getattr(y, "unmasked", y))
            values[~mask] = values[mask][0]
        if _is_labelled(X):
            require_aligned(X=X, y=y)
            points, inputs = read(X, "X", Columns(), is_new=True)
            schema = Schema(inputs)
        if not (_is_plain(points, 2) and _is_plain(values, 1) and len(points) == len(values)):
            points, values = check_X_y(points, values, dtype=_FLOATS, estimator=self, **checks)
        validate_data(self, X, y, skip_check_array=True)
        return points, values, mask, schema

    def _test_points(self, X: Any) -> np.ndarray:
        """Checks X against the recorded features, and gives it in the model's own numbers."""
        is_plain = hasattr(self, "result_") and self.posterior_.schema is None
        if is_plain and _is_plain(X, 2) and X.shape[1] == self.posterior_.data.X.shape[1]:
            return X
        check_is_fitted(self)
        if not _is_labelled(X):
            dtype: Any = _FLOATS if is_plain else None
            X = check_array(X, dtype=dtype, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=False, skip_check_array=True)
        points = read(X, "X", (self.posterior_.schema or Schema()).inputs, is_new=False)[0]
        return check_array(points, dtype=_FLOATS, estimator=self, input_name="X")

    def _learn(
        self, X: np.ndarray, y: np.ndarray, mask: Any, y_var: Any = None, **model: Any
    ) -> Fit | Posterior:
        """Tunes a `GP` with these further arguments, or only conditions it."""
        if self.solver is not None:
            model["solver"] = self.solver
        gp = GP(kernels.Matern52() if self.kernel is None else self.kernel, **model)
        if not self.optimize:
            rows = padded_size(len(X))
            if any(slot.mark.unset for slot in slots(gp)):
                more = _padded(X)
                seen = np.arange(len(more)) < len(X)
                seen = seen if mask is None else (_padded(mask).T & seen).T
                gp = initialize(gp, encoded(more), _padded(y), mask=seen)
            return posterior(gp, encoded(X), y, y_var=y_var, mask=mask, capacity=rows)
        fit = optimize_hyperparams(
            gp,
            encoded(X),
            y,
            y_var=y_var,
            mask=mask,
            max_steps=self.max_steps,
            restarts=self.restarts,
            key=_key(self.random_state) if self.restarts else None,
            progress=False,
            shared_lengthscales=getattr(self, "shared_lengthscales", True),
        )
        if not fit.converged:
            message = f"Tuning stopped with the status {fit.status!r}, before it converged."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return fit


class GPRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Gaussian-process regression on data in its raw units, with no scaler.

    Args:
        kernel: A `jaxgp.kernels` kernel. By default `Matern52()`, with a lengthscale a column.
        noise_variance: As for `GP`: a start for tuning, or `jaxgp.fixed(value)`.
        mean: As for `GP`. By default a tuned constant.
        solver: As for `GP`. By default `Dense()`.
        shared_lengthscales: Whether several outputs share them. Each has its own scale and noise.
        optimize: Whether to tune. If not, given values are kept and unset ones come from the data.
        max_steps: The most evaluations that any one start may have.
        restarts: How many random starts to add.
        random_state: The seed of the restarts.

    Attributes:
        result_: The `Fit`, which prints as a summary. Without `optimize`, the `Posterior`.
        posterior_: The `Posterior`.
        kernel_: The tuned kernel.
        log_marginal_likelihood_value_: The evidence of the tuned model.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a data frame.

    >>> X = np.linspace(0, 6, 40)[:, None]
    >>> model = jaxgp.sklearn.GPRegressor(kernels.RBF()).fit(X, np.sin(X[:, 0]))
    >>> model.predict([[np.pi / 2]]).round(3).tolist()
    [1.0]
    """

    def __init__(
        self,
        kernel: kernels.Kernel | None = None,
        *,
        noise_variance: Any = None,
        mean: Any = None,
        solver: Solver | None = None,
        shared_lengthscales: bool = True,
        optimize: bool = True,
        max_steps: int = 500,
        restarts: int = 0,
        random_state: Any = None,
    ):
        self.kernel = kernel
        self.noise_variance = noise_variance
        self.shared_lengthscales = shared_lengthscales
        self.mean = mean
        self.solver = solver
        self.optimize = optimize
        self.max_steps = max_steps
        self.restarts = restarts
        self.random_state = random_state

    def fit(self, X: Any, y: Any, y_var: Any = None) -> Self:
        """Fits X of shape `(n, d)` to y of shape `(n,)` or `(n, p)`, with known noise `y_var`."""
        X, y, mask, schema = self._training_set(X, y, multi_output=True, y_numeric=True)
        model = {"noise_variance": self.noise_variance, "mean": self.mean, "schema": schema}
        self.result_ = self._learn(X, y, mask, y_var, **model)
        return self

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        include_noise: bool = False,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The posterior mean, of shape `(m,)` or `(m, p)`.

        Args:
            X: Test points, of shape `(m, d)`.
            return_std: Also return the latent function's standard deviation, in the same shape.
            return_cov: Also return its covariance, of shape `(m, m)` or `(m, m, p)`.
            include_noise: Add the model's noise to either, to predict a new observation.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        X = self._test_points(X)
        points, rows = encoded(_padded(X)), slice(len(X))
        if not (return_std or return_cov):
            return np.array(self.posterior_.mean(points))[rows]
        found = self.posterior_.predict(points, full_cov=return_cov, include_noise=include_noise)
        mean, spread = map(np.array, found)
        return mean[rows], spread[rows, rows] if return_cov else np.sqrt(spread[rows])

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint draws of the latent function, of shape `(m, n_samples)` or `(m, p, n_samples)`."""
        draws = self.posterior_.sample(_key(random_state), encoded(self._test_points(X)), n_samples)
        return np.moveaxis(np.array(draws), 0, -1)


class GPClassifier(ClassifierMixin, _Estimator):
    """Gaussian-process classification on raw data, with no scaler.

    Two classes have the `Bernoulli` likelihood, and more have `Categorical`. The arguments are
    `GPRegressor`'s, with `GP`'s `inference` in place of the noise, and so are the attributes.

    Attributes:
        classes_: The labels, in order.
        results_: A list of the one `result_`.
    """

    def __init__(
        self,
        kernel: kernels.Kernel | None = None,
        *,
        mean: Any = None,
        inference: Any = None,
        solver: Solver | None = None,
        optimize: bool = True,
        max_steps: int = 500,
        restarts: int = 0,
        random_state: Any = None,
    ):
        self.kernel = kernel
        self.mean = mean
        self.inference = inference
        self.solver = solver
        self.optimize = optimize
        self.max_steps = max_steps
        self.restarts = restarts
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fits X of shape `(n, d)` to n labels of any type."""
        X, y, mask, schema = self._training_set(X, y)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]!r}. At least two are needed.")
        likelihood = Bernoulli() if len(classes) == 2 else Categorical(len(classes))
        model = {"mean": self.mean, "likelihood": likelihood, "inference": self.inference}
        self.classes_, self.result_ = classes, self._learn(X, codes, mask, schema=schema, **model)
        return self

    @property
    def results_(self) -> list[Fit | Posterior]:
        return [self.result_]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, averaged over the latent functions, as `(m, classes)`."""
        X = self._test_points(X)
        found = np.array(self.posterior_.predict_observation(encoded(_padded(X))).mean)[: len(X)]
        return np.c_[1 - found, found] if found.ndim == 1 else found

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
