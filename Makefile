PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

PYTEST_OPTIONS := --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal
PYTEST := $(BIN)/python -m pytest $(PYTEST_OPTIONS)

.PHONY: quickstart test test-slow lint bench gpu gpu-studies gpu-wheels

# Both stages, the evaluation and a sample. Pass keys on with ARGS="data.path=…".
quickstart: .venv/.installed
	$(BIN)/python train.py experiment=quickstart $(ARGS)
	$(BIN)/python eval.py
	$(BIN)/blt generate prompt="def " seed=0

test: .venv/.installed-dev
	$(PYTEST) -m "not slow and not gpu"

# Several ranks, sweeps, compiling, long runs and a model from the hub. Then the GPU's tests, on a simulated one if need be.
test-slow: .venv/.installed-dev
	$(PYTEST) -m "slow and not gpu"
	$(BIN)/python -m tests.simulated_gpu -m pytest $(PYTEST_OPTIONS) -m gpu

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/all.py $(ARGS)

# Everything that needs a GPU, in the Python that is active. Run it again to go on. ARGS=--help lists its options.
gpu:
	$(PYTHON) benchmarks/gpu_queue.py $(if $(OUT),"--copy-to=$(OUT)") $(if $(CORPUS),"--corpus=$(CORPUS)") $(ARGS)

gpu-studies:
	$(MAKE) gpu ARGS="--only study_boundaries study_scaling $(ARGS)"

# For a GPU machine with no network: what its Python may lack, in .wheels.
GPU_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) benchmarks/gpu_packages.py $(GPU_PYTHON)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.installed
