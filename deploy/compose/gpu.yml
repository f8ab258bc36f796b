# docker compose -f docker-compose.yml -f deploy/compose/gpu.yml up
#
# CUDA IPC needs both workers in one PID namespace, with one /dev/shm, and each able to see the other's card.
# Replicas share one definition, and so one card. For another card, copy a worker's entry with another FORETYPE_DEVICE.
# Workers on one card take turns unless MPS runs; see docs/gpu.md.

x-gpu-worker: &gpu-worker
  build: {args: {EXTRA: worker}}
  pid: service:namespaces
  ipc: service:namespaces
  environment:
    FORETYPE_BACKEND: cuda
    FORETYPE_DEVICE: "0"
    FORETYPE_GPU_MEMORY_FRACTION: ${FORETYPE_GPU_MEMORY_FRACTION:-0.45}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu, compute, utility]}]

services:
  namespaces:  # only holds them, so that either worker can restart
    build: {context: ., target: slim, args: {IMAGE_PREFIX: "${FORETYPE_IMAGE_PREFIX:-}"}}
    entrypoint: [sleep, infinity]
    init: true
    ipc: shareable
    shm_size: 2gb
    restart: unless-stopped

  prefill-worker: *gpu-worker
  decode-worker: *gpu-worker
