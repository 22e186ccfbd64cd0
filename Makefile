PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

EXTRAS := dask,documents,local,mcp,otel,parquet,postgres,sandbox,serve
MERMAID := mermaid-13.0.0
DEMO_MODEL ?= ibm-granite/granite-4.0-350m

# A strict editable install links each file, so it is redone when the list of files changes.
SOURCES := $(shell find app data modules optimizers runtime signatures \
	-type f -not -path '*/__pycache__/*' | sort | cksum | cut -d ' ' -f 1)
INSTALLED := $(VENV)/.installed-$(SOURCES)

# Many tests start a process, and without cached bytecode each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-model test-installed test-lowest docs reference schema lint pins clean

install: $(INSTALLED)

demo: install
	$(BIN)/python examples/atlas.py $(DEMO_MODEL)

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal --cov

test-model: install
	$(BIN)/pytest -q -m real_model

test-installed: install
	$(BIN)/pytest -q -m installed

# The tests, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install --quiet --python build/lowest --resolution lowest-direct ".[$(EXTRAS)]"
	$(BIN)/uv pip install --quiet --python build/lowest --requirement pyproject.toml --extra dev
	build/lowest/bin/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

docs: install build/docs/$(MERMAID).tgz
	$(BIN)/python scripts/write_reference.py --check
	$(BIN)/zensical build --clean --strict
	tar -xzOf build/docs/$(MERMAID).tgz package/dist/mermaid.min.js > build/docs/site/mermaid.min.js

reference: install
	$(BIN)/python scripts/write_reference.py

schema: install
	$(BIN)/python -c 'from stratagem.artifact.format import json_schema; \
		print(json_schema(), end="")' > docs/artifact.schema.json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stratagem
	$(BIN)/lint-imports

pins:
	rm -rf build/pins
	$(PYTHON) -m venv build/pins
	build/pins/bin/python -m pip install --quiet ".[$(EXTRAS),dev]"
	build/pins/bin/python -m pip list --format=freeze \
		--exclude stratagem --exclude pip --exclude setuptools > constraints.txt

clean:
	rm -rf $(VENV) build out *.egg-info

build/docs/$(MERMAID).tgz:
	@mkdir -p build/docs
	npm pack --silent --pack-destination build/docs $(subst -,@,$(MERMAID))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Stratagem needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$(EXTRAS),dev]" --config-settings editable_mode=strict
	@rm -f $(VENV)/.installed-*
	@touch $@
