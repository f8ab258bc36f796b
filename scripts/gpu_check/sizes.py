"""How large the timed model and its load are."""

from typing import Any, NamedTuple

import torch

from gpu_check.report import Report, Skipped

WORKER_SHARE = 0.42  # of the free memory, for each of two workers
_WORKER_FIXED_BYTES = 3_200_000_000  # the embeddings, and the workspace that a worker keeps out of its pool
_WORKER_LAYER_BYTES = 165_000_000  # a layer's weights, and its KV for every client's longest request


class Size(NamedTuple):
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    worker_settings: dict[str, Any]
    step_tokens: int  # of a large step
    context: int  # the cached tokens of an editor
    tails: tuple[int, ...]  # the new tokens after those, in rising order
    editors: tuple[int, ...]  # in one step
    draft_tokens: int
    clients: int
    requests_each: int
    prompt_tokens: range
    new_tokens: range
    handoff_tokens: int
    matrix_side: int
    copy_bytes: int
    runs: int  # of whatever is timed


FULL = Size(  # the shape of Qwen2.5-Coder-1.5B
    vocabulary=151_936,
    hidden=1536,
    intermediate=8960,
    layers=28,
    heads=12,
    kv_heads=2,
    worker_settings={},  # workers size themselves, as they would for a user
    step_tokens=2048,
    context=3500,
    tails=(2, 8, 32, 100, 250, 300),
    editors=(1, 32, 256),
    draft_tokens=3,
    clients=32,
    requests_each=3,
    prompt_tokens=range(512, 2049),
    new_tokens=range(8, 49),
    handoff_tokens=4064,
    matrix_side=8192,
    copy_bytes=1 << 30,
    runs=15,
)
SMALL = Size(
    vocabulary=320,
    hidden=32,
    intermediate=48,
    layers=1,
    heads=2,
    kv_heads=1,
    worker_settings={"step_tokens": 8, "max_running": 2, "kv_cache_tokens": 1024},
    step_tokens=8,
    context=12,
    tails=(2, 3),
    editors=(1, 2),
    draft_tokens=1,
    clients=2,
    requests_each=1,
    prompt_tokens=range(4, 9),
    new_tokens=range(2, 4),
    handoff_tokens=34,
    matrix_side=64,
    copy_bytes=1 << 20,
    runs=1,
)


def layers_that_fit(free_bytes: int) -> int:
    room = int(WORKER_SHARE * free_bytes) - _WORKER_FIXED_BYTES
    return min(max(room // _WORKER_LAYER_BYTES, 0), FULL.layers)


def choose_size(report: Report) -> Size:
    """A smaller card gets fewer layers of the same shape."""
    if report.small:
        return SMALL
    free_bytes, _ = torch.cuda.mem_get_info(0)
    layers = layers_that_fit(free_bytes)
    if not layers:
        raise Skipped(f"two workers do not fit in the {free_bytes / 1e9:.1f} GB that are free")
    report.note("model", f"{layers} of {FULL.layers} layers, for {free_bytes / 1e9:.1f} GB free", layers=layers)
    return FULL._replace(layers=layers)
