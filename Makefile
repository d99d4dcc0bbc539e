# Every target sets up what it needs: a virtual environment with an editable install of jsparse,
# which is rebuilt when the native sources change.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/editable
EMULATOR ?= build/emulator
PYTEST_FLAGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
BENCHMARK_FLAGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --config-settings build-dir=$(BUILD) --editable
HAS_CUDA := $(BIN)/python -c 'import jsparse._native.libraries as l; l.find("cuda")' 2>/dev/null
CXX_SOURCES := $(shell find csrc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-cuda lint benchmarks clean

demo: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	$(BIN)/pytest $(PYTEST_FLAGS)

# The CUDA kernels, with no GPU. The first run of pytest records the calls that the second replays.
test-cuda: export JSPARSE_EMULATOR_BUILD := $(abspath $(EMULATOR))
test-cuda: export PATH := $(abspath $(BIN)):$(PATH)
test-cuda: $(VENV)/cuda-tools-installed
	cmake -S . -B $(EMULATOR) -G Ninja --log-level=WARNING -DJSPARSE_EMULATOR=ON -DJSPARSE_CUDA=OFF \
	  -DJSPARSE_WERROR=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python
	cmake --build $(EMULATOR) --parallel $$(nproc)
	rm -rf $(EMULATOR)/recordings && mkdir $(EMULATOR)/recordings
	JSPARSE_RECORD=$(abspath $(EMULATOR))/recordings pytest $(PYTEST_FLAGS) --capture=sys -k emulator
	pytest $(PYTEST_FLAGS) tests/test_cuda_*.py -k 'not emulator and not gpu'

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

benchmarks: $(VENV)/installed $(VENV)/peers-installed
	@$(BIN)/python -m benchmarks $(BENCHMARK_FLAGS)

clean:
	rm -rf $(VENV) $(BUILD) $(EMULATOR)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	@echo "Installing jsparse into $(VENV). Compiling the kernels takes a few minutes at first."
	$(INSTALL) '.[test,lint]'
	@touch $@

$(VENV)/peers-installed: pyproject.toml | $(VENV)/installed
	$(INSTALL) '.[benchmarks]'
	@touch $@

# Of nvidia-cutlass only the headers are used. If the install found no nvcc, PyPI's takes its place.
$(VENV)/cuda-tools-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps cmake ninja nvidia-cutlass==4.2.0.0 \
	  nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
	command -v nvcc >/dev/null && $(HAS_CUDA) || \
	  $(BIN)/pip install --quiet "$$(grep -o 'cuda-toolkit[^"]*' pyproject.toml)"
	$(HAS_CUDA) || JSPARSE_CUDA=ON $(INSTALL) .
	@touch $@
