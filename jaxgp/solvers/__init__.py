"""Ways to compute with a Gaussian process. Pass one as `GP(kernel, solver=...)`."""

from jaxgp.solvers.base import Cost, Resolution, Solver, map_points
from jaxgp.solvers.dense.solver import Dense
from jaxgp.solvers.expansion import KernelExpansion
from jaxgp.solvers.grid.solver import Grid
from jaxgp.solvers.iterative.solver import Iterative
from jaxgp.solvers.low_rank.inducing import Inducing
from jaxgp.solvers.low_rank.weight_space import WeightSpace
from jaxgp.solvers.problem import Problem
from jaxgp.solvers.state import PathwiseUpdate, Query, State
from jaxgp.solvers.state_space.solver import StateSpace
from jaxgp.solvers.vecchia.solver import Vecchia

__all__ = [
    "Cost",
    "Dense",
    "Grid",
    "Inducing",
    "Iterative",
    "KernelExpansion",
    "PathwiseUpdate",
    "Problem",
    "Query",
    "Resolution",
    "Solver",
    "State",
    "StateSpace",
    "Vecchia",
    "WeightSpace",
    "map_points",
]
