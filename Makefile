# Every target sets up the environment that it needs. Pass flags as ARGS="...".

# Resolved outside the checkout, where pyenv does not apply .python-version: only Ray needs that.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
BIN := .venv/bin
UV := $(BIN)/uv
VERSION_CHECK := -c 'import sys; sys.exit(sys.version_info < (3, 12))'

# Unlike pip, uv installs no bytecode. If Python cannot cache it, each start recompiles torch.
unexport PYTHONDONTWRITEBYTECODE

# The versions in CUDA images. Triton 3.6's interpreter fails on NumPy 2.4.
OLDEST_PYTHON := 3.12
OLDEST_PACKAGES := 'torch==2.11.*' 'transformers==5.17.*' 'numpy<2.4'

# $(1) is the Python version, and $(2) the requirements. The environment is created in the
# target's directory.
# PYENV_VERSION makes pyenv's shims expose that version to uv.
define create-environment
	PYENV_VERSION=$(1) $(UV) venv --clear --python $(1) $(@D)
	$(UV) pip install --python $(@D) $(2)
	touch $@
endef

.PHONY: serve setup test test-clients test-gpu test-install test-oldest test-ray soak lint bench check-deploy

serve: .venv/.installed
	$(BIN)/counterpoint serve $(ARGS)

setup: .venv/.installed-dev

test: .venv/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

# LangChain, LiteLLM, guidellm, lm-evaluation-harness and schemathesis, kept out of .venv.
test-clients: .venv-clients/.installed
	.venv-clients/bin/python -m pytest tests/clients $(ARGS)

# Runs the GPU backend's and runner's tests on a GPU. `make test` runs them in Triton's interpreter.
test-gpu: .venv/.installed-dev
	TRITON_INTERPRET=0 $(BIN)/python -m pytest tests/backends/test_cuda_backend.py tests/runner $(ARGS)

# Installs the wheel, and HEAD by a git+file URL, on the latest Python outside the checkout.
test-install: .venv/.installed-dev
	$(BIN)/python -m pytest deploy/checks/test_install.py $(ARGS)

# test_gpu_check.py is a CPU dry run of the GPU check.
test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest tests/models tests/backends tests/runner tests/benchmarks/test_gpu_check.py $(ARGS)

# Ray listens on every interface, so it runs in a network namespace that has only loopback.
test-ray: .venv-ray/.installed
	RAY_USAGE_STATS_ENABLED=0 unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' \
		sh .venv-ray/bin/python -m pytest deploy/checks/test_ray.py $(ARGS)

# Takes minutes. SOAK_REQUESTS and SOAK_SEED set the request count and the random seed.
soak: .venv/.installed-dev
	$(BIN)/python -m pytest tests/soak -s $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.run $(ARGS)

# Takes minutes, and needs prometheus, promtool, docker-compose and kubectl on the PATH.
check-deploy: .venv/.installed-dev test-ray
	$(UV) pip install --python .venv -e '.[deploy-checks]'
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest deploy/checks --ignore deploy/checks/test_ray.py

# An existing .venv is kept, unless its Python is too old.
$(UV):
	@$(BIN)/python $(VERSION_CHECK) 2>/dev/null || "$(PYTHON)" $(VERSION_CHECK) || \
		{ echo "Counterpoint needs Python 3.12 or newer: try make PYTHON=python3.15"; exit 1; }
	@$(BIN)/python $(VERSION_CHECK) 2>/dev/null || "$(PYTHON)" -m venv --clear .venv
	$(BIN)/python -m pip install uv

.venv/.installed: pyproject.toml | $(UV)
	$(UV) pip install --python .venv -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(UV) pip install --python .venv -e '.[dev]'
	touch $@

.venv-clients/.installed: pyproject.toml | $(UV)
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) -e '.[clients]'
	touch $@

.venv-oldest/.installed: pyproject.toml Makefile | $(UV)
	$(call create-environment,$(OLDEST_PYTHON),-e '.[dev]' $(OLDEST_PACKAGES))

.venv-ray/.installed: pyproject.toml .python-version | $(UV)
	$(call create-environment,$(shell cat .python-version),-e '.[dev]' -e '.[ray]')
