"""Records the decoder's operations as a table, once, so that a step costs one call instead of hundreds."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretype.kernels.backend import Capacity
from foretype.kernels.cpu import records
from foretype.kernels.cpu.attention import page_bytes
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.cpu.tile import INT8, STRIP
from foretype.kernels.cpu.vectors import LANES
from foretype.model.config import ModelConfig
from foretype.model.decoder import decode
from foretype.protocol.errors import StartupError


class Buffer(NamedTuple):
    array: NDArray[np.float32]
    width: int
    wanted_only: bool  # it holds only the rows whose logits are wanted


class Plan:
    def __init__(self, config: ModelConfig, weights: PackedWeights, capacity: Capacity) -> None:
        self._config = config
        self._weights = weights
        self._capacity = capacity
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}
        self._recorded: list[dict[str, int]] = []
        self.logits = decode(config, self).array[:, : config.vocab_size]
        products = [index for index, each in enumerate(self._recorded) if each["code"] == records.LINEAR]
        for index, operation in enumerate(self._recorded):
            following = bisect_right(products, index) % len(products)  # the last wraps round to the next step's first
            operation["next_product"] = products[following]
        fields = records.OPERATION.names or ()
        rows = [tuple(operation.get(name, 0) for name in fields) for operation in self._recorded]
        self.operations = np.array(rows, records.OPERATION)

    def embed(self) -> Buffer:
        x = self._buffer("residual", self._config.hidden, False)
        self._record(records.EMBED, x, x, **self._matrix("embed"))
        if not self._config.rope:
            self._record(records.EMBED, x, x, **self._matrix("positions"), by_position=True, add=True)
        return x

    def norm(self, x: Buffer, weight: str) -> Buffer:
        y = self._buffer("normed", x.width, x.wanted_only)
        scale = self._weights.address_of(weight)
        bias = self._weights.address_of(f"{weight}.bias")
        self._record(records.NORM, x, y, inputs=x.width, weight=scale, bias=bias, centered=self._config.centered_norm)
        return y

    def linear(self, x: Buffer, weight: str, add_to: Buffer | None = None) -> Buffer:
        matrix = self._matrix(weight)
        if not 0 <= x.width - matrix["inputs"] < STRIP:
            raise StartupError(f"the weight {weight} has {matrix['inputs']} inputs, which does not fit its layer")
        y = add_to or self._buffer("product", matrix["outputs"], x.wanted_only)
        if weight in ("embed", "head") and self._weights.address_of("screen") and not matrix["bias"]:
            self._multiply(x, y, **self._matrix("screen"), when=records.SCREENED)
            margins = self._weights.address_of("screen.margin")
            self._record(records.REFINE, x, y, **matrix, margins=margins, when=records.SCREENED)
            self._multiply(x, y, **matrix, when=records.UNSCREENED)
        else:
            self._multiply(x, y, **matrix, add=add_to is not None)
        return y

    def activated_linear(self, x: Buffer, weight: str) -> Buffer:
        matrix = self._matrix(weight)
        gated = self._config.gated
        width = matrix["outputs"] // 2 if gated else matrix["outputs"]
        y = self._buffer("activated", width, x.wanted_only)
        activation = records.SILU if self._config.activation == "silu" else records.GELU
        self._multiply(x, y, **matrix, activation=activation, gated=gated)
        return y

    def attend(self, qkv: Buffer, layer: int) -> Buffer:
        config = self._config
        y = self._buffer("attended", config.heads * config.head_dim, False)
        offset = layer * config.kv_heads * page_bytes(config.head_dim)
        norms = {name: self._weights.address_of(f"{layer}.{name}") for name in ("query_norm", "key_norm")}
        self._record(records.STORE_KV, qkv, qkv, layer_offset=offset, **norms)
        self._record(records.ATTEND, qkv, y, layer_offset=offset, window=config.windows[layer])
        return y

    def wanted(self, x: Buffer) -> Buffer:
        y = self._buffer(f"picked from {records.address(x.array)}", x.width, True)
        self._record(records.PICK, x, y, inputs=x.width)
        return y

    def _multiply(self, x: Buffer, y: Buffer, **fields: int) -> None:
        if fields["storage"] == INT8:
            quantized = self._buffer("quantized", x.width, x.wanted_only)
            self._record(records.QUANTIZE, x, quantized, inputs=x.width, when=fields.get("when", records.ALWAYS))
            x = quantized
        self._record(records.LINEAR, x, y, **fields)

    def _matrix(self, name: str) -> dict[str, int]:
        start, storage, outputs, inputs = self._weights.tensors[name]
        vectors = {
            "bias": self._weights.address_of(f"{name}.bias"),
            "scales": self._weights.address_of(f"{name}.scale"),
        }
        return {"weight": start, "storage": storage, "outputs": outputs, "inputs": inputs, **vectors}

    def _buffer(self, role: str, width: int, wanted_only: bool) -> Buffer:
        """Every layer reuses the same few buffers, which keeps them in cache."""
        key = (role, width, wanted_only)
        if key not in self._buffers:
            rows = self._capacity.step_tokens
            strips = -(-width // STRIP)
            stride = strips * STRIP + LANES  # an odd number of cache lines, so that rows fall into different cache sets
            array = records.aligned_zeros(rows * stride, np.float32).reshape(rows, stride)
            self._buffers[key] = Buffer(array, width, wanted_only)
        return self._buffers[key]

    def _record(self, code: int, x: Buffer, y: Buffer, **fields: int) -> None:
        self._recorded.append(
            {
                "code": code,
                "wanted_only": y.wanted_only,
                "source": records.address(x.array),
                "source_stride": x.array.strides[0],
                "target": records.address(y.array),
                "target_stride": y.array.strides[0],
                **fields,
            }
        )
