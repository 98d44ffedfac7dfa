PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
QUIETLY := -m pytest -q -p no:cacheprovider
PYTEST := $(RUN) $(QUIETLY)
IN_PARALLEL := --jobs=2 --keep-going --output-sync=target --no-print-directory

# These Tritons are installed beside the one that torch brings, which may be one of them.
TRITONS := 3.6 3.9
OLDEST_TRITON := 3.5
OWN_TRITON = $(shell $(RUN) -c 'import triton; print(*triton.__version__.split(".")[:2], sep=".")')
# Interpreted and compiled kernels cannot share a process, so they are separate runs. The longest come first.
INTERPRETED := $(TRITONS:%=test-interpreter-%)
COMPILED := $(TRITONS:%=test-compiled-%)
SUITES := test-cpu $(INTERPRETED) test-cupy $(COMPILED) test-gymnasium-1.1 test-flashbax

STACKS := oldest newest
oldest.python := 3.10
oldest.packages := ".[cuda12,examples,test]" torch==2.4.1 "numpy==1.26.*" "numba==0.59.*" "cupy-cuda12x==13.*"
newest.python := 3.13
newest.packages := ".[cuda13,examples,test]" "torch>=2.16"
VERSIONS := $(STACKS:%=test-%) test-interpreter-$(OLDEST_TRITON) test-compiled-$(OLDEST_TRITON)

.PHONY: demo bench test lint test-versions test-interpreter test-compiled $(SUITES) $(VERSIONS)

demo: $(VENV)/examples.installed
	$(RUN) examples/cartpole_dqn.py

bench: $(VENV)/bench.installed
	$(RUN) -m bench

test: lint $(TRITONS:%=$(VENV)/triton-%/installed) $(VENV)/gymnasium-1.1/installed
	OMP_NUM_THREADS=1 $(MAKE) $(IN_PARALLEL) $(SUITES) $(if $(filter $(OWN_TRITON),$(TRITONS)),,test-compiled)

# uv compiles no bytecode, so each process that a test starts relies on what an earlier one kept.
test-versions: $(STACKS:%=$(VENV)/%/ready) $(VENV)/triton-$(OLDEST_TRITON)/installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(MAKE) $(IN_PARALLEL) $(VERSIONS)

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PYTHONPATH=.:kernels $(VENV)/bin/lint-imports --no-cache

test-cpu: $(VENV)/dev.installed
	$(PYTEST) tests --ignore=tests/kernels/triton --ignore=tests/kernels/cupy

test-interpreter: $(VENV)/dev.installed
	$(PYTEST) --target interpreter tests/behaviour tests/kernels/triton

test-compiled: $(VENV)/dev.installed
	$(PYTEST) tests/kernels/triton

$(INTERPRETED) test-interpreter-$(OLDEST_TRITON): test-interpreter-%: $(VENV)/triton-%/installed
	PYTHONPATH=$(<D) $(PYTEST) --target interpreter tests/behaviour tests/kernels/triton

$(COMPILED) test-compiled-$(OLDEST_TRITON): test-compiled-%: $(VENV)/triton-%/installed
	PYTHONPATH=$(<D) $(PYTEST) tests/kernels/triton

test-gymnasium-1.1: $(VENV)/gymnasium-1.1/installed
	PYTHONPATH=$(<D) $(PYTEST) tests/gymnasium

# They are skipped without the flashbax extra.
test-flashbax: $(VENV)/dev.installed
	$(PYTEST) -m flashbax tests/project/test_bench.py

test-cupy: $(VENV)/dev.installed
	$(PYTEST) tests/kernels/cupy
	$(PYTEST) --target cupy-host tests/behaviour

# The stacks have neither Stable-Baselines3 nor TorchRL, whose classes the released pickles name.
$(STACKS:%=test-%): test-%: $(VENV)/%/ready
	$(<D)/bin/python $(QUIETLY) tests/behaviour tests/buffer tests/checkpoint tests/kernels/compat tests/kernels/cpu \
		tests/feed tests/distributed/test_writer.py --ignore=tests/checkpoint/test_released_pickles.py
	$(<D)/bin/python $(QUIETLY) --target cupy-host tests/behaviour

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --editable ".[$*]"
	touch $@

# Another release of one library, in a folder named for both, such as triton-3.6.
$(VENV)/%/installed: | $(VENV)/dev.installed
	$(RUN) -m pip install --no-deps --upgrade --target $(@D) "$(subst -,==,$*).*"
	touch $@

$(VENV)/bin/uv: | $(RUN)
	$(RUN) -m pip install uv

# uv takes a Python from the PATH, or else downloads one. pyenv's shims offer only the one in PYENV_VERSION.
$(VENV)/%/ready: pyproject.toml Makefile | $(VENV)/bin/uv
	PYENV_VERSION=$($*.python) $(VENV)/bin/uv venv --clear --python $($*.python) $(@D)
	$(VENV)/bin/uv pip install --python $(@D) --editable $($*.packages)
	touch $@
