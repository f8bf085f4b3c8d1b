# The engine's own image, plus omni-worker, Mooncake and the clients of model stores.
# Build from the repository's root:
#   docker build -f worker_image/Dockerfile .
# For another engine version, add --build-arg BASE_IMAGE=vllm/vllm-omni:v0.32.0rc1.
ARG BASE_IMAGE=vllm/vllm-omni:v0.30.0
ARG BUILD_IMAGE=python:3.12-slim-bookworm

FROM ${BUILD_IMAGE} AS wheel
WORKDIR /src
COPY requirements/build.txt .
RUN python3 -m pip install --no-cache-dir --require-hashes -r build.txt && touch README.md
COPY pyproject.toml .
COPY worker_image/omni_worker worker_image/omni_worker
RUN python3 -m hatchling build --target wheel

FROM ${BASE_IMAGE}
# Which build of Mooncake suits the base image: cuda13, cuda12 or cpu.
ARG MOONCAKE=cuda13
ARG PIP_BREAK_SYSTEM_PACKAGES=1
USER 0
# A pod may write only to /tmp, under a uid that /etc/passwd may not know.
ENV HOME=/tmp USER=omni NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
WORKDIR /tmp
ENTRYPOINT ["omni-worker"]
# Mooncake links against these even when it uses TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
# --no-deps leaves the engine's pins alone: it already has all that Mooncake and omni-worker import.
# Every build of Mooncake installs the same module, so one that the base image has must go first.
COPY requirements/mooncake-${MOONCAKE}.txt /tmp/mooncake.txt
RUN python3 -m pip uninstall --yes --quiet \
        mooncake-transfer-engine mooncake-transfer-engine-cuda13 mooncake-transfer-engine-non-cuda \
    && python3 -m pip install --no-cache-dir --no-deps --require-hashes -r /tmp/mooncake.txt
COPY requirements/worker.txt /tmp/worker.txt
RUN python3 -m pip install --no-cache-dir --no-deps --require-hashes -r /tmp/worker.txt
# A pod's root is read-only, so every process would compile each module that has no bytecode again.
# Some packages ship files that are not valid Python, which fail here and are never imported.
RUN python3 -c 'import compileall, site; [compileall.compile_dir(each, quiet=2, workers=0) for each in site.getsitepackages()]'
COPY --from=wheel /src/dist /tmp/dist
RUN python3 -m pip install --no-cache-dir --no-index --no-deps /tmp/dist/*.whl
RUN python3 -m omni_worker.engine.inspection \
    || echo "The models could not be inspected here, so each new pod will do that." >&2
USER 1000:1000
