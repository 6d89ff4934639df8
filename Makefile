PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q --no-compile
GPU_TESTS := tests/gpu
# pip compiles nothing below, which halves its time, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all types suite simulated-gpu simulated-h100 simulated-t4 gpu demo docs readers

# The quick checks come first. The long ones overlap, since only the suite keeps two cores busy.
test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) -j2 simulated-h100 types suite simulated-t4 TESTS="$(TESTS)"

test-all: TESTS := --thorough
test-all: test

types: .venv/ready
	$(BIN)/mypy

suite: .venv/ready
	$(BIN)/pytest -n 2 --dist worksteal $(TESTS)

# The `gpu` tests on a simulated card with flash attention, bf16 and Triton, and on one without.
simulated-gpu: simulated-h100 simulated-t4

simulated-h100 simulated-t4: simulated-%: .venv/ready
	$(BIN)/python -m pytest -q -p tests.support.simulated_gpu --card $* $(GPU_TESTS)

# Uses the packages that $(PYTHON) has, and no network.
gpu:
	$(PYTHON) -m pytest $(GPU_TESTS)
	PYTHONPATH=. CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(PYTHON) benchmarks/gpu.py

demo: .venv/ready
	$(BIN)/python examples/demo.py

# Loads exports in the programs that they are for, and rewrites the tables of docs/readers.md.
readers: .venv/ready
	$(BIN)/python benchmarks/quant_readers.py --write

# Rewrites the argument reference from the dataclasses.
docs: .venv/ready
	$(BIN)/python -c "from llm.arguments.commands.reference import reference; print(reference(), end='')" > docs/arguments.md

.venv/ready: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt -e ".[dev]"
	# auto-gptq cannot be imported beside transformers 5, so the tests load its kernel by path.
	$(BIN)/pip install -q --no-compile -c constraints.txt -U --no-deps --target .venv/oracles \
		--python-version 3.11 --platform manylinux2014_x86_64 auto-gptq
	touch $@
