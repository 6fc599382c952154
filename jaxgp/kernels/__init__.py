"""Covariance functions. Combine them with `+`, `*` and `.on(columns)`."""

from jaxgp.kernels.base import Constant, Kernel, On, Product, Stationary, Sum
from jaxgp.kernels.categorical import Categorical
from jaxgp.kernels.change_point import ChangePoint
from jaxgp.kernels.custom import FromFunction, Warp, from_function
from jaxgp.kernels.derivatives import Derivatives
from jaxgp.kernels.features import Features, RandomFeatures
from jaxgp.kernels.maps import Anisotropic, Sphere
from jaxgp.kernels.matern import Matern
from jaxgp.kernels.oscillating import SHO, Cosine, Periodic, SpectralMixture
from jaxgp.kernels.outputs import Coregion
from jaxgp.kernels.radial import RBF, Matern12, Matern32, Matern52, Radial, RationalQuadratic
from jaxgp.kernels.simple import Linear, Polynomial, Tanimoto, White
from jaxgp.kernels.state_space import StateSpaceModel

__all__ = [
    "RBF",
    "SHO",
    "Anisotropic",
    "Categorical",
    "ChangePoint",
    "Constant",
    "Coregion",
    "Cosine",
    "Derivatives",
    "Features",
    "FromFunction",
    "Kernel",
    "Linear",
    "Matern",
    "Matern12",
    "Matern32",
    "Matern52",
    "On",
    "Periodic",
    "Polynomial",
    "Product",
    "Radial",
    "RandomFeatures",
    "RationalQuadratic",
    "SpectralMixture",
    "Sphere",
    "StateSpaceModel",
    "Stationary",
    "Sum",
    "Tanimoto",
    "Warp",
    "White",
    "from_function",
]
