PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench soak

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
	tests/install-programs
	benchmarks/install-rivals
	$(BIN)/python -m benchmarks

soak: .venv/dev-installed
	tests/install-programs
	DIBS_KILLS=200 $(BIN)/python -m pytest --timeout 1800 tests/faults/test_kills.py
	DIBS_EXAMPLES=300 $(BIN)/python -m pytest --timeout 1800 tests/faults/test_schema.py
	DIBS_SEEDS=0-9999 $(BIN)/python -m pytest -q -n auto tests/simulation

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
