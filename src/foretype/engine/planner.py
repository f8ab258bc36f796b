"""Turns a batch into a plan: adds drafts, says how each row is sampled, and notes what has changed in each slot.

On a GPU, a step is planned while the one before still runs. The device checks that step's draft against its own
samples, and starts the next span from the first sample that was not drafted. The host cannot know three things yet:

- How much of the draft holds. Blocks are reserved for all of it. The next draft continues the same proposal, and is
  simply rejected if that was wrong.
- Whether healing has ended. It assumes so. If not, that sequence's part of the next step is ignored, and the KV that
  this overwrote is computed again.
- Whether the answer has ended, or been cancelled. That part is ignored too. A hand-off waits for the step in flight
  before it writes to blocks that were freed.
"""

from functools import lru_cache, partial

import numpy as np

from foretype.engine.batcher import Batch
from foretype.engine.draft_budget import DraftBudget
from foretype.engine.healing import Healing, Masks, find_masks
from foretype.engine.phrase_search import PhraseSearch
from foretype.engine.proposals import NOTHING
from foretype.engine.proposer import DraftProposer
from foretype.engine.recurrence import Recurrence
from foretype.engine.search import BeamSearch
from foretype.engine.sequence import Part, Sequence
from foretype.engine.step import ORDINARY
from foretype.kv import common_length, text_as_words
from foretype.kv.pool import BlockPool
from foretype.phrases.index import Candidates
from foretype.runner.plan import BlockUpdate, PrefixIndex, SampleRule, SlotSetup, SlotSpan, StepPlan
from foretype.text.vocabulary import Vocabulary

_MOST_MASKS = 1024

RowRules = dict[str, SampleRule]  # by name


class Planner:
    def __init__(
        self,
        pool: BlockPool,
        vocabulary: Vocabulary,
        proposer: DraftProposer | None,
        budget: DraftBudget,
        recurrence: Recurrence | None = None,
    ) -> None:
        self._pool = pool
        self._recurrence = recurrence
        self._vocabulary = vocabulary
        self._proposer = proposer
        self._budget = budget
        self._masks = lru_cache(_MOST_MASKS)(lambda _scope, *tail: find_masks(vocabulary, *tail))
        self._masks_in("", b" ", False)  # sorts the vocabulary now, not during a request
        self._prefixes = PrefixIndex(vocabulary.pieces)

    def fill(self, plan: StepPlan, batch: Batch) -> list[Part]:
        if not batch:
            return []
        for sequence in batch:
            if not sequence.has_reported:
                self._begin(sequence)
        drafts = self._drafts(batch)
        parts = []
        for sequence, count in batch.items():
            in_flight = sequence.parts_in_flight
            if in_flight and in_flight[-1].reaches_end:
                part, span = self._continue_on_device(sequence, drafts.get(sequence, []))
            else:
                part, span = self._from_known_tokens(sequence, count, drafts.get(sequence, []))
            if self._recurrence:
                end = len(sequence.tokens) if span.start is None else span.start + len(span.tokens)
                span.state = self._recurrence.step(sequence, end)
            if sequence.is_new_to_slot:
                plan.setups.append(self._slot_setup(sequence, span))
                sequence.is_new_to_slot = False
            table = sequence.table
            assert table
            if table.unchanged < len(table.held):
                plan.block_updates.append(BlockUpdate(sequence.slot, *table.take_changes()))
            in_flight.append(part)
            plan.spans.append(span)
            parts.append(part)
        return parts

    def _begin(self, sequence: Sequence) -> None:
        if sequence.healing or sequence.search or sequence.transcript.finish:
            return
        masks = partial(self._masks_in, sequence.scope)
        ranked = sequence.request.ranked
        if ranked and (asked := ranked.phrases):
            index = sequence.phrases  # a prefill worker has none, and leaves the search to the decode worker anyway
            candidates = index.beginning_with(asked.typed, asked.after_space) if index else Candidates.of(asked.given)
            sequence.search = PhraseSearch(sequence.request, self._vocabulary, candidates)
        elif ranked:
            sequence.search = BeamSearch(sequence.request, self._vocabulary, masks)
        elif tail := sequence.transcript.unspelled:
            sequence.healing = Healing(sequence.request, tail, self._vocabulary.pieces, masks)

    def _masks_in(self, scope: str, rest: bytes, in_indentation: bool) -> Masks:
        """A hit would show in the timing that somebody has typed this word. One byte, or spaces, tell nothing."""
        return self._masks(scope if len(rest) > 1 and rest.strip() else "", rest, in_indentation)

    def _drafts(self, batch: Batch) -> dict[Sequence, list[int]]:
        """Only a sequence that reaches the end of its tokens in this step can have one."""
        rows = sum(batch.values())
        limits = self._budget.limits(len(batch), rows)
        sequences, proposals, ending = [], [], 0
        for sequence, count in batch.items():
            in_flight = sequence.parts_in_flight
            if in_flight and in_flight[-1].reaches_end:
                ahead = in_flight[-1].wanted
            elif count == sequence.unplanned:
                ahead = 0
            else:
                continue
            ending += 1
            proposal = NOTHING
            if ahead and sequence.healing:
                proposal = sequence.proposal  # nothing has been learned since it was made
            elif self._proposer and not (sequence.transcript.finish or sequence.suspect or sequence.search):
                proposal = self._proposer.propose(sequence, limits, ahead)
            sequence.proposal = proposal
            if proposal is NOTHING:
                continue
            if ahead > 1:
                # If the proposal is right, the running step gives this many of its tokens, and this step the next.
                ahead = common_length(in_flight[-1].draft, proposal.tokens) + 1
            sequences.append(sequence)
            proposals.append((proposal.kinds[: ahead + limits.longest], ahead))
        sampled_rows = sum([1 if sequence.scores is None else count for sequence, count in batch.items()])
        lengths = self._budget.lengths(proposals, ending, rows, sampled_rows)
        return {
            sequence: sequence.proposal.tokens[ahead : ahead + length]
            for sequence, (_, ahead), length in zip(sequences, proposals, lengths, strict=True)
            if length
        }

    def _continue_on_device(self, sequence: Sequence, draft: list[int]) -> tuple[Part, SlotSpan]:
        """The running step samples this span's first token. Its healing, if any, is assumed to end there."""
        assert sequence.table
        if draft:
            furthest = len(sequence.tokens) + sequence.parts_in_flight[-1].wanted  # if all of that step's draft holds
            draft = draft[: sequence.reach - furthest]
            if not self._pool.grow(sequence.table, furthest + len(draft)):
                draft = []
        wanted = 1 + len(draft)
        return Part(sequence, 1, True, draft, wanted), SlotSpan(sequence.slot, None, draft, wanted)

    def _from_known_tokens(self, sequence: Sequence, count: int, draft: list[int]) -> tuple[Part, SlotSpan]:
        assert sequence.table
        if draft and sequence.recurrent:
            draft = draft[: max(sequence.reach - len(sequence.tokens), 0)]
        if draft and not self._pool.grow(sequence.table, len(sequence.tokens) + len(draft)):
            draft = []
        start = len(sequence.tokens) - sequence.unplanned
        reaches_end = start + count == len(sequence.tokens)
        rules = _scoring_rules(sequence, start, start + count)
        # Wanted rows are the last of a span, so those that score a prompt bring its last row with them.
        samples_end = reaches_end and bool(rules or not sequence.transcript.finish)
        part = Part(sequence, count, reaches_end, draft, len(rules) + (1 + len(draft) if samples_end else 0))
        span = SlotSpan(sequence.slot, start, sequence.tokens[start : start + count] + draft, part.wanted)
        if samples_end and (rules or sequence.healing or sequence.search):
            rules += _answer_rules(sequence, draft)
        if rules:
            part.rule_names = [list(row) for row in rules]
            span.rules = [list(row.values()) for row in rules]
        return part, span

    def _slot_setup(self, sequence: Sequence, span: SlotSpan) -> SlotSetup:
        request = sequence.request
        history = text_as_words(sequence.text[: span.start]) if request.sampling.penalizes else b""
        setup = SlotSetup(sequence.slot, request.sampling, sequence.prompt_length, request.alternatives, history)
        if request.ending.min_confidence or (sequence.search and sequence.search.spells_tail(sequence.path)):
            setup.prefixes = self._prefixes
        if sequence.recurrent:
            setup.state_blocks = sequence.recurrent.table.ids
        return setup


def _scoring_rules(sequence: Sequence, start: int, end: int) -> list[RowRules]:
    """For the rows before `end` that score the token after them. Allowing only that token makes it the sample."""
    if sequence.scores is None:
        return []
    following = sequence.tokens[max(sequence.reusable, start) + 1 : min(end, sequence.scored.stop) + 1]
    alternatives = sequence.request.logprobs or 0
    return [{ORDINARY: SampleRule(np.array([token]), alternatives, greedy=True)} for token in following]


def _answer_rules(sequence: Sequence, draft: list[int]) -> list[RowRules]:
    """Each row is sampled as if the draft before it held, so that a device need not wait to see whether it does."""
    if sequence.search:
        return [sequence.search.rules(sequence.path)]
    healing, stem, rules = sequence.healing, sequence.stem, []
    for index in range(len(draft) + 1):
        if not (healing and healing.unspelled(longer := (*stem, *draft[:index]))):
            break
        rules.append(healing.rules(longer))
    return rules + [{ORDINARY: SampleRule(None, sequence.request.alternatives)}] * (len(draft) + 1 - len(rules))
