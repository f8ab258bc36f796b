"""A base's tensors with an adapter merged into them, one at a time, as they are read."""

from foretype.model.adapters.adapter import Adapter
from foretype.model.adapters.fitting import HEAD, embeddings_of
from foretype.model.adapters.merge import Merger
from foretype.model.checkpoint import Checkpoint
from foretype.model.tensors import Quantized, StoredTensors, Weight, as_float32


class AdaptedTensors:
    def __init__(self, checkpoint: Checkpoint, adapter: Adapter, base: StoredTensors) -> None:
        self._base, self._config, self._changes = base, checkpoint.base_config, checkpoint.changes
        self._merger = Merger(adapter, checkpoint.config)

    def __contains__(self, name: str) -> bool:
        return name in self._base or name in self._changes

    def read(self, name: str) -> Weight:
        is_tied_head = name == HEAD and self._config.tied_head and HEAD not in self._base
        weight = self._base.read(embeddings_of(self._config) if is_tied_head else name)
        if name not in self._changes:
            return weight
        is_conv1d = self._config.family == "gpt2" and name.startswith("h.")
        if isinstance(weight, Quantized):  # its few levels could not hold the update
            weight = as_float32(weight).T if is_conv1d else as_float32(weight)
        return self._merger.merged(name, self._changes[name], weight, is_conv1d)
