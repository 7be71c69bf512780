# Each target does its own set-up: Python packages in .venv, and one CMake build in $(BUILD).
# With -j, the installs, the build and the checks overlap.
PYTHON ?= python3
BUILD ?= build
# This machine's GPUs, or else sm_90a alone. See docs/gpus.md.
ARCHITECTURES ?= development
CMAKE_ARGS ?=
# A file stays on one worker, so its models and processes are set up once.
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile
# The serving engines that the tests start. Each has two groups in pyproject.toml.
ENGINES ?= sglang vllm

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# pip compiles no bytecode here, so the first import must keep its own.
unexport PYTHONDONTWRITEBYTECODE

# All the goals of one run share one set of packages and one configuration.
asked = $(filter $(1),$(MAKECMDGOALS))
GROUP := $(if $(call asked,lint lint-% check-%),all,$(if $(call asked,test configure-tests),test,run))
WITH_TESTS := $(call asked,test lint lint-cpp configure-tests)

OPTIONS = -DFOVEAL_ARCHITECTURES=$(ARCHITECTURES) $(CMAKE_ARGS)
CPP_FILES = $(shell find examples include src tests \
  -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: run test lint lint-python lint-cpp format check-install release-wheel
.PHONY: library programs packages configure configure-tests clean
.PRECIOUS: .venv/installed-%

run: library
	$(BIN)/python examples/generate.py

# The workers fill the cores, so a pool of threads in each would only spin.
test: library programs $(ENGINES:%=.venv/engines/%/installed)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $$(nproc)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

lint: lint-python lint-cpp

lint-python: packages
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# Niced, clang-tidy takes the cores that other goals leave idle.
lint-cpp: packages
	$(BIN)/python tools/check_layers.py
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	nice -n 19 $(BIN)/python tools/run_clang_tidy.py $(BUILD)

format: .venv/installed-lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

# After the library, so that ccache has its objects.
check-install: library
	CMAKE_ARGS='$(OPTIONS)' tests/install/run.sh

release-wheel: .venv/installed-wheel
	CMAKE_ARGS='$(CMAKE_ARGS) -DFOVEAL_CUDA=ON -DFOVEAL_ARCHITECTURES=release' tools/build_wheel.sh dist
	$(BIN)/python tools/check_wheel.py --release dist/*.whl

# Afterwards `import foveal` in .venv finds this checkout and this build.
library: $(BUILD)/libfoveal_ffi.so packages
	@ln -sf $(abspath $<) python/foveal/
	@for site in .venv/lib/python*/site-packages; do echo $(CURDIR)/python > $$site/foveal.pth; done

programs: $(BUILD)/libfoveal_ffi.so
	$(BIN)/cmake --build $(BUILD)

$(BUILD)/libfoveal_ffi.so: configure
	$(BIN)/cmake --build $(BUILD) --target foveal_ffi

# After CMake has imported tvm_ffi, which would trip over a half-installed torch.
packages: configure
	@$(MAKE) --no-print-directory .venv/installed-$(GROUP)

configure-tests: packages

configure: .venv/installed-build
	$(if $(WITH_TESTS),tools/get_googletest.sh .venv/googletest)
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(BIN)/python $(OPTIONS) \
	  $(if $(WITH_TESTS),-DFOVEAL_BUILD_TESTS=ON -DGTest_ROOT=$(CURDIR)/.venv/googletest/usr)

.venv/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --no-compile --progress-bar off --group $*
	@touch $@

# An engine pins its own torch, and its libraries clash with another's. So each gets a folder, which
# only its tests put on the path.
.venv/engines/%/installed: INSTALL = $(BIN)/python -m pip install --quiet --no-compile --target $(@D)
.venv/engines/%/installed: pyproject.toml | packages
	rm -rf $(@D) && mkdir -p $(@D)
	$(INSTALL) --no-deps --group $*
	$(INSTALL) --no-warn-conflicts --group $*-libraries
	@touch $@

clean:
	rm -rf $(BUILD) dist python/foveal/libfoveal_ffi.so
