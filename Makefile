# Each target installs what it needs into the virtual environment.
PYTHON ?= python3
VENV ?= .venv

BIN = "$(VENV)/bin"
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto $(ARGS)

.PHONY: help demo test test-slow test-all test-gpu test-serve sweep lint site docs

help:
	@echo "make demo        compile a pretrained ResNet-18 and compare it with PyTorch"
	@echo "make test        run the tests, less the slow ones"
	@echo "make test-slow   run the slow ones: more cases, random programs and large models"
	@echo "make test-all    run both"
	@echo "make test-gpu    run both on real engines; fails without a GPU"
	@echo "make test-serve  run the Ray Serve example, cut off from the network"
	@echo "make sweep       compare every model of the sweep with eager, and write its page"
	@echo "make lint        check style, types, the direction of imports and the docs' links"
	@echo "make site        build the docs as a site, in site/"
	@echo "make docs        write the page that compares Paddle with PyTorch again"
	@echo "ARGS='...' is passed on to pytest or to the sweep"

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow

test-all: $(VENV)/installed-dev
	$(PYTEST)

test-gpu: $(VENV)/installed-dev
	$(PYTEST) --poros-executor=gpu

# In a network namespace of its own, which has the loopback alone.
test-serve: $(VENV)/installed-dev $(VENV)/installed-serve
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/python -m pytest tests/test_serve.py $(ARGS)

sweep: $(VENV)/installed-sweep
	$(BIN)/python -m graphs.models --page docs/supported-models.md $(ARGS)

lint: $(VENV)/installed-dev site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

site: $(VENV)/installed-dev
	$(BIN)/python -m mkdocs build --strict

docs: $(VENV)/installed-dev
	$(BIN)/python -m graphs.pairs

# The stem names an extra of pyproject.toml.
$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[$*]"
	touch "$@"

$(VENV)/bin/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or later is needed; name one with: make PYTHON=python3.11")'
	"$(PYTHON)" -m venv "$(VENV)"
