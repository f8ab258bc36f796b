"""Which fill-in-the-middle format a checkpoint has, from all that its files say."""

import re

from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import ModelSpec
from foretype.text.families import FimFamily, choose_family
from foretype.text.vocabulary import Vocabulary

_NAMING_KEY = re.compile(r"general\.(name|basename|base_model\.\d+\.(name|repo_url))|tokenizer\.ggml\.pre")


def detect_family(setting: str, spec: ModelSpec, checkpoint: Checkpoint, vocabulary: Vocabulary) -> FimFamily | None:
    """`setting` is a family's name, "auto" or "none"."""
    # An Ollama blob is named by its hash, so only its header says which model it is.
    in_header = [str(value)[:200] for key, value in checkpoint.gguf_metadata.items() if _NAMING_KEY.fullmatch(key)]
    names = " ".join([spec.name, spec.source, checkpoint.model, checkpoint.config.family, *in_header])
    # A tokenizer may list markers that the model has no embeddings for.
    usable = {name for name, token in vocabulary.control.items() if token < len(vocabulary.pieces)}
    return choose_family(setting, names, usable, vocabulary.named_markers)
