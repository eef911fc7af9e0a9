# Each target installs what it needs into the virtual environment.
PYTHON ?= python3
VENV ?= .venv

BIN = "$(VENV)/bin"
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto

.PHONY: help demo test sweep test-all test-gpu lint docs

help:
	@echo "make demo      compile a pretrained ResNet-18 and compare it with PyTorch"
	@echo "make test      run the tests, less the slow ones"
	@echo "make sweep     run the slow ones: more cases, random programs and large models"
	@echo "make test-all  run every test"
	@echo "make test-gpu  run every test on real engines; fails without a GPU"
	@echo "make lint      check style, types and the direction of imports"
	@echo "make docs      write the page that compares Paddle with PyTorch again"

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

sweep: $(VENV)/installed-dev
	$(PYTEST) -m slow

test-all: $(VENV)/installed-dev
	$(PYTEST)

test-gpu: $(VENV)/installed-dev
	$(PYTEST) --poros-executor=gpu

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/python -m graphs.pairs

# The stem names an extra of pyproject.toml.
$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$*]"
	touch "$@"

$(VENV)/bin/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or later is needed; name one with: make PYTHON=python3.11")'
	"$(PYTHON)" -m venv "$(VENV)"
