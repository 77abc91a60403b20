PYTHON ?= python3
BIN := .venv/bin
WITH_LINTERS := PATH="$(CURDIR)/.venv/linters/bin:$$PATH"
PYTEST := $(BIN)/python -m pytest -n 3 --dist loadgroup -ra
# Modules are compiled as they are first used, which is far quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-vm lint bench soak programs

demo: .venv/installed
	$(BIN)/python examples/demo.py

check: lint
	$(BIN)/python -m compileall -q src
	DIBS_TIER=check $(PYTEST)

test: .venv/dev-installed programs
	$(BIN)/python -m compileall -q src
	DIBS_TIER=test $(PYTEST)

test-vm: .venv/dev-installed
	tests/vm/install-programs
	$(BIN)/python -m pytest tests/vm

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

soak: .venv/soak-installed programs
	tests/install-soak-programs
	$(BIN)/python -m compileall -q src
	DIBS_TIER=soak $(PYTEST) --timeout 3600 --ignore tests/simulation
	DIBS_TIER=soak $(BIN)/python -m pytest -q -n auto tests/simulation

programs: .venv/created
	tests/install-programs

.venv/created:
	$(PYTHON) -m venv .venv
	touch $@

# Without the pinned versions, some of which would have to be compiled for the newest Python.
.venv/installed: pyproject.toml | .venv/created
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/dev-installed: pyproject.toml requirements-dev.txt | .venv/created
	$(BIN)/python -m pip install -q --no-compile -r requirements-dev.txt -e .
	touch $@

.venv/soak-installed: requirements-soak.txt .venv/dev-installed
	$(BIN)/python -m pip install -q --no-compile -r requirements-soak.txt -c requirements-dev.txt
	touch $@

.venv/linters-installed: tests/install-linters | .venv/created
	tests/install-linters
	touch $@
