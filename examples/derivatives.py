"""Twenty points say far more of a surface if its gradient is known at them too."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgp
from jaxgp import kernels


@jax.vmap
@jax.value_and_grad
def surface(x):
    return jnp.sin(3 * x[0]) * jnp.cos(2 * x[1])


rng = np.random.default_rng(0)
X, X_new = rng.uniform(-1, 1, (20, 2)), rng.uniform(-0.8, 0.8, (200, 2))
(values, slopes), (true_values, true_slopes) = surface(X), surface(X_new)

kernel = kernels.RBF(lengthscale=0.7)
plain = jaxgp.posterior(jaxgp.GP(kernel, 0.0), X, values)
gp = jaxgp.GP(kernels.Derivatives(kernels.RBF()), noise_variance=0.0)
informed = jaxgp.optimize_hyperparams(gp, X, np.c_[values, slopes]).posterior

errors = (
    np.std(plain.gradient(X_new).mean - true_slopes),
    np.std(informed.mean(X_new)[:, 1:] - true_slopes),
)
print("error of the slopes: {:.3f} from values, {:.3f} with gradients".format(*errors))
