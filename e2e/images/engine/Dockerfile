# Takes the place of the engine's official image on the local cluster. The engine itself is not in it:
# the nodes mount every version at /opt/engines in every container, so that no build or import copies 3 GB.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN echo /opt/engines/v0.30/lib/python3.11/site-packages > \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/engine.pth"
COPY vllm-omni /usr/local/bin/
# As CPU_VARIABLES in e2e/engine/sandbox.py, which says why.
ENV GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind \
    VLLM_ENABLE_V1_MULTIPROCESSING=0
