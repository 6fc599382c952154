"""Calls that would exhaust a capped memory, and those that their refusals advise.

`test_memory.py` runs it, since the cap is on the whole process.
"""

import resource
import time

import jax
import numpy as np
from helpers import problem

import jaxgp
from jaxgp import kernels as k
from jaxgp import solvers

KEY, GP = jax.random.key(0), jaxgp.GP(k.Matern32(), 0.1)
X, Y = problem(70_000, 1)
SMALL = jaxgp.posterior(GP, X[:50], Y[:50])
LINEAR = jaxgp.GP(k.Matern32(), 0.1, solver=solvers.StateSpace())
WIDE = np.broadcast_to(Y[:3000, None], (3000, 5000))
GAPS = (np.arange(3000)[:, None] + np.arange(5000)) % 7 > 0
BATCH = np.broadcast_to(Y[:1000], (4000, 1000))


def evidence(scale, y):
    return jaxgp.log_marginal_likelihood(jaxgp.GP(k.Matern32(scale), 0.1), X[:1000], y)


# Each has a call, words of its refusal, and the call that those advise.
CASES = {
    "evidence": (
        lambda: jaxgp.log_marginal_likelihood(GP, X, Y),
        "StateSpace",
        lambda: jaxgp.log_marginal_likelihood(LINEAR, X, Y),
    ),
    "fit": (lambda: jaxgp.optimize_hyperparams(GP, X, Y), "Inducing", None),
    "sample": (
        lambda: SMALL.sample(KEY, X[:50_000]),
        "sample_paths",
        lambda: SMALL.sample_paths(KEY)(X[:50_000]),
    ),
    "prior draws": (lambda: GP.sample(KEY, X), "StateSpace", lambda: LINEAR.sample(KEY, X)),
    "full_cov": (lambda: SMALL.predict(X, full_cov=True), "variances", lambda: SMALL.predict(X)),
    "gram": (lambda: GP.kernel.gram(X), "fewer points", None),
    "masked outputs": (
        lambda: jaxgp.posterior(GP, X[:3000], WIDE, mask=GAPS),
        "a few of those at a time",
        lambda: jaxgp.posterior(GP, X[:3000], WIDE[:, :2], mask=GAPS[:, :2]).mean(X[:5]),
    ),
    "vmap": (lambda: jax.vmap(evidence)(np.ones(len(BATCH)), BATCH), "lax.map", None),
    "states": (
        lambda: jaxgp.posterior(jaxgp.GP(k.Periodic() * k.Periodic(), solver=LINEAR.solver), X, Y),
        "Cosine in place of a Periodic",
        None,
    ),
}

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 3 * 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name, (call, words, advised) in CASES.items():
    began = time.perf_counter()
    try:
        call()
    except ValueError as error:
        assert words in str(error), error
        print(f"{name}: refused in {time.perf_counter() - began:.2f} s. {error}")
    else:
        raise AssertionError(f"{name} was not refused.")
    assert advised is None or all(np.isfinite(a).all() for a in jax.tree.leaves(advised()))
assert np.isfinite(jaxgp.log_marginal_likelihood(GP, X[:4000], Y[:4000]))
