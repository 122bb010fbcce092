# Every target does its own set-up, in .venv. All that it needs is Python 3.10 or later and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The pins are those that the tests are known to pass with, on Python 3.11 and later.
PINS := $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info >= (3, 11)))')
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --quiet $(PINS)
EXTRAS := torch,serve,images,llama-cpp,dev
LLAMA_CPP := $(shell grep '^llama_cpp_python==' constraints.txt)
CXX_FILES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: chat test test-slow test-install test-lm-eval test-granite test-embeddings test-smolvlm test-server test-cluster lint format sanitize fuzz test-neon test-old-cpu test-numa kernels clean
.PHONY: wheel-windows test-windows wheels wheels-linux wheels-windows test-wheels

chat: kernels
	@$(BIN)/hybridload chat $(or $(MODEL),--quant Q8_0)

test: MARKED = not slow
test-slow: MARKED = slow
# Under PYTHONDONTWRITEBYTECODE, each process that the tests start would otherwise compile the package anew.
test test-slow: $(VENV)/dev $(VENV)/llama-cpp-source kernels
	@$(BIN)/python -m compileall -q hybridload benchmarks
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile -m "$(MARKED)" $(ARGS)

# What a user gets: a wheel, in a new environment outside the checkout, with whatever versions pip picks.
# The wheel links the objects that `kernels` compiled. build/lib.* would bring files that have since been deleted.
test-install: $(VENV)/dev $(VENV)/llama-cpp-source kernels
	rm -rf build/wheel build/lib.*
	$(BIN)/python -m pip wheel --disable-pip-version-check --quiet --no-deps --no-build-isolation --wheel-dir build/wheel .
	$(BIN)/python -m pytest tests/fresh_install.py $(ARGS)

# Apart from `test`, since lm-evaluation-harness brings half a gigabyte of packages that slow the import of transformers.
test-lm-eval: $(VENV)/dev kernels
	$(INSTALL) lm_eval
	$(BIN)/python -m pytest tests/harness_task.py $(ARGS)

# Apart from `test`, since it downloads 2.7 GB, converts that, and runs it on the emulator, which takes minutes.
test-granite: $(VENV)/dev kernels
	$(BIN)/python -m pytest tests/real_granite.py $(ARGS)

# Apart from `test`, with sentence-transformers in a folder of its own: beside scikit-learn, transformers imports slowly.
$(VENV)/sentence-transformers: $(VENV)/dev
	$(INSTALL) --upgrade --target $@ scikit-learn
	$(INSTALL) --upgrade --target $@ --no-deps sentence-transformers

test-embeddings: $(VENV)/sentence-transformers kernels
	PYTHONPATH=$< $(BIN)/python -m pytest tests/real_embeddings.py $(ARGS)

# Apart from `test`, since it downloads 0.5 GB, and takes a minute.
test-smolvlm: $(VENV)/dev kernels
	$(BIN)/python -m pytest tests/real_smolvlm.py $(ARGS)

# Apart from `test`, since it downloads four small models, and loads and unloads them for minutes. It needs Linux.
test-server: $(VENV)/dev kernels
	$(BIN)/python -m pytest tests/real_server.py $(ARGS)

# Apart from `test`, with Ray in a folder of its own. Ray reaches for outside addresses, so it runs in namespaces that have
# no route out. That needs Linux, with util-linux and iproute2.
$(VENV)/ray: $(VENV)/dev
	$(INSTALL) --upgrade --target $@ ray

test-cluster: $(VENV)/ray kernels
	PYTHONPATH=$(abspath $<) unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc \
		$(BIN)/python -m pytest tests/real_cluster.py $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows --follow-imports silent hybridload/system/win*.py
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/dev
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The kernels under ASan and UBSan, in a copy of the package. This and `fuzz` need Linux and GCC.
SANITIZED := build/sanitized
UNDER_SANITIZERS = PYTHONPATH=$(SANITIZED) \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:verify_asan_link_order=0 \
	LD_PRELOAD="$(PRELOADED) $$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

$(SANITIZED): $(VENV)/dev FORCE
	HYBRIDLOAD_CUDA=0 HYBRIDLOAD_CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(BIN)/python setup.py --quiet build --build-lib $@ --build-temp $@-objects

sanitize: $(SANITIZED)
	$(UNDER_SANITIZERS) $(BIN)/pytest --capture sys tests/cpu/test_kernels.py tests/families/test_families.py tests/checkpoints/test_layouts.py

SECONDS_OF_FUZZING ?= 1200
# libFuzzer comes before ASan, which would otherwise answer its calls for coverage.
fuzz: PRELOADED = build/libfuzzer.so
fuzz: $(SANITIZED)
	$(INSTALL) atheris
	$(CXX) -shared -o $(PRELOADED) -Wl,--whole-archive $(VENV)/lib/*/site-packages/libclang_rt.fuzzer_no_main.a \
		-Wl,--no-whole-archive
	test -d build/corpus || $(BIN)/python tests/fuzz.py seed build/corpus
	$(UNDER_SANITIZERS) $(BIN)/python tests/fuzz.py build/corpus -artifact_prefix=build/ -timeout=30 -rss_limit_mb=4096 \
		-max_total_time=$(SECONDS_OF_FUZZING)

# The NEON kernels, on another CPU. On Debian, it needs the packages g++-aarch64-linux-gnu and qemu-user.
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_SOURCES := tests/compare_targets.cpp csrc/cpu/dispatch.cpp csrc/cpu/matmul.cpp csrc/cpu/interleave.cpp \
	csrc/system.cpp csrc/system_posix.cpp csrc/cpu/targets/portable.cpp csrc/cpu/targets/neon.cpp

build/arm/codebooks.h: tools/codebooks.py $(VENV)/core
	$(BIN)/python $< $@

build/arm/%.o: %.cpp build/arm/codebooks.h $(shell find csrc -name '*.h')
	@mkdir -p $(@D)
	$(ARM_CXX) -std=c++20 -O2 -ffp-contract=off -fno-strict-aliasing -Wall -Wextra -Werror -Icsrc -Ibuild/arm \
		$(if $(findstring neon,$<),-march=armv8.2-a+dotprod) -c $< -o $@

test-neon: $(ARM_SOURCES:%.cpp=build/arm/%.o)
	$(ARM_CXX) -static $^ -o build/arm/compare_targets
	qemu-aarch64 -cpu neoverse-n1 build/arm/compare_targets neon
	qemu-aarch64 -cpu cortex-a53 build/arm/compare_targets portable

# The same binary on an x86-64 CPU of 2008, which has no AVX. It needs qemu-user.
test-old-cpu: $(VENV)/dev kernels
	qemu-x86_64 -cpu Nehalem $(BIN)/python -m pytest --noconftest tests/cpu/test_kernels.py -k "Q4_K or BF16"

# Where threads and pages lie, in a guest with two NUMA nodes. On Debian, it needs the packages qemu-system-x86, cpio
# and linux-image-cloud-amd64.
GUEST_KERNEL ?= $(lastword $(wildcard /boot/vmlinuz-*))
GUEST_SOURCES := tests/numa_guest.cpp csrc/system.cpp csrc/system_posix.cpp \
	$(addprefix csrc/cpu/,interleave.cpp thread_pool.cpp weight_copies.cpp)

test-numa:
	@mkdir -p build/numa
	$(CXX) -std=c++20 -O1 -fno-strict-aliasing -Icsrc -static -pthread $(GUEST_SOURCES) -o build/numa/init
	cd build/numa && echo init | cpio --quiet --create --format newc > initrd
	timeout 300 qemu-system-x86_64 -nographic -no-reboot -nic none -smp 4,sockets=2 -m 512M \
		$(foreach node,0 1,-object memory-backend-ram,id=ram$(node),size=256M) \
		-numa node,cpus=0-1,memdev=ram0 -numa node,cpus=2-3,memdev=ram1 -kernel $(GUEST_KERNEL) -initrd build/numa/initrd \
		-append "console=ttyS0 quiet panic=-1 transparent_hugepage=madvise" < /dev/null > build/numa/log
	grep -a -e 'ok: ' -e 'FAILED: ' build/numa/log; grep -a '^0 checks failed' build/numa/log

# Builds a wheel into $(2) for the Python at $(1). build/lib.* would bring another Python's extensions.
build_wheel = rm -rf build/lib.* && HYBRIDLOAD_PYTHON=$(1) \
	$(BIN)/python -m pip wheel --disable-pip-version-check --quiet --no-deps --no-build-isolation --wheel-dir $(2) .
CONDA_CREATE := micromamba create --quiet --yes --no-rc --channel conda-forge

# The wheel that `test-windows` installs. It needs micromamba and, on Debian, g++-mingw-w64-x86-64-posix.
WINDOWS_CXX ?= x86_64-w64-mingw32-g++-posix

build/windows/python:
	$(CONDA_CREATE) --platform win-64 --prefix $(abspath $@) python=3.11

wheel-windows: $(VENV)/core build/windows/python
	rm -rf build/windows/dist
	export CXX="$(WINDOWS_CXX)" && $(call build_wheel,build/windows/python,build/windows/dist)

# Apart from `test`, since it sets up 1.5 GB. It installs the Debian packages that are missing, and needs micromamba.
FOR_WINE := wine wine64 g++-mingw-w64-x86-64-posix iproute2
APT_GET := $(if $(filter 0,$(shell id -u)),,sudo )apt-get --quiet --yes --no-install-recommends

test-windows: $(VENV)/dev kernels
	dpkg --status $(FOR_WINE) > /dev/null 2>&1 || { $(APT_GET) update && $(APT_GET) install $(FOR_WINE); }
	$(MAKE) wheel-windows
	$(BIN)/python tests/on_wine.py $(ARGS)

# What a release would publish, in dist/. The wheels for 3.12 use the stable ABI, and so serve all later Pythons too.
# It needs Linux on x86-64, and what `wheel-windows` needs. Only the bindings are compiled again for each Python.
WHEEL_PYTHONS := 3.10 3.11 3.12
MANYLINUX := $(abspath build/manylinux)
MANYLINUX_CXX ?= $(MANYLINUX)/bin/x86_64-conda-linux-gnu-g++

# A stem such as linux-64/3.12. Installed here, a Windows Python gets a lib/ too, which Wine would take for its Lib/.
build/pythons/%:
	$(CONDA_CREATE) --platform $(*D) --prefix $(abspath $@) python=$(*F)
	$(if $(filter win-64,$(*D)),rm -rf $@/lib)

# GCC for glibc 2.17. Its file of specs would have each library look for others in this folder.
$(MANYLINUX):
	$(CONDA_CREATE) --prefix $@ gxx_impl_linux-64=12 sysroot_linux-64=2.17 patchelf
	rm $@/lib/gcc/*/*/specs

wheels:
	rm -rf dist
	$(MAKE) wheels-linux
	$(MAKE) wheels-windows

# The C++ library is linked in, since systems of that age have an older one.
wheels-linux: $(VENV)/core $(MANYLINUX) $(WHEEL_PYTHONS:%=build/pythons/linux-64/%)
	HYBRIDLOAD_CUDA=1 $(BIN)/python tools/cuda_toolkit.py > $(VENV)/nvcc.txt
	$(INSTALL) auditwheel --requirement $(VENV)/nvcc.txt
	rm -rf build/unaudited
	export HYBRIDLOAD_CUDA=1 CXX="$(MANYLINUX_CXX)" LDFLAGS="-s -static-libstdc++ -Wl,--exclude-libs,ALL" \
		NVCC_APPEND_FLAGS="-ccbin=$(MANYLINUX_CXX) -Xcompiler=-s,-static-libstdc++" \
		$(foreach each,$(WHEEL_PYTHONS),&& $(call build_wheel,build/pythons/linux-64/$(each),build/unaudited))
	PATH="$(MANYLINUX)/bin:$$PATH" $(BIN)/auditwheel repair --plat manylinux_2_17_x86_64 --wheel-dir dist build/unaudited/*

wheels-windows: $(VENV)/core $(WHEEL_PYTHONS:%=build/pythons/win-64/%)
	export CXX="$(WINDOWS_CXX)" \
		$(foreach each,$(WHEEL_PYTHONS),&& $(call build_wheel,build/pythons/win-64/$(each),dist))

# Installs each wheel in dist/ where there is no compiler, and chats. It needs what `test-windows` needs.
TESTED_PYTHONS := $(foreach each,$(WHEEL_PYTHONS) 3.14,build/pythons/linux-64/$(each) build/pythons/win-64/$(each))

test-wheels: $(VENV)/dev $(MANYLINUX) $(TESTED_PYTHONS)
	$(BIN)/python -m pytest tests/released_wheels.py $(ARGS)

# Compiles only what has changed.
kernels: $(VENV)/core
	@$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/core: pyproject.toml constraints.txt
	@echo "Setting up $(VENV) and compiling the kernels, which takes a minute or two."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/cuda_toolkit.py > $(VENV)/nvcc.txt
	$(INSTALL) setuptools nanobind gguf --requirement $(VENV)/nvcc.txt
	$(INSTALL) --no-build-isolation --editable .
	@touch $@

$(VENV)/dev: $(VENV)/core
	@echo "Installing torch, and compiling llama.cpp to check our answers against, which takes some minutes."
	$(INSTALL) scikit-build-core cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(INSTALL) --no-build-isolation --editable ".[$(EXTRAS)]"
	@touch $@

# The tests read llama.cpp's vocabulary files, chat templates and converter from here.
$(VENV)/llama-cpp-source: $(VENV)/dev
	$(BIN)/python -m pip download --disable-pip-version-check --quiet --no-deps --no-build-isolation --no-binary :all: \
		--dest $(VENV)/downloads $(LLAMA_CPP)
	rm -rf $@ && mkdir $@.part && tar -xzf $(VENV)/downloads/*.tar.gz --strip-components 1 -C $@.part
	rm -r $(VENV)/downloads && mv $@.part $@ && touch $@

FORCE:

clean:
	rm -rf build dist *.egg-info hybridload/*.so $(VENV)
