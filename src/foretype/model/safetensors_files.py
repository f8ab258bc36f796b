"""The tensors in a checkpoint's safetensors files."""

import re

from foretype.model.checkpoint import Checkpoint
from foretype.model.fused_rows import part_of_fused
from foretype.model.quantized_layouts import find_codes, read_quantized, tensors_read_with
from foretype.model.safetensors_arrays import FLOATS, SafetensorsArrays
from foretype.model.tensor_names import stored_names
from foretype.model.tensors import Weight
from foretype.model.unused_tensors import refuse_unused

# Matrices that may be stored as one. transformers 5 can save experts so, and Qwen3-Next has the others.
_FUSED = {
    re.compile(r"(.*\.experts\.\d+)\.(gate|up)_proj\.weight"): "gate_up_proj",
    re.compile(r"(.*\.linear_attn)\.in_proj_(qkv|z)\.weight"): "in_proj_qkvz",
    re.compile(r"(.*\.linear_attn)\.in_proj_(b|a)\.weight"): "in_proj_ba",
}


class SafetensorsFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._arrays = SafetensorsArrays(checkpoint)
        self._config, self._quantization = checkpoint.config, checkpoint.quantization
        used = {array for name in stored_names(checkpoint.config) for array in self._arrays_of(name)}
        refuse_unused(checkpoint, self._arrays, set(self._arrays) - used)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays or bool(self._codes_of(name) or self._fused_with(name))

    def read(self, name: str) -> Weight:
        if self._quantization and (codes := self._codes_of(name)):
            return read_quantized(self._arrays, self._quantization, codes)
        if fused := self._fused_with(name):
            both = self.read(fused)
            if both.ndim != 2:
                raise self._arrays.error(fused, f"must be [{'experts, ' * ('.experts.' in name)}outputs, inputs]")
            return part_of_fused(self._config, name, both, by_key_head=True)
        return self._arrays.read(name, FLOATS)

    def _arrays_of(self, name: str) -> list[str]:
        """Those that `read` takes into account."""
        if self._quantization and (codes := self._codes_of(name)):
            return tensors_read_with(self._arrays, self._quantization, codes)
        return self._arrays_of(fused) if (fused := self._fused_with(name)) else [name]

    def _codes_of(self, name: str) -> str | None:
        module, _, tensor = name.rpartition(".")
        return (
            find_codes(self._arrays, self._quantization, module) if self._quantization and tensor == "weight" else None
        )

    def _fused_with(self, name: str) -> str | None:
        for pattern, module in _FUSED.items():
            if (part := pattern.fullmatch(name)) and (fused := f"{part[1]}.{module}.weight") in self:
                return fused
        return None
