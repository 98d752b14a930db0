PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Two processes with one thread each. A file's tests stay together, since they share its loaded models.
# tests/conftest.py orders the files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
STARTERS := $(dir $(wildcard scripts/handlerkit/templates/*/handler.py))

.PHONY: setup setup-nemo run lint test test-fast test-gpu test-container bench

setup: $(VENV)/.installed

setup-nemo: $(VENV)/.installed-nemo

$(VENV)/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "handlerkit needs Python 3.11 or later. Run make with PYTHON=python3.11")'
	@echo "Installing the development environment into $(VENV)" >&2
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable . >&2
	@touch $@

$(VENV)/.installed-nemo: requirements-nemo.txt $(VENV)/.installed
	@echo "Installing NeMo into $(VENV)" >&2
	@$(BIN)/python -m pip install --quiet --requirement requirements-nemo.txt >&2
	@touch $@

run: setup
	@$(BIN)/handlerkit run teapot --demo

# Every handler has a `handler`, an `interface` and a `model` module, so mypy takes them one at a time.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy common
	$(BIN)/mypy scripts --exclude 'bake/child|templates'
	for folder in handlers/*/ $(STARTERS) scripts/handlerkit/bake/child; do \
		MYPYPATH=. $(BIN)/mypy $$folder || exit 1; done

test: setup-nemo
	$(PYTEST) $(ARGS)

test-fast: setup
	$(PYTEST) -m 'not (model or slow or container)' --ignore tests/handlers $(ARGS)

test-gpu: setup
	$(BIN)/pytest -m gpu $(ARGS)

test-container: setup
	$(PYTEST) -m container tests/container $(ARGS)

bench: setup
	$(BIN)/python -m bench $(ARGS)
