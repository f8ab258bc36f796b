"""The tensors in a GGUF model's files, with what llama.cpp's converter did to them undone."""

import math
import re

import numpy as np

from foretype.model.checkpoint import Checkpoint
from foretype.model.damage import find_damage
from foretype.model.fused_rows import part_of_fused
from foretype.model.gguf_file import hybrids
from foretype.model.gguf_file.blocks import unpack
from foretype.model.gguf_file.header import damaged
from foretype.model.gguf_file.model import GgufModel, Place
from foretype.model.tensors import Quantized, Weight, as_float32
from foretype.protocol.errors import StartupError

_ROTATED = re.compile(r"\.[qk]_proj\.")


class GgufTensors:
    def __init__(self, checkpoint: Checkpoint, model: GgufModel) -> None:
        self._name, self._config, self._files = checkpoint.model, checkpoint.config, checkpoint.weight_files
        self._model = model

    def __contains__(self, name: str) -> bool:
        return name in self._model.places

    def read(self, name: str) -> Weight:
        if name not in self:
            raise StartupError(f"the weights of {self._name} lack {name}")
        place, config = self._model.places[name], self._config
        weight = self._unpacked(name, place)
        if place.name.endswith(hybrids.FUSED):
            weight = part_of_fused(config, name, weight, by_key_head=place.name.endswith(hybrids.FUSED_BY_KEY_HEAD))
        if config.delta_net and ".linear_attn." in name:
            is_tiled = self._model.architecture.tiles_value_heads
            return hybrids.restored(self._name, config.delta_net, name, weight, is_tiled)
        if name.endswith("shared_expert_gate.weight"):
            return as_float32(weight).reshape(1, -1)
        if self._model.architecture.pairs_neighbours and _ROTATED.search(name):
            if len(weight) % config.head_dim or config.head_dim % 2:
                raise damaged(self._name, f"{name} has {len(weight)} rows, for heads of {config.head_dim}")
            pairs = np.arange(len(weight)).reshape(-1, config.head_dim // 2, 2)
            return weight[pairs.swapaxes(1, 2).ravel()]
        if config.norm_offset and name.endswith("norm.weight"):  # the converter has added it
            return as_float32(weight) - np.float32(config.norm_offset)
        if config.family == "gpt2" and name.startswith("h.") and not isinstance(weight, Quantized):
            return weight.T  # its Conv1D stores floats as [inputs, outputs]
        return weight

    def _unpacked(self, name: str, place: Place) -> Weight:
        kind, shape, start, size = place.tensor
        if place.expert is not None:
            size, shape = size // shape[0], shape[1:]
            start += place.expert * size
        # Read, and not mapped: a file that shrinks under a mapping kills the process.
        data = np.fromfile(self._files[place.part], np.uint8, size, offset=start)
        if len(data) < size:
            raise damaged(self._name, f"it ends within {name}")
        if fault := find_damage(name, data, kind, math.prod(shape[:-1]), norms_may_be_zero=False):
            raise damaged(str(self._files[place.part]), f"the tensor {place.name}, which is {name}, {fault}")
        with np.errstate(invalid="ignore"):
            weight = unpack(data, kind, shape)
        if isinstance(weight, Quantized) and not (
            np.isfinite(weight.scales).all() and np.isfinite(weight.offsets).all()
        ):
            raise damaged(self._name, f"{name} has a scale that is not a number")
        return weight
