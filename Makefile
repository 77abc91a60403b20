PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed
	$(BIN)/python -m compileall -q src
	tests/install-programs
	$(BIN)/python -m pytest -n 2 -ra

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev-installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
