# Every target first sets up what it needs.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 600
# `make check` runs clang-tidy on what differs from this commit.
BASE ?= main
sources = $(shell find base bench include kernels engine wire server client tests examples $(foreach e,$(1),-name '*.$(e)' -o) -false)
submake = $(MAKE) --no-print-directory
# A file's tests stay on one worker, in order, so that its fixtures are made once.
pytest = $(BIN)/pytest -q --strict-skips --numprocesses auto --maxprocesses $(JOBS) --dist loadfile --no-loadscope-reorder
# Every loss under every plan, in process and served. None of these loads a trainer or starts ranks.
quick_tests = accumulate autograd conformance heads interface layers numerics protocol real_model
fuzzers = fuzz_checkpoint fuzz_chunks fuzz_request fuzz_settings

.PHONY: build compile wheel demo test pytest in-idle-time check test-install soak asan tsan fuzz baseline \
	lint format bench system grpcurl clean

# PyTorch is installed while the compiler runs.
build: .venv/build-tools
	@$(submake) -j 2 .venv/installed compile

compile: .venv/build-tools
	@echo "lossd: building; the first time takes about 7 minutes on two cores"
	@start=$$(date +%s); \
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) NINJA_STATUS='[%f/%t, %es] ' $(BIN)/pip install --verbose \
		--no-build-isolation --no-deps --config-settings=cmake.define.LOSSD_TESTS=ON --editable . \
	&& echo "lossd: built in $$(($$(date +%s) - start)) seconds"
	@test -f build/liblossd_cuda.so || echo "lossd: found no nvcc of CUDA 13, so this build is CPU-only"

# `make wheel PYTHON=python3.12` builds one for that Python and all later ones.
wheel: .venv/installed
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) LOSSD_BLACKWELL=ON scripts/build-wheel dist $(filter-out python3,$(PYTHON))

demo: build
	$(BIN)/python examples/demo.py

test: build grpcurl
	build/lossd_tests --gtest_brief=1
	@$(submake) -j 2 pytest in-idle-time
	@$(submake) -o system asan fuzz FUZZ_SECONDS=5

pytest:
	$(pytest) --durations=10

# Takes the time that tests leave while they wait for servers. Nothing here has a deadline.
in-idle-time:
	@nice -n 19 $(submake) -o build lint
	@nice -n 19 sh -c '$(call instrumented,address,lossd_tests $(fuzzers))'

check: build
	build/lossd_tests --gtest_brief=1
	@$(submake) -o build lint TIDY_FLAGS="--since $(BASE)"
	$(pytest) $(quick_tests:%=tests/python/test_%.py)

soak: build
	$(BIN)/python tests/soak/soak.py $(SOAK)

# $(call instrumented,SANITIZER,TARGETS) builds into build/SANITIZER.
instrumented = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22 \
	-DLOSSD_SANITIZE=$(1) -DLOSSD_TESTS=ON -DLOSSD_CUDA=OFF && cmake --build build/$(1) -j $(JOBS) -t $(2) -- --quiet

asan: system
	$(call instrumented,address,lossd_tests)
	build/address/lossd_tests --gtest_brief=1

# oneDNN is not instrumented, so it gets one thread.
tsan: export OMP_NUM_THREADS = 1
tsan: export TSAN_OPTIONS = suppressions=tests/cpp/tsan.supp external_symbolizer_path=/usr/bin/llvm-symbolizer
tsan: system
	$(call instrumented,thread,lossd_engine_tests lossd_client_tests)
	build/thread/lossd_engine_tests --gtest_brief=1
	build/thread/lossd_client_tests --gtest_brief=1

fuzz: system
	$(call instrumented,address,$(fuzzers))
	scripts/fuzz $(FUZZ_SECONDS)

baseline: .venv/installed
	$(BIN)/python scripts/check_contract.py --update

test-install: build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) LOSSD_TEST_GIT=1 $(BIN)/pytest -q tests/python/test_package.py
	$(call apart,megatron-0.21.0,megatron-core==0.21.0)
	MEGATRON_RELEASE=0.21.0 $(BIN)/pytest -q tests/python/test_megatron.py -k 'not verl'

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python scripts/check_contract.py
	$(BIN)/python scripts/check_layers.py
	@echo clang-format; clang-format --dry-run --Werror $(call sources,h cc cu cuh)
	$(BIN)/python scripts/tidy.py $(JOBS) $(TIDY_FLAGS)

format: .venv/installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@clang-format -i $(call sources,h cc cu cuh)

# These peers stay out of .venv, as no test needs them.
bench: build
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/peers --requirement bench/peers.txt
	PYTHONPATH=build/peers $(BIN)/python bench/run.py $(BENCH)

system:
	@scripts/install-system-packages

# Debian has no grpcurl. Without conda-forge's or your own, its example's test is skipped.
grpcurl: .venv/installed
	@if ! command -v grpcurl >/dev/null && ! test -x $(BIN)/grpcurl && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/grpcurl --channel conda-forge grpcurl \
		&& ln -sf ../grpcurl/bin/grpcurl $(BIN)/grpcurl || echo "lossd: could not install grpcurl"; \
	fi

.venv/build-tools: requirements-dev.txt | system
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint $< nanobind scikit-build-core
	$(BIN)/pip install --quiet --constraint $< --no-deps nvidia-cutlass nvidia-nccl-cu13
	@touch $@

# $(call apart,FOLDER,PACKAGES) installs into .venv/FOLDER, where only their own tests look. Accelerate
# and verl would import them in every other.
apart = $(BIN)/pip install --quiet --upgrade --no-deps --no-compile --ignore-requires-python --target .venv/$(1) $(2)

.venv/installed: requirements-dev.txt | .venv/build-tools
	@echo "lossd: installing PyTorch and the other Python packages of $< into .venv"
	$(BIN)/pip install --quiet --no-warn-conflicts --requirement $<
	$(BIN)/pip install --quiet --no-deps verl==0.9.1
	$(call apart,deepspeed,deepspeed==0.20.4 einops==0.8.2 hjson==3.1.0 py-cpuinfo==9.0.0)
	$(call apart,megatron-0.19.2,megatron-core==0.19.2)
	@touch $@

clean:
	rm -rf build dist .venv
