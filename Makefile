PYTHON ?= python3
BIN := .venv/bin
WITH_LINTERS := PATH="$(CURDIR)/.venv/linters/bin:$$PATH"
# Modules are compiled as they are first used, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench soak programs

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed programs
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n 3 --dist worksteal -ra

lint: .venv/dev-installed .venv/linters-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(WITH_LINTERS) tests/lint-shell
	$(WITH_LINTERS) biome lint --error-on-warnings

bench: .venv/dev-installed programs
	$(BIN)/python -m compileall -q src
	benchmarks/install-rivals
	$(BIN)/python -m benchmarks

soak: .venv/dev-installed programs
	DIBS_KILLS=200 $(BIN)/python -m pytest --timeout 1800 tests/faults/test_kills.py
	DIBS_EXAMPLES=300 $(BIN)/python -m pytest --timeout 1800 tests/faults/test_schema.py
	DIBS_SEEDS=0-9999 $(BIN)/python -m pytest -q -n auto tests/simulation

programs: .venv/installed
	tests/install-programs

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python -m pip install -q --no-compile -r requirements-dev.txt
	touch $@

.venv/linters-installed: tests/install-linters | .venv/installed
	tests/install-linters
	touch $@
