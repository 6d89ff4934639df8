PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo docs

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2

demo: .venv/ready
	$(BIN)/python examples/demo.py

# Rewrites the argument reference from the dataclasses.
docs: .venv/ready
	$(BIN)/python -c "from llm.arguments.finetune import reference; print(reference(), end='')" > docs/arguments.md

.venv/ready: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
