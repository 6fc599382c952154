# Each target makes its own environment in $(VENV), and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# More for pip, such as PIN=jax==0.10.2, and for pytest.
PIN ?=
PYTEST ?= -n 2 --dist loadfile

.PHONY: demo test lint

demo: $(VENV)/installed-demo
	$(VENV)/bin/python examples/mauna_loa.py

test: $(VENV)/installed-test
	$(VENV)/bin/python -m pytest -q $(PYTEST)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(PIN)
	touch $@
