# Every target sets up what it needs: a virtual environment with an editable install of jsparse,
# which is rebuilt when the native sources change.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/editable
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
BENCHMARK_FLAGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --config-settings build-dir=$(BUILD) --editable
CXX_SOURCES := $(shell find csrc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint benchmarks clean

demo: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	$(BIN)/pytest $(PYTEST_FLAGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

benchmarks: $(VENV)/installed $(VENV)/peers-installed
	@$(BIN)/python -m benchmarks $(BENCHMARK_FLAGS)

clean:
	rm -rf $(VENV) $(BUILD)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	@echo "Installing jsparse into $(VENV). Compiling the kernels takes a few minutes at first."
	$(INSTALL) '.[test,lint]'
	@touch $@

$(VENV)/peers-installed: pyproject.toml | $(VENV)/installed
	$(INSTALL) '.[benchmarks]'
	@touch $@
