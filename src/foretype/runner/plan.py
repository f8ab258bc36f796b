"""What the engine submits to a runner, and what it collects.

A running sequence keeps a slot. The runner remembers each slot's sampling options, blocks and tokens, so a plan carries
only what has changed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from foretype.kernels.prefixes import PrefixIndex
from foretype.kernels.sampler import Sample
from foretype.kv.state_layout import StateStep
from foretype.protocol.request import Logprob, SamplingParams

__all__ = [
    "MAX_RULES",
    "BlockUpdate",
    "PrefixIndex",
    "Ranking",
    "Sample",
    "SampleRule",
    "SlotSetup",
    "SlotSpan",
    "StepPlan",
    "StepResult",
]

MAX_RULES = 5  # for one row

Ranking = NDArray[np.int32]  # some hundreds of a row's best tokens, the best first


class SlotSetup(Struct, array_like=True):
    """Another sequence takes the slot."""

    slot: int
    sampling: SamplingParams
    prompt_length: int
    alternatives: int | None  # how many to report with each log-probability; None for no log-probabilities
    history: bytes = b""  # the tokens before its first span, as int32. Only penalties read them, so others send none.
    prefixes: Any = None  # the one PrefixIndex of the model, for log-probabilities by prefix
    state_blocks: Sequence[int] = ()  # of a hybrid model's working state


class BlockUpdate(Struct, array_like=True):
    """Replaces the slot's block table from index `first` on."""

    slot: int
    first: int
    blocks: list[int]


class SampleRule(Struct, array_like=True):
    """One sample from a row, under other rules than the slot's own. Healing, scoring and the search use these."""

    allowed: Any  # sorted token ids in an int64 array that is never changed, or None for all
    alternatives: int | None
    greedy: bool = False
    ranks_allowed: bool = False  # the alternatives are the likeliest of `allowed`, and not of all tokens


class SlotSpan(Struct, array_like=True):
    """One sequence's part of a step: a prompt's chunk or its latest token, and then perhaps a draft.

    A span with no `start` continues the slot's span in the step before, which has not been collected. The runner
    accepts that span's draft for as long as it equals each row's first sample. This span then begins with the first
    sample that was not drafted, and `tokens` holds only its own draft.
    """

    slot: int
    start: int | None  # the position of its first row; everything before that is in the cache
    tokens: list[int]
    wanted: int  # how many of its last rows are sampled
    rules: list[list[SampleRule]] | None = None  # for each of those rows; None for one ordinary sample from each
    state: StateStep | None = None  # for a hybrid model. Without it, all tokens are final, and there must be a `start`.

    @property
    def state_step(self) -> StateStep:
        if self.state:
            return self.state
        assert self.start is not None
        return StateStep(self.start, self.start + len(self.tokens))

    def rules_by_row(self, setup: SlotSetup) -> list[list[SampleRule]]:
        """With the ordinary samples spelled out."""
        return self.rules or [[SampleRule(None, setup.alternatives)]] * self.wanted


class StepPlan(Struct):
    """A runner applies the copies, setups and updates first, and keeps them even if the step then fails."""

    spans: list[SlotSpan] = field(default_factory=list)
    setups: list[SlotSetup] = field(default_factory=list)
    block_updates: list[BlockUpdate] = field(default_factory=list)
    # (source, target), in order. The numbers from `Capacity.blocks` on are blocks of the host tier.
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    unbacked_blocks: list[int] = field(default_factory=list)  # after the copies, their memory goes back to the system
    # The rest is for workers that share a processor.
    urgency: int = 1  # from 1, for the least urgent
    prompts_waiting: int = 0  # of this urgency, at a prefill worker
    seconds_per_prompt: float = 0.0


class StepResult(Struct, frozen=True):
    """Samples are numbered through the whole step, in the order of its spans, rows and rules."""

    tokens: list[int]
    logprobs: dict[int, Logprob]  # for the samples that asked
    ranking: Callable[[int], Ranking]  # of a wanted row, by its number. It is valid until the next call to the runner.

    def sample(self, number: int) -> Sample:
        return Sample(self.tokens[number], self.logprobs.get(number))
