PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart test quick lint

quickstart: $(VENV)/has-quickstart
	$(BIN)/estimators train configs/flights.yaml

test: $(VENV)/has-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

quick: $(VENV)/has-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile -m quick

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
