PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo lint test chaos bench bench-checkpoint bench-data bench-tuning bench-plan bench-mup docs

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

bench-checkpoint: setup
	$(BIN)/python -m benchmarks.checkpoint $(ARGS)

bench-data: setup
	$(BIN)/python -m benchmarks.data $(ARGS)

bench-tuning: setup
	$(BIN)/python -m benchmarks.tuning $(ARGS)

bench-plan: setup
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-mup: setup
	$(BIN)/python -m benchmarks.mup $(ARGS)

chaos: setup
	$(BIN)/python -m tests.support.chaos $(ARGS)
