"""How jaxgp reads users' data, and the form in which a posterior holds it."""

from jaxgp.data.arrays import as_points, as_real, column_names
from jaxgp.data.rows import Data, padded_size

__all__ = ["Data", "as_points", "as_real", "column_names", "padded_size"]
