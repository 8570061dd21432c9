# Every target sets up what it needs, in .venv and build/, which git ignores.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SETUP := pyproject.toml setup.py $(wildcard fvcli/backends/*.[ch])
export PATH := $(BIN):$(PATH)
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:
.PHONY: compiled demo test test-slow test-sanitizers test-deep lint bench docs clean

demo: .venv/installed
	mkdir -p build/demo
	$(MAKE) --no-print-directory -C build/demo -f $(CURDIR)/examples/demo.mk DATA=$(CURDIR)/sample_data/descriptors.h5
	@grep accuracy build/demo/accuracy.txt | sed "s/fvcli:/Held-out/"

test: compiled
	pytest -n 2

test-slow: compiled
	pytest -n 2 -m slow

# The kernel's tests again, on a copy of the package built with AddressSanitizer and UBSan.
test-sanitizers: .venv/dev
	CFLAGS='-g -fsanitize=address,undefined -fno-sanitize-recover=all' \
	    python setup.py -q build --force --build-base build/sanitizing --build-lib build/sanitized
	LD_PRELOAD="$$(cc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 FVCLI_SANITIZED=1 \
	    PYTHONPATH=build/sanitized pytest tests/test_native_kernel.py

# What needs PyTorch: its files, extract on a real network, and the cuda backend, on a card if there is one.
test-deep: compiled
	pip install -q -e '.[deep]'
	pytest -m 'deep or cuda'

lint: .venv/dev
	ruff check
	ruff format --check
	mypy

# Needs Debian's libvlfeat1, and 15 GB in BENCH_DIR. ONLY=sift,short runs those groups alone.
BENCH_DIR ?= build/bench
bench: .venv/dev
	pip install -q -e '.[bench]'
	python benchmarks/speed.py $(BENCH_DIR) $(if $(ONLY),--only $(ONLY))

docs: .venv/installed
	python docs/reference.py > docs/commands.md

clean:
	rm -rf build .venv fvcli.egg-info fvcli/backends/*.so

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the package again.
compiled: .venv/dev
	python -m compileall -q fvcli

.venv/installed: $(SETUP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	pip install -q -e .
	touch $@

.venv/dev: .venv/installed
	pip install -q -e '.[dev]'
	touch $@
