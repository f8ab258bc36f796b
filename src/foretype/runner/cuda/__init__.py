"""The runner for NVIDIA GPUs, which queues the next step while the last one runs."""
