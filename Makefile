PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(wildcard csrc/*.* csrc/*/*.* pyllama/native/*.pyx pyllama/native/*.pxd)
CPP := $(filter csrc/%,$(NATIVE)) $(wildcard tests/*/*.cpp)

.PHONY: build serve test test-numa lint format clean

build: $(VENV)/.built

serve: build
	$(BIN)/pyllama serve -hf $(MODEL) -ctk q8_0 -ctv q8_0 $(ARGS)

test: build
	$(BIN)/pytest $(ARGS)

test-numa: build
	$(BIN)/pytest tests/two_nodes/check.py

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: build
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build dist $(VENV) *.egg-info pyllama/native/*.so

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

$(VENV)/.built: $(VENV)/.installed setup.py $(NATIVE)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
