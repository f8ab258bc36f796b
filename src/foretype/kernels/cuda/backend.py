"""The decoder's operations as Triton kernels and torch products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cuda import attention, operations, sampling
from foretype.kernels.cuda.graphs import Recorder
from foretype.kernels.cuda.inputs import SMALL_STEP, StepInputs, StepView, buckets
from foretype.kernels.sampler import Sample, SampleRequest
from foretype.kernels.torch_model import TorchModel
from foretype.kv.memory import BlockMemory


class CudaBackend:
    def __init__(self, model: TorchModel, memory: BlockMemory, capacity: Capacity, graphs: bool) -> None:
        self.model, self.memory, self.layout = model, memory, model.layout
        self.name = "cuda" if graphs else "cuda-without-graphs"
        self.cache = model.cache_in(memory)
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        with model.computing():
            self._inputs, recorder = StepInputs(capacity, model.device), Recorder(model.device)
            for bucket in reversed(buckets(capacity.step_tokens) if graphs else ()):
                nothing = self._inputs.fill([], attention.run_tokens(model.config, is_large=False), bucket)
                self._graphs[bucket] = recorder.record(partial(self._run, nothing))

    def forward(self, spans: Sequence[Span], draws: Sequence[SampleRequest] = ()) -> Tensor:
        rows = sum(len(span.tokens) for span in spans)
        bucket = min((bucket for bucket in self._graphs if bucket >= rows), default=0)
        with self.model.computing():
            step = self._inputs.fill(spans, attention.run_tokens(self.model.config, rows > SMALL_STEP), bucket)
            return self._graphs[bucket]()[: sum(span.wanted for span in spans)] if bucket else self._run(step)

    def sample(self, logits: Tensor, draws: Sequence[SampleRequest]) -> list[Sample]:
        with self.model.computing():
            if draws:
                return sampling.sample(logits, draws)
            if self.model.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            return []

    def copy_block(self, source: int, target: int) -> None:
        self.memory.copy(source, target)

    def interrupt(self) -> None:
        """What has been launched runs to its end."""

    def _run(self, step: StepView) -> Tensor:
        return operations.forward(self.model, self.cache, step)
