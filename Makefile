# Every target first sets up what it needs.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 600
sources = $(shell find base bench include kernels engine wire server client tests examples $(foreach e,$(1),-name '*.$(e)' -o) -false)

.PHONY: build wheel demo test test-install soak asan tsan fuzz baseline lint format bench system grpcurl clean

build: .venv/installed
	@echo "lossd: building; the first time takes a few minutes on two cores"
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--config-settings=cmake.define.LOSSD_TESTS=ON --editable .
	@test -f build/liblossd_cuda.so || echo "lossd: found no nvcc of CUDA 13, so this build is CPU-only"

wheel: .venv/installed
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel dist

demo: build
	$(BIN)/python examples/demo.py

test: build grpcurl
	build/lossd_tests --gtest_brief=1
	$(MAKE) --no-print-directory -o build lint
	$(BIN)/pytest -q
	$(MAKE) --no-print-directory -o system asan fuzz FUZZ_SECONDS=5

soak: build
	$(BIN)/python tests/soak/soak.py $(SOAK)

# $(call instrumented,SANITIZER,TARGETS) builds into build/SANITIZER.
instrumented = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22 \
	-DLOSSD_SANITIZE=$(1) -DLOSSD_TESTS=ON -DLOSSD_CUDA=OFF && cmake --build build/$(1) -j $(JOBS) -t $(2) -- --quiet

asan: system
	$(call instrumented,address,lossd_tests)
	build/address/lossd_tests --gtest_brief=1

# oneDNN is not instrumented, so it gets one thread.
tsan: system
	$(call instrumented,thread,lossd_engine_tests)
	OMP_NUM_THREADS=1 build/thread/lossd_engine_tests --gtest_brief=1

fuzz: system
	$(call instrumented,address,fuzz_checkpoint fuzz_chunks fuzz_request fuzz_settings)
	scripts/fuzz $(FUZZ_SECONDS)

baseline: .venv/installed
	$(BIN)/python scripts/check_contract.py --update

test-install: build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) LOSSD_TEST_GIT=1 $(BIN)/pytest -q tests/python/test_package.py

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python scripts/check_contract.py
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

# Debian has no grpcurl. Without conda-forge's or your own, its example's test is skipped.
grpcurl: .venv/installed
	@if ! command -v grpcurl >/dev/null && ! test -x $(BIN)/grpcurl && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/grpcurl --channel conda-forge grpcurl \
		&& ln -sf ../grpcurl/bin/grpcurl $(BIN)/grpcurl || echo "lossd: could not install grpcurl"; \
	fi

.venv/installed: requirements-dev.txt | system
	@echo "lossd: installing PyTorch and the other Python packages of $< into .venv"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-warn-conflicts --requirement $<
	$(BIN)/pip install --quiet --no-deps verl==0.9.1
	@touch $@

clean:
	rm -rf build dist .venv
