"""Ways to compute with a Gaussian process. Pass one as `GP(kernel, solver=...)`."""

from jaxgp.solvers.base import Solver
from jaxgp.solvers.dense import Dense
from jaxgp.solvers.inducing import Inducing
from jaxgp.solvers.iterative import Iterative
from jaxgp.solvers.state_space import StateSpace
from jaxgp.solvers.weight_space import WeightSpace

__all__ = ["Dense", "Inducing", "Iterative", "Solver", "StateSpace", "WeightSpace"]
