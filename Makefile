PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python
QUIETLY := -m pytest -q -p no:cacheprovider
PYTEST := $(RUN) $(QUIETLY)
IN_PARALLEL := --jobs=2 --keep-going --output-sync=target --no-print-directory

# The tests that depend on the target, apart from the behaviour suite.
CAPTURED_EXAMPLES := tests/examples/test_graphs.py tests/examples/test_sac.py
ON_A_GPU := tests/gpu tests/simulator tests/checkpoint tests/feed tests/gymnasium tests/sb3 tests/torchrl \
	$(addprefix tests/buffer/test_,full_graph.py prefetch.py threads.py torch_compile.py) $(CAPTURED_EXAMPLES)
TOUR := -m "tour and not slow" tests/gpu tests/simulator tests/behaviour $(CAPTURED_EXAMPLES)
REST := -m "slow or not tour"

# Each list has the longest first.
QUICK := test-cpu tour-triton lint tour-cupy
SLOW := test-triton-behaviour test-triton test-cupy test-cpu-slow tour-triton-sm80 tour-with-triton-3.6 \
	test-interpreter-tours test-gymnasium-1.1 test-flashbax

STACKS := oldest newest
oldest.python := 3.10
oldest.packages := ".[cuda12,examples,test]" torch==2.4.1 "numpy==1.26.*" "numba==0.59.*" "cupy-cuda12x==13.*"
newest.python := 3.13
newest.packages := ".[cuda13,examples,test]" "torch>=2.16"
TRITONS := 3.5 3.6
VERSIONS := $(STACKS:%=test-%) test-interpreter $(TRITONS:%=test-with-triton-%)

.PHONY: demo bench test test-all test-versions $(QUICK) $(SLOW) $(VERSIONS)

demo: $(VENV)/examples.installed
	$(RUN) examples/cartpole_dqn.py

bench: $(VENV)/bench.installed
	$(RUN) -m bench

test: $(VENV)/dev.installed
	OMP_NUM_THREADS=1 $(MAKE) $(IN_PARALLEL) $(QUICK)

test-all: $(VENV)/triton-3.6/installed $(VENV)/gymnasium-1.1/installed
	OMP_NUM_THREADS=1 $(MAKE) $(IN_PARALLEL) $(SLOW)

# uv compiles no bytecode, so each process that a test starts relies on what an earlier one kept.
test-versions: $(STACKS:%=$(VENV)/%/ready) $(TRITONS:%=$(VENV)/triton-%/installed)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(MAKE) $(IN_PARALLEL) $(VERSIONS)

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	PYTHONPATH=.:kernels $(VENV)/bin/lint-imports --no-cache

test-cpu: $(VENV)/dev.installed
	$(PYTEST) -m "not slow and not flashbax" tests --ignore=tests/gpu --ignore=tests/simulator --ignore=tests/kernels/triton

test-cpu-slow: $(VENV)/dev.installed
	$(PYTEST) -m slow tests --ignore=tests/gpu

tour-triton tour-triton-sm80 tour-cupy: tour-%: $(VENV)/dev.installed
	$(PYTEST) --target simulated-$* $(TOUR)

tour-with-triton-3.6: $(VENV)/triton-3.6/installed
	PYTHONPATH=$(<D) $(PYTEST) --target simulated-triton $(TOUR)

test-triton-behaviour: $(VENV)/dev.installed
	$(PYTEST) --target simulated-triton $(REST) tests/behaviour

test-triton: $(VENV)/dev.installed
	$(PYTEST) --target simulated-triton $(REST) $(ON_A_GPU) tests/kernels/triton tests/examples/test_control.py

test-cupy: $(VENV)/dev.installed
	$(PYTEST) --target simulated-cupy $(REST) $(ON_A_GPU) tests/behaviour

test-interpreter-tours: $(VENV)/dev.installed
	$(PYTEST) --target interpreter tests/kernels/triton tests/behaviour/test_histories.py

test-interpreter: $(VENV)/dev.installed
	$(PYTEST) --target interpreter tests/kernels/triton tests/behaviour

$(TRITONS:%=test-with-triton-%): test-with-triton-%: $(VENV)/triton-%/installed
	PYTHONPATH=$(<D) $(PYTEST) --target simulated-triton -k "not compiled_step" tests/gpu tests/kernels/triton \
		tests/behaviour/test_histories.py::test_a_tour_of_every_call_follows_the_model

test-gymnasium-1.1: $(VENV)/gymnasium-1.1/installed
	PYTHONPATH=$(<D) $(PYTEST) tests/gymnasium

# They are skipped without the flashbax extra.
test-flashbax: $(VENV)/dev.installed
	$(PYTEST) -m flashbax tests/project/test_bench.py

# The stacks have neither Stable-Baselines3 nor TorchRL, whose classes the released pickles name.
$(STACKS:%=test-%): test-%: $(VENV)/%/ready
	$(<D)/bin/python $(QUIETLY) tests/behaviour tests/buffer tests/checkpoint tests/kernels/compat tests/kernels/cpu \
		tests/feed tests/distributed/test_writer.py --ignore=tests/checkpoint/test_released_pickles.py
	$(<D)/bin/python $(QUIETLY) --target simulated-cupy tests/behaviour tests/gpu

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
