# Keep this working with GNU make 3.81, which macOS ships.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# cuda12, cuda13 or base. To choose it yourself: make install FLAVOR=base
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version *: *\([0-9][0-9]*\).*/\1/p')
FLAVOR := $(shell v='$(DRIVER_CUDA)'; [ $${v:-0} -ge 13 ] && echo cuda13 || { [ "$$v" = 12 ] && echo cuda12; } || echo base)
CONSTRAINTS := $(if $(filter cuda12,$(FLAVOR)),constraints-cuda12.txt,constraints.txt)
PIP_INSTALL := $(BIN)/python -m pip install --constraint $(CONSTRAINTS)

# Without a GPU, the NCCL tests drive cupy against a stand-in library.
ifeq ($(FLAVOR) $(shell uname -sm),base Linux x86_64)
DEV_EXTRAS := dev,cuda13
else
DEV_EXTRAS := dev
endif

INSTALLED := $(VENV)/installed-$(FLAVOR)
DEV_INSTALLED := $(VENV)/dev-installed

# Stubs refuse a runtime older than their generator, so it matches the lower bounds in pyproject.toml.
GRPCIO_TOOLS := 1.76.0
PROTOC := $(VENV)/protoc/grpcio_tools-$(GRPCIO_TOOLS).dist-info
generate_stubs = PYTHONPATH=$(VENV)/protoc $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) proto/baton/v1/baton.proto

# For the GPU commands, as in: make bench-gpu ROWS="steps http-*" RESULTS=out. ARGS=--list names the rows.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
RESULTS ?= build/gpu
ROW_ARGUMENTS = --results '$(RESULTS)' $(ARGS) $(foreach row,$(ROWS),'$(row)')

.PHONY: install install-dev dist demo test test-quick test-gpu tune-gpu bench-gpu lint model-table stubs check-stubs

install: $(INSTALLED)

install-dev: $(DEV_INSTALLED)

# Builds baton-serve and baton-client. Each wheel is built from its sdist, so nothing that an earlier build left behind
# gets into it.
dist: | $(BIN)/pip
	rm -rf dist
	$(BIN)/python -m pip install --quiet build
	$(BIN)/python -m build --outdir dist .
	$(BIN)/python -m build --outdir dist client

# With no network, on the packages that are there: make demo INSTALL=no MODEL=FOLDER
MODEL :=
NO_INSTALL := $(filter no,$(INSTALL))
DEMO_BATON := $(if $(NO_INSTALL),$(PYTHON) -m orchestrator,$(BIN)/baton)
demo: $(if $(NO_INSTALL),,install)
	$(DEMO_BATON) generate $(if $(MODEL),--model '$(MODEL)') "Why is the sky blue? Answer in two sentences."

# PyTorch's idle threads would spin on the cores that the other processes need. The files run in order, so that the
# quick unit tests come last and the processes end together.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadgroup --no-loadscope-reorder

# Three processes keep two cores busy, because the cluster tests often wait for Ray.
test: install-dev
	$(PYTEST) --numprocesses 3

# All the tests of the two ignored folders are slow, and even importing them takes seconds.
test-quick: install-dev
	$(PYTEST) --numprocesses 2 -m 'not slow' --ignore tests/cluster --ignore tests/nodes

model-table: install-dev
	$(BIN)/python -m tests.support.model_table

# These three install nothing, so that they run on a GPU machine with no network.
test-gpu:
	@$(GPU_PYTHON) -c 'import pytest' 2>/dev/null || { echo "$(GPU_PYTHON) has no pytest: run make install-dev" >&2; exit 1; }
	$(GPU_PYTHON) -m tests.gpu.run $(ROW_ARGUMENTS)

tune-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu.tune $(ROW_ARGUMENTS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu.report $(ROW_ARGUMENTS)

lint: install-dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(PROTOC)
	$(call generate_stubs,.)

check-stubs: $(PROTOC)
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate_stubs,build/stubs)
	@diff -r -x __init__.py -x __pycache__ build/stubs/baton/v1 baton/v1 || \
		{ echo "baton/v1 is out of date: run make stubs" >&2; exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "Baton needs Python 3.11 or newer," \
		"but $(PYTHON) is $$($(PYTHON) -V 2>&1). Name another, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# The CUDA 12 and CUDA 13 packages overwrite each other's files, so a venv keeps its first flavor.
$(INSTALLED): pyproject.toml $(CONSTRAINTS) constraints-common.txt | $(BIN)/pip
	$(if $(filter-out $@,$(wildcard $(VENV)/installed-*)),$(error $(VENV) was not set up for $(FLAVOR): remove it first))
	$(PIP_INSTALL) --editable '.$(filter-out [base],[$(FLAVOR)])'
	@touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP_INSTALL) --editable '.[$(DEV_EXTRAS)]'
	@touch $@

# In a folder of its own, because it would hold protobuf and grpcio back.
$(PROTOC): | $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/protoc grpcio-tools==$(GRPCIO_TOOLS)
