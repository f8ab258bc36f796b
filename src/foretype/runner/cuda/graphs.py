"""Records a step's launches once, so that replaying them costs one call."""

from collections.abc import Callable

import torch

# Up to a few hundred rows a step's time goes into reading the weights, and padding is nearly free. Beyond that it is
# paid for, so the buckets stay close.
_SMALL_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
SMALL_STEP = _SMALL_BUCKETS[-1]


def buckets(most_rows: int) -> list[int]:
    """The numbers of rows that graphs are recorded for."""
    sizes = [size for size in _SMALL_BUCKETS if size < most_rows]
    size = SMALL_STEP + 64
    while size < most_rows:
        sizes.append(size)
        size += max(1 << size.bit_length() - 4, 64)  # eight for each doubling, so padding is an eighth at most
    return [*sizes, most_rows]


class Recorder:
    """Record the largest step first: the graphs share their memory, and only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        if self._is_gpu:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)  # one for all graphs, as memory is only reused within a stream

    def warm_up(self, run: Callable[[], None]) -> None:
        """Compiles kernels and sets cuBLAS and NCCL up, none of which can be recorded.

        Do it for every run before recording any, so that its memory is given back before the graphs take theirs.
        """
        if self._is_gpu:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                run()
            torch.cuda.synchronize()

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` must read and write at fixed addresses. A CPU has no graphs, and just calls it again."""
        if not self._is_gpu:
            return run
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            run()
        replay: Callable[[], None] = graph.replay
        return replay
