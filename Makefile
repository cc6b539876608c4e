PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
DIST ?= dist
# The oldest and the newest release of torch that the project claims.
TORCH_RELEASES := 2.4.0 2.16.0
# Later releases of these do not run under torch 2.4.
PINS := $(if $(filter torch==2.4.%,$(TORCH)),transformers==4.57.6 diffusers==0.35.2 peft==0.17.1)

PY := $(VENV)/bin/python
PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard core/pyproject.toml meta/pyproject.toml))
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
WHEELS := $(addprefix wheel-,$(notdir $(PACKAGES) $(PLUGINS)))
PYTEST := $(PY) -m pytest --numprocesses auto --dist loadfile

.PHONY: demo test test-cpu test-torches test-archs sanitize lint wheels cpu-wheels list-wheels list-torches install clean $(WHEELS)
.PHONY: test-clients test-clients-latest run-clients sdists index

demo: install
	$(PY) -m bnb_core doctor
	$(PY) examples/demo.py

test: lint install
	$(PYTEST) $(PYTEST_ARGS)

# The tests that need neither a GPU nor a CUDA plugin.
test-cpu: install
	$(PYTEST) -m 'not gpu and not wheels' $(PYTEST_ARGS)

test-torches: $(addprefix test-torch-,$(TORCH_RELEASES))

# Each release has an environment of its own. To get torch without NVIDIA's libraries, which take gigabytes,
# set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds.
test-torch-%:
	$(MAKE) test-cpu VENV=build/torch-$* TORCH=torch==$*

# The libraries that use bitsandbytes, in an environment of their own.
test-clients:
	$(MAKE) run-clients VENV=build/clients

test-clients-latest:
	rm -rf build/clients-latest
	$(MAKE) run-clients VENV=build/clients-latest RELEASES="sed 's/==.*//'"

# The install compiles nothing, since the clients import a small part of it. Their many processes share what they compile.
run-clients: $(VENV)/.clients
	PYTHONPATH=csrc $(PY) -m bnb_build.install
	PYTHONDONTWRITEBYTECODE= $(PY) -m pytest tests/clients $(PYTEST_ARGS)

# Needs a GPU and the CUDA toolkit's compute-sanitizer. The caching allocator would hide an overrun inside its blocks.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
MEMCHECK = $(SANITIZE) --tool memcheck --padding 256 $(PY) tests/backends/cuda/every_kernel.py
RACECHECK = $(SANITIZE) --tool racecheck $(PY) tests/backends/cuda/every_kernel.py
sanitize: install
	PYTHONPATH=tests $(MEMCHECK)
	PYTHONPATH=tests $(RACECHECK)

# Runs older architectures' PTX on this GPU, within their limits. tests/older_card.py says how.
ARCHS ?= 60 75 80 89
MULTIPROCESSORS ?= 14 28 170
AS_CARD = PYTHONPATH="$(CURDIR)/build/archs/$(1):$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" \
	BNB_CUDA_VERSION=12.6 BNB_TEST_CARD=$(1)/$(2)
ARCH_PLUGINS := $(addprefix build/archs/,$(ARCHS))
# Such as test-arch/75/28 and sanitize-arch/75.
ARCH_TESTS := $(foreach arch,$(ARCHS),$(addprefix test-arch/$(arch)/,$(MULTIPROCESSORS)))
ARCH_CHECKS := $(addprefix sanitize-arch/,$(ARCHS))
.PHONY: $(ARCH_PLUGINS) $(ARCH_TESTS) $(ARCH_CHECKS)
test-archs: $(ARCH_TESTS) $(ARCH_CHECKS)

# Triton compiles for the real GPU, so its tests would show nothing new.
$(ARCH_TESTS): test-arch/%: $(ARCH_PLUGINS)
	$(call AS_CARD,$(*D),$(*F)) $(PY) -m pytest -m gpu -k 'not triton' $(PYTEST_ARGS)

# every_kernel.py plans for two multiprocessors, whatever the card has.
$(ARCH_CHECKS): sanitize-arch/%: build/archs/%
	$(call AS_CARD,$*,2) $(MEMCHECK)
	$(call AS_CARD,$*,2) $(RACECHECK)

# CUDA 12.6 has all four architectures.
$(ARCH_PLUGINS): build/archs/%: install
	BNB_CUDA_ARCHS=$* $(PY) -m pip install --quiet --no-deps --upgrade --target $@ ./plugins/cu126

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy $(addsuffix /src,$(PACKAGES)) plugins/triton/src csrc

wheels: $(WHEELS)

$(WHEELS): wheel-%: $(VENV)/.build
	$(PY) -m build --wheel --outdir $(DIST) $(filter $* plugins/$*,$(PACKAGES) $(PLUGINS))

# The CPU plugin for every platform.
cpu-wheels: $(VENV)/.build
	for platform in $$($(PY) csrc/bnb_build/cpu/platforms.py); do BNB_CPU_PLATFORM=$$platform $(MAKE) wheel-cpu || exit; done

sdists: $(VENV)/.build
	for source in $(PACKAGES) $(PLUGINS); do $(PY) -m build --sdist --outdir $(DIST) $$source || exit; done

# Its links are relative, so $(DIST) can be moved or served as it is.
index: $(VENV)/.index
	@ls $(DIST) | grep -qE '\.(whl|tar\.gz)$$' || { echo "$(DIST) has no wheel or sdist. Run: make wheels sdists"; false; }
	rm -rf $(DIST)/index
	ls $(DIST) | grep -E '\.(whl|tar\.gz)$$' | $(PY) -m dumb_pypi.main --package-list - --title bnb-core \
		--packages-url ../../.. --output-dir $(DIST)/index --no-generate-timestamp --no-per-release-json

# What the workflow makes its matrices from.
list-wheels:
	@echo $(WHEELS:wheel-%=%)

list-torches:
	@echo $(TORCH_RELEASES)

# The plugins are rebuilt every time, which the build cache makes quick, so that they never lag behind the kernels.
install: $(VENV)/.dev
	PYTHONPATH=csrc $(PY) -m bnb_build.install

clean:
	rm -rf .venv build dist

$(VENV)/.build:
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet build
	touch $@

$(VENV)/.index: $(VENV)/.build
	$(PY) -m pip install --quiet dumb-pypi
	touch $@

# A torch for a GPU brings its own Triton, which PyPI's would overwrite.
$(VENV)/.dev: $(VENV)/.build requirements-dev.txt $(addsuffix /pyproject.toml,$(PACKAGES))
	$(PY) -m pip install '$(TORCH)' $(PINS) -r requirements-dev.txt $(addprefix --editable ./,$(PACKAGES))
	[ "$$(uname)" != Linux ] || $(PY) -c 'import triton' 2>/dev/null || $(PY) -m pip install triton
	touch $@

# axolotl asks for Python 3.12, which the parts that run here do not need. unsloth's upper limits bind the others.
RELEASES := cat
$(VENV)/.clients: $(VENV)/.build $(wildcard tests/clients/*.txt) $(addsuffix /pyproject.toml,$(PACKAGES))
	$(RELEASES) tests/clients/requirements.txt > $(VENV)/clients.txt
	$(RELEASES) tests/clients/requirements-alone.txt > $(VENV)/alone.txt
	$(PY) -m pip install --no-compile --no-deps --ignore-requires-python -r $(VENV)/alone.txt
	sed -nE 's/^Requires-Dist: ((datasets|transformers|trl)[!<>=][^;]*)$$/\1/p' \
		$(VENV)/lib/*/site-packages/unsloth-*/METADATA > $(VENV)/limits.txt
	$(PY) -m pip install --no-compile --no-warn-conflicts '$(TORCH)' -r $(VENV)/clients.txt -c $(VENV)/limits.txt \
		$(addprefix --editable ./,$(PACKAGES))
	touch $@
