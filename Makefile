VENV ?= .venv
PYTHON ?= python3
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
KERNELS := $(wildcard $(foreach folder,ggufsmith/core quant quant/* runtime/backends/cpu runtime/backends/cpu/*,$(addprefix $(folder)/*.,pyx pxd pxi)))

.PHONY: test lint bench

test: build/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: build/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint --max-line-length 120 $(KERNELS)
	cd build/tree && $(BIN)/mypy --config-file=../../pyproject.toml -p ggufsmith
	cd build/tree && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

# docs/benchmarks.md says what the variables hold.
bench: build/installed
	bash benchmarks/all.sh "$(PEERS)" "$(SCRIPT)" "$(DATA)" "$(or $(WORK),build/bench)"

build/installed: pyproject.toml setup.py $(wildcard ggufsmith/core/*.h) $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
