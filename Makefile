PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share traced programs, so they run in one process.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-all lint bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Set BENCHMARK to print one table of docs/performance.md, as in `make bench BENCHMARK=fits`.
bench: $(VENV)/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(BENCHMARK)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra of that name.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
