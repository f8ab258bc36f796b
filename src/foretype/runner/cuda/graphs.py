"""Records a step's launches once, so that replaying them costs one call."""

from collections.abc import Callable

import torch

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
SMALL_STEP = 256  # rows, up to which every step is replayed
_ROWS_PER_SEQUENCE = 4  # that the largest graph has for a full batch: the latest token, and a draft
_PROMPT_ROWS_PER_SAMPLE = 8


def buckets(step_tokens: int, sequences: int) -> list[int]:
    """The numbers of rows that graphs are recorded for."""
    largest = min(step_tokens, max(SMALL_STEP, _ROWS_PER_SEQUENCE * sequences), _BUCKETS[-1])
    return [bucket for bucket in _BUCKETS if bucket < largest] + [largest]


def is_mostly_prompt(rows: int, wanted: int) -> bool:
    """Such a step is not replayed, as a graph computes logits for all its rows."""
    return rows > SMALL_STEP and rows > _PROMPT_ROWS_PER_SAMPLE * wanted


class Recorder:
    """Record the largest step first: the graphs share their memory, and only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        if self._is_gpu:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)  # one for all graphs, as memory is only reused within a stream

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` must read and write at fixed addresses. A CPU has no graphs, and just calls it again."""
        if not self._is_gpu:
            return run
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # compiles the kernels and sets cuBLAS up, neither of which can be recorded
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            run()
        replay: Callable[[], None] = graph.replay
        return replay
