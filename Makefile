PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
NATIVE := $(wildcard csrc/*.* csrc/*/*.* pyllama/native/*.pyx pyllama/native/*.px[di])
CPP := $(filter %.h %.cpp,$(NATIVE)) $(wildcard tests/*/*.cpp)
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: build dev serve test test-arm test-numa test-sanitized test-wheel lint format clean

build: $(VENV)/.built

dev: $(VENV)/.built $(VENV)/.dev

serve: build
	$(BIN)/pyllama serve -hf $(MODEL) -ctk q8_0 -ctv q8_0 $(ARGS)

test: dev
	$(PYTEST) $(ARGS)

test-arm: dev
	$(BIN)/pytest tests/arm/check.py

test-numa: dev
	$(BIN)/pytest tests/two_nodes/check.py

test-wheel: dev
	$(BIN)/pytest tests/wheel/check.py

# The best kernels of this CPU, under AddressSanitizer and UBSan. CPython leaks on purpose, so leaks are not looked for.
# SIGBUS is left to the engine, which explains a model file that was cut.
test-sanitized: dev
	PYLLAMA_SANITIZE=address,undefined \
	PYLLAMA_KERNELS=$$($(BIN)/python -c 'from pyllama.native.runtime import Isa; print(Isa().name)') \
	$(BIN)/python setup.py --quiet build --build-base build/sanitized --build-lib build/sanitized/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:handle_sigbus=0 PYTHONPATH=build/sanitized/lib \
	$(PYTEST) -o pythonpath='build/sanitized/lib .' --capture=sys -m 'not heavy' $(or $(ARGS),tests/native tests/engine)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build dist $(VENV) *.egg-info pyllama/native/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	@echo 'Compiling the kernels. The first time takes a few minutes.'
	PYLLAMA_KERNELS=$(or $(PYLLAMA_KERNELS),native) $(PIP) --editable .
	touch $@

$(VENV)/.dev: requirements-dev.txt | $(VENV)/.built
	$(PIP) --requirement $<
	touch $@
