import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, problem
from scipy import integrate, stats

import jaxgp
from jaxgp import fixed, param
from jaxgp import kernels as k


def test_unset_values_are_ordinary_leaves():
    gp = jaxgp.GP(k.Periodic())
    assert jax.tree.leaves(gp) == [1, 1, 1, 1, 0]


def test_unconstrain_round_trips_and_leaves_fixed_values_out():
    lengthscale = param([0.5, 3], bounds=([0.1, 1], [1, np.inf]))
    gp = jaxgp.GP(k.Periodic(lengthscale, 2, fixed(7)), 0.0, param(-1, bounds=(None, 4)))
    free, build = jaxgp.unconstrain(gp)
    assert list(free) == ["kernel.lengthscale", "kernel.variance", "mean"]
    assert jax.tree.structure(build(free)) == jax.tree.structure(gp)
    assert_close(build(free), gp, 1e-14)
    for far in (-30, 30):
        built = build(jax.tree.map(lambda u, far=far: u + far, free))
        assert 0.1 <= built.kernel.lengthscale[0] <= 1 <= built.kernel.lengthscale[1]
        assert (built.mean <= 4) and (built.kernel.period, built.noise_variance) == (7, 0)
    with pytest.raises(ValueError, match="kernel.variance"):
        build({"mean": 0.0})


@pytest.mark.parametrize("bounds", [None, (0.05, 3)])
def test_the_posterior_density_integrates_as_the_natural_one_does(bounds):
    X, y = problem(8)

    def gp(noise):
        return jaxgp.GP(k.RBF(fixed(1), fixed(1)), noise, fixed(0))

    marked = gp(param(0.5, bounds=bounds, prior=jax.scipy.stats.expon.logpdf))
    density = jaxgp.log_posterior_density(marked, X, y)
    free = integrate.quad(lambda u: np.exp(density({"noise_variance": u})), -25, 25, epsabs=0)[0]
    natural = integrate.quad(
        lambda s: np.exp(jaxgp.log_marginal_likelihood(gp(s), X, y)) * stats.expon.pdf(s),
        *(bounds or (0, 30)),
        epsabs=0,
    )[0]
    assert free == pytest.approx(natural, rel=1e-6)


def test_a_users_hyperparameter_is_positive_unless_told_otherwise():
    signed = param(2, bounds=(-np.inf, np.inf))
    kernel = k.from_function(lambda x, z, a, b, c: a + b + c, a=2, b=-2, c=signed)
    assert_close(jaxgp.unconstrain(kernel)[0], {"a": jnp.log(2.0), "b": -2.0, "c": 2.0}, 1e-15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: param(1, bounds=(2, 1)), "lower < upper"),
        (lambda: param(1, bounds=3), "pair"),
        (lambda: param(1, prior=3), "prior"),
        (lambda: k.RBF(param(5, bounds=(1, 2))), "lengthscale is 5.*bounds"),
        (lambda: k.RBF("wide"), "lengthscale must hold real numbers"),
        (lambda: jaxgp.GP(k.RBF), "kernel must be an object"),
        (lambda: jaxgp.GP(k.RBF(), solver="dense"), "solver must be an object"),
        (
            lambda: jaxgp.log_posterior_density(jaxgp.GP(k.RBF()), [0], [0]),
            "lengthscale has no prior",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
