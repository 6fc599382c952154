"""What a fit's summary says in words, when the model does not suit the data."""

import jax.numpy as jnp
from jax import Array

from jaxgp.inference.posterior import Posterior
from jaxgp.inference.problems import observations_of
from jaxgp.inference.programs import Conditioned, latent_moments
from jaxgp.kernels.outputs import stacked
from jaxgp.likelihoods.base import in_chunks
from jaxgp.modules import evolve
from jaxgp.precision import Program

_ROWS = 256


@Program
def _scatter(model: Conditioned) -> tuple[Array, Array]:
    """On a sample: the mean square of y's standardised residuals, and the rows' independence.

    That is the share of its prior variance that a row's nearest neighbour leaves unexplained.
    """
    data = model.data.cleaned()
    sample, gp = data.batch(0, min(_ROWS, len(data.X)))[0], model.prior
    seen, moments = observations_of(gp, sample), latent_moments(model, sample.X)
    mean, variance = in_chunks(gp.likelihood, "moments", sample.arguments, *moments, seen.noise)
    dispersion = jnp.mean((sample.y - mean) ** 2 / variance, where=sample.observed())

    # Sorted rows have their neighbours beside them, so the others are not a sample.
    middle = evolve(data, X=data.X[:16_384])
    (kernel, rows), others = (
        stacked(gp.kernel, middle.batch(0, _ROWS)[0].X),
        stacked(gp.kernel, middle.X)[1],
    )
    first, second = (kernel.diagonal(X) - kernel.white(X) for X in (rows, others))
    squares = kernel.cross(rows, others) ** 2 / first[:, None] / second
    is_other = jnp.any(rows[:, None] != others, axis=2)
    return dispersion, jnp.median(1 - jnp.max(squares, axis=1, where=is_other, initial=0))


def remarks(posterior: Posterior) -> list[str]:
    """Sentences on a fit to counts that scatter more than their likelihood allows."""
    advice = posterior.prior.likelihood.overdispersion
    if not advice:
        return []
    dispersion, independence = map(float, posterior._run(_scatter))
    if dispersion > 1.5:
        cause = f"their variance is {dispersion:.2g} times what the model allows"
    elif independence > 0.5:
        cause = (
            "the lengthscale is below the spacing of the rows, so the kernel stands in for noise"
        )
    else:
        return []
    return [f"The counts look overdispersed: {cause}. {advice}"]
