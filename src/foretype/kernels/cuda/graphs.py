"""Records a step's launches once, so that replaying them costs one call."""

from collections.abc import Callable

import torch
from torch import Tensor


class Recorder:
    """Record the largest step first: the graphs share their memory, and only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`run` must read its inputs from fixed addresses. A CPU has no graphs, and just calls it again."""
        if self._pool is None:
            return run
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles the kernels and sets cuBLAS up, neither of which can be recorded
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
