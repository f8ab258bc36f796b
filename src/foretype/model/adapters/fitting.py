"""Fits an adapter's changes to a base, by its config alone. So a mismatch is refused before any weights download."""

import re
from collections.abc import Iterator
from dataclasses import replace

from foretype.model.adapters.changes import Change, tensor_error, with_tied_tables
from foretype.model.config import ModelConfig
from foretype.model.tensor_names import expected_shape, sources_of_tensors, stored_names, weight_key
from foretype.protocol.errors import StartupError

HEAD = "lm_head.weight"
# Modules of transformers whose parts StoredTensors gives one by one.
_PARTS = {
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
_FUSED = re.compile(r"(.*\.linear_attn)\.(in_proj_qkvz|in_proj_ba)\.weight")


def embeddings_of(config: ModelConfig) -> str:
    return "embed_tokens.weight" if config.rope else "wte.weight"


def fit(
    adapter: str, changes: dict[str, Change], base: str, config: ModelConfig
) -> tuple[dict[str, Change], ModelConfig]:
    """The changes by their names in StoredTensors, and the config of the merged model.

    Only transformers knows the tensors of a family that is not native, so its back end checks those.
    """
    tables = [each.replacement for each in changes.values() if each.is_table and each.replacement]
    adapted = replace(config, vocab_size=tables[0].shape[0]) if tables else config
    if not config.is_native:
        return changes, adapted
    changes = dict(part for name, change in changes.items() for part in _in_parts(name, change))
    embeddings = embeddings_of(config)
    if config.tied_head:
        changes = with_tied_tables(changes, embeddings, HEAD)
        first, last = (changes.get(name) or Change(name) for name in (embeddings, HEAD))
        are_alike = first.rows == last.rows and not any(each.a or each.trained for each in (first, last))
        adapted = replace(adapted, tied_head=are_alike)
    for name in (embeddings, HEAD):
        replacement = changes[name].replacement if name in changes else None
        check_vocabulary(adapter, name, replacement.shape[0] if replacement else config.vocab_size, adapted)
    known = stored_names(adapted)
    for name, change in changes.items():
        if name not in known:
            raise no_place(adapter, change, base)
    for name, sources in sources_of_tensors(adapted).items():
        for change in filter(None, (changes.get(weight_key(source)) for source in sources)):
            inputs = expected_shape(adapted, name)[0 if change.is_lookup else -1]
            if change.a and change.a.shape[1] != inputs:
                fault = f"takes {change.a.shape[1]} inputs, and its matrix in {base} takes {inputs}"
                raise tensor_error(adapter, change.key, f"{fault}; it was made for another base")
            if change.experts and config.experts and change.experts != config.experts.count:
                fault = f"is for {change.experts} experts, and {base} has {config.experts.count}"
                raise tensor_error(adapter, change.key, fault)
    return changes, adapted


def check_vocabulary(adapter: str, name: str, rows: int, adapted: ModelConfig) -> None:
    if rows != adapted.vocab_size:
        raise StartupError(
            f"the adapter {adapter} has a vocabulary of {adapted.vocab_size} tokens, yet leaves {name} with {rows}; "
            "save it with save_embedding_layers=True"
        )


def no_place(adapter: str, change: Change, base: str) -> StartupError:
    if change.addend:
        return tensor_error(adapter, change.key, f"comes from lora_bias, and {base} has no bias there to add it to")
    return tensor_error(adapter, change.key, f"has no place in {base}; leaving it out could change the answers")


def _in_parts(name: str, change: Change) -> Iterator[tuple[str, Change]]:
    if change.experts:
        layer, _, matrix = name.rpartition(".")
        change = replace(change, is_fused=matrix in _PARTS)
        for expert in range(change.experts):
            for part in _PARTS.get(matrix, (matrix,)):
                yield f"{layer}.{expert}.{part}.weight", change
    elif fused := _FUSED.fullmatch(name):
        for part in _PARTS[fused[2]]:
            yield f"{fused[1]}.{part}.weight", replace(change, is_fused=True)
    else:
        yield name, change
