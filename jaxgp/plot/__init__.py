"""Pictures of a posterior or a fit, in the caller's units. They need matplotlib.

Each function draws on the axes given as `ax`, or on a new figure, and returns them. Axes take the
names, units, dates and levels of the columns that the model was fitted on.

>>> posterior = jaxgp.posterior(jaxgp.GP(kernels.RBF(), noise_variance=1.0), [0.0], [2.0])
>>> jaxgp.plot.band(posterior, draws=0).set_title("One row").get_text()
'One row'
"""

from jaxgp.plot.pictures import band, calibration, components, effect, maps, trace

__all__ = ["band", "calibration", "components", "effect", "maps", "trace"]
