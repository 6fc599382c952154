import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, problem

import jaxgp
from jaxgp import fixed, means, param, solvers
from jaxgp import kernels as k
from jaxgp.likelihoods import Poisson, StudentT

X, Y = problem(12)
FRAME = pd.DataFrame({"day": 2_460_000 + X[:, 0], "depth": X[:, 1]})
VERSION_1 = Path(__file__).parent / "data" / "version_1.npz"


def cauchy(x, z, scale):
    return 1 / (1 + jnp.sum((x - z) ** 2) / scale**2)


def drift(x):
    return x[0]


def scatter(x):
    return 0.1 + x[1] ** 2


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
    return jaxgp.GP(kernel * k.Constant(param(1 + seed, prior=belief)), scatter, drift)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gp"


@pytest.fixture
def again(path):
    def save_and_load(obj, **options):
        jaxgp.save(path, obj)
        return jaxgp.load(path, **options)

    return save_and_load


def rewrite(path, edit):
    """Copies the version 1 file to a path, with its structure edited."""
    with np.load(VERSION_1) as archive:
        arrays = dict(archive)
    structure = json.loads(arrays["structure"].item())
    edit(structure)
    with path.open("wb") as file:
        np.savez(file, **arrays | {"structure": np.bytes_(json.dumps(structure))})


def fields(structure, *names):
    node = structure["object"]["fields"]
    for name in names:
        node = node[name]["fields"]
    return node


@pytest.mark.parametrize(
    "gp",
    [
        lambda: jaxgp.GP(k.RBF()),
        lambda: jaxgp.GP(k.RationalQuadratic([1, 2], fixed(3)), 0.0, means.Linear(slope=[1, 2])),
        lambda: jaxgp.GP(k.Matern12(param(bounds=([1, 2], None))), param(2, bounds=(None, 3))),
        lambda: jaxgp.GP(2 * k.Linear().on([1]) + k.Polynomial(3).on(slice(1, None))),
        lambda: jaxgp.GP(k.SpectralMixture(2) + k.White(), mean=means.Constant(4)),
        lambda: jaxgp.GP(k.SHO() + k.Periodic() * k.Matern32(), solver=solvers.StateSpace()),
        lambda: jaxgp.GP(
            k.RBF(), solver=solvers.Inducing(2_460_000 + X), likelihood=Poisson([1, 2])
        ),
        lambda: jaxgp.GP(k.Coregion(3) * k.RBF(), solver=solvers.Inducing(fixed(9))),
        lambda: jaxgp.GP(
            k.Derivatives(k.RBF()), solver=solvers.Iterative(), likelihood=StudentT(3)
        ),
        lambda: jaxgp.GP(
            k.RandomFeatures(k.RBF()), jaxgp.noise.Interpolated(), solver=solvers.WeightSpace()
        ),
    ],
)
def test_a_model_keeps_its_structure_values_marks_and_dtype(gp, again, dtype):
    assert_same(again(gp()), gp())
    assert_same(pickle.loads(pickle.dumps(gp())), gp())


def test_a_posterior_keeps_its_data_offsets_names_and_capacity(again, dtype):
    mask, gp = np.arange(12) != 3, jaxgp.GP(k.RBF(), 0.1, 3000)
    y = np.where(mask, 3000 + Y, np.nan)
    posterior = jaxgp.posterior(gp, FRAME, y, y_var=0.01, mask=mask, capacity=16)
    for copy in (again(posterior), pickle.loads(pickle.dumps(posterior))):
        assert_same(copy, posterior)
        assert_same(copy.predict(FRAME[["depth", "day"]]), posterior.predict(FRAME))


def test_counts_keep_their_exposures_through_an_update(again):
    gp = jaxgp.GP(k.RBF(), likelihood=Poisson(1 + Y[:11] ** 2))
    posterior = jaxgp.posterior(gp, X[:11], np.arange(11)).update(X[11], 4, exposure=3)
    assert_close(again(posterior).predict(X), posterior.predict(X), 1e-12)


def test_a_float32_model_stays_float32_with_x64_on(path):
    with jax.enable_x64(False):
        gp = jaxgp.GP(k.RBF(0.1))
    jaxgp.save(path, gp)
    assert_same(jaxgp.load(path), gp)


def test_a_batch_of_posteriors(again):
    gp = jaxgp.GP(k.RBF(), 0.1)
    batch = jax.vmap(lambda y: jaxgp.posterior(gp, X, y, capacity=14))(jnp.stack([Y, -Y]))
    assert jax.tree.structure(again(batch)) == jax.tree.structure(batch)
    assert_close(again(batch), batch, 1e-12)


def test_a_version_1_file_of_counts_on_inducing_points_opens():
    posterior = jaxgp.load(VERSION_1.with_name("version_1_counts.npz"))
    np.testing.assert_allclose(
        posterior.predict_observation([0.5]).mean, [[1.2886076437, 1.4346608896]], rtol=1e-7
    )


def test_a_version_1_file_opens():
    fit = jaxgp.load(VERSION_1)
    mean, variance = fit.posterior.predict(pd.DataFrame({"depth": [0, 1], "day": [100.5, 99]}))
    np.testing.assert_allclose(mean, [0.860927296687, -0.373872593903], rtol=1e-9)
    np.testing.assert_allclose(variance, [0.00642354291746, 0.0392621103328], rtol=1e-9)
    assert (fit.status, len(fit.history), fit.posterior.size) == ("converged", 13, 12)
    assert list(jaxgp.unconstrain(fit.gp)[0]) == [
        "kernel.parts.0.lengthscale",
        "kernel.parts.0.variance",
        "kernel.parts.1.kernel.variance",
        "noise_variance",
        "mean.value",
    ]


def test_a_fit_keeps_its_record(again):
    fit = jaxgp.load(VERSION_1)
    for copy in (again(fit), pickle.loads(pickle.dumps(fit))):
        assert_same(copy, fit)
        assert str(copy) == str(fit)


def test_another_process_predicts_the_same_and_imports_no_optional_package(path):
    posterior = jaxgp.posterior(jaxgp.GP(k.Matern32(), 0.1), X, Y)
    jaxgp.save(path, posterior)
    script = """
import sys, jaxgp
print(jaxgp.load(sys.argv[1]).mean().tolist())
assert not {"matplotlib", "sklearn", "pandas", "polars"} & set(sys.modules)
assert jaxgp.plot.band and jaxgp.sklearn.GPRegressor and not hasattr(jaxgp, "other")
"""
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, path], env=environment)
    assert json.loads(printed) == posterior.mean().tolist()


def test_own_code_comes_from_like_and_values_from_the_file(again):
    posterior = jaxgp.posterior(own_model(0), X, Y)
    assert_same(again(posterior, like=own_model(1)), posterior)


def test_a_subclass_of_gp(again):
    class Labelled(jaxgp.GP):
        label: str = eqx.field(static=True, default="")

    gp = Labelled(k.RBF(2), label="site 4")
    assert_same(again(gp, like=Labelled(k.RBF())), gp)


def test_own_code_pickles():
    gp = jaxgp.GP(k.from_function(cauchy, scale=2) + Cauchy(param(prior=belief)), scatter, drift)
    assert_same(pickle.loads(pickle.dumps(gp)), gp)


def test_missing_or_different_code_is_named(path):
    jaxgp.save(path, own_model(0))
    with pytest.raises(ValueError, match=r"model.gp needs code.*like=gp") as refusal:
        jaxgp.load(path)
    for need in ("cauchy at gp.kernel", "MLP", "Cauchy", "belief", "scatter", "drift at gp.mean"):
        assert need in str(refusal.value)
    with pytest.raises(ValueError, match="needs cauchy at .* like has nothing"):
        jaxgp.load(path, like=jaxgp.GP(k.RBF()))
    with pytest.raises(ValueError, match="needs scatter at gp.noise_variance, but like has drift"):
        jaxgp.load(path, like=jaxgp.GP(own_model(0).kernel, drift, drift))
    with pytest.raises(ValueError, match=r"weights of shapes \[\(3, 2\).*like has \[\(4, 2\)"):
        jaxgp.load(path, like=own_model(0, width=4))
    with pytest.raises(TypeError, match="like must be a jaxgp.GP"):
        jaxgp.load(path, like=cauchy)


def test_a_new_class_of_ours_needs_no_registration_and_loses_its_mesh(again):
    class Meshed(solvers.Dense):
        __module__ = "jaxgp.solvers.meshed"
        seed: jax.Array
        mesh: jax.sharding.Mesh | None = eqx.field(static=True, default=None)

    seed, mesh = jnp.asarray(np.uint32([2**32 - 1])), jax.sharding.Mesh(jax.devices()[:1], "rows")
    loaded = again(jaxgp.GP(k.RBF(), solver=Meshed(seed, mesh)))
    assert_same(loaded, jaxgp.GP(k.RBF(), solver=Meshed(seed)))


def test_a_missing_field_takes_its_default(path):
    def forget(structure):
        gp = fields(structure, "posterior", "gp")
        del gp["solver"], gp["mean"]
        del fields(structure, "posterior", "data")["y_var"]

    rewrite(path, forget)
    fit = jaxgp.load(path)
    assert (fit.gp.solver, fit.gp.mean, fit.posterior.data.y_var) == (solvers.Dense(), 0, None)
    assert dict(fit.gp.marks)["mean"].unset


def set_in_gp(**changes):
    return lambda structure: fields(structure, "posterior", "gp").update(changes)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.update(version=2), "has format version 2, newer.*Upgrade"),
        (lambda s: s.update(format="other"), "was not written by jaxgp.save"),
        (lambda s: s.update(object=3), "was not written by jaxgp.save"),
        (lambda s: fields(s).pop("steps"), "is damaged: object.steps is missing"),
        (set_in_gp(kernel={"class": "this.Zen", "fields": {}}), "holds a 'this.Zen'"),
        (set_in_gp(kernel={"class": "solvers.Dense", "fields": {}}), ".*gp.kernel is a Dense"),
        (set_in_gp(kernel={"class": "kernels.Radial", "fields": {}}), ".*gp.kernel cannot be"),
        (set_in_gp(mean="high"), "is damaged: gp.mean is a str"),
        (set_in_gp(marks={"tuple": [1]}), "is damaged: gp.marks is a tuple"),
        (set_in_gp(mean={"array": "absent"}), "is damaged: gp.mean cannot be read"),
        (set_in_gp(colour=1), "gives GP the unknown field 'colour'"),
    ],
)
def test_a_wrong_structure_is_refused_by_name(edit, message, path):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=f"model.gp {message}"):
        jaxgp.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "write",
    [
        lambda file: None,
        lambda file: file.write(VERSION_1.read_bytes()[:-30]),
        lambda file: file.write(VERSION_1.read_bytes().replace(b"depth", b"width")),
        lambda file: np.save(file, X),
        lambda file: np.savez(file, X=X),
        lambda file: np.savez(file, structure=np.array([{}])),
        lambda file: pickle.dump(jaxgp.GP(k.RBF()), file),
    ],
    ids=["empty", "truncated", "corrupt", "array", "archive", "objects", "pickle"],
)
def test_truncated_and_foreign_files_are_refused_by_name(write, path):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match="model.gp is truncated or damaged, or was not written"):
        jaxgp.load(path)


def test_float64_is_never_narrowed():
    with jax.enable_x64(False), pytest.raises(ValueError, match="float64.*jax_enable_x64"):
        jaxgp.load(VERSION_1)


def test_a_failed_save_leaves_the_old_file_alone(path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    jaxgp.save(str(path), jaxgp.GP(k.RBF(2)))
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxgp.save(path, jaxgp.GP(k.RBF(3)))
    assert list(path.parent.iterdir()) == [path]
    assert jaxgp.load(path).kernel.lengthscale == 2


def test_what_cannot_be_saved_is_refused(path):
    gp = jaxgp.GP(k.RBF(), 0.1)
    with pytest.raises(TypeError, match="takes a GP, Posterior or Fit"):
        jaxgp.save(gp, path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda gp: jaxgp.save(path, gp))(gp)
    with pytest.raises(TypeError, match="gp.mean has dtype bfloat16"):
        jaxgp.save(path, eqx.tree_at(lambda gp: gp.mean, gp, jnp.bfloat16(1)))
    full = jaxgp.load(VERSION_1).posterior
    with pytest.raises(ValueError, match="outgrew its capacity"):
        jaxgp.save(path, eqx.tree_at(lambda p: p.used, full, jnp.int32(full.capacity + 1)))
    assert not path.exists()
