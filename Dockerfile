# slim: the gateway, the scheduler and the command line.
# worker: either kind of worker, for GPUs. With --build-arg EXTRA=cpu it has no torch, and runs on CPUs.
#
# The optional build secrets `ca-bundle` and `pip-conf` are for a network with its own certificates or package index.
# Neither is kept in a layer.

ARG IMAGE_PREFIX=
FROM ${IMAGE_PREFIX}library/python:3.12-slim AS python

# A wheel with the requirements and none of the code, so that a change to the code installs no dependency again.
FROM python AS requirements
WORKDIR /source
COPY pyproject.toml ./
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    touch README.md && pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY services services
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python AS slim-dependencies
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=from=requirements,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl
RUN useradd --uid 10001 --home-dir /cache foretype && install -d -o foretype -m 700 /cache /run/foretype
ENTRYPOINT ["foretype"]

FROM slim-dependencies AS slim
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --no-deps --force-reinstall /wheels/*.whl
# Models, packed weights and compiled kernels all go under the home folder.
ENV HOME=/cache FORETYPE_RUN_DIR=/run/foretype
USER 10001

FROM slim-dependencies AS worker
ARG EXTRA=worker
# Triton builds its launcher with a C compiler.
RUN if [ "$EXTRA" = worker ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi
RUN --mount=type=secret,id=ca-bundle,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=from=requirements,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRA]"
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --no-deps --force-reinstall /wheels/*.whl
# Some clusters, such as GKE's, mount the driver in /usr/local/nvidia without telling the linker.
ENV HOME=/cache FORETYPE_RUN_DIR=/run/foretype LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
