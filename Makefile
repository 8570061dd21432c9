# Every target sets up what it needs, in .venv, .venv-minimum and build/, which git ignores.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SETUP := pyproject.toml setup.py $(wildcard fvcli/backends/*.[ch])
export PATH := $(BIN):$(PATH)
# Python then compiles just the modules that are used, once, where pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := pip install -q --no-compile
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:
.PHONY: demo test test-minimum test-slow test-sanitizers test-deep lint bench docs clean

demo: .venv/installed
	mkdir -p build/demo
	$(MAKE) --no-print-directory -C build/demo -f $(CURDIR)/examples/demo.mk DATA=$(CURDIR)/sample_data/descriptors.h5
	@grep accuracy build/demo/accuracy.txt | sed "s/fvcli:/Held-out/"

test: .venv/dev
	pytest -n 2

test-slow: .venv/dev
	pytest -n 2 -m slow

# The kernel's tests again, on a copy of the package built with AddressSanitizer and UBSan.
test-sanitizers: .venv/dev
	CFLAGS='-g -fsanitize=address,undefined -fno-sanitize-recover=all' \
	    python setup.py -q build --force --build-base build/sanitizing --build-lib build/sanitized
	LD_PRELOAD="$$(cc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 FVCLI_SANITIZED=1 \
	    PYTHONPATH=build/sanitized pytest tests/test_native_kernel.py

# What needs PyTorch: its files, extract on a real network, and the cuda backend, on a card if there is one.
test-deep: .venv/deep
	pytest -n 2 -m 'deep or cuda'

# The quick suite and the networks' tests again, with every requirement at the minimum that is declared.
test-minimum: .venv-minimum/installed
	.venv-minimum/bin/pytest -n 2 -m 'not slow and not cuda'

lint: .venv/dev
	ruff check
	ruff format --check
	mypy

# Needs Debian's libvlfeat1, and 15 GB in BENCH_DIR. ONLY=sift,short runs those groups alone.
BENCH_DIR ?= build/bench
bench: .venv/dev
	$(INSTALL) -e '.[bench]'
	python benchmarks/speed.py $(BENCH_DIR) $(if $(ONLY),--only $(ONLY))

docs: .venv/installed
	python docs/reference.py > docs/commands.md

clean:
	rm -rf build .venv .venv-minimum fvcli.egg-info fvcli/backends/*.so

.venv/installed: $(SETUP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/dev: .venv/installed
	$(INSTALL) -e '.[dev]'
	touch $@

.venv/deep: .venv/dev
	$(INSTALL) -e '.[deep]'
	touch $@

# uv, because it installs these several gigabytes many times as fast as pip.
.venv-minimum/installed: .venv/dev
	uv venv -q --clear --python $(BIN)/python .venv-minimum
	python tests/minimums.py > .venv-minimum/constraints.txt
	uv pip install -q --python .venv-minimum -c .venv-minimum/constraints.txt -e '.[test,deep]'
	touch $@
