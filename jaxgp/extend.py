"""Parts for building on jaxgp. `storage`, `plot`, `sklearn` and `acquisition` use no others.

The bases for a kernel, mean, likelihood or solver of your own are in those modules, and the checks
that it should pass are in `jaxgp.testing`.
"""

from jaxgp.data import Column, Columns, Data, Schema, as_points, as_real, column_names, padded_size
from jaxgp.data.arrays import is_traced
from jaxgp.data.door import locate
from jaxgp.data.frames import require_aligned
from jaxgp.data.rounding import cast
from jaxgp.data.scales import Guess, Scales, Typical
from jaxgp.data.schema import read
from jaxgp.functions import Function, frozen
from jaxgp.inference.problems import prepared
from jaxgp.inference.sites import Inference, Observations, Sites
from jaxgp.kernels.outputs import stacked
from jaxgp.likelihoods.base import each
from jaxgp.likelihoods.quadrature import sobol_normals
from jaxgp.linalg.primitives import einsum
from jaxgp.marks import Mark, Marked, as_leaf
from jaxgp.modules import Module, evolve
from jaxgp.parameters import Parameterized, prefixed, slots
from jaxgp.precision import Program, default_dtype, on_device, result_dtype
from jaxgp.solvers.limits import require_count
from jaxgp.tracing import Traced, trace

__all__ = [
    "Column",
    "Columns",
    "Data",
    "Function",
    "Guess",
    "Inference",
    "Mark",
    "Marked",
    "Module",
    "Observations",
    "Parameterized",
    "Program",
    "Scales",
    "Schema",
    "Sites",
    "Traced",
    "Typical",
    "as_leaf",
    "as_points",
    "as_real",
    "cast",
    "column_names",
    "default_dtype",
    "each",
    "einsum",
    "evolve",
    "frozen",
    "is_traced",
    "locate",
    "on_device",
    "padded_size",
    "prefixed",
    "prepared",
    "read",
    "require_aligned",
    "require_count",
    "result_dtype",
    "slots",
    "sobol_normals",
    "stacked",
    "trace",
]
