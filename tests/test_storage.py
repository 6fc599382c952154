import dataclasses
import inspect
import json
import os
import pickle
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, problem
from saved_models import FRAMES, Cauchy, belief, cases, cauchy, drift, findings, own_model, scatter

import jaxgp
from jaxgp import fixed, means, param, solvers
from jaxgp import kernels as k
from jaxgp.functions import Function
from jaxgp.likelihoods import Poisson, StudentT
from jaxgp.parameters import Parameterized
from jaxgp.storage.tags import TAGS

X, Y = problem(12)
FRAME = pd.DataFrame({"day": 2_460_000 + X[:, 0], "depth": X[:, 1]})
VERSION_1 = Path(__file__).parent / "data" / "version_1.npz"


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
@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_a_model_keeps_its_structure_values_marks_and_dtype(gp, again, mode):
    assert_same(again(gp()), gp())
    assert_same(pickle.loads(pickle.dumps(gp())), gp())


@pytest.mark.parametrize("mode", ["x64 on", "x64 off"])
def test_a_posterior_keeps_its_data_names_and_capacity(again, mode):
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


def test_a_float32_posterior_stays_float32(again):
    posterior = jaxgp.posterior(jaxgp.GP(k.RBF(0.1), dtype=np.float32), X, Y)
    assert again(posterior).mean().dtype == np.float32
    assert_same(again(posterior), posterior)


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


def test_a_solver_loses_its_mesh(again):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    loaded = again(jaxgp.GP(k.RBF(), solver=solvers.Inducing(X, mesh=mesh)))
    assert_same(loaded, jaxgp.GP(k.RBF(), solver=solvers.Inducing(X)))


def test_every_public_class_has_a_tag_with_all_its_arguments():
    modules = [k, means, jaxgp.noise, jaxgp.likelihoods, solvers]
    classes = {c for m in modules for c in vars(m).values() if inspect.isclass(c)}
    bases = {k.Kernel, k.Stationary, k.Radial, means.Mean, jaxgp.likelihoods.Likelihood}
    ours = {c for c in classes if issubclass(c, Parameterized)} - bases
    stored = {tag.kind: set(tag.arguments.split()) for tag in TAGS.values()}
    for kind in ours - {Parameterized, Function, solvers.Solver} | {jaxgp.GP, jaxgp.Laplace}:
        assert stored[kind] == {f.name for f in dataclasses.fields(kind)} - {
            "marks",
            "mesh",
            "is_slice",
            "budget",
        }


def test_a_file_names_public_tags_and_arguments_alone(path):
    jaxgp.save(path, jaxgp.GP(k.RBF(fixed(2)).on(slice(1)), dtype=np.float32))
    with np.load(path) as archive:
        structure = json.loads(archive["structure"].item())
    lengthscale = {"value": {"array": "array_0"}, "fixed": True}
    variance = {"value": {"array": "array_1"}, "unset": True}
    rbf = {"tag": "kernels.RBF", "arguments": {"lengthscale": lengthscale, "variance": variance}}
    arguments = structure["object"]["arguments"]
    assert (structure["version"], arguments["dtype"]) == (2, {"dtype": "float32"})
    assert arguments["kernel"] == {
        "tag": "kernels.on",
        "arguments": {"kernel": rbf, "columns": {"slice": [None, 1, None]}, "names": None},
    }


@pytest.mark.parametrize("with_data", [False, True])
def test_like_must_compute_what_was_saved(with_data, path):
    def model(activation=jnp.tanh, mean=lambda x: x[0], prior=lambda value: -value):
        network = eqx.nn.MLP(2, 2, 4, 1, activation, key=jax.random.key(0))
        return jaxgp.GP(k.Warp(network, k.RBF(param(0.01, prior=prior))), 0.1, mean)

    jaxgp.save(path, jaxgp.posterior(model(), X, Y) if with_data else model())
    assert type(jaxgp.load(path, like=model())).__name__ == ("Posterior" if with_data else "GP")
    others = {
        "kernel": model(activation=jax.nn.relu),
        "mean": model(mean=lambda x: x[1]),
        "prior": model(prior=lambda value: -2 * value),
    }
    for part, like in others.items():
        with pytest.raises(ValueError, match=f"model.gp was saved with other code: like's {part}"):
            jaxgp.load(path, like=like)


def test_save_keeps_a_mode_follows_a_link_and_names_a_missing_folder(path):
    link = path.with_name("latest")
    path.touch(0o600)
    link.symlink_to(path.name)
    jaxgp.save(link, jaxgp.GP(k.RBF(2)))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert jaxgp.load(path).kernel.lengthscale == 2
    with pytest.raises(FileNotFoundError, match="absent/model.gp'$"):
        jaxgp.save(path.parent / "absent" / "model.gp", jaxgp.GP(k.RBF()))
    with pytest.raises(ValueError, match="is not a file"):
        jaxgp.save(path.parent, jaxgp.GP(k.RBF()))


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
        (lambda s: s.update(version=3), "has format version 3, newer.*Upgrade"),
        (lambda s: s.update(format="other"), "was not written by jaxgp.save"),
        (lambda s: s.update(object=3), "was not written by jaxgp.save"),
        (lambda s: fields(s).pop("steps"), "cannot be read at object: .*steps"),
        (set_in_gp(kernel={"class": "this.Zen", "fields": {}}), "holds a 'this.Zen'"),
        (
            set_in_gp(kernel={"class": "solvers.Dense", "fields": {}}),
            "cannot be read at gp: kernel must",
        ),
        (set_in_gp(kernel={"class": "kernels.Radial", "fields": {}}), "holds a 'kernels.Radial'"),
        (set_in_gp(mean="high"), "cannot be read at gp: mean must hold real numbers"),
        (set_in_gp(marks={"tuple": [1]}), "is damaged"),
        (set_in_gp(mean={"array": "absent"}), "is damaged: gp.mean cannot be read"),
        (set_in_gp(colour=1), "gives GP the unknown argument 'colour'"),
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


def test_files_and_pickles_keep_their_digits_with_x64_off(again):
    gp, t = jaxgp.GP(k.RBF(0.3) * k.Cosine(fixed(0.123456789)), 1e-9, 0.1), 1e6 + X[:, 0]
    posterior = jaxgp.posterior(gp, t, Y)
    expected = jax.device_get(posterior.predict(t + 0.01))
    with jax.enable_x64(False):
        for copy in (again(posterior), pickle.loads(pickle.dumps(posterior)), deepcopy(posterior)):
            assert_close(copy.predict(t + 0.01), expected, 1e-12)
            assert_close(jax.jit(lambda p: p.predict(t + 0.01))(copy), expected, 1e-6)
        for copy in (again(gp), pickle.loads(pickle.dumps(gp))):
            assert jax.tree.leaves(jax.device_get(copy)) == [0.3, 1, 0.123456789, 1, 1e-9, 0.1]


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


@pytest.mark.parametrize("saved_in", FRAMES)
@pytest.mark.parametrize("name", list(cases(0, 0)))
def test_version_1_files_open_whole_and_survive_a_new_save(name, saved_in, again):
    folder, offsets = VERSION_1.with_suffix(""), FRAMES[saved_in]
    expected = json.loads((folder / "findings.json").read_text())[f"{name}_{saved_in}"]
    with jax.enable_x64(False):
        like, _, points = cases(*offsets)[name]
        like = own_model(1) if name == "own_code" else like
        loaded = jaxgp.load(folder / f"{name}_{saved_in}.npz", like=like)
        found, copy = findings(loaded, points, *offsets), again(loaded, like=like)
    assert_same(copy, loaded)
    # y is of size 1, and float32 rounded both its arithmetic and its means near 3,000.
    # A batch is evaluated under vmap, so its results are float32 now.
    tolerance = 1e-4 if saved_in == "float32" else 1e-6 if name == "batch" else 1e-10
    for moment in ("mean", "variance"):
        rounding = np.finfo(saved_in).eps
        np.testing.assert_allclose(found.pop(moment), expected.pop(moment), rounding, tolerance)
    # Iterative's probes depend on the dtype, and so does what Inducing adds to its points.
    by_dtype = {"iterative": 0.5, "inducing_fit": 0.05} if saved_in == "float32" else {}
    slack = by_dtype.get(name, 24 * tolerance)
    assert found.pop("evidence") == pytest.approx(expected.pop("evidence"), abs=slack)
    if (name, saved_in) == ("inducing_count", "float32"):
        expected["tunable"].append("solver.points")
    if (name, saved_in) == ("weight_space", "float32"):
        expected["kernel"] = expected["kernel"].replace("seed=5", "seed=5, dtype=float32")
    assert found == expected
