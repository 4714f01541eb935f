PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PARTS := window muon convergence checkpoint data tuning plan mup

.PHONY: setup demo lint test test-oldest test-newest chaos docs gpu-check bench $(PARTS:%=bench-%)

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

# The oldest transformers that pyproject.toml allows, for the test that compares exports in it.
OLD_TRANSFORMERS := .venv-transformers-4/.installed
$(OLD_TRANSFORMERS): Makefile | setup
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

test: lint $(OLD_TRANSFORMERS)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The two ends of the range of torch in pyproject.toml, each in an environment of its own.
test-oldest: PINS := torch==2.10.0
test-newest: PINS := torch==2.14.1
test-oldest test-newest: test-%: $(OLD_TRANSFORMERS)
	$(PYTHON) -m venv .venv-$*
	grep -Ev '^(torch|triton)==' constraints.txt > .venv-$*/constraints.txt
	.venv-$*/bin/pip install --quiet --constraint .venv-$*/constraints.txt $(PINS) --editable ".[dev]"
	.venv-$*/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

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
