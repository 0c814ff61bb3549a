# `make demo` and `make test` work on a fresh Debian or Ubuntu machine: they install what is missing first.
# The GPU kernels are built if nvcc is on PATH.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

BUILD_PACKAGES := g++ cmake ninja-build libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev
TEST_PACKAGES := libgtest-dev libgmock-dev python3-dev python3-venv
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)

.PHONY: demo test test-cpp test-python build build-all test-packages clean
.NOTPARALLEL:

demo: build
	$(BUILD)/moesaic run examples/demo/checkpoint --layer 0 --input examples/demo/input.safetensors \
	  --output $(BUILD)/demo-output.safetensors --expect examples/demo/expected.safetensors

test: test-cpp test-python

test-cpp: build-all
	ctest --test-dir $(BUILD) --parallel $(JOBS) --verbose

test-python: build-all
	PYTHONPATH=$(abspath $(BUILD))/python $(VENV)/bin/python -m pytest --numprocesses logical --maxprocesses 8

# The library and the command.
build:
	@cmake/install-packages $(BUILD_PACKAGES)
	$(CONFIGURE) -DMOESAIC_TESTS=OFF -DMOESAIC_PYTHON=OFF
	cmake --build $(BUILD) --parallel $(JOBS)

# Those, the tests and the PyTorch extension.
build-all: test-packages $(VENV)/installed
	$(CONFIGURE) -DMOESAIC_TESTS=ON -DMOESAIC_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	cmake --build $(BUILD) --parallel $(JOBS)

test-packages:
	@cmake/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

clean:
	rm -rf $(BUILD)
