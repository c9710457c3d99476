# The front door to the CMake build. Each goal first installs what it needs.
#
#   make                  build/anywarp and build/libanywarp.so; with the CoreX SDK, its launcher too
#   make run [ARGS=...]   one MoE block, checked and timed
#   make test             every test that this machine can run
#   make ctest            those of them that need no Python
#   make test-gpu [PREBUILT=1]   those that need a GPU; if they pass, writes tests/gpu-report.txt
#   make test-vllm        the vLLM plugin on three releases, and the newest transformers; 20 GB
#   make sim              build/sim, a simulated SDK that runs the GPU kernels on the CPU
#   make fuzz [FUZZ_SECONDS=600]   libFuzzer on the checkpoint reader, then on the tuning file's
#   make lint             formatting, static analysis, types, and the layout of folders and includes
#   make install [PREFIX=...]
#   make clean
#
# CMAKE_FLAGS passes options on, as in CMAKE_FLAGS=-DANYWARP_CUDA_ARCHS=90, and so does CTEST_FLAGS.

BUILD ?= build
VENV ?= .venv
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
export VENV

# The build talks on stderr, which leaves stdout to the program that `make run` starts.
CONFIGURE = cmake -S . -B $(BUILD) -DANYWARP_NVCC_FALLBACK="$(abspath $(VENV))/cuda/bin" \
            $(CMAKE_FLAGS) >/dev/null
COMPILE = MAKEFLAGS=--no-print-directory cmake --build $(BUILD) --parallel $(JOBS) >&2

.PHONY: all run ctest test test-gpu test-vllm sim fuzz lint install clean
.NOTPARALLEL:

all:
	@scripts/setup build
	@$(CONFIGURE)
	@$(COMPILE) --target anywarp_programs

run: all
	@$(BUILD)/anywarp run $(ARGS)

ctest:
	@scripts/setup build ctest
	@$(CONFIGURE)
	@$(COMPILE) --target anywarp_tests
	cd $(BUILD) && ctest --output-on-failure --parallel $(JOBS) $(CTEST_FLAGS)

test: ctest
	@scripts/setup build test
	ANYWARP_BIN="$(abspath $(BUILD))/anywarp" "$(VENV)/bin/python" -m pytest -q tests/python \
	    --numprocesses 2 --dist loadfile
	@"$(VENV)/bin/python" scripts/gpu_report.py status

# With PREBUILT, it installs and builds nothing, and takes the packages that PYTHON has.
PYTHON ?= $(if $(PREBUILT),python3,$(VENV)/bin/python)
test-gpu:
ifndef PREBUILT
	@scripts/setup build test
	@$(CONFIGURE)
	@$(COMPILE) --target anywarp_tests
endif
	"$(PYTHON)" scripts/gpu_report.py run --build $(BUILD) --jobs $(JOBS)

test-vllm: all
	@scripts/setup vllm
	"$(VENV)/bin/python" -m pip install --quiet --upgrade --no-deps --target $(BUILD)/vllm-site \
	    --config-settings wheel.cmake=false --config-settings wheel.py-api=py3 .
	@$(MAKE) --no-print-directory --keep-going --jobs $(JOBS) --output-sync=target \
	    --file tests/vllm/Makefile BUILD="$(abspath $(BUILD))"

sim:
	@scripts/setup build sim
	@$(CONFIGURE)
	@$(COMPILE) --target anywarp_programs anywarp_sim

fuzz:
	@scripts/setup build ctest fuzz
	@cmake -S . -B $(BUILD)/fuzz -DCMAKE_C_COMPILER=clang-16 -DCMAKE_C_FLAGS_RELEASE=-O1 \
	    -DANYWARP_FUZZ=ON -DANYWARP_SANITIZE=address,undefined -DANYWARP_GPU=OFF \
	    $(CMAKE_FLAGS) >/dev/null
	@cmake --build $(BUILD)/fuzz --parallel $(JOBS) --target anywarp_fuzzers >/dev/null
	tests/fuzz/run.sh $(BUILD)/fuzz checkpoint $(FUZZ_SECONDS)
	tests/fuzz/run.sh $(BUILD)/fuzz tuning $(FUZZ_SECONDS)

lint:
	@scripts/setup build lint
	@$(CONFIGURE)
	scripts/lint $(BUILD)

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD)
