"""The decoder's operations as Triton kernels and torch products."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from foretype.engine.decoder import decode
from foretype.engine.sampler import Draw, Drawn
from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cuda import attention, fused, int8, sampling
from foretype.kernels.cuda.graphs import Recorder
from foretype.kernels.cuda.inputs import SMALL_STEP, StepInputs, StepView, buckets
from foretype.kernels.torch_model import TorchModel
from foretype.kv.memory import BlockMemory

_PROGRAMS_IN_INTERPRETER = 8  # few, but enough that small steps are split there too


class CudaBackend:
    def __init__(self, model: TorchModel, memory: BlockMemory, capacity: Capacity, graphs: bool) -> None:
        self.model, self.memory, self.layout = model, memory, model.layout
        self.name = "cuda" if graphs else "cuda-without-graphs"
        self.cache = model.cache_in(memory)
        self.programs = _PROGRAMS_IN_INTERPRETER
        if model.device.type == "cuda":
            self.programs = 2 * torch.cuda.get_device_properties(model.device).multi_processor_count
        self._graphs: dict[int, Callable[[], Tensor]] = {}
        with model.computing():
            self._inputs, recorder = StepInputs(capacity, model.device), Recorder(model.device)
            for bucket in reversed(buckets(capacity.step_tokens) if graphs else ()):
                nothing = self._inputs.fill([], attention.run_tokens(model.config, is_large=False), bucket)
                self._graphs[bucket] = recorder.record(partial(self._run, nothing))

    def forward(self, spans: Sequence[Span], draws: Sequence[Draw] = ()) -> Tensor:
        rows = sum(len(span.tokens) for span in spans)
        bucket = min((bucket for bucket in self._graphs if bucket >= rows), default=0)
        with self.model.computing():
            step = self._inputs.fill(spans, attention.run_tokens(self.model.config, rows > SMALL_STEP), bucket)
            return self._graphs[bucket]()[: sum(span.wanted for span in spans)] if bucket else self._run(step)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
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
        return decode(self.model.config, _Step(self, step))


class _Step:
    def __init__(self, backend: CudaBackend, step: StepView) -> None:
        self.backend, self.model, self.config, self.step = backend, backend.model, backend.model.config, step
        width = self.config.heads * self.config.head_dim
        # Zeros, as attention leaves padding rows alone.
        self.attended = torch.zeros(len(step.tokens), width, dtype=self.model.dtype, device=self.model.device)

    def embed(self) -> Tensor:
        x = self.model.rows("embed", self.step.tokens)
        return x if self.config.rope else x + self.model.rows("positions", self.step.positions)

    def norm(self, x: Tensor, weight: str) -> Tensor:
        return fused.norm(x, self.model.weights[weight], self.model.weights.get(f"{weight}.bias"), self.config)

    def linear(self, x: Tensor, weight: str, add_to: Tensor | None = None) -> Tensor:
        matrix, bias, scales = (self.model.weights.get(weight + part) for part in ("", ".bias", ".scale"))
        assert matrix is not None
        if scales is not None:
            return self.model.add(add_to, int8.linear(x, matrix, scales, bias))
        if add_to is not None and bias is None and not self.model.sum_over_ranks:
            return add_to.addmm_(x, matrix.T)
        return self.model.add(add_to, functional.linear(x, matrix, bias))

    def activated_linear(self, x: Tensor, weight: str) -> Tensor:
        return fused.activate(self.linear(x, weight), self.config)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        cache, config = self.backend.cache[:, layer], self.config
        norms = [self.model.weights.get(f"{layer}.{name}") for name in ("query_norm", "key_norm")]
        fused.rotate_and_store(qkv, cache, self.step, config, self.model.rotary, norms)
        attention.attend(qkv, cache, self.attended, self.step, config, config.windows[layer], self.backend.programs)
        return self.attended

    def wanted(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.wanted)
