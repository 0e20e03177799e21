PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

OLDEST_TRL := 1.16.0
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --quiet

.PHONY: demo lint test test-oldest test-install bench

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/grpo-guard demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-oldest: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-trl trl==$(OLDEST_TRL)
	PYTHONPATH=$(abspath $(VENV)/oldest-trl) $(PYTEST)

test-install: $(INSTALLED)
	PYTHON=$(PYTHON) tests/install.sh

bench: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.speed
