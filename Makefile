# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint docs bench

demo: $(VENV)/.fleetx
	rm -rf output/demo
	$(BIN)/python tools/train.py -c configs/gpt_tiny.yaml -o Engine.save_load.output_dir=output/demo
	@echo "The loss curves are in output/demo/curves.png."

test: $(VENV)/.test
	$(BIN)/pytest

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: $(VENV)/.fleetx
	$(BIN)/python tools/write_config_reference.py

bench: $(VENV)/.test
	$(BIN)/python benchmarks/train_step.py

$(VENV)/.fleetx: setup.py pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.fleetx
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
