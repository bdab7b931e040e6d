# Every target but gpu-kernels makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHECK_PYTHON = $(PYTHON) -c 'import sys; (3, 10) <= sys.version_info[:2] <= (3, 13) or sys.exit( \
	"fleetx needs Python 3.10 to 3.13, and this is %d.%d; name another with make PYTHON=python3.13" \
	% sys.version_info[:2])'

# Two test files at a time, since most of a test uses one core.
TWO_AT_A_TIME := --numprocesses 2 --dist loadfile
# The tests start hundreds of processes, which would each compile fleetx again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-layouts test-portability test-reliability test-simulated-gpu test-slow test-paddlenlp test-llama-cpp drill lint docs bench bench-scaling gpu-kernels

demo: $(VENV)/.fleetx
	rm -rf output/demo
	$(BIN)/python tools/train.py -c configs/llama_tiny_muon.yaml -o Engine.save_load.output_dir=output/demo
	@echo "The loss curves are in output/demo/curves.png. This is how the model writes:"
	$(BIN)/python tools/generate.py -c configs/llama_tiny_muon.yaml -o Model.pretrained=output/demo \
		--prompt "def " "The value of " "class "

test: $(VENV)/.test
	$(BIN)/pytest $(TWO_AT_A_TIME)

test-layouts: $(VENV)/.test
	$(BIN)/pytest $(TWO_AT_A_TIME) -m 'layouts and not slow'

test-portability: $(VENV)/.test
	$(BIN)/pytest $(TWO_AT_A_TIME) -m 'portability and not slow' tests/ops

test-reliability: $(VENV)/.test
	$(BIN)/pytest -m 'reliability and not slow'

test-simulated-gpu: $(VENV)/.test
	$(BIN)/python -m tests.simulated_gpu pytest $(TWO_AT_A_TIME) -m simulated_gpu tests/simulated_gpu

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow

# PaddleNLP needs older versions of NumPy and more, so it gets an environment of its own.
test-paddlenlp: $(VENV)/paddlenlp/.installed
	$(VENV)/paddlenlp/bin/pytest -m paddlenlp tests/extras/test_paddlenlp.py

test-llama-cpp: $(VENV)/.test
	$(BIN)/pytest -m 'llama_cpp and not slow' tests/extras/test_llama_cpp*.py tests/projects

drill: $(VENV)/.test
	$(BIN)/python -m tests.reliability.drill

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.fleetx
	$(BIN)/python tools/write_config_reference.py

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks

bench-scaling: $(VENV)/.fleetx
	$(BIN)/python -m benchmarks.scaling

# With the machine's own nvcc and PyTorch.
gpu-kernels:
	$(PYTHON) -m benchmarks.gpu_kernels

$(VENV)/.fleetx: setup.py pyproject.toml
	@test -x $(BIN)/pip || $(CHECK_PYTHON)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/paddlenlp/.installed: setup.py pyproject.toml
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[paddlenlp]" hypothesis pytest
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.fleetx
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
