RECIPE ?= pretrain_gpt
NPROC ?= 1
ARGS ?=
PYTHON ?= python3

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The gpu extra has kernels that only a GPU can run.
GPU_EXTRA = $(shell (nvidia-smi -L || test -e /dev/kfd) >/dev/null 2>&1 && echo ,gpu)
# A machine with no network cannot make an environment, so gpu-check takes the Python that is there.
OFFLINE_PYTHON := $(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON))

.DEFAULT_GOAL := help
.PHONY: help setup run test test-slow lint bench gpu-check

help: ## List these goals
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

setup: $(VENV)/.dev ## Make .venv, with every extra but the benchmarks' peers

run: $(VENV)/.base ## Train: [RECIPE=pretrain_gpt] [NPROC=1] [ARGS="--seed 1"]
	@$(BIN)/python -m ladle run "$(RECIPE)" --nproc $(NPROC) $(ARGS)

test: $(VENV)/.dev ## Run the tests that need no network and no GPU; ARGS go to pytest
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not gpu" $(ARGS)

test-slow: $(VENV)/.dev ## Run the tests on real models, many ranks and injected faults; ARGS go to pytest
	$(BIN)/python -m pytest -q -m "slow and not gpu" $(ARGS)

# Recipes reuse file names, so mypy sees one at a time.
lint: $(VENV)/.dev ## Run ruff on everything and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy libs ladle benchmarks
	@set -e; for recipe in recipes/*/; do echo "mypy $$recipe"; MYPYPATH=$$recipe $(BIN)/mypy $$recipe; done

bench: $(VENV)/.bench ## Compare with the peers on this machine's CPU; ARGS name the parts
	$(BIN)/python -m benchmarks.cpu $(ARGS)

gpu-check: ## Run the GPU tests and benchmarks, offline; ARGS name the parts
	$(OFFLINE_PYTHON) -m benchmarks.gpu_check $(ARGS)

# torch goes first and pinned: left to another package's open range, pip may fetch a different build.
$(VENV)/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Ladle needs Python 3.11 or newer. Name one with: make PYTHON=python3.12")'
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[tracking$(GPU_EXTRA)]"
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --editable ".[data,deepspeed,images,math,quantize,remote,serve,tracking,dev]"
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(PIP) --editable ".[bench]"
	@touch $@
