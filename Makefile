# `make suites` and `make test` set up .venv first, with the versions of requirements.lock.
PYTHON ?= python3
EXTRAS ?= test
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

comma := ,
INSTALLED := .venv/installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: suites test writers lint setup lock

suites: $(INSTALLED)
	$(BIN)/pytest suites/ -n auto $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest tests/ -n auto --dist loadfile $(ARGS)

# The quantizers pin other versions of our libraries, so they get an environment of their own.
writers:
	$(PYTHON) -m venv build/writers
	build/writers/bin/pip install --quiet --editable ".[test,models]" llmcompressor nvidia-modelopt auto-round
	build/writers/bin/pytest tests/writers $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

setup: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): $(BIN)/pip pyproject.toml requirements.lock CMakeLists.txt $(shell find csrc -type f)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint requirements.lock --editable ".[lint,$(EXTRAS)]"
	touch $@

# Pins what .venv holds. Set it up with every extra first.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+[a-z0-9.]+$$//' > requirements.lock
