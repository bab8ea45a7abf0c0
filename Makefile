# Another interpreter gets an environment of its own: make test PYTHON=python3.13
ifeq ($(origin PYTHON),undefined)
PYTHON := python3
VENV ?= .venv
else
VENV ?= .venv-$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
endif
BIN := $(VENV)/bin
LOWEST ?= $(VENV)-lowest

# A file stays in one process, so that its servers start once. tests/conftest.py orders the files.
PARALLEL := -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

.PHONY: demo service test test-encrypted chaos mutations bench bench-wide bench-load lint test-live test-lowest test-install

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# A real model: make demo ARGS="--model gpt-5"
demo: $(VENV)/.package
	@$(BIN)/python examples/refund.py $(ARGS)

# A support chat on loopback. See examples/service/README.md.
service: $(VENV)/.group-service
	@PYTHONPATH=examples exec $(BIN)/python -m service $(ARGS)

test: $(VENV)/.group-test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The tests of behaviour, on encrypted journals. Some of them: make test-encrypted BEHAVIOUR=tests/journal
BEHAVIOUR ?= $(addprefix tests/,engine journal cli worker integrations inspector replay testing tools)
test-encrypted: $(VENV)/.group-test
	$(BIN)/pytest $(PARALLEL) --encrypted $(BEHAVIOUR) $(ARGS)

# With the oldest versions that pyproject.toml allows. The frameworks need newer versions of our dependencies
# than we do, so their tests get a second environment.
FRAMEWORK_TESTS := test_adapter.py or test_guards.py or test_mcp.py or test_service.py or test_strict_providers.py \
	or test_guard_repeats.py or test_released_guards.py or test_replaying_mcp_tools.py or test_secrets.py \
	or test_converting.py or test_markers.py or test_runs_of_a_guard or mcp.md or models.md
test-lowest: $(VENV)/.group-uv
	$(call lowest,core,test-core,not ($(FRAMEWORK_TESTS)),$(patsubst %,--ignore-glob "*/%",$(filter %.py,$(FRAMEWORK_TESTS))))
	$(call lowest,frameworks,test,$(FRAMEWORK_TESTS))

# name, dependency group, which tests, more options
define lowest
$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)/$1
$(BIN)/uv pip install --quiet --python $(LOWEST)/$1 --resolution lowest-direct --editable '.[inspector,otel]' --group $2
$(LOWEST)/$1/bin/pytest $(PARALLEL) -k '$3' $4 $(ARGS)
endef

# Against the real model at OPENAI_BASE_URL. See docs/reference/models.md.
test-live: $(VENV)/.group-test
	$(BIN)/pytest tests/live/live_refund.py -v -s $(ARGS)

# A few minutes. On PostgreSQL: make chaos ARGS=--postgres. More options: make chaos ARGS=--help
chaos: $(VENV)/.group-test
	$(BIN)/python -m tests.chaos $(ARGS)

# Takes each rule about repeats and deploys out of the engine in turn. One of them: make mutations ARGS=open-call
mutations: $(VENV)/.group-test
	$(BIN)/python -m tests.mutations $(ARGS)

# Beside LangGraph, DBOS and Restate, in a few minutes. The method and the options: make bench ARGS=--help
bench: $(VENV)/.group-bench
	@$(BIN)/python -m benchmarks.peers $(ARGS)

# Every way of using the engine, small and large. Some of it: make bench-wide ARGS="sdk postgres"
bench-wide: $(VENV)/.group-bench
	@$(BIN)/python -m benchmarks.wide $(ARGS)

# Backlogs, waiting runs and upkeep, each also at ten times its size. Some of it: make bench-load ARGS="--postgres wait"
bench-load: $(VENV)/.group-test
	@$(BIN)/python -m benchmarks.load $(ARGS)

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs git and a package index. The git URL installs the last commit, not the working tree.
test-install: $(VENV)/.group-build
	$(BIN)/python .ci/check_install.py

# pip reads dependency groups from 25.1 on.
$(VENV)/.pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@touch $@

$(VENV)/.package: pyproject.toml $(VENV)/.pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.group-%: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@
