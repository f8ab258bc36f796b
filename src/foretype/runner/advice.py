"""What to change when a model does not fit. Each change is sized before it is offered."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from foretype.protocol.errors import StartupError
from foretype.runner.fit import WhatIf
from foretype.runner.gpu_capacity import BATCHES
from foretype.startup.settings import WorkerSettings

_Settings = TypeVar("_Settings", bound=WorkerSettings)
Change = dict[str, Any]  # new values of settings

_IN_4_BITS = "in_4_bits"  # in a change: another download, and no setting
_MARGIN = 512 << 20  # so that advice still holds where the card has a little less than was estimated
_MOST_RANKS = 8
_MOST_OFFERED = 5


class Outcome(NamedTuple):
    kv_tokens: int  # of the smallest pool
    editors: int


class Advice(Struct):
    flags: list[str]
    in_4_bits: bool  # whether it also takes an AWQ or GPTQ download of the model
    ranks: int
    editors: int

    def __str__(self) -> str:
        parts = ["a 4-bit AWQ or GPTQ download"] * self.in_4_bits + [" ".join(self.flags)] * bool(self.flags)
        devices = f", with {self.ranks} GPUs for a worker" if self.ranks > 1 else ""
        return f"{' with '.join(parts)} ({count_editors(self.editors)}{devices})"


def count_editors(editors: int) -> str:
    return f"{editors:,} editor{'s' * (editors != 1)}"


def in_words(advice: Sequence[Advice]) -> str:
    if not advice:
        return "no setting makes it fit, so it needs more free memory or a smaller model"
    return f"try {', or '.join(map(str, advice))}"


def find_advice(
    settings: _Settings, size: Callable[[_Settings, WhatIf], Outcome], more: Sequence[Sequence[Change]] = ()
) -> list[Advice]:
    """The fewest changes with which an editor fits. `more` has further kinds of change, each with its choices.

    `size` raises StartupError for settings that cannot run.
    """

    def tried(change: Change) -> Advice | None:
        in_4_bits = change.pop(_IN_4_BITS, False)
        with_margin = WhatIf(in_4_bits, _MARGIN)
        with suppress(StartupError):
            if change.get("kv_cache_tokens", 0) is None:
                if not (tokens := size(settings.model_copy(update=change), with_margin).kv_tokens):
                    return None
                change["kv_cache_tokens"] = tokens
            changed = settings.model_copy(update=change)
            if changed.ranks <= max(settings.ranks, _MOST_RANKS) and size(changed, with_margin).editors:
                flags = [text for name, value in change.items() for text in (f"--{name.replace('_', '-')}", str(value))]
                return Advice(flags, in_4_bits, changed.ranks, size(changed, WhatIf(in_4_bits)).editors)
        return None

    def first_that_fits(kinds: Sequence[Sequence[Change]]) -> Advice | None:
        merged = ({name: value for each in choice for name, value in each.items()} for choice in product(*kinds))
        return next(filter(None, map(tried, merged)), None)

    kinds = [choices for choices in (*more, *_kinds_of_change(settings)) if choices]
    for count in range(1, len(kinds) + 1):
        if found := list(filter(None, map(first_that_fits, combinations(kinds, count)))):
            return found[:_MOST_OFFERED]
    return []


def _kinds_of_change(settings: WorkerSettings) -> Iterator[list[Change]]:
    """Those that cost least come first, as does each one's smallest step."""
    if settings.kv_cache_tokens:
        yield [{"kv_cache_tokens": None}]  # stands for as many as fit
    least = {"step_tokens": BATCHES[-1].step_tokens, "max_running": BATCHES[-1].sequences}
    if smaller := {name: value for name, value in least.items() if (getattr(settings, name) or 0) > value}:
        yield [smaller]
    yield [{"gpu_memory_fraction": share} for share in (0.9, 0.95) if share > settings.gpu_memory_fraction]
    if settings.dtype == "float32":
        yield [{"dtype": "bfloat16"}]
    if settings.quantize == "none":
        yield [{"quantize": "int8"}, {"quantize": "int4"}]
    yield [{_IN_4_BITS: True}]
    if settings.kv_dtype != "fp8":
        yield [{"kv_dtype": "fp8"}]
    for name, counts in (("tensor_parallel", (2, 4, 8)), ("pipeline_parallel", (2, 3, 4, 6, 8))):
        yield [{name: count} for count in counts if count > getattr(settings, name)]
