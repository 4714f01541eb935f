PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PARTS := commands defaults window muon muon_options convergence ladder distillation checkpoint data scale tuning preferences evaluation plan mup storage nodes

.PHONY: help setup demo lint test test-quick test-cuda test-xla test-oldest test-newest chaos docs gpu-wheels gpu-check bench bench-cuda bench-speech $(PARTS:%=bench-%)

# The first target is the default. A target is listed by the comment that ends its line.
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z][a-z -]*:.*## / { printf "%-24s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@printf '%-24s %s\n' bench-PART 'Run one benchmark of: $(PARTS)'
	@echo
	@echo 'ARGS="..." passes options to the tests, benchmarks and checks.'

setup: $(VENV)/.installed ## Build .venv, with Maester and the development tools

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup ## Train a small Gemma 3 on 2 ranks
	$(BIN)/maester demo

lint: setup ## Run ruff, mypy and the import rules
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

# The tests' S3 server is rclone's. Any conda can take micromamba's place.
CONDA ?= micromamba
S3_SERVER := .venv-s3/.installed
$(S3_SERVER):
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge 'rclone>=1.73'
	touch $@

# The tests start hundreds of processes, and Python may have been told to keep no bytecode.
test: lint $(OLD_TRANSFORMERS) ## Lint, and run all tests that need no CUDA build
	$(BIN)/python -m compileall -q maester tests/support
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# The cheapest tests of each part, with real jobs on several ranks among them.
QUICK := unit/config unit/models unit/kernels/test_attention.py unit/kernels/test_embedding.py \
	$(patsubst %,unit/data/test_%.py,conversations records templates formats flat_files leaks tokenizers stream) \
	unit/planning unit/optimizers unit/cluster/test_attempts.py unit/test_project.py \
	jobs/distributed/test_world.py jobs/parallel/test_traffic.py jobs/resolve/test_resolve.py \
	commands/cluster/test_submit.py commands/checkpoint/test_stored_formats.py

test-quick: setup ## Run the cheapest tests of each part
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK:%=tests/%)

# The two ends of the tested range of torch, each in an environment of its own.
# The newest is a CUDA 13 build, which the null GPU needs. Images often hold pip to their own torch,
# in its config or in PIP_CONSTRAINT. Setting that variable replaces both for this one install.
.venv-oldest/.installed .venv-newest/.installed: .venv-%/.installed: requirements-%.txt pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	PIP_CONSTRAINT=/dev/null $(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt \
		--requirement $< --editable ".[dev]"
	touch $@

test-oldest test-newest: test-%: .venv-%/.installed $(OLD_TRANSFORMERS) ## Run the tests on the oldest or newest supported torch
	.venv-$*/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-cuda: .venv-newest/.installed ## Run the CUDA paths under a stand-in for the driver
	$(<D)/bin/python -m tests.cuda.null_gpu $(<D)/bin/pytest tests/cuda --numprocesses 2 --dist worksteal $(ARGS)

# torch-xla is built for one torch, and its newest for 2.9.
.venv-xla/.installed: pyproject.toml constraints.txt
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.11 pip 'pytorch=2.9=cpu_generic*'
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)",/\1/p' pyproject.toml | grep -v '^torch>' > $(@D)/needs.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --requirement $(@D)/needs.txt \
		torch-xla==2.9.0 hypothesis pytest pytest-xdist
	touch $@

test-xla: .venv-xla/.installed ## Train on XLA's CPU plug-in, in a conda environment
	$(<D)/bin/pytest tests/xla --numprocesses 2 --dist worksteal $(ARGS)

bench: setup ## Compare throughput with other trainers
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-cuda: .venv-newest/.installed ## Model the time of each recipe's step on H100s
	$(<D)/bin/python -m tests.cuda.null_gpu $(<D)/bin/python -m tests.cuda.bench $(ARGS)

# Piper speaks the benchmark's data. It is under the GPL, and so stays apart.
.venv-piper/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet piper-tts==1.8.0 onnx
	touch $@

bench-speech: setup .venv-piper/.installed ## Train and score a small speech model
	$(BIN)/python -m benchmarks.speech .venv-piper/bin/python $(ARGS)

docs: setup ## Write docs/settings.md from the code
	$(BIN)/python -m maester.config.reference > docs/settings.md

bench-storage: $(S3_SERVER)
$(PARTS:%=bench-%): bench-%: setup
	$(BIN)/python -m benchmarks.$* $(ARGS)

# Without a finished setup these two take the Python that is there, as in a container.
AT_HAND = $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))

gpu-wheels: ## Gather the wheels that gpu-check needs in a container without a network
	$(AT_HAND) -m benchmarks.wheels gather $(ARGS)

gpu-check: ## Check kernels and short jobs on a real GPU
	$(AT_HAND) -m benchmarks.wheels run benchmarks.gpu_check $(ARGS)

chaos: setup ## Kill a job many times, and check that it resumes exactly
	$(BIN)/python -m tests.support.chaos $(ARGS)
