"""Proposals from a draft model, for the sequences and as far as they are likely to repay its steps.

The draft model has an engine of its own. Each round asks it for a short greedy answer to the end of each sequence, so
its cache takes the place of rolling back, and it drafts for itself from the same n-grams.

A round goes on while the next token is likely to save more than a step of the draft model costs. None starts unless the
rest of the answer can repay the reading of its window. While it drafts on a GPU, the host does not plan ahead.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from foretype.engine.batcher import Batch
from foretype.engine.engine import Engine
from foretype.engine.proposals import NOTHING, SHORT_DRAFT, SIZES, DraftLimits, Proposal, from_model
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step
from foretype.protocol.request import SamplingParams, StopConditions
from foretype.runner.plan import StepResult

_LIMITS = DraftLimits(SHORT_DRAFT, SIZES)
_TOKENS_IN_A_ROUND = 2.5  # so a token that is left to the next round costs only this part of a step
_NEEDED_SHARE = 0.3  # of the draft model's own later tokens, as a round mostly ends before them
_FIRST_HIT_RATE = 0.7
_LEARNING_RATE = 0.02
_RECOVERY_RATE = 0.002  # in each step without it
_TIMER_MEMORY_S = 0.25  # its steps are short


@dataclass(eq=False)
class _Draft:
    sequence: Sequence
    copied: Proposal  # what it would have without a draft model
    proposal: Proposal = NOTHING


class Drafter:
    def __init__(self, served: Engine, own: Engine, window: int) -> None:
        self.engine = own
        own.budget.needed_share = _NEEDED_SHARE
        self._served = served
        self._window = min(window, (own.capacity.context - SHORT_DRAFT - 1) // 2)
        self._drafts: dict[Sequence, _Draft] = {}  # of this round, by the draft model's sequence
        self._hit_rate = _FIRST_HIT_RATE  # of a token whose probability is not known yet
        self._saving_s = self._row_s = 0.0  # of an accepted token, and of a drafted one

    def choose(self, batch: Batch) -> list[Sequence]:
        """The sequences for which the draft model is worth running, now or once their step in flight is over."""
        step_saving_s, self._row_s = self._served.budget.prices(len(batch), sum(batch.values()) + len(batch))
        self._saving_s = step_saving_s / _TOKENS_IN_A_ROUND
        takers = [sequence for sequence in batch if sequence.unplanned <= 1 and _can_take_draft(sequence)]
        if not takers or _FIRST_HIT_RATE * self._saving_s <= self._row_s:
            return []
        timer = self.engine.step_timer
        gain_s = self._hit_rate * self._saving_s - self._row_s - timer.seconds(len(takers)) / len(takers)
        chosen = [
            sequence
            for sequence in (takers if gain_s > 0 else ())
            if (self._unread(sequence) - SHORT_DRAFT) * timer.token_s < gain_s * sequence.steps_foreseen
        ]
        if gain_s <= 0:  # what it learned may have been bad luck, which only running it again can show
            self._hit_rate += _RECOVERY_RATE * (_FIRST_HIT_RATE - self._hit_rate)
            timer.scale(1 - _RECOVERY_RATE)
        return chosen[: self.engine.capacity.sequences]

    def begin(self, sequences: list[Sequence]) -> None:
        """Starts a round. Every step that `plan` then gives must be committed or abandoned."""
        proposer = self._served.proposer
        assert proposer
        for sequence in sequences:
            copied = proposer.propose(sequence, _LIMITS)
            most = min(SHORT_DRAFT, sequence.transcript.left - 1, sequence.longest - len(sequence.tokens) - 1)
            request = replace(
                sequence.request,
                prompt=self._known(sequence.tokens[self._start(sequence) :]),
                tail=b"",
                generated=[],
                generated_logprobs=[],
                draft=self._known(copied.tokens),
                sampling=SamplingParams(),
                ending=StopConditions(most, most),
                logprobs=0,
                score_prompt=False,
                suspect=False,
            )
            own = Sequence(request, self.engine.vocabulary)
            self._drafts[own] = _Draft(sequence, copied)
            self.engine.batcher.add(own)

    def plan(self) -> Step | None:
        """None once the round is over."""
        gains = {own: self._gain_s(draft) for own, draft in self._drafts.items()}
        worthwhile = [gain for gain in gains.values() if gain > 0]
        pays = sum(worthwhile) > self.engine.step_timer.seconds(len(worthwhile))
        for own, gain in gains.items():
            if gain <= 0 or not pays:
                self._end(own)
        self.engine.batcher.admit()
        if not (step := self.engine.plan(self.engine.next_batch())):
            self._end_round()
        return step

    def commit(self, result: StepResult, seconds: float) -> None:
        step = self.engine.in_flight[0]
        if step.parts:
            self.engine.step_timer.observe(step.tokens, seconds, _TIMER_MEMORY_S)
        for own, output in self.engine.commit(result):
            draft = self._drafts[own]
            for token, logprob in zip(self._known(output.tokens), output.logprobs or (), strict=True):
                draft.proposal = from_model(draft.proposal, token, logprob.value, draft.copied)
                chance = self._served.budget.chance(draft.proposal.kinds[-1:])
                self._hit_rate += _LEARNING_RATE * (chance - self._hit_rate)
            tokens = draft.proposal.tokens
            if output.done or draft.sequence.transcript.count_before_end(tokens) < len(tokens):
                self._end(own)

    def abandon(self) -> None:
        """The device had no memory for the step."""
        self.engine.abandon_newest()
        self._end_round()

    def _gain_s(self, draft: _Draft) -> float:
        """What one more token from the draft model is likely to save, beyond what copying would."""
        chance, length = self._served.budget.chance, len(draft.proposal.tokens)
        holds = chance(draft.proposal.kinds) * self._hit_rate
        if len(draft.copied.tokens) > length and draft.copied.tokens[:length] == draft.proposal.tokens:
            return holds * (1 - chance(draft.copied.kinds[length : length + 1])) * self._saving_s
        return holds * self._saving_s - self._row_s

    def _end(self, own: Sequence) -> None:
        self.engine.batcher.remove(own)
        draft = self._drafts.pop(own)
        tokens, kinds, copied = draft.proposal.tokens, draft.proposal.kinds, draft.copied
        if not tokens:
            return
        self._served.counters["draft_model_tokens"] += len(tokens)
        if copied.tokens[: len(tokens)] == tokens:
            tokens, kinds = tokens + copied.tokens[len(tokens) :], kinds + copied.kinds[len(tokens) :]
        draft.sequence.from_draft_model = Proposal(tokens, kinds, copied)

    def _end_round(self) -> None:
        for own in list(self._drafts):
            self._end(own)

    def _known(self, tokens: list[int]) -> list[int]:
        """One model may pad its vocabulary further than the other. No such token may reach the other's embeddings."""
        size = min(len(self._served.vocabulary.pieces), len(self.engine.vocabulary.pieces))
        return [token if token < size else 0 for token in tokens]

    def _start(self, sequence: Sequence) -> int:
        """It moves in strides, so that the next keystroke finds the same window cached, as a long answer does."""
        stride = max(self._window // 2, 1)
        start = max(sequence.prompt_length - self._window, 0) // stride * stride
        return start + max(len(sequence.tokens) - start - self._window - 1, 0) // self._window * self._window

    def _unread(self, sequence: Sequence) -> int:
        window = sequence.text[self._start(sequence) :]
        return len(window) - self.engine.pool.cached_length(sequence.scope, window)


def _can_take_draft(sequence: Sequence) -> bool:
    transcript = sequence.transcript
    if sequence.healing or sequence.search or sequence.suspect or sequence.scores is not None:
        return False
    has_room = min(transcript.left, sequence.longest - len(sequence.tokens)) > 1
    return has_room and not (transcript.finish or transcript.unspelled or sequence.request.ranked)
