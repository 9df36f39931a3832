# Every target first sets up what it needs.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell nproc)
sources = $(shell find kernels server client tests examples $(foreach e,$(1),-name '*.$(e)' -o) -false)

.PHONY: build demo test lint format bench system clean

build: .venv/installed
	@echo "lossd: building; the first time takes a few minutes on two cores"
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--config-settings=cmake.define.LOSSD_TESTS=ON --editable .
	@test -f build/liblossd_cuda.so || echo "lossd: found no nvcc of CUDA 13, so this build is CPU-only"

demo: build
	$(BIN)/python examples/demo.py

test: build
	build/lossd_tests --gtest_brief=1
	$(MAKE) --no-print-directory -o build lint
	$(BIN)/pytest -q

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format; clang-format --dry-run --Werror $(call sources,h cc cu cuh)
	$(BIN)/python scripts/tidy.py $(JOBS)

format: .venv/installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@clang-format -i $(call sources,h cc cu cuh)

bench: build
	$(BIN)/python bench/run.py

system:
	@scripts/install-system-packages

.venv/installed: requirements-dev.txt | system
	@echo "lossd: installing PyTorch and the other Python packages of $< into .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-warn-conflicts --requirement $<
	$(BIN)/pip install --quiet --no-deps verl==0.9.1
	@touch $@

clean:
	rm -rf build .venv
