"""Flax and Equinox networks go into `Warp` as they are, and may take images."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, problem

import jaxgp
from jaxgp import kernels as k

# Flax may lag behind the newest JAX, so `make test-core` runs these on the oldest too.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
linen = pytest.importorskip("flax.linen")
KEY = jax.random.key(0)
X, Y = problem(30)


@pytest.fixture(params=["x64 off"])
def mode(request):
    return request.param


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class LinenNormed(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=True)(linen.Dense(3)(x))


def test_only_the_parameters_of_an_nnx_network_are_tuned(mode, tmp_path):
    network = Normed(nnx.Rngs(0))
    network(jnp.asarray(5 + 3 * X))  # In training mode, this moves the running statistics.
    mean = np.array(network.norm.mean[...])
    gp = jaxgp.GP(k.Warp(network, k.RBF()))
    fit = jaxgp.optimize_hyperparams(gp, X, Y, max_steps=20)
    tuned = fit.gp.kernel.f
    assert np.array_equal(tuned.norm.mean[...], mean) and mean.any()
    assert not np.allclose(tuned.linear.kernel[...], network.linear.kernel[...])
    assert not network.dropout.deterministic
    assert_close(fit.gp.kernel.gram(X), fit.gp.kernel.kernel.gram(tuned(X)), 1e-5)

    jaxgp.save(tmp_path / "fit", fit)
    assert_close(
        jaxgp.load(tmp_path / "fit", like=gp).posterior.mean(X), fit.posterior.mean(X), 1e-9
    )


LINEN = {
    "unbound": lambda net, variables: k.Warp(net, k.RBF(), params=variables),
    "bound": lambda net, variables: k.Warp(net.bind(variables), k.RBF()),
    "keyword": lambda net, variables: k.Warp(lambda x, v: net.apply(v, x), k.RBF(), v=variables),
    "Partial": lambda net, variables: k.Warp(jax.tree_util.Partial(net.apply, variables), k.RBF()),
}


@pytest.mark.parametrize("form", LINEN)
def test_linen_parameters_are_free_and_its_statistics_are_not(form, mode):
    net = LinenNormed()
    variables = net.init(KEY, X)
    kernel = LINEN[form](net, variables)
    assert_close(kernel.gram(X), k.RBF().gram(net.apply(variables, X)), 1e-5)
    free, build = jaxgp.unconstrain(jaxgp.GP(kernel, 0.1))
    assert sum("Dense_0" in name or "BatchNorm_0" in name for name in free) == 4
    assert not any("batch_stats" in name for name in free)
    gradient = jax.grad(lambda free: jaxgp.log_marginal_likelihood(build(free), X, Y))(free)
    assert all(np.any(gradient[name]) for name in free if name.endswith("Dense_0.kernel"))


def test_a_linen_module_without_variables_is_refused():
    with pytest.raises(TypeError, match="bind"):
        k.Warp(LinenNormed(), k.RBF())


def test_images_feed_a_convolution(mode, tmp_path, rng):
    images, y = rng.normal(size=(14, 1, 5, 4)), rng.normal(size=14)
    layers = [eqx.nn.Conv2d(1, 2, 3, key=KEY), eqx.nn.Dropout(), eqx.nn.Lambda(jnp.ravel)]
    gp = jaxgp.GP(k.Warp(eqx.nn.Sequential(layers), k.RBF(3.0)), 0.1)
    features = jax.vmap(gp.kernel.f)(jnp.asarray(images))
    expected = jaxgp.posterior(jaxgp.GP(k.RBF(3.0), 0.1), features[:11], y[:11]).predict(features)
    posterior = jaxgp.posterior(gp, images[:10], y[:10]).update(images[10], y[10])
    assert_close(posterior.predict(images), expected, 1e-5)
    assert_close(gp.kernel.gram(images), gp.kernel.kernel.gram(features), 1e-5)

    jaxgp.save(tmp_path / "images", posterior)
    assert_close(jaxgp.load(tmp_path / "images", like=gp).predict(images), expected, 1e-5)
    with pytest.raises(ValueError, match=r"shape \(1, 4, 5\).*\(1, 5, 4\)"):
        posterior.predict(images.swapaxes(2, 3))
    with pytest.raises(ValueError, match="Warp.*vmap.*tasks=True"):
        jaxgp.posterior(jaxgp.GP(k.RBF()), images, y)
