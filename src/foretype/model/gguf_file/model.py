"""A GGUF model, from the headers of its files: its JSON documents, and the place of each tensor."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gguf import get_tensor_name_map

from foretype.model.config import ModelConfig
from foretype.model.families import parse_config
from foretype.model.gguf_file import hybrids
from foretype.model.gguf_file.architectures import ARCHITECTURES, Described, make_config
from foretype.model.gguf_file.header import Header, TensorInfo, damaged
from foretype.model.gguf_file.parts import Part, find_parts
from foretype.model.gguf_file.tokenizer import make_tokenizer_documents
from foretype.model.location import Location
from foretype.model.tensor_names import keys_of, sources_of_tensors
from foretype.protocol.errors import StartupError

_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling of RoPE
# Large, and of no use once the tokenizer is made.
_VOCABULARY = {f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "merges", "token_type")}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


class Place(NamedTuple):
    name: str  # in the file
    part: int
    tensor: TensorInfo
    expert: int | None  # in a tensor that holds all of a layer's


class GgufModel:
    def __init__(self, model: str, location: Location) -> None:
        parts = find_parts(location)
        headers = [part.header() for part in parts]
        places = _list_tensors(parts, headers)
        file = Described(model, headers[0].metadata, {name: place.tensor for name, place in places.items()})
        self.architecture = ARCHITECTURES[file.architecture]
        config = make_config(file)
        if file.architecture == "llama" and (place := places.pop(_DIVISORS, None)):
            config["rope_parameters"]["divisors"] = _read_divisors(parts[place.part], place.tensor, config["head_dim"])
        self.places = _by_transformers_names(file, parse_config(config), places)
        documents = {"config.json": config} | make_tokenizer_documents(model, headers[0].metadata)
        if len(headers[0].metadata["tokenizer.ggml.tokens"]) > config["vocab_size"]:
            raise damaged(model, "it has more tokens than embeddings")
        self.metadata = {key: value for key, value in headers[0].metadata.items() if key not in _VOCABULARY}
        self.documents = {name: json.dumps(document).encode() for name, document in documents.items()}

    def stored_types(self) -> dict[str, str]:
        return {name: place.tensor.type for name, place in self.places.items()}


def _list_tensors(parts: Sequence[Part], headers: list[Header]) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise StartupError(
                f"{part.name} says that its model has {count} parts, and its name does not agree; "
                "keep the parts in one folder, under their names that end like -00001-of-00002.gguf"
            )
        end = 0
        for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1].start):
            if name in places or tensor.start < end:
                raise damaged(part.name, f"the tensor {name} overlaps another, or is there twice")
            places[name], end = Place(name, index, tensor, None), tensor.start + tensor.size
        if end > part.size:
            raise StartupError(f"{part.name} is cut short: it has {part.size} of {end} bytes; download it again")
    return places


def _read_divisors(part: Part, tensor: TensorInfo, head_dim: int) -> list[float]:
    if (tensor.type, tensor.shape) == ("F32", (head_dim // 2,)):
        divisors = np.frombuffer(part.read(tensor.start, tensor.size), np.float32)
        if (divisors > 0).all():
            return [float(divisor) for divisor in divisors]
    raise damaged(part.name, f"{_DIVISORS} is not {head_dim // 2} positive floats")


def _by_transformers_names(file: Described, config: ModelConfig, places: dict[str, Place]) -> dict[str, Place]:
    """A tensor that is left over belongs to arithmetic that the decoder would leave out, so it is refused."""
    names = get_tensor_name_map(ARCHITECTURES[file.architecture].tensor_names, config.layers)
    needed: dict[str, tuple[str, int | None]] = {}
    for ours, sources in sources_of_tensors(config).items():
        for key in keys_of(config, ours, sources):
            stacked, index = _EXPERT.sub("", key), _EXPERT.search(key)
            module, _, ending = stacked.rpartition(".")
            stem = names.get_name(f"{'model' if config.rope else 'transformer'}.{module}") or names.get_name(module)
            own_name = hybrids.name_in_file(stacked, places) if config.delta_net else None
            needed[key] = own_name or f"{stem}.{ending}", int(index[1]) if index else None
    used = {name for name, _ in needed.values()}
    for name in sorted(places.keys() - used):
        layer = _LAYER.match(name)
        is_for_drafts = layer and config.layers <= int(layer[1]) < file.get("block_count", int)
        if not is_for_drafts:
            raise StartupError(
                f"{file.architecture} models with the tensor {name}, as in {file.name}, are not supported"
            )
    experts = config.experts.count if config.experts else 0
    for name, expert in needed.values():
        shape = file.shape(name)
        if not (len(shape) <= 2 if expert is None else shape[:-2] == (experts,)):
            raise damaged(file.name, f"the tensor {name} has the shape {shape}")
    return {ours: places[name]._replace(expert=expert) for ours, (name, expert) in needed.items()}
