# Each target sets up what it needs in .venv. To use an environment that has ll_ep installed already,
# pass its interpreter: make test PYTHON=python
VENV_PYTHON := .venv/bin/python
PYTHON := $(VENV_PYTHON)
TORCH := torch
INSTALLED := $(if $(filter $(VENV_PYTHON),$(PYTHON)),.venv/installed)
NATIVE_SOURCES := $(shell find csrc -type f)

.PHONY: demo test test-gpu test-engines test-engines-gpu stress memcheck bench lint

demo: $(INSTALLED)
	$(PYTHON) -m ll_ep demo $(ARGS)

test: $(INSTALLED)
	$(PYTHON) -m pytest $(ARGS)

test-gpu: $(INSTALLED)
	$(PYTHON) -c 'import torch; torch.cuda.init()'
	$(PYTHON) -m pytest -m gpu --ignore tests/engines $(ARGS)

# Both plugins, with every supported version of each engine, in an environment of their own.
test-engines:
	VLLM_VERSIONS="0.34.0 0.35.0 0.36.0" SGLANG_VERSIONS="0.5.22 0.5.23 1.0.1" .ci/engines $(ARGS)

# For an environment that has vLLM or SGLang, and ll_ep with its kernels: pass its PYTHON.
test-engines-gpu:
	$(PYTHON) -m pytest -m gpu tests/engines $(ARGS)

stress: $(INSTALLED)
	$(PYTHON) -m tests.harness.stress $(ARGS)
	$(PYTHON) -m tests.harness.stress --shrink --trips 20000
	$(PYTHON) -m tests.harness.stress --node-size 4 $(ARGS)
	$(PYTHON) -m tests.harness.stress --node-size 2 $(ARGS)
	$(PYTHON) -m tests.harness.stress --node-size 4 --lose-a-rank $(ARGS)
	$(PYTHON) -m tests.harness.stress --node-size 2 --lose-a-rank $(ARGS)
	$(PYTHON) -m tests.harness.normal_stress
	$(PYTHON) -m tests.harness.normal_stress --node-size 2

# Without torch's cache each tensor is an allocation of its own, so the tool knows its bounds.
# cuda-python probes for driver functions as it loads, and each miss would count as an API error.
memcheck: $(INSTALLED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no \
		--error-exitcode 1 $(PYTHON) -m pytest tests/low_latency/test_in_turns.py tests/permutation/test_permute.py \
		-m gpu -k 'not large and not graph' $(ARGS)

bench: $(INSTALLED)
	$(PYTHON) -m ll_ep bench --experts 32 $(ARGS)
	$(PYTHON) -m benchmarks.phases
	$(PYTHON) -m benchmarks.overlap
	$(PYTHON) -m benchmarks.network
	$(PYTHON) -m benchmarks.statistics_cost
	$(PYTHON) -m benchmarks.permute
	$(PYTHON) -m benchmarks.normal

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(PYTHON))lint-imports --no-cache
	$(dir $(PYTHON))clang-format --dry-run --Werror $(NATIVE_SOURCES) \
		$(shell find tests benchmarks/simulated_nic -name '*.h' -o -name '*.cu*' -o -name '*.cpp')

.venv/installed: pyproject.toml setup.py $(NATIVE_SOURCES)
	python3 -m venv .venv
	$(VENV_PYTHON) -m pip install --quiet '$(TORCH)'
	$(VENV_PYTHON) -m pip install --quiet --editable '.[dev]'
	touch $@
