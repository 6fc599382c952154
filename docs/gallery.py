"""Writes kernels.png beside this file: three draws from the prior of each kernel."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import jaxgp
from jaxgp import kernels

GALLERY = {
    "RBF": kernels.RBF(),
    "Matern52": kernels.Matern52(),
    "Matern32": kernels.Matern32(),
    "Matern12": kernels.Matern12(),
    "RationalQuadratic": kernels.RationalQuadratic(lengthscale=0.5, alpha=0.2),
    "Periodic": kernels.Periodic(period=3),
    "Cosine": kernels.Cosine(period=3),
    "SHO": kernels.SHO(period=1.5, quality=5),
    "SpectralMixture": kernels.SpectralMixture(lengthscale=4, variance=[1, 0.1], period=[5, 0.7]),
    "Linear": kernels.Linear(),
    "Polynomial": kernels.Polynomial(degree=3, variance=0.1),
    "Constant": kernels.Constant(),
    "White": kernels.White(),
    "Warp(sinh, RBF)": kernels.Warp(jnp.sinh, kernels.RBF(lengthscale=3)),
    "RBF * Periodic": kernels.RBF(lengthscale=4) * kernels.Periodic(period=1.5),
    "Linear + Periodic": kernels.Linear() + kernels.Periodic(period=1.5),
}

x = np.linspace(-5, 5, 300)
figure = Figure(figsize=(9, 5.6), layout="constrained")
for axes, (name, kernel) in zip(figure.subplots(4, 4).flat, GALLERY.items(), strict=True):
    axes.plot(x, jaxgp.GP(kernel).sample(jax.random.key(1), x, 3).T, linewidth=0.9)
    axes.set(xticks=[], yticks=[], xlim=(-5, 5))
    axes.set_title(name, fontsize=10)
path = Path(__file__).with_name("kernels.png")
figure.savefig(path, dpi=90)
Image.open(path).quantize(64).save(path, optimize=True)  # A palette makes the file far smaller.
