"""What can be checked of GPU and TPU programs by lowering them, with no such device."""

import itertools
import re
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxgp
from jaxgp import acquisition, solvers
from jaxgp import kernels as k

KEY = jax.random.key(0)


def models():
    network = eqx.nn.MLP(2, 2, 4, 1, key=KEY)
    rich = (
        k.Matern52([1, 2]) * k.Periodic() + k.Polynomial() + k.Warp(network, k.RationalQuadratic())
    )
    return {
        "Dense": (jaxgp.GP(k.Matern52([1, 2]) + k.Cosine()), 2),
        "Dense, rich": (jaxgp.GP(rich, mean=jaxgp.means.Linear()), 2),
        "StateSpace": (jaxgp.GP(k.Matern12() + k.Cosine(), solver=solvers.StateSpace()), 1),
        "Inducing": (jaxgp.GP(k.RBF(), solver=solvers.Inducing(100)), 2),
        "WeightSpace": (jaxgp.GP(k.RandomFeatures(k.RBF()), solver=solvers.WeightSpace()), 2),
        "Iterative": (jaxgp.GP(k.RBF(), solver=solvers.Iterative()), 1),
        "Kronecker": (jaxgp.GP(k.Coregion(2) * k.RBF()), 1),
        "Derivatives": (jaxgp.GP(k.Derivatives(k.RBF()), jaxgp.noise.Interpolated()), 1),
        "Laplace": (
            jaxgp.GP(k.RBF(), likelihood=jaxgp.likelihoods.StudentT(), inference=jaxgp.Laplace()),
            1,
        ),
        "Variational": (jaxgp.GP(k.RBF(), likelihood=jaxgp.likelihoods.StudentT()), 1),
    }


def predictions(gp, X, y):
    posterior, Z = jaxgp.posterior(gp, X, y, capacity=len(y) + 8), X[:9]
    posterior = posterior.update(Z[:2], y[:2])
    results = (
        posterior.mean(X),
        posterior.predict(X),
        posterior.predict(Z, full_cov=True),
        posterior.sample(KEY, Z, 2),
        posterior.sample_paths(KEY, 2)(Z),
        posterior.components(Z),
        posterior.loo(),
        gp.sample(KEY, Z, 2),
        posterior.log_predictive_density(Z, y[:9]),
        acquisition.log_expected_improvement(posterior)(Z) if y.ndim == 1 else 0 * Z,
        posterior.gradient(Z) if not isinstance(gp.solver, solvers.StateSpace) else 0 * Z,
    )
    return sum(leaf.sum() for leaf in jax.tree.leaves(results))


def proposal(gp, X, y):
    score = acquisition.confidence_bound(jaxgp.posterior(gp, X, y))
    return acquisition.maximize(score, X[0], X[1], KEY)


OPERATIONS = {
    "evidence": jaxgp.log_marginal_likelihood,
    "gradient": jax.grad(jaxgp.log_marginal_likelihood, range(3)),
    "predictions": jax.value_and_grad(predictions, range(3)),
    "proposal": proposal,
    "fit": jaxgp.optimize_hyperparams,
}


def lowered(operation, name, n):
    gp, d = models()[name]
    outputs = (2,) if name in ("Kronecker", "Derivatives") else ()
    X, y = (jax.ShapeDtypeStruct((n, *shape), np.float32) for shape in ((d,), outputs))
    traced = jax.jit(OPERATIONS[operation]).trace(gp, X, y)
    return [traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "tpu")]


SOLVERS = ["Dense", "StateSpace", "Inducing", "WeightSpace", "Iterative"]


# A fit's program holds the evidence and its gradient.
@pytest.mark.parametrize(
    ("name", "operation"),
    [
        *(("Dense", operation) for operation in OPERATIONS),
        *itertools.product(["Dense, rich", *SOLVERS[1:], "Laplace"], ["predictions", "fit"]),
        ("Dense, rich", "gradient"),
        ("Kronecker", "predictions"),
        ("Kronecker", "gradient"),
        ("Derivatives", "gradient"),
    ],
)
@pytest.mark.parametrize("mode", ["float32"])
def test_float32_programs_are_exact_and_stay_on_the_device(name, operation, dtype):
    for text in lowered(operation, name, 3500):
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products or name == "StateSpace"
        assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
        assert "f64" not in text  # complex128 is complex<f64>.
        assert not re.search(r"bitcast_convert.*i64", text)
        assert "callback" not in text


@pytest.mark.parametrize("name", ["Dense", "StateSpace", "Inducing", "Iterative"])
def test_a_float32_model_stays_float32_when_x64_is_on(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    for text in lowered("gradient", name, 3500):
        assert not re.search(r"\d\dx(\d+x)*f64", text)


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        *itertools.product(SOLVERS, ["gradient"]),
        *itertools.product(["Dense"], ["proposal", "fit"]),
    ],
)
@pytest.mark.parametrize("mode", ["x64 off"])
def test_programs_do_not_grow_with_n(name, operation, mode):
    # Narrow rows are not cut into chunks until there are very many.
    least = 300_000 if name in ("Inducing", "WeightSpace") else 30_000
    sizes = [
        [text.count("\n") for text in lowered(operation, name, n)]
        for n in (least + 1, 10 * least + 1)
    ]
    assert np.all(np.array(sizes[1]) < 1.1 * np.array(sizes[0]))


def test_results_stay_on_the_device_of_their_inputs_and_import_changes_nothing():
    script = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
before = dict(jax.config.values)
import jaxgp
assert {name: jax.config.values[name] for name in before} == before
assert not {"matplotlib", "sklearn", "pandas"} & set(sys.modules)
device = jax.devices("cpu")[1]
X, y = jax.device_put((np.arange(9.0), np.sin(np.arange(9.0))), device)
gp = jaxgp.GP(jaxgp.kernels.RBF())
fit = jaxgp.optimize_hyperparams(gp, X, y)
results = fit.posterior.solution, fit.posterior.predict(jax.numpy.ones(1))
results += (jaxgp.log_marginal_likelihood(gp, X, y),)
results += gp.kernel.gram(X), gp.sample(jax.random.key(0), X)
with jax.enable_x64(True):  # With it off, a model holds NumPy values.
    results += fit.gp, jaxgp.initialize(gp, X, y)
assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
