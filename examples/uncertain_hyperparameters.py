"""The posterior of a lengthscale and a noise, three ways: BlackJAX, NumPyro and Laplace."""

import blackjax
import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.distributions import LogNormal

import jaxgp
from jaxgp import fixed, kernels, param

rng, key = np.random.default_rng(0), jax.random.key(0)
X = rng.uniform(0, 20, 60)
y = np.sin(X) + 0.2 * rng.normal(size=60)
prior = LogNormal(0.0, 2.0)


def model(lengthscale, noise):
    return jaxgp.GP(kernels.Matern52(lengthscale, variance=fixed(1)), noise, mean=fixed(0))


gp = model(param(1.0, prior=prior.log_prob), param(0.1, prior=prior.log_prob))
start, unravel = ravel_pytree(jaxgp.unconstrain(gp)[0])  # the logarithms of the two values
density = jaxgp.log_posterior_density(gp, X, y)


def log_density(flat):
    return density(unravel(flat))


def numpyro_model():
    gp = model(numpyro.sample("lengthscale", prior), numpyro.sample("noise", prior))
    numpyro.factor("evidence", jaxgp.log_marginal_likelihood(gp, X, y))


(state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, log_density).run(key, start, 300)
nuts = blackjax.nuts(log_density, **tuned)
draws = blackjax.util.run_inference_algorithm(key, nuts, 1500, initial_state=state)[1][0].position

mcmc = numpyro.infer.MCMC(
    numpyro.infer.NUTS(numpyro_model), num_warmup=300, num_samples=1500, progress_bar=False
)
mcmc.run(key)
more = np.log([mcmc.get_samples()[name] for name in ("lengthscale", "noise")]).T

mode, slope, bend = start, jax.jit(jax.grad(log_density)), jax.jit(jax.hessian(log_density))
for _ in range(20):
    mode -= np.clip(np.linalg.solve(bend(mode), slope(mode)), -0.3, 0.3)

summaries = {
    "BlackJAX": (draws.mean(axis=0), draws.std(axis=0)),
    "NumPyro": (more.mean(axis=0), more.std(axis=0)),
    "Laplace": (mode, np.sqrt(np.diag(np.linalg.inv(-bend(mode))))),
}
for name, (centre, spread) in summaries.items():
    print(f"{name:9} log(lengthscale, noise) = {np.round(centre, 2)} ± {np.round(spread, 2)}")
