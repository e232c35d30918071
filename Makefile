PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEERS := $(patsubst benchmarks/peers/%.txt,build/peers/%/.ready,$(wildcard benchmarks/peers/*.txt))

.PHONY: demo lab test lint bench

demo: $(VENV)/.has-lab
	$(BIN)/python scripts/demo.py

lab: $(VENV)/.has-lab
	$(BIN)/jupyter lab $(firstword $(wildcard notebooks/01-*.ipynb))

test: $(VENV)/.has-test
	$(BIN)/pytest --nbval --nbval-current-env --numprocesses 2 --dist loadfile $(TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test $(PEERS)
	$(BIN)/python benchmarks/run.py $(BENCH)

build/peers/%/.ready: benchmarks/peers/%.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
