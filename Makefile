PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PARTS := window muon convergence checkpoint data tuning plan mup

.PHONY: setup demo lint test chaos docs gpu-check bench $(PARTS:%=bench-%)

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/maester demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

bench: setup
	$(BIN)/python -m benchmarks.throughput $(ARGS)

docs: setup
	$(BIN)/python -m maester.config.reference > docs/settings.md

$(PARTS:%=bench-%): bench-%: setup
	$(BIN)/python -m benchmarks.$* $(ARGS)

# Installs nothing. Without a finished setup it takes the Python that is there, as in a container.
gpu-check:
	$(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

chaos: setup
	$(BIN)/python -m tests.support.chaos $(ARGS)
