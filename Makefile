# Each target makes its own environment in $(VENV), and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# More for pip, such as PIN=jax==0.10.2, and for pytest.
PIN ?=
PYTEST ?= -n 2 --dist loadfile

# The JAX whose compiler `make accelerators` has its bounds for.
CUDA_JAX = 0.10.2

# The numerical core: the algebra, and the precision that it runs in.
CORE = conditioning evidence kernels networks posterior precision block_cholesky

.PHONY: demo test test-all test-core test-transformations accelerators lint package docs pictures

demo: $(VENV)/installed-demo
	$(VENV)/bin/python examples/mauna_loa.py

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest -q $(PYTEST) -m "not slow"

test-all: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest -q $(PYTEST)

test-core: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest -q $(PYTEST) -m "not slow" $(CORE:%=tests/test_%.py)

# Every operation, solver and likelihood under every transformation. It takes many hours.
test-transformations: $(VENV)/installed-test
	TRANSFORMATION_CASES=all $(VENV)/bin/python -m pytest -q -n auto tests/test_transformations.py

# Compiles for an H100, with no device. The CUDA plugin gets an environment of its own.
accelerators: $(VENV)-cuda/installed-accelerators
	JAX_PLATFORMS=cpu TF_CPP_MIN_LOG_LEVEL=2 $(VENV)-cuda/bin/python benchmarks/accelerators.py

# The site goes to site/. Any warning fails it.
docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build --strict

# The tutorial's snippets draw its pictures.
pictures: $(VENV)/installed-demo
	cd docs/tutorial && sed -n '/^```python/,/^```$$/{/^```/!p;}' index.md | "$(abspath $(VENV))/bin/python" -
	$(VENV)/bin/python docs/gallery.py

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The wheel is built from the source archive, then runs a fit outside the checkout.
package: $(VENV)/installed-package
	rm -rf dist
	$(VENV)/bin/python -m build --quiet --no-isolation
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(VENV)/bin/python -m pip install --quiet --no-deps --no-index --target "$$site" dist/*.whl && \
	cd "$$site" && ls jaxgp/py.typed jaxgp-*.dist-info/licenses/LICENSE && \
	"$(abspath $(VENV))/bin/python" -c "import os, jaxgp; \
	assert os.path.samefile(jaxgp.__path__[0], 'jaxgp'), jaxgp.__path__; \
	gp = jaxgp.GP(jaxgp.kernels.RBF()); \
	fit = jaxgp.optimize_hyperparams(gp, range(8), [0, 2, 3, 2, 1, -2, -3, -1]); \
	print(fit); assert fit.converged"

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PIN)
	touch $@

# XLA's CUDA compiler, without the libraries that only a device would need.
$(VENV)-cuda/installed-accelerators: pyproject.toml
	$(PYTHON) -m venv $(VENV)-cuda
	$(VENV)-cuda/bin/python -m pip install --quiet --editable . jax==$(CUDA_JAX)
	$(VENV)-cuda/bin/python -m pip install --quiet --no-deps "nvidia-cuda-nvcc-cu12==12.9.*" \
		jax-cuda12-pjrt==$(CUDA_JAX) jax-cuda12-plugin==$(CUDA_JAX)
	touch $@
