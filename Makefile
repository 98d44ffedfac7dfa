PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -q -p no:cacheprovider
# The oldest Triton that is supported, installed beside the one that torch brings.
OLD_TRITON := $(VENV)/triton-3.6

# Interpreted and compiled kernels cannot share a process, so the suites are separate runs.
COMPILED := tests/kernels/triton
INTERPRETED := --target interpreter tests/behaviour tests/kernels/triton
SUITES := test-cpu test-interpreter test-interpreter-3.6 test-compiled test-compiled-3.6 test-cupy

.PHONY: demo bench test lint $(SUITES)

demo: $(VENV)/examples.installed
	$(RUN) examples/cartpole_dqn.py

bench: $(VENV)/bench.installed
	$(RUN) -m bench

test: lint $(OLD_TRITON)/installed
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --keep-going --output-sync=target --no-print-directory $(SUITES)

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PYTHONPATH=.:kernels $(VENV)/bin/lint-imports --no-cache

test-cpu: $(VENV)/dev.installed
	$(PYTEST) tests --ignore=$(COMPILED) --ignore=tests/kernels/cupy

test-interpreter: $(VENV)/dev.installed
	$(PYTEST) $(INTERPRETED)

test-compiled: $(VENV)/dev.installed
	$(PYTEST) $(COMPILED)

test-interpreter-3.6: $(OLD_TRITON)/installed
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) $(INTERPRETED)

test-compiled-3.6: $(OLD_TRITON)/installed
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) $(COMPILED)

test-cupy: $(VENV)/dev.installed
	$(PYTEST) tests/kernels/cupy
	$(PYTEST) --target cupy-host tests/behaviour

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(RUN)
	$(RUN) -m pip install --editable ".[$*]"
	touch $@

$(OLD_TRITON)/installed: | $(VENV)/dev.installed
	$(RUN) -m pip install --no-deps --upgrade --target $(OLD_TRITON) "triton==3.6.*"
	touch $@
