"""Users' meshes, on four simulated devices. `test_mesh.py` runs it, since it needs its own JAX."""

import contextlib
import re

import jax
import numpy as np
import pytest
from helpers import assert_close, problem
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgp
from jaxgp import kernels, solvers

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", "cpu")
MESH = jax.make_mesh((2, 2), ("data", "model"))
(X, Y), Z = problem(24), problem(16, seed=1)[0]
GP = jaxgp.GP(kernels.Matern52([1.0, 2.0]), 0.1)
evidence = jaxgp.log_marginal_likelihood


@pytest.fixture(params=["x64 off", "x64 on"], autouse=True)
def mode(request):
    return request.param


@pytest.fixture(params=["set_mesh", "no ambient mesh"])
def ambient(request):
    return (lambda: jax.set_mesh(MESH)) if request.param == "set_mesh" else contextlib.nullcontext


def split(tree, mesh=MESH, names="data"):
    return jax.device_put(tree, NamedSharding(mesh, P(names)))


def assert_split(tree, devices=2):
    for leaf in jax.tree.leaves(tree):
        assert len(leaf.addressable_shards[0].data) * devices == len(leaf)


def assert_no_gather(function, *args):
    assert not re.search(
        "all-gather|all-to-all", jax.jit(function).lower(*args).compile().as_text()
    )


def test_sharded_training_data(ambient):
    def job(X, y):
        fit = jaxgp.optimize_hyperparams(GP, X, y)
        return fit.log_marginal_likelihood, fit.posterior.predict(Z)

    both = jax.value_and_grad(evidence, range(3))
    expected = both(GP, X, Y), evidence(GP, X, Y), job(*jax.device_put((X, Y)))
    with ambient():
        data = split((X, Y))
        found = jax.jit(both)(GP, *data), evidence(GP, *data), job(*data)
    assert_close(jax.device_get(found), jax.device_get(expected), 1e-4)
    assert_split(found[0][1][1:])


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_bare_test_points_stay_split(kind, compilations):
    mesh, posterior = jax.make_mesh((4,), ("points",), (kind,)), jaxgp.posterior(GP, X, Y)
    points, values = split((Z, Z[:, 0]), mesh, "points")
    found = posterior.predict(points), posterior.log_predictive_density(points, values)
    assert_close(found, (posterior.predict(Z), posterior.log_predictive_density(Z, Z[:, 0])), 1e-5)
    assert_split(found, 4)
    with compilations() as compiled:
        posterior.predict(points)
    assert not compiled


def test_test_points_stay_split_in_a_gradient(ambient):
    def total(gp, Z):
        mean, variance = jaxgp.posterior(gp, X, Y).predict(Z)
        return (mean + variance).sum(), mean

    gradient = jax.grad(total, (0, 1), has_aux=True)
    expected = jax.device_get(gradient(GP, Z))
    with ambient():
        found = jax.jit(gradient)(GP, split(Z))
        assert_no_gather(gradient, GP, split(Z))
    assert_close(jax.device_get(found), expected, 1e-4)
    assert_split((found[0][1], found[1]))


def test_a_batch_stays_split(ambient):
    def one(gp, y):
        return evidence(gp, X, y) + jaxgp.posterior(gp, X, y).mean(Z).sum()

    def total(gp, ys):
        values = jax.vmap(one, (None, 0))(gp, ys)
        return values.sum(), values

    ys, gradient = Y * np.arange(1, 9)[:, None], jax.grad(total, (0, 1), has_aux=True)
    expected = jax.device_get(jax.jit(gradient)(GP, ys))
    with ambient():
        ys = split(ys, names=("data", "model"))
        found = jax.jit(gradient)(GP, ys)
        assert_no_gather(gradient, GP, ys)
    assert_close(jax.device_get(found), expected, 1e-4)
    assert_split((found[0][1], found[1]), 4)


def test_a_batch_of_fits_stays_split():
    fit = jax.vmap(lambda y: jaxgp.optimize_hyperparams(GP, X, y))
    ys = Y * np.arange(1, 5)[:, None]
    fits = fit(split(ys))
    assert_split((fits.status_code, fits.posterior.solution))
    expected = jaxgp.optimize_hyperparams(GP, X, ys[3]).log_marginal_likelihood
    assert np.asarray(fits.log_marginal_likelihood)[3] == pytest.approx(float(expected), abs=1e-3)


def test_a_users_shard_map(ambient):
    def local(gp, X, y):
        return jax.lax.psum(evidence(gp, X, y), "data")

    def halves(gp):
        return evidence(gp, X[:12], Y[:12]) + evidence(gp, X[12:], Y[12:])

    expected = jax.device_get(jax.value_and_grad(halves)(GP))
    with ambient():
        total = jax.shard_map(local, mesh=MESH, in_specs=(P(), P("data"), P("data")), out_specs=P())
        found = jax.jit(jax.value_and_grad(total))(GP, *split((X, Y)))
    assert_close(jax.device_get(found), expected, 1e-4)


@pytest.mark.parametrize(
    "solver",
    [lambda m: solvers.Inducing(X[:6], mesh=m), lambda m: solvers.Iterative(mesh=m)],
    ids=["Inducing", "Iterative"],
)
def test_a_solvers_mesh_is_the_ambient_one(solver, ambient):
    def job(mesh, X, y):
        gp = jaxgp.GP(GP.kernel, 0.1, solver=solver(mesh))
        return jax.device_get((jax.jit(jax.grad(evidence))(gp, X, y).kernel, evidence(gp, X, y)))

    expected = job(None, X, Y)
    with ambient():
        assert_close(job(MESH, *split((X, Y))), expected, 1e-4)
