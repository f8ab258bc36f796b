"""The decoder's operations as Triton kernels and torch products."""

import torch
from torch import Tensor
from torch.nn import functional

from foretype.kernels.cuda import attention, delta_net, experts, fused, products
from foretype.kernels.cuda.attention_splits import plan_splits
from foretype.kernels.cuda.inputs import StepView
from foretype.kernels.torch_model import TorchModel
from foretype.model.decoder import run_head, run_layers


def layers(model: TorchModel, cache: Tensor, step: StepView, received: Tensor) -> Tensor:
    """Queues `run_layers`. Neither this nor `head` waits for the device, so both can be recorded.

    `received` is the residual from a pipeline's previous stage. It may be overwritten.
    """
    return run_layers(model.config, _Operations(model, cache, step, received))


def head(model: TorchModel, residual: Tensor) -> Tensor:
    return run_head(model.config, _HeadOperations(model), residual)


class _HeadOperations:
    def __init__(self, model: TorchModel) -> None:
        self.model = model
        self.config = model.config

    def norm(self, x: Tensor, weight: str) -> Tensor:
        return fused.norm(x, self.model.weights[weight], self.model.weights.get(f"{weight}.bias"), self.config)

    def linear(self, x: Tensor, weight: str, add_to: Tensor | None = None) -> Tensor:
        bias = self.model.weights.get(f"{weight}.bias")
        if packed := self.model.packed.get(weight):
            in_fp8 = self.model.multiplies_in_fp8(weight)
            return self.model.add(add_to, products.linear(x, packed, bias, self.model.card, in_fp8))
        matrix = self.model.weights[weight]
        if add_to is not None and bias is None and not self.model.sum_over_ranks:
            return add_to.addmm_(x, matrix.T)
        return self.model.add(add_to, functional.linear(x, matrix, bias))


class _Operations(_HeadOperations):
    def __init__(self, model: TorchModel, cache: Tensor, step: StepView, received: Tensor) -> None:
        super().__init__(model)
        self.cache = cache
        self.step = step
        self._received = received
        self.tables = step.tables  # of the rows that are still computed
        self.split_plans = {
            window: [plan_splits(runs, step.positions, self.config, window) for runs in step.runs]
            for window in set(self.config.windows)
        }
        width = self.config.heads * self.config.head_dim
        # Zeros, as attention leaves padding rows alone.
        self.attended = torch.zeros(len(step.tokens), width, dtype=self.model.dtype, device=self.model.device)

    def embed(self) -> Tensor:
        x = self.model.rows("embed", self.step.tokens)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        return x if self.config.rope else x + self.model.rows("positions", self.step.positions)

    def received(self) -> Tensor:
        return self._received

    def activated_linear(self, x: Tensor, weight: str) -> Tensor:
        return fused.activate(self.linear(x, weight), self.config, self.model.weights.get(f"{weight}.gains"))

    def mix_experts(self, x: Tensor, layer: int, add_to: Tensor) -> Tensor:
        assert self.config.experts
        if not len(x):
            return add_to
        routing = experts.route(self.linear(x, f"{layer}.router"), self.tables, self.config.experts)

        def multiply(rows: Tensor, name: str) -> Tensor:
            in_fp8 = self.model.multiplies_in_fp8(name)
            return products.grouped_linear(rows, self.model.matrix(name), routing.groups, self.model.card, in_fp8)

        inner = fused.activate(multiply(x, f"{layer}.experts.up"), self.config)
        return self.model.add(add_to, experts.combine(multiply(inner, f"{layer}.experts.down"), routing))

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        cache = self.cache[:, self.config.index_in_cache(layer)]
        query_norm = self.model.weights.get(f"{layer}.query_norm")
        key_norm = self.model.weights.get(f"{layer}.key_norm")
        window = self.config.windows[layer]
        fused.rotate_and_store(qkv, cache, self.step, self.config, self.model.rotary.get(window), query_norm, key_norm)
        for plan in self.split_plans[window]:
            attention.attend(qkv, cache, self.attended, self.step, self.config, plan, self.model.has_fp8)
        return self.attended

    def recur(self, inputs: Tensor, rates: Tensor, layer: int) -> Tensor:
        return delta_net.recur(self.model, self.model.state_lines(self.cache), self.step, inputs, rates, layer)

    def gate(self, x: Tensor, logits: Tensor, function: str) -> Tensor:
        return fused.gate(x, logits, function)

    def wanted(self, x: Tensor) -> Tensor:
        if self.config.experts:
            self.tables = self.step.tables.index_select(0, self.step.wanted)
        return x.index_select(0, self.step.wanted)
