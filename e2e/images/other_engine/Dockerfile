# The local worker image, pointed at another of the engines that the nodes mount.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
ARG ENGINE_VERSION
USER 0
RUN echo /opt/engines/${ENGINE_VERSION}/lib/python3.11/site-packages > \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/engine.pth"
USER 1000:1000
