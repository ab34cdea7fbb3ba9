PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: quickstart test test-slow lint bench gpu gpu-studies

# Both stages, the evaluation and a sample. Pass keys on with ARGS="data.path=…".
quickstart: .venv/.installed
	$(BIN)/python train.py experiment=quickstart $(ARGS)
	$(BIN)/python eval.py
	$(BIN)/blt generate prompt="def " temperature=0.7 seed=0

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

# Several ranks, sweeps, compiling, long runs and a model from the hub.
test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/all.py $(ARGS)

# Everything that needs a GPU, in the Python that is active. The results go to OUT.
OUT ?= outputs/gpu
gpu:
	mkdir -p $(OUT)
	$(PYTHON) -m pytest --quiet -m gpu --junitxml=$(OUT)/tests.xml
	PYTHONPATH=. $(PYTHON) benchmarks/all.py --device=cuda --output=$(OUT)/benchmarks.json $(ARGS)
	$(MAKE) gpu-studies

# By default on the source of the installed packages. Finished runs are kept, so it can be run again until it ends.
CORPUS ?= $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('purelib'))")/**/*.py
gpu-studies:
	for study in boundaries architectures; do \
		$(PYTHON) train.py experiment=gpu/$$study "data.path=$(CORPUS)" run_dir=outputs/gpu-runs/$$study && \
		$(PYTHON) -m blt report runs=outputs/gpu-runs/$$study output=$(OUT)/$$study || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/.installed
