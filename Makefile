PYTHON ?= python3
BIN := .venv/bin

# A core for each test process. A file's tests stay together, as they share servers.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The others train real models, or start vLLM, Ray or many processes, and take most of an hour.
TESTS ?= tests/unit tests/e2e/test_cli.py tests/e2e/test_examples.py tests/e2e/test_report.py

.PHONY: demo test test-all test-unit test-vllm-env lint

demo: .venv/installed
	$(BIN)/rlcli train configs/examples/quickstart.yaml --overwrite-output-dir

test: .venv/torchvision .venv/openenv
	$(PYTEST) $(TESTS)

test-all: .venv/torchvision .venv/openenv test-vllm-env
	$(PYTEST)

test-unit: .venv/torchvision .venv/openenv
	$(PYTEST) tests/unit

# Real vLLM for the tests, which skip without it. Takes a few minutes and 3.5 GB.
test-vllm-env: .venv-vllm/installed

.venv/torchvision: scripts/install_test_torchvision.sh .venv/installed
	$< .venv
	touch $@

# The tests run its server. Its own requirements would bring gradio and an older mcp, so `dev` lists those it imports.
.venv/openenv: .venv/installed
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt openenv
	touch $@

.venv-vllm/installed: scripts/install_test_vllm.sh
	PYTHON=$(PYTHON) $<

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
