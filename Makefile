PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo service test chaos bench bench-wide lint test-live test-install

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# A real model: make demo ARGS="--model gpt-5"
demo: .venv/.package
	@$(BIN)/python examples/refund.py $(ARGS)

# A support chat on loopback. See examples/service/README.md.
service: .venv/.group-service
	@PYTHONPATH=examples exec $(BIN)/python -m service $(ARGS)

test: .venv/.group-test
	$(BIN)/pytest -n auto --maxprocesses 8 $(ARGS)

# Against the real model at OPENAI_BASE_URL. See docs/models.md.
test-live: .venv/.group-test
	$(BIN)/pytest tests/live/live_refund.py -v -s $(ARGS)

# A few minutes. On PostgreSQL: make chaos ARGS=--postgres. More options: make chaos ARGS=--help
chaos: .venv/.group-test
	$(BIN)/python -m tests.chaos $(ARGS)

# Beside LangGraph and DBOS, in a few minutes. The method and the options: make bench ARGS=--help
bench: .venv/.group-bench
	@$(BIN)/python -m benchmarks.peers $(ARGS)

# Every way of using the engine, small and large. Some of it: make bench-wide ARGS="sdk postgres"
bench-wide: .venv/.group-bench
	@$(BIN)/python -m benchmarks.wide $(ARGS)

lint: .venv/.group-test .venv/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs git and a package index. The git URL installs the last commit, not the working tree.
test-install: .venv/.group-build
	$(BIN)/python .ci/check_install.py

# pip reads dependency groups from 25.1 on.
.venv/.pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

.venv/.package: pyproject.toml .venv/.pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.group-%: .venv/.package
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
