"""Where is the maximum? Draws whole functions, and climbs each by its gradient."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp import kernels

rng = np.random.default_rng(0)
X = rng.uniform(0, 3, 25)
y = np.sin(X) + 0.05 * rng.normal(size=25)

posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(lengthscale=1.5), noise_variance=0.0025), X, y)
paths = posterior.sample_paths(jax.random.key(0), 50)

grid = np.linspace(0, 3, 30)
peaks = grid[paths(grid).argmax(axis=1)]
slopes = jax.jit(jax.grad(lambda points: jnp.trace(paths(points))))  # path i at point i
for _ in range(20):
    peaks += 0.5 * slopes(peaks)
print(f"the maximum is at {peaks.mean():.3f} ± {peaks.std():.3f}; the truth is {np.pi / 2:.3f}")
