"""Records the decoder's operations as a table, once, so that a step costs one call instead of hundreds."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretype.kernels.backend import Capacity
from foretype.kernels.cpu import formats, records
from foretype.kernels.cpu.formats import FORMATS, LANES, ROTATION, STRIP, Format
from foretype.kernels.cpu.layout import AMX_ROWS, BAND_ROWS
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.cpu.strips import REST
from foretype.model.config import ModelConfig
from foretype.model.decoder import decode
from foretype.model.rope import rotary_tables
from foretype.model.tensor_names import expected_shape, expert_name
from foretype.protocol.errors import StartupError

_ACTIVATIONS = {"silu": records.SILU, "gelu_tanh": records.GELU_TANH, "gelu": records.GELU, "sigmoid": records.SIGMOID}
_CAN_ROUND = (records.NORM, records.MERGE, records.PICK, records.GATE)  # what they write, as a product needs it
_TABLES = {
    formats.BFLOAT16: records.BFLOAT16_TABLE,
    formats.FLOAT16: records.FLOAT16_TABLE,
    formats.FLOAT32: records.FLOAT32_TABLE,
    formats.INT8_BY_16: records.INT8_TABLE,
    **dict.fromkeys(formats.CODES_BY_16, records.CODES_TABLE),
}


class Buffer(NamedTuple):
    array: NDArray[np.float32]
    width: int
    wanted_only: bool  # it holds only the rows whose logits are wanted
    copies: int = 1  # of each of those rows; among the experts, one for each choice
    is_one_number: bool = False  # in each row; the rest of its width is padding


class Plan:
    def __init__(self, config: ModelConfig, weights: PackedWeights, capacity: Capacity, page_bytes: int) -> None:
        self._config = config
        self._weights = weights
        self._capacity = capacity
        self._page_bytes = page_bytes
        self._routines: list[str | None] = []  # that each operation calls
        self._rounded_rows: dict[tuple[int, int, int], NDArray[np.uint8]] = {}
        self._buffers: dict[tuple[str, int, bool, int], Buffer] = {}
        self._tables: dict[str, NDArray[Any]] = {}
        self._rotary = rotary_tables(config, capacity.context)
        self._pruned_layer = config.layers - 1 if config.is_last_stage else None
        self._recorded: list[dict[str, float]] = []
        self.input = self.received().array[:, : config.hidden]
        self.output = decode(config, self).array[:, : config.vocab_size if config.is_last_stage else config.hidden]
        products = [index for index, each in enumerate(self._recorded) if each["code"] == records.LINEAR]
        for index, operation in enumerate(self._recorded):
            following = bisect_right(products, index) % len(products)  # the last wraps round to the next step's first
            operation["next_product"] = products[following]
        fields = records.OPERATION.names or ()
        rows = [tuple(operation.get(name, 0) for name in fields) for operation in self._recorded]
        self.operations = np.array(rows, records.OPERATION)

    @property
    def routines(self) -> set[str]:
        return {name for name in self._routines if name}

    def link(self, addresses: Mapping[str, int], for_many_rows: Mapping[str, int]) -> None:
        for field, choice in (("multiply", addresses), ("multiply_many", {**addresses, **for_many_rows})):
            self.operations[field] = [choice[name] if name else 0 for name in self._routines]

    def embed(self) -> Buffer:
        x = self._buffer("residual", self._config.hidden, False)
        parts = ["embed"] if "embed" in self._weights.tensors else ["screen", "screen.remainder"]
        for index, name in enumerate(parts if self._config.rope else [*parts, "positions"]):
            fields = {"table": _TABLES[self._format(name)], "by_position": name == "positions", "add": index > 0}
            gain = 1.0 if name == "positions" else self._config.embedding_scale
            self._record(records.EMBED, x, x, **self._matrix(name), **fields, gain=gain)
            if self._format(name).code_bits:
                self._routines[-1] = f"{self._format(name).name}_output"
        return x

    def received(self) -> Buffer:
        return self._buffer("residual", self._config.hidden, False)

    def norm(self, x: Buffer, weight: str) -> Buffer:
        y = self._buffer("normed", x.width, x.wanted_only)
        scale = self._weights.address_of(weight)
        bias = self._weights.address_of(f"{weight}.bias")
        self._record(records.NORM, x, y, inputs=x.width, weight=scale, bias=bias, centered=self._config.centered_norm)
        return y

    def linear(self, x: Buffer, weight: str, add_to: Buffer | None = None) -> Buffer:
        if weight in ("embed", "head") and "screen" in self._weights.tensors:
            return self._screened_head(x, weight)
        matrix = self._weights.tensors[weight]
        if not 0 <= x.width - matrix.inputs < STRIP:
            raise StartupError(f"the weight {weight} has {matrix.inputs} inputs, which does not fit its layer")
        rest = self._weights.tensors.get(weight + REST)
        role = "rates" if weight.endswith("rates") else "product"  # the only product that is read beside another
        y = add_to or self._buffer(role, matrix.outputs + (rest.outputs if rest else 0), x.wanted_only)
        rounded = self._round(x, weight)
        self._multiply(records.LINEAR, x, y, weight, **rounded, add=add_to is not None)
        if weight == f"{self._pruned_layer}.qkv":
            self._recorded[-1]["prunable"] = self._config.heads * self._config.head_dim // STRIP
        if rest:
            takes_same_rows = self._format(weight + REST).row_stride == self._format(weight).row_stride
            if not takes_same_rows:
                rounded = self._round(x, weight + REST)
            self._multiply(records.LINEAR, x, y._replace(array=y.array[:, matrix.outputs :]), weight + REST, **rounded)
            if bias := self._weights.address_of(f"{weight}.bias"):
                self._recorded[-1]["bias"] = bias + 4 * matrix.outputs
        return y._replace(is_one_number=expected_shape(self._config, weight)[0] == 1)

    def activated_linear(self, x: Buffer, weight: str) -> Buffer:
        outputs = self._weights.tensors[weight].outputs
        width = outputs // 2 if self._config.gated else outputs
        y = self._buffer("activated", width, x.wanted_only)
        gains = self._weights.address_of(f"{weight}.gains")
        self._multiply(records.LINEAR, x, y, weight, **self._round(x, weight), **self._activation, gains=gains)
        return y

    def mix_experts(self, x: Buffer, layer: int, add_to: Buffer) -> Buffer:
        experts = self._config.experts
        assert experts
        choices = self._capacity.step_tokens * experts.active
        routing = {"experts": experts.count, "active": experts.active, "normalized": experts.normalized}
        routing |= {name: self._table(name, choices) for name in ("choices", "shares", "places", "origins")}
        # Each layer has its own, as a thread that has fallen behind still counts an earlier layer's tasks by it.
        bands = self._table(f"{layer}.bands", 1 + 3 * (experts.count + choices // BAND_ROWS))
        logits = self.linear(x, f"{layer}.router")
        self._record(records.ROUTE, logits, logits, **routing)
        self._record(records.GROUP, logits, logits, **routing, bands=bands, counts=self._table("counts", experts.count))

        grouped = self._buffer("grouped", x.width, x.wanted_only, experts.active)
        inner = self._buffer("activated", -(-experts.width // LANES) * LANES, x.wanted_only, experts.active)
        results = self._buffer("product", x.width, x.wanted_only, experts.active)
        self._record(records.PICK, x, grouped, inputs=x.width, origins=routing["origins"])
        for matrix, source, target, fields in (("up", grouped, inner, self._activation), ("down", inner, results, {})):
            names = [expert_name(layer, expert, matrix) for expert in range(experts.count)]
            self._multiply(records.LINEAR, source, target, names[0], **self._round(source, names[0]), **fields)
            self._recorded[-1] |= {"weight": self._table_of_matrices(names), "bands": bands}
        self._record(records.COMBINE, results, add_to, inputs=x.width, **routing)
        return add_to

    def attend(self, qkv: Buffer, layer: int) -> Buffer:
        config = self._config
        y = self._buffer("attended", config.heads * config.head_dim, False)
        offset = config.index_in_cache(layer) * config.kv_heads * self._page_bytes
        norms = {name: self._weights.address_of(f"{layer}.{name}") for name in ("query_norm", "key_norm")}
        rotary = records.address(self._rotary[config.windows[layer]]) if self._rotary else 0
        self._record(
            records.STORE_KV, qkv, qkv, layer_offset=offset, rotary=rotary, rotated_dim=config.rotated_dim, **norms
        )
        fields = {"window": config.windows[layer], "prunable": layer == self._pruned_layer}
        self._record(records.ATTEND, qkv, qkv, layer_offset=offset, **fields)
        self._record(records.MERGE, y, y, inputs=y.width, **fields)
        return y

    def recur(self, inputs: Buffer, rates: Buffer, layer: int) -> Buffer:
        net = self._config.delta_net
        assert net
        y = self._buffer("attended", net.value_width, False)
        fields = {name: self._weights.address_of(f"{layer}.{name}") for name in ("decay", "delta_norm")}
        fields |= {"rates": records.address(rates.array), "rates_stride": rates.array.strides[0]}
        first_head = self._config.index_in_cache(layer) * net.value_heads
        convolution = self._weights.address_of(f"{layer}.convolution")
        self._record(records.RECUR, inputs, y, weight=convolution, first_head=first_head, **fields)
        return y

    def gate(self, x: Buffer, logits: Buffer, function: str) -> Buffer:
        fields = {"activation": _ACTIVATIONS[function], "one_gate": logits.is_one_number}
        self._record(records.GATE, logits, x, inputs=x.width, **fields)
        return x

    def wanted(self, x: Buffer) -> Buffer:
        y = self._buffer(f"picked from {records.address(x.array)}", x.width, True)
        self._record(records.PICK, x, y, inputs=x.width)
        return y

    @property
    def _activation(self) -> dict[str, int]:
        return {"activation": _ACTIVATIONS[self._config.activation], "gated": self._config.gated}

    def _table(self, name: str, words: int) -> int:
        """The address of this many 32-bit words."""
        return records.address(self._tables.setdefault(name, np.zeros(words, np.int32)))

    def _table_of_matrices(self, names: list[str]) -> int:
        if len({self._format(name) for name in names}) > 1:
            raise StartupError(f"the weights from {names[0]} to {names[-1]} are not all of one type")
        self._tables[names[0]] = np.array([self._weights.address_of(name) for name in names], np.int64)
        return records.address(self._tables[names[0]])

    def _screened_head(self, x: Buffer, head: str) -> Buffer:
        y = self._buffer("product", self._weights.tensors["screen"].outputs, x.wanted_only)
        rounded = self._round(x, "screen")
        if head in self._weights.tensors:
            self._multiply(records.LINEAR, x, y, "screen", **rounded, when=records.SCREENED)
            finish, fields = head, {}
        else:
            self._multiply(records.LINEAR, x, y, "screen", **rounded)
            finish, fields = "screen.remainder", rounded | {"add": True}
        margins = self._weights.address_of("screen.margin")
        self._multiply(records.REFINE, x, y, finish, **fields, margins=margins, when=records.SCREENED)
        self._multiply(records.LINEAR, x, y, finish, **fields, when=records.UNSCREENED)
        return y

    def _round(self, x: Buffer, weight: str) -> dict[str, int]:
        """Has the rows rounded to integers, if this weight's format needs that. Gives the fields that say where."""
        kind, inputs = self._format(weight), self._weights.tensors[weight].inputs
        if not kind.group_inputs:
            return {}
        group_stride = (len(x.array) + AMX_ROWS) * kind.row_stride  # AMX reads whole tiles
        if (key := (kind.row_stride, kind.groups(inputs), x.copies)) not in self._rounded_rows:
            self._rounded_rows[key] = records.aligned_zeros(kind.groups(inputs) * group_stride, np.uint8)
        fields = {
            "rounded": records.address(self._rounded_rows[key]),
            "rounded_stride": kind.row_stride,
            "group_stride": group_stride,
            "group_inputs": kind.group_inputs,
            "row_bits": kind.row_bits,
            "rotated": kind.is_rotated,
        }
        last = self._recorded[-1]
        if last["code"] in _CAN_ROUND and last["target"] == records.address(x.array):
            last |= fields  # one operation fewer for the threads to wait at
        else:
            self._record(records.QUANTIZE, x, x, inputs=inputs, **fields)
        return fields

    def _multiply(self, code: int, x: Buffer, y: Buffer, weight: str, **fields: int) -> None:
        self._record(code, x, y, **self._matrix(weight), **fields)
        self._routines[-1] = self._format(weight).name

    def _format(self, name: str) -> Format:
        return FORMATS[self._weights.tensors[name].format]

    def _matrix(self, name: str) -> dict[str, int]:
        start, _, outputs, inputs = self._weights.tensors[name]
        kind = self._format(name)
        return {
            "weight": start,
            "bias": self._weights.address_of(f"{name}.bias"),
            "outputs": outputs,
            "inputs": inputs,
            "depth": kind.padded(inputs),
            "strip_bytes": kind.strip_bytes(inputs),
        }

    def _buffer(self, role: str, width: int, wanted_only: bool, copies: int = 1) -> Buffer:
        """Every layer reuses the same few buffers, which keeps them in cache."""
        key = (role, width, wanted_only, copies)
        if key not in self._buffers:
            rows = self._capacity.step_tokens * copies
            # Whole blocks, and then an odd number of cache lines, so that rows fall into different cache sets.
            stride = -(-width // ROTATION) * ROTATION + LANES
            array = records.aligned_zeros(rows * stride, np.float32).reshape(rows, stride)
            self._buffers[key] = Buffer(array, width, wanted_only, copies)
        return self._buffers[key]

    def _record(self, code: int, x: Buffer, y: Buffer, **fields: float) -> None:
        self._routines.append(None)
        self._recorded.append(
            {
                "code": code,
                "wanted_only": y.wanted_only,
                "copies": y.copies,
                "source": records.address(x.array),
                "source_stride": x.array.strides[0],
                "target": records.address(y.array),
                "target_stride": y.array.strides[0],
                **fields,
            }
        )
