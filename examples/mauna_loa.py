"""Tunes a composite kernel on the weekly Mauna Loa CO2 record, and plots a forecast.

The data (Keeling and Whorf, public domain) comes with statsmodels. Weeks with no reading are NaN.
"""

import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import jaxgp
from jaxgp import kernels

record = co2.load_pandas().data["co2"]
years = (record.index.year + (record.index.day_of_year - 1) / 365.25).to_numpy()
known = record.notna().to_numpy() & (years < 1992)

trend = kernels.RBF()
seasons = kernels.RBF() * kernels.Periodic(period=jaxgp.fixed(1.0))
irregularities = kernels.RationalQuadratic()
gp = jaxgp.GP(trend + seasons + irregularities)
fit = jaxgp.optimize_hyperparams(gp, years[known], record[known])
print(fit)

grid = np.linspace(1958, 2012, 2000)
mean, variance = fit.posterior.predict(grid, include_noise=True)
band = 1.96 * np.sqrt(variance)

figure = Figure(figsize=(8, 3.6), layout="constrained")
axes = figure.subplots()
axes.fill_between(grid, mean - band, mean + band, alpha=0.25, linewidth=0, label="95% interval")
axes.plot(grid, mean, linewidth=0.7, label="posterior mean")
axes.plot(years[known], record[known], "k.", markersize=1, label="training weeks")
axes.plot(years[~known], record[~known], "C3.", markersize=1, label="held-out weeks")
axes.set(xlabel="year", ylabel="CO$_2$ (ppm)", xlim=(1958, 2012))
axes.legend(markerscale=6, frameon=False)
figure.savefig("mauna_loa.png", dpi=110)
print("Wrote mauna_loa.png")
