"""How much of each proposal is worth adding to a step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush

from foretype.engine.proposals import (
    KINDS,
    LONGEST_DRAFT,
    SIZES,
    DraftLimits,
    Kind,
    Proposal,
    from_source,
)
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity

_LEARNING_RATE = 0.02
_ATTENTION_SAVED = 1.3  # an accepted token also saves a pass over its sequence's cache
_LEAST_CHANCE = 0.02  # below this, a row does not repay the host's time even where the device has it to spare
_STEP_S_FOR_A_SEARCH = 100e-6  # a search and its proposal take the host about a tenth of this
_LONG_DRAFT = 64  # tokens. Where rows are not nearly free, more would lose more at a miss than they save until then.


class DraftBudget:
    """Learns how often each kind of token holds, and drafts only what is likely to repay its row in the step."""

    def __init__(self, step_timer: StepTimer, capacity: Capacity, padded_sizes: Sequence[int]) -> None:
        self._step_timer = step_timer
        self._capacity = capacity
        self.needed_share = 1.0  # of the tokens that steps give, those that would otherwise take a step
        self._padded_sizes = padded_sizes
        self._hit_rates = [_first_hit_rate(kind) for kind in KINDS]
        # Healing reads a stem's rows whether or not its tokens are chosen, so their rate stays at 1.
        self._learning_rates = [0 if kind.source == "stem" else _LEARNING_RATE for kind in KINDS]

    def limits(self, sequences: int, rows: int) -> DraftLimits:
        """In a full batch most matches are too short to be drafted, and looking for them is much of the host's work."""
        timer = self._step_timer
        nearly_free = int(timer.tokens_within(2 * timer.step_s))
        saving_s, row_s = self.prices(sequences, rows)
        least_chance = row_s / saving_s
        # Beyond a running step, that step's token must hold too.
        sizes = [size for size in SIZES[:-1] if self.chance(from_source([0, 0], "ngram", size).kinds) >= least_chance]
        # A large batch on a quick device would wait for the searches, so they take turns, and find a copy later.
        search_every = max(int(sequences * _STEP_S_FOR_A_SEARCH / timer.seconds(rows)), 1)
        return DraftLimits(min(max(nearly_free, _LONG_DRAFT), LONGEST_DRAFT), (*sizes, SIZES[-1]), search_every)

    def lengths(self, proposals: list[tuple[bytes, int]], sequences: int, rows: int, sampled_rows: int) -> list[int]:
        """For a step that has these already. A proposal is its kinds, and how many the step before covers."""
        alike: defaultdict[tuple[bytes, int], list[int]] = defaultdict(list)
        for index, proposal in enumerate(proposals):
            alike[proposal].append(index)
        lengths = [0] * len(proposals)
        if not proposals:
            return lengths

        seconds = self._step_timer.seconds
        saving = self._saving(sequences)
        # Every drafted row is sampled.
        limit = min(self._capacity.step_tokens, rows + self._capacity.sampled_rows - sampled_rows)
        is_filling_padding = False
        for chance, indexes in self._by_chance(alike):
            gain = chance * saving * len(indexes)
            if not is_filling_padding and gain < seconds(rows + len(indexes)) - seconds(rows):
                is_filling_padding = True  # those rows are computed anyway
                limit = min(limit, next((size for size in self._padded_sizes if size >= rows), rows))
            if rows >= limit:
                break
            for index in indexes[: limit - rows]:
                lengths[index] += 1
            rows += len(indexes)
        return lengths

    def learn(self, proposal: Proposal, actual: list[int]) -> None:
        """Proposals that were not drafted teach too, so drafting resumes by itself after backing off."""
        if proposal.replaced:
            self.learn(proposal.replaced, actual)
        rates = self._hit_rates
        for proposed, kind, token in zip(proposal.tokens, proposal.kinds, actual, strict=False):
            if proposed != token:
                rates[kind] -= self._learning_rates[kind] * rates[kind]
                return  # what follows a miss says nothing about its kind
            rates[kind] += self._learning_rates[kind] * (1 - rates[kind])

    def prices(self, sequences: int, rows: int) -> tuple[float, float]:
        """In such a step, the seconds that an accepted token saves, and that one more row costs."""
        return self._saving(sequences), self._step_timer.seconds(rows + 1) - self._step_timer.seconds(rows)

    def chance(self, kinds: bytes) -> float:
        """That tokens of these kinds all hold."""
        return math.prod(self._hit_rates[kind] for kind in kinds)

    def _saving(self, sequences: int) -> float:
        """The seconds that one accepted token saves."""
        return self.needed_share * _ATTENTION_SAVED * self._step_timer.seconds(sequences) / sequences

    def _by_chance(self, alike: dict[tuple[bytes, int], list[int]]) -> Iterator[tuple[float, list[int]]]:
        """Each further token of each group of proposals, with the chance that it and all before it hold.

        The likeliest comes first. A full batch takes only a few, so a token is not looked at until its turn may come.
        """
        rate_of = self._hit_rates.__getitem__
        heap = [
            (-math.prod(map(rate_of, kinds[: covered + 1])), order, kinds, covered + 1, indexes)
            for order, ((kinds, covered), indexes) in enumerate(alike.items())
            if covered < len(kinds)
        ]
        heapify(heap)
        while heap and -heap[0][0] >= _LEAST_CHANCE:
            negated, order, kinds, following, indexes = heappop(heap)
            yield -negated, indexes
            if following < len(kinds):
                heappush(heap, (negated * rate_of(kinds[following]), order, kinds, following + 1, indexes))


def _first_hit_rate(kind: Kind) -> float:
    """A start, from which the rate is learned."""
    match kind.source:
        case "stem":
            return 1.0
        case "ranking":
            return 0.95
        case "copy":
            return 1 - 0.6 / kind.evidence
        case "next line":
            return 0.8
        case "model":
            return 0.15 + 0.1 * kind.evidence
        case "confirmed":
            return 0.4 + 0.07 * kind.evidence
        case "ngram":
            return kind.evidence / (kind.evidence + 2)
        case _:
            return (kind.evidence + 2) / (kind.evidence + 4)
