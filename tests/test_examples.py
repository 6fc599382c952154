"""Runs every example, docstring and documentation snippet, and checks what the examples find."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgp

ROOT = Path(__file__).parent.parent


def mauna_loa(fit, record, years, **_):
    held_out = record.notna().to_numpy() & (years >= 1992)
    assert fit.converged
    assert np.abs(fit.posterior.mean(years[held_out]) - record[held_out].to_numpy()).max() < 6
    assert Path("mauna_loa.png").stat().st_size > 10_000


def deep_kernel(errors, **_):
    assert max(errors) < 0.04


def growing_data(early, late, posterior, **_):
    assert late < 0.12 < early
    assert posterior.size == 302


def bayesian_optimisation(best, **_):
    assert best <= 0.41


def many_small_gps(fits, correlation, **_):
    assert fits.converged.all()
    assert correlation > 0.85


def sample_paths(peaks, slopes, **_):
    assert np.abs(slopes(peaks)).max() < 1e-2
    assert abs(peaks.mean() - np.pi / 2) < 3 * peaks.std() < 0.2


def model_checking(coverage, parts, **_):
    assert 0.9 < coverage < 0.99
    assert parts["1: Cosine"].mean.max() == pytest.approx(1, abs=0.1)


def uncertain_hyperparameters(summaries, **_):
    centre, spread = summaries["BlackJAX"]
    for other_centre, other_spread in summaries.values():
        assert np.all(np.abs(other_centre - centre) < 0.25 * spread)
        np.testing.assert_allclose(other_spread, spread, rtol=0.15)


def long_series(fit, error, day, **_):
    assert fit.converged
    assert fit.gp.kernel.parts[1].period == pytest.approx(day, rel=1e-4)
    assert error < 0.05


def rough_map(fit, coverage, **_):
    assert fit.converged and coverage > 0.85
    assert fit.gp.noise_variance == pytest.approx(4, rel=0.15)
    assert Path("rough_map.png").stat().st_size > 10_000


def large_data(fit, error, **_):
    assert fit.converged
    assert fit.log_marginal_likelihood > -72_866.4 - 5  # What float64 reaches, less rounding.
    assert error < 0.02


def several_outputs(fit, error, **_):
    assert fit.converged
    assert error < 1.5


def derivatives(errors, **_):
    assert errors[1] < 0.02 < 0.1 < errors[0]


def counts(fit, error, **_):
    assert fit.converged
    assert error < 0.15


def digits(accuracy, log_loss, **_):
    assert accuracy > 0.96 and log_loss < 0.15


def meta_learning(errors, **_):
    assert errors[1] < 0.15 < 0.3 < errors[0]


def predictive_control(angles, **_):
    assert np.abs(angles[-10:]).max() < 0.05


def varying_noise(learned, deviation, **_):
    np.testing.assert_allclose(learned, deviation, rtol=0.5)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch):
    if path.stem == "uncertain_hyperparameters":
        pytest.importorskip("blackjax")
    monkeypatch.chdir(tmp_path)
    with jax.enable_x64(False):
        globals()[path.stem](**runpy.run_path(str(path)))


def test_docstrings():
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxgp": jaxgp, "kernels": jaxgp.kernels}
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(jaxgp.__path__, "jaxgp.")
    ]
    results = [doctest.testmod(module, extraglobs=names) for module in modules]
    assert sum(result.attempted for result in results) > 15
    assert sum(result.failed for result in results) == 0


PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in p.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.enable_x64(False):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_the_reference_names_everything_public():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    extending = set(re.findall(r"\w+", (ROOT / "docs" / "extending.md").read_text()))
    assert set(jaxgp.extend.__all__) <= extending
    assert set(jaxgp.__all__) <= set(re.findall(r"^::: jaxgp\.(\w+)", pages, re.MULTILINE))
