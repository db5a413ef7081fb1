# Each target but gpu-check builds the environment that it needs. ARGS goes to the command that a target runs.
PYTHON ?= python3
VENV ?= .venv
FLOORS_VENV ?= .venv-floors
HOST_VENV ?= .venv-gpu-host
HOST_PYTHON ?= $(HOST_VENV)/bin/python

BIN := $(VENV)/bin
PINS := pyproject.toml $(wildcard requirements-*.txt)
PYTEST := -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
HAS_TRITON := -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("triton"))'
QUICK := tests/ops tests/backends/gpu tests/measure tests/bench tests/index tests/test_imports.py \
	tests/test_names.py tests/test_gpu_check.py tests/models/test_families.py \
	tests/evaluate/test_accuracy.py tests/evaluate/test_files.py tests/evaluate/test_inputs.py
NOT_QUICK := tests/bench/test_solutions.py \
	tests/ops/test_torch_library.py tests/index/test_browser.py tests/index/test_store.py
require_python = $(1) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Needs Python 3.14 or later: $(2)")'

.DELETE_ON_ERROR:
.PHONY: help env bench test test-quick test-interpreter test-compile test-floors lint rehearse gpu-check

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F '|' '{ printf "make %-18s%s\n", $$1, $$2 }'

env: $(VENV)/.dev-ready ## Only install all of Ridgeline, and the tools that check it

bench: $(VENV)/.bench-ready ## Check and time the ops beside their peers
	$(BIN)/ridgeline bench $(ARGS)

test: env ## Run every test that this machine can
	$(BIN)/python $(PYTEST) $(ARGS)
ifeq ($(ARGS),)
	@$(MAKE) --no-print-directory test-compile
endif

test-quick: env ## Run the quick tests of every part, in about a minute
	$(BIN)/python $(PYTEST) --backend cpu $(QUICK) $(addprefix --ignore ,$(NOT_QUICK)) $(ARGS)

test-interpreter: env ## Run only the Triton kernels, in the interpreter
	$(BIN)/python $(PYTEST) --backend interpreter -k interpreter \
		tests/ops tests/backends/gpu tests/bench/test_tuner.py tests/support $(ARGS)

test-compile: env ## Compile the Triton kernels for five architectures; needs no GPU
	@if $(BIN)/python $(HAS_TRITON); then $(BIN)/python $(PYTEST) tests/backends/gpu/compile $(ARGS); \
	else echo "No Triton here: nothing to compile"; fi

test-floors: $(FLOORS_VENV)/.ready ## Run the tests on the oldest libraries that pyproject.toml allows
	$(FLOORS_VENV)/bin/python $(PYTEST) $(ARGS)

lint: env ## Check style, formatting and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

rehearse: $(HOST_PYTHON) ## Try gpu-check, tune and the exported solutions on a GPU host's versions; needs no GPU
	$(HOST_PYTHON) scripts/gpu_check.py --rehearse --seconds 3600 --out results/rehearsal $(ARGS)
	$(HOST_PYTHON) $(PYTEST) tests/bench/test_tuner.py tests/bench/test_solutions.py
	$(HOST_PYTHON) $(PYTEST) --backend interpreter -k interpreter tests/ops tests/backends/gpu tests/support
	$(HOST_PYTHON) $(PYTEST) tests/backends/gpu/compile

gpu-check: ## GPU tests, compute-sanitizer and the benchmark, with the Python that is already there
	$(PYTHON) scripts/gpu_check.py $(ARGS)

$(BIN)/python:
	@$(call require_python,$(PYTHON),set PYTHON)
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%-ready: $(PINS) | $(BIN)/python
	@$(call require_python,$(BIN)/python,delete $(VENV))
	$(BIN)/python -m pip install --no-compile --requirement requirements-$*.txt
	$(BIN)/python -m pip install --no-deps --editable .
	touch $@

# The oldest libraries have no builds for a newer Python.
$(FLOORS_VENV)/.ready: $(PINS)
	python3.14 -m venv $(FLOORS_VENV)
	sed -n 's/.*"\([a-z][a-z0-9.-]*\)>=\([^"]*\)".*/\1==\2/p' pyproject.toml > $(FLOORS_VENV)/floors.txt
	$(FLOORS_VENV)/bin/python -m pip install --no-compile --requirement $(FLOORS_VENV)/floors.txt --requirement requirements-test.txt
	$(FLOORS_VENV)/bin/python -m pip install --no-build-isolation --editable .
	touch $@

$(HOST_VENV)/.ready: $(PINS)
	PYENV_VERSION=3.12 python3.12 -m venv $(HOST_VENV)
	$(HOST_VENV)/bin/python -m pip install --no-compile --requirement requirements-gpu-host.txt
	touch $@

$(HOST_VENV)/bin/python: $(HOST_VENV)/.ready ;
