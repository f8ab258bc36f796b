"""Opens a checkpoint's weights in whichever format they are, with its adapter merged into them."""

from foretype.model.checkpoint import Checkpoint
from foretype.model.safetensors_files import SafetensorsFiles
from foretype.model.tensors import StoredTensors


def open_tensors(checkpoint: Checkpoint) -> StoredTensors:
    if checkpoint.adapter:
        from foretype.model.adapters.tensors import AdaptedTensors  # ml_dtypes is slow to import

        return AdaptedTensors(checkpoint, checkpoint.adapter, _open_base(checkpoint))
    return _open_base(checkpoint)


def _open_base(checkpoint: Checkpoint) -> StoredTensors:
    if checkpoint.gguf:
        from foretype.model.gguf_file.tensors import GgufTensors  # the gguf package is slow to import

        return GgufTensors(checkpoint, checkpoint.gguf)
    return SafetensorsFiles(checkpoint)
