"""A step: plan it, run it on the back end, and turn its logits into tokens."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from foretype.engine.batcher import Batcher, Features
from foretype.engine.drafts import Drafter
from foretype.engine.guesses import Guess, Guesser
from foretype.engine.healing import Healing, Spelling, Stem, find_masks
from foretype.engine.sequence import Sequence
from foretype.kernels.backend import Backend, Capacity, Span
from foretype.kernels.sampler import Logits, Sample, SampleRequest
from foretype.kv import blocks_for
from foretype.kv.pool import BlockPool
from foretype.protocol.messages import Output, Priority, SamplingParams
from foretype.protocol.step_timer import StepTimer
from foretype.text.vocabulary import Vocabulary

_NEXT = "next"  # the one draw of an ordinary row. Healing makes several from a row, under names of its own.


class Row(NamedTuple):
    """What a step gave for one position."""

    drawn: dict[str, Sample]
    logits: Logits | None  # unless they are on a device


@dataclass
class Step:
    sequences: list[Sequence]
    spans: list[Span]
    draws: list[dict[str, SampleRequest]]  # for each wanted row
    guesses: dict[Sequence, Guess]  # for the sequences that reach their end in this step

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    @property
    def priority(self) -> Priority:
        return min(sequence.priority for sequence in self.sequences)

    @property
    def urgency(self) -> int:
        """From 1, for the least urgent."""
        return len(Priority) - self.priority


class Engine:
    """Only `run` may be called on another thread, and no sequence of its step may be removed meanwhile."""

    def __init__(self, backend: Backend, vocabulary: Vocabulary, capacity: Capacity, features: Features) -> None:
        self.backend = backend
        self.vocabulary = vocabulary
        self.capacity = capacity
        self.counters: Counter[str] = Counter()
        self.pool = BlockPool(capacity.blocks, backend.copy_block)
        self.batcher = Batcher(self.pool, capacity.step_tokens, capacity.sequences, features, self.counters)
        self.step_timer = _measure_step_timer(backend, capacity)
        self._speculate = features.speculate
        self._guesser, self._drafter = Guesser(vocabulary), Drafter(self.step_timer)
        self._masks = lru_cache(maxsize=256)(partial(find_masks, vocabulary))
        self._masks(b" ", False)  # sorts the vocabulary now, not during a request

    def plan(self) -> Step | None:
        counts = self.batcher.next_step(self.step_timer)
        if not counts:
            return None
        for sequence in counts:
            tail = sequence.transcript.unspelled
            if tail and not (sequence.healing or sequence.has_reported or sequence.transcript.finish):
                sequence.healing = Healing(sequence.request, tail, self.vocabulary.pieces, self._masks)
        guesses = {each: self._guess(each) for each, count in counts.items() if count == each.pending}
        used = sum(counts.values())
        lengths = self._drafter.lengths(list(guesses.values()), used, self.capacity.step_tokens - used)
        drafts = {each: guesses[each].tokens[:length] for each, length in zip(guesses, lengths, strict=True)}
        spans: list[Span] = []
        draws: list[dict[str, SampleRequest]] = []
        for sequence, count in counts.items():
            assert sequence.table
            draft = drafts.get(sequence, [])
            if not self.pool.grow(sequence.table, len(sequence.tokens) + len(draft)):
                draft = []
            start = sequence.computed
            own = list(_scoring_draws(sequence, start + count))
            # Wanted rows are the last of a span, so those that score a prompt bring its last row with them.
            if sequence in guesses and (own or not sequence.transcript.finish):
                own += self._draws(sequence, draft)
            spans.append(Span(sequence.tokens[start : start + count] + draft, start, sequence.table.ids, len(own)))
            draws += own
        return Step(list(counts), spans, draws, guesses)

    def run(self, step: Step) -> list[Row] | None:
        """None if it was interrupted, which leaves everything as it was."""
        logits = self.backend.forward(step.spans, [next(iter(row.values())) for row in step.draws])
        if logits is None:
            return None
        draws = [draw for row in step.draws for draw in row.values()]
        sources = [index for index, row in enumerate(step.draws) for _ in row]
        drawn = iter(self.backend.sample(logits if len(draws) == len(step.draws) else logits[sources], draws))
        is_on_host = isinstance(logits, np.ndarray)
        return [
            Row({name: next(drawn) for name in row}, logits[index] if is_on_host else None)
            for index, row in enumerate(step.draws)
        ]

    def commit(self, step: Step, rows: list[Row]) -> list[tuple[Sequence, Output]]:
        self.counters["steps"] += 1
        self.counters["largest_batch"] = max(self.counters["largest_batch"], len(step.sequences))
        outputs, first = [], 0
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            if output := self._commit_span(sequence, span, rows[first : first + span.wanted], step.guesses):
                outputs.append((sequence, output))
            first += span.wanted
        return outputs

    def _commit_span(
        self, sequence: Sequence, span: Span, rows: list[Row], guesses: dict[Sequence, Guess]
    ) -> Output | None:
        assert sequence.table
        end, prompt_length = span.start + len(span.tokens), len(sequence.request.prompt)
        self.counters["prompt_tokens_computed"] += max(min(end, prompt_length) - span.start, 0)
        if sequence.prompt_logprobs is not None:
            scored = max(min(end, prompt_length - 1) - len(sequence.prompt_logprobs), 0)
            sequence.prompt_logprobs += filter(None, (row.drawn[_NEXT].logprob for row in rows[:scored]))
            rows = rows[scored:]

        output = None
        if sequence in guesses:
            draft = list(span.tokens[len(sequence.tokens) - span.start :])
            in_cache = sequence.tokens[prompt_length:] + draft
            output = self._extend(sequence, rows, draft, guesses[sequence])
            # The last token is computed in the next step even if it was drafted, for its logits.
            answer = sequence.tokens[prompt_length:]
            end = prompt_length + _common_length(in_cache, answer)
            end = min(end, len(sequence.tokens) - 1) if answer or sequence.healing else end
        self.pool.commit(sequence.table, sequence.tokens, min(end, sequence.reusable) if sequence.healing else end)
        sequence.uncommitted, sequence.still_since = end - sequence.table.length, None
        return output

    def _guess(self, sequence: Sequence) -> Guess:
        may_draft = self._speculate and not sequence.transcript.finish and not sequence.suspect
        return self._guesser.guess(sequence) if may_draft else Guess([], [])

    def _draws(self, sequence: Sequence, draft: list[int]) -> Iterator[dict[str, SampleRequest]]:
        """Each row is sampled as if the draft before it held, so that a device need not wait to see whether it does."""
        request, healing = sequence.request, sequence.healing
        for index in range(len(draft) + 1):
            stem = (*sequence.stem, *draft[:index])
            if healing and healing.unspelled(stem):
                yield healing.draws(stem)
            else:
                tokens = sequence.tokens + draft[:index] if index else sequence.tokens
                yield {_NEXT: SampleRequest(request.sampling, tokens, len(request.prompt), None, request.logprobs)}

    def _extend(self, sequence: Sequence, rows: list[Row], draft: list[int], guess: Guess) -> Output | None:
        """Takes row after row for as long as the draft turns out to be what was sampled. None while it is healing."""
        request, transcript, start = sequence.request, sequence.transcript, len(sequence.tokens)
        output = Output(request.attempt, transcript.total, [], None if request.logprobs is None else [])
        self.counters["drafted_tokens"] += len(draft)
        if rows:
            self._remember_ranking(sequence, rows[0])
        expected = sequence.tokens[len(request.prompt) :] + draft
        if sequence.healing:
            spelling = self._heal(sequence, sequence.healing, rows, draft)
            if spelling is None:
                return None
            output.forced = spelling.forced
            for drawn in spelling.tokens:
                _push(sequence, output, drawn)

        while not transcript.finish and 0 <= (index := len(sequence.tokens) - start) < len(rows):
            answer, row = sequence.tokens[len(request.prompt) :], rows[index]
            if answer != expected[: len(answer)] or _NEXT not in row.drawn:
                break
            if index:
                self._remember_ranking(sequence, row)
            _push(sequence, output, row.drawn[_NEXT])

        new = sequence.tokens[start:]
        self._drafter.learn(guess, new)
        self.counters.update(generated_tokens=len(output.tokens), accepted_tokens=_common_length(draft, new[:-1]))
        output.done = transcript.finish is not None
        if self._speculate and output.done:
            self._guesser.remember_answer(sequence)
        if not sequence.has_reported:
            output.cached_tokens, output.handoff_s = sequence.cached_tokens, sequence.handoff_s
        output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        sequence.has_reported, sequence.suspect = True, False
        return output

    def _remember_ranking(self, sequence: Sequence, row: Row) -> None:
        if self._speculate and sequence.request.tail and row.logits is not None:
            self._guesser.remember_ranking(sequence, row.logits)

    def _heal(self, sequence: Sequence, healing: Healing, rows: list[Row], draft: list[int]) -> Spelling | None:
        """Takes the trial stem off the sequence again, and puts on the next if there is no spelling yet."""
        stems: list[Stem] = [(*sequence.stem, *draft[:index]) for index in range(len(rows))]
        spelling = healing.advance(
            {stem: row.drawn for stem, row in zip(stems, rows, strict=True) if _NEXT not in row.drawn}
        )
        sequence.tokens[healing.start :] = () if spelling else healing.need.stem
        sequence.haystack = sequence.haystack[: healing.start]
        if spelling:
            sequence.healing = None
        return spelling


def _common_length(one: list[int], other: list[int]) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])


def _push(sequence: Sequence, output: Output, drawn: Sample) -> None:
    sequence.tokens.append(drawn.token)
    sequence.transcript.push(drawn.token)
    output.tokens.append(drawn.token)
    if output.logprobs is not None and drawn.logprob:
        output.logprobs.append(drawn.logprob)


def _scoring_draws(sequence: Sequence, end: int) -> Iterator[dict[str, SampleRequest]]:
    """For the rows before `end` that precede a token of the prompt. A mask of that one token makes it the draw."""
    if sequence.prompt_logprobs is not None:
        request = sequence.request
        for token in request.prompt[len(sequence.prompt_logprobs) + 1 : end + 1]:
            yield {_NEXT: SampleRequest(SamplingParams(), [], 0, np.array([token], np.int64), request.logprobs or 0)}


def _measure_step_timer(backend: Backend, capacity: Capacity) -> StepTimer:
    """Also brings the weights into memory before the first request."""

    def fastest(tokens: int, runs: int) -> float:
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            draws = [SampleRequest(SamplingParams(), [], 0, None, None)]
            backend.sample(backend.forward([Span([0] * tokens, 0, range(blocks_for(tokens)), 1)], draws), draws)
            times.append(time.perf_counter() - began)
        return min(times)

    large = min(max(capacity.step_tokens // 2, 1), capacity.context)
    return StepTimer(step_s=fastest(1, 4), token_s=fastest(large, 2) / large)
