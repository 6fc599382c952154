"""How jaxgp reads users' data, and the form in which a posterior holds it."""

from jaxgp.data.arrays import as_points, as_real, column_names
from jaxgp.data.rows import Data, padded_size
from jaxgp.data.schema import Column, Columns, Schema

__all__ = [
    "Column",
    "Columns",
    "Data",
    "Schema",
    "as_points",
    "as_real",
    "column_names",
    "padded_size",
]
