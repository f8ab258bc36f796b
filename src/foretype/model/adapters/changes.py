"""What an adapter does to each of its base's tensors, from the names and shapes of its own."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from foretype.model.adapters.header import Array
from foretype.model.adapters.options import LoraOptions
from foretype.model.tensor_names import without_prefix
from foretype.protocol.errors import StartupError

_TABLES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "lm_head", "embed_out")  # with a row for each token
_STACKED = ("gate_up_proj", "down_proj")  # of all of a layer's experts, in the order in which PEFT wraps them
# What follows a module's name in a key: the field of Change that it fills, and the module's tensor that it changes.
_ENDINGS = {
    "lora_A.weight": ("a", "weight"),
    "lora_B.weight": ("b", "weight"),
    "lora_B.bias": ("addend", "bias"),
    "lora_embedding_A": ("a", "weight"),
    "lora_embedding_B": ("b", "weight"),
    "lora_magnitude_vector": ("magnitude", "weight"),
    "lora_magnitude_vector.weight": ("magnitude", "weight"),
    "token_adapter.trainable_tokens_delta": ("rows", "weight"),
    "token_adapter.base_layer.weight": ("original", "weight"),
    "base_layer.weight": ("original", "weight"),
    "base_layer.bias": ("original", "bias"),
    "original_module.weight": ("original", "weight"),
    "original_module.bias": ("original", "bias"),
    "modules_to_save.weight": ("duplicate", "weight"),
    "modules_to_save.bias": ("duplicate", "bias"),
}
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ENDINGS))}|[^.]+)")
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)")


@dataclass(frozen=True)
class Change:
    module: str  # as transformers names it
    original: Array | None = None  # the base's tensor as it was in training, which a tied one shares
    trained: Array | None = None  # a copy that was trained whole, and goes before that
    duplicate: Array | None = None  # of `trained`, which PEFT writes when a vocabulary has been resized
    rows: Array | None = None  # that take the place of those of `tokens`
    tokens: tuple[int, ...] = ()
    a: Array | None = None  # [rank, inputs]
    b: Array | None = None  # [outputs, rank]. The matrix gains scale * b @ a.
    magnitude: Array | None = None  # DoRA's: the length that each output's weights then get
    addend: Array | None = None  # a bias gains scale times this
    scale: float = 1.0
    experts: int = 0  # if a and b hold the factors of this many
    is_fused: bool = False  # the base's tensor is only a part of the module's

    @property
    def replacement(self) -> Array | None:
        return self.trained or self.duplicate or self.original

    @property
    def key(self) -> str:
        """One of its tensors, for an error to name."""
        return next(
            each.key for each in (self.a, self.b, self.magnitude, self.addend, self.rows, self.replacement) if each
        )

    @property
    def is_table(self) -> bool:
        return self.module.rpartition(".")[2] in _TABLES

    @property
    def is_lookup(self) -> bool:
        """Whether the module is an embedding, whose matrix is [inputs, outputs]."""
        return bool(self.a and self.a.key.endswith("lora_embedding_A"))


def tensor_error(adapter: str, key: str, fault: str) -> StartupError:
    return StartupError(f"the tensor {key} of the adapter {adapter} {fault}")


def list_changes(adapter: str, options: LoraOptions, arrays: Iterable[Array]) -> dict[str, Change]:
    """By the names of the base's tensors, without their prefix."""
    found: dict[str, dict[str, Any]] = {}
    for array in arrays:
        if not (parts := _KEY.fullmatch(array.key.removeprefix("base_model.model."))):
            raise tensor_error(adapter, array.key, "belongs to no module")
        module, ending = parts.groups()
        is_a_table_as_it_was = module.endswith(_TABLES) and not options.saves(module)
        field, tensor = _ENDINGS.get(ending, ("original" if is_a_table_as_it_was else "trained", ending))
        if (stacked := _EXPERTS.fullmatch(module)) and field in ("a", "b"):
            # With two of them in target_parameters, the first one's wrapper is the second one's base_layer.
            module, depth = stacked[1], stacked[2].count(".")
            targets = [each for each in reversed(_STACKED) if options.targets_parameter(f"{module}.{each}")]
            if depth >= len(targets):
                raise tensor_error(adapter, array.key, "is for none of its target_parameters")
            tensor = targets[depth]
        fields = found.setdefault(f"{module}.{tensor}", {"module": module})
        if field in fields:
            raise tensor_error(adapter, array.key, f"has the same place as {fields[field].key}")
        fields[field] = array
    changes: dict[str, Change] = {}
    for name, fields in found.items():
        change = _completed(adapter, options, name, Change(**fields))
        if changes.setdefault(without_prefix(name), change) is not change:
            raise tensor_error(adapter, change.key, f"has the same place as {changes[without_prefix(name)].key}")
    return changes


def with_tied_tables(changes: dict[str, Change], embeddings: str, head: str) -> dict[str, Change]:
    """For a base in which these two tensors are one. In PEFT they share the original, and the embeddings' trained
    tokens. A LoRA or a trained copy belongs to one of them alone.
    """
    if embeddings not in changes and head not in changes:
        return changes
    first, last = (changes.get(name) or Change(name.rpartition(".")[0]) for name in (embeddings, head))
    if first.rows and not last.rows:
        last = replace(last, rows=first.rows, tokens=first.tokens)
    shared = {
        embeddings: replace(first, original=first.original or last.original),
        head: replace(last, original=last.original or first.original),
    }
    return changes | {name: each for name, each in shared.items() if each != Change(each.module)}


def _completed(adapter: str, options: LoraOptions, name: str, change: Change) -> Change:
    """With what the options say about it, which its tensors must agree with."""
    if change.rows:
        tokens = tuple(options.tokens_of(change.module))
        if len(tokens) != change.rows.shape[0]:
            fault = f"has {change.rows.shape[0]} rows, for {len(tokens)} tokens in trainable_token_indices"
            raise tensor_error(adapter, change.rows.key, fault)
        change = replace(change, tokens=tokens)
    if change.addend:
        return replace(change, scale=options.scale_of(change.module))
    a, b = change.a, change.b
    if not (a or b or change.magnitude):
        return change
    if not (a and b):
        raise tensor_error(adapter, change.key, f"comes without its lora_{'B' if a else 'A'}")
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise tensor_error(adapter, a.key, "is not for a matrix; LoRA on a convolution is not supported")
    if options.use_dora != bool(change.magnitude):
        raise tensor_error(adapter, a.key, f"has {'no' if options.use_dora else 'a'} magnitude, against use_dora")
    target = name if options.targets_parameter(name) else change.module
    # ensure_weight_tying gives a head the embeddings' LoRA, and does not list it.
    if target != name and not change.is_table and (option := options.option_against(target)):
        raise tensor_error(adapter, a.key, f"is for a module that its {option} leaves out")
    rank = options.rank_of(target)
    experts = a.shape[0] // rank if name.endswith(_STACKED) else 0
    if not a.shape[0] == b.shape[1] == rank * max(experts, 1):
        fault = f"and its lora_B have the shapes {a.shape} and {b.shape}, but r and rank_pattern give the rank {rank}"
        raise tensor_error(adapter, a.key, fault)
    return replace(change, scale=options.scale_of(target), experts=experts)
