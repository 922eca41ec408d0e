PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGE := $(VENV)/.package
INSTALLED := $(VENV)/.installed
WORKERS ?= 2
MIN_PYTHON := $(shell cat .python-version)
# Fails with a message if the interpreter $(1) is missing or older than MIN_PYTHON.
check_python = $(1) -c 'import sys; sys.exit(sys.version_info[:2] < tuple(map(int, "$(MIN_PYTHON)".split("."))))' \
	|| { echo "lightning_bounds needs Python $(MIN_PYTHON) or newer, but $(1) is $$($(1) --version 2>&1). $(2)" >&2; exit 1; }

.PHONY: demo quick test lint gpu bench validity

$(BIN)/python:
	@$(call check_python,$(PYTHON),Name another interpreter: make $(MAKECMDGOALS) PYTHON=python$(MIN_PYTHON))
	$(PYTHON) -m venv $(VENV)

$(PACKAGE): pyproject.toml | $(BIN)/python
	@$(call check_python,$(BIN)/python,Delete $(VENV) and run make again.)
	$(BIN)/pip install -e .
	touch $@

$(INSTALLED): $(PACKAGE)
	$(BIN)/pip install -e ".[dev,examples]"
	touch $@

demo: $(PACKAGE)
	$(BIN)/python examples/quickstart.py

quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS) -m "not slow"

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(WORKERS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing: it uses the virtual environment if there is one, and else PYTHON.
gpu:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

bench: $(INSTALLED)
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

validity: $(INSTALLED)
	$(BIN)/python -m benchmarks.validity $(ARGS)
