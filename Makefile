PYTHON ?= python3
BIN := .venv/bin
CUDA_PYTHON ?= $(shell for p in python3.13 python3.12; do $$p -c "" 2>/dev/null && echo $$p && break; done)

.PHONY: demo test test-wheel test-slow test-compiled test-gpu lint

demo: .venv/installed
	$(BIN)/python train.py demo --run runs/demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-wheel: .venv/installed-dev
	$(BIN)/python -m pytest -m slow tests/project/test_install.py -k 'wheel and this_python'

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m slow -n 2 --dist loadfile
ifneq ($(CUDA_PYTHON),)
	$(MAKE) test-compiled
else
	@echo "Skipped make test-compiled, which needs CUDA_PYTHON=<Python 3.12 or later>."
endif

test-compiled: .venv-cuda/installed
	.venv-cuda/bin/python -m pytest -m slow -n 2 tests/benchmarks/test_compiled.py

test-gpu: .venv-cuda/installed
	JAX_PLATFORMS=cuda,cpu .venv-cuda/bin/python -m pytest tests/devices/test_gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

# What users get from [cuda]. It is kept apart from .venv, whose PyTorch brings another CUDA with the same file names,
# and is made anew each time, so that no older CUDA stays behind in it.
.venv-cuda/installed: pyproject.toml
	$(or $(CUDA_PYTHON),$(PYTHON)) -m venv --clear .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --editable '.[cuda]' beartype pytest pytest-xdist
	touch $@
