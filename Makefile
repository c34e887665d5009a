PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench test-gpu test-install

# Each stamp records that one set of extras is installed for the current pyproject.toml.
.venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: .venv/.examples
	$(BIN)/milepost train examples/digits.yaml --model-dir runs/demo
	$(BIN)/milepost status runs/demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	for name in step save evaluation proof; do $(BIN)/python benchmarks/$$name.py || exit 1; done

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

test-install: .venv/.dev
	bash tests/install.sh
