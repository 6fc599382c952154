"""Ways to compute with a Gaussian process. Pass one as `GP(kernel, solver=...)`."""

from jaxgp.solvers.base import Solver
from jaxgp.solvers.dense import Dense
from jaxgp.solvers.state_space import StateSpace

__all__ = ["Dense", "Solver", "StateSpace"]
