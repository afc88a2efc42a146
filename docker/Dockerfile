# From the repository's root:
#
#   docker build -f docker/Dockerfile -t REGISTRY/afterpod:0.2.0 .
#
# BASE is any image with sh and Python 3.11 or later, its venv module included.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG PIP_INDEX_URL
WORKDIR /src
COPY . .
RUN sh docker/install

FROM ${BASE}
COPY --from=build /opt/afterpod /opt/afterpod
ENV PATH=/opt/afterpod/bin:/usr/local/bin:/usr/bin:/bin AFTERPOD_ARCHIVE=/archive
# A read-only root filesystem cannot cache bytecode, so compile the modules that afterpod imports.
RUN afterpod --help >/dev/null \
    && python -c "import afterpod.cli.in_pod, kubernetes.client.rest, kubernetes.config" \
    && python -c "import afterpod.server.front, afterpod.server.keys, afterpod.server.listener" \
    && mkdir -m 2750 /archive && chown 65532:65532 /archive
USER 65532:65532
# The Forward port and the metrics port.
EXPOSE 24224 9464
ENTRYPOINT ["afterpod"]
CMD ["run"]
