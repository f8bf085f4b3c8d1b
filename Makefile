# Every target installs what it lacks, into .venv and .local. See docs/development.md.
PYTHON ?= python3
VENV := .venv/.installed
RUN := .venv/bin/python -m
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.local/tools/bin:$(PATH)
ENGINE_VERSIONS = $(shell .venv/bin/python -c 'from omni_worker.contract.engines import RELEASES; print(*RELEASES)')
# ENGINE_PYTHON names a Python that already has the engine and this project, so that nothing is installed.
CUDA_PYTHON = $(or $(ENGINE_PYTHON),$(RUN) e2e.gpu.install)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-gpu lint up down images generate bench-connector bench-operator bench-requests bench-router bench-start bench-start-gpu bench-streams review-engine soak

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{printf "%-16s %s\n", $$1, $$2}'

demo: $(VENV) ## Start a local cluster, install the operator and get speech from a pipeline
	@$(RUN) e2e.demo

test: $(VENV) ## Lint, types and every test; or some of them, with ONLY="unit scenarios"
	@$(RUN) e2e.suite $(ONLY)

test-gpu: $(if $(ENGINE_PYTHON),,$(VENV)) ## The worker and the engine on this machine's GPU, with no cluster
	@$(CUDA_PYTHON) -m e2e.gpu --model="$(MODEL)" $(ARGS)

lint: $(VENV) ## Lint, formatting, types and import rules
	@$(RUN) e2e.suite lint

up: $(VENV) ## Start the local cluster with the operator, or bring it up to date with the source
	@$(RUN) e2e.cluster up

down: $(VENV) ## Remove the local cluster
	@$(RUN) e2e.cluster down

images: $(VENV) ## Build the operator's image and a worker for each engine version, and push them if REGISTRY is set
	@$(RUN) e2e.images --registry="$(REGISTRY)" --tag="$(TAG)" --engine-image="$(ENGINE_IMAGE)" --mooncake="$(MOONCAKE)" \
		$(if $(ENGINE_VERSION),--engine-version="$(ENGINE_VERSION)") --platform="$(or $(PLATFORM),linux/amd64)"

generate: $(VENV) ## Write the catalog, the CRDs, the API reference and deploy/
	@$(RUN) e2e.cluster tools
	for version in $(ENGINE_VERSIONS); do \
		OMNI_TEST_ENGINE=$$version $(RUN) e2e.engine python -m omni_operator.catalog.generate || exit; done
	$(RUN) omni_operator.api.generate

review-engine: $(VENV) ## List what the engine's RELEASE changes for us, such as RELEASE=0.32.0rc1 SINCE=0.30.0
	@$(RUN) e2e.review "$(RELEASE)" $(if $(SINCE),--since="$(SINCE)")

bench-connector: $(VENV) ## Measure the connector against the engine's own
	@$(RUN) e2e.engine python -m benchmarks.connector $(ARGS)

bench-operator: $(VENV) ## Measure the operator on a real control plane
	@$(RUN) benchmarks.operator $(ARGS)

bench-requests: $(VENV) ## Measure the API guard, and what overload and bad requests cost other callers
	@$(RUN) e2e.engine python -m benchmarks.api_requests $(ARGS)

bench-router: $(VENV) ## Measure the router against a Service and HAProxy
	@$(RUN) benchmarks.router.install
	@$(RUN) e2e.engine python -m benchmarks.router $(ARGS)

bench-start: $(VENV) ## Measure a start against the bare engine's, and a restart
	@$(RUN) e2e.engine python -m benchmarks.start --sandboxed $(ARGS)

bench-start-gpu: $(if $(ENGINE_PYTHON),,$(VENV)) ## The same on this machine's GPU, with a cold and a warm compile cache
	@$(CUDA_PYTHON) -m benchmarks.start --gpu $(ARGS)

bench-streams: $(if $(ENGINE_PYTHON),,$(VENV)) ## Streams that this machine's GPU holds in real time, in each layout
	@$(CUDA_PYTHON) -m benchmarks.streams $(ARGS)

soak: $(VENV) ## The long tests, then the real engine through planned changes and faults
	@$(RUN) e2e.suite --soak $(ONLY); long=$$?; $(RUN) e2e.soak && exit $$long

# pip installs only uv, from its entry in the lock, and uv the rest.
$(VENV): pyproject.toml requirements/dev.txt
	@echo "... Installing the development environment" >&2
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@sed -n '/^uv==/,/[^\\]$$/p' requirements/dev.txt > .venv/uv.txt
	@.venv/bin/pip install --quiet --disable-pip-version-check --require-hashes -r .venv/uv.txt
	@.venv/bin/uv pip install --quiet --python .venv --compile-bytecode --require-hashes -r requirements/dev.txt
	@.venv/bin/uv pip install --quiet --python .venv --no-deps --editable .
	@touch $@
