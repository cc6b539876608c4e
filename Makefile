PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
DIST ?= dist

PY := $(VENV)/bin/python
PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard core/pyproject.toml meta/pyproject.toml))
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
WHEELS := $(addprefix wheel-,$(notdir $(PACKAGES) $(PLUGINS)))

.PHONY: demo test lint wheels install clean $(WHEELS)

demo: install
	$(PY) -m bnb_core doctor
	$(PY) examples/demo.py

test: lint install
	$(PY) -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy $(addsuffix /src,$(PACKAGES)) csrc

wheels: $(WHEELS)

$(WHEELS): wheel-%: $(VENV)/.build
	$(PY) -m build --wheel --outdir $(DIST) $(filter $* plugins/$*,$(PACKAGES) $(PLUGINS))

# The plugin is rebuilt every time, which the build cache makes quick, so that it never lags behind the kernels.
install: $(VENV)/.dev
	PYTHONPATH=csrc $(PY) -m bnb_build.install

clean:
	rm -rf .venv build dist

$(VENV)/.build:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet build
	touch $@

$(VENV)/.dev: $(VENV)/.build requirements-dev.txt $(addsuffix /pyproject.toml,$(PACKAGES))
	$(PY) -m pip install '$(TORCH)' -r requirements-dev.txt $(addprefix --editable ./,$(PACKAGES))
	touch $@
