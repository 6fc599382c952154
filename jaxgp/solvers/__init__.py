"""Ways to compute with a Gaussian process. Pass one as `GP(kernel, solver=...)`."""

from jaxgp.solvers.base import Solver
from jaxgp.solvers.dense import Dense

__all__ = ["Dense", "Solver"]
