PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

OLDEST_TRL := 1.16.0
DEEPSPEED := $(abspath $(VENV)/deepspeed)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --quiet

.PHONY: demo lint test test-oldest test-deepspeed test-install bench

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
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/trl-$(OLDEST_TRL) trl==$(OLDEST_TRL)
	PYTHONPATH=$(abspath $(VENV)/trl-$(OLDEST_TRL)) $(PYTEST)

test-deepspeed: $(INSTALLED)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --no-build-isolation --upgrade --target $(DEEPSPEED) \
		deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo
	for stage in 2 3; do \
		rm -rf runs/deepspeed && PATH=$(DEEPSPEED)/bin:$$PATH PYTHONPATH=$(DEEPSPEED) DS_ACCELERATOR=cpu \
		$(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 \
			-m tests.trainer.deepspeed_ranks $$stage runs/deepspeed || exit 1; \
	done

test-install: $(INSTALLED)
	PYTHON=$(PYTHON) tests/install.sh

bench: $(INSTALLED)
	OMP_NUM_THREADS=1 HF_HUB_DISABLE_PROGRESS_BARS=1 TRANSFORMERS_VERBOSITY=error $(BIN)/python -m benchmarks.speed
