# slim: the gateway, the scheduler and the command line.
# worker: either kind of worker, for GPUs. With --build-arg EXTRA=cpu it has no torch, and runs on CPUs.

FROM python:3.12-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY services services
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim AS slim
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl \
    && useradd --uid 10001 --home-dir /cache foretype \
    && install -d -o foretype -m 700 /cache /run/foretype
# Models, packed weights and compiled kernels all go under the home folder.
ENV HOME=/cache FORETYPE_RUN_DIR=/run/foretype
USER 10001
ENTRYPOINT ["foretype"]

FROM slim AS worker
ARG EXTRA=worker
USER root
# Triton builds its launcher with a C compiler.
RUN if [ "$EXTRA" = worker ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi \
    && pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRA]"
# Some clusters, such as GKE's, mount the driver here without telling the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
