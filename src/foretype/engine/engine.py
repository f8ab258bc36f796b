"""A step: plan it, run it on the back end, and turn its logits into tokens."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from foretype.engine.batcher import Batcher, Features
from foretype.engine.drafts import Drafter
from foretype.engine.guesses import Guess, Guesser
from foretype.engine.sampler import Draw, Drawn, Logits, TokenIds
from foretype.engine.sequence import Sequence
from foretype.kernels.backend import Backend, Capacity, Span
from foretype.kv import blocks_for
from foretype.kv.pool import BlockPool
from foretype.messages import Output, Priority, Sampling
from foretype.pace import Pace
from foretype.text.vocabulary import Vocabulary


@dataclass
class Step:
    sequences: list[Sequence]
    spans: list[Span]
    draws: list[Draw]  # one for each wanted row
    guesses: dict[Sequence, Guess]  # for the sequences that reach their end in this step
    logits: Logits | None = None  # once it has run, unless they are on a device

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
        self.pace = _measure_pace(backend, capacity)
        self._speculate = features.speculate
        self._guesser, self._drafter = Guesser(vocabulary), Drafter(self.pace)
        self._agreeing_with = lru_cache(maxsize=256)(self._find_agreeing)
        self._agreeing_with(b" ")  # sorts the vocabulary now, not during a request

    def plan(self) -> Step | None:
        counts = self.batcher.next_step()
        if not counts:
            return None
        guesses = {each: self._guess(each) for each, count in counts.items() if count == each.pending}
        used = sum(counts.values())
        lengths = self._drafter.lengths(list(guesses.values()), used, self.capacity.step_tokens - used)
        drafts = {each: guesses[each].tokens[:length] for each, length in zip(guesses, lengths, strict=True)}
        spans: list[Span] = []
        draws: list[Draw] = []
        for sequence, count in counts.items():
            assert sequence.table
            draft = drafts.get(sequence, [])
            if not self.pool.grow(sequence.table, len(sequence.tokens) + len(draft)):
                draft = []
            start = sequence.computed
            wanted = 1 + len(draft) if sequence in guesses and not sequence.transcript.finish else 0
            spans.append(Span(sequence.tokens[start : start + count] + draft, start, sequence.table.ids, wanted))
            if wanted:
                draws += self._draws(sequence, draft)
        return Step(list(counts), spans, draws, guesses)

    def run(self, step: Step) -> list[Drawn] | None:
        """None if it was interrupted, which leaves everything as it was."""
        logits = self.backend.forward(step.spans, step.draws)
        step.logits = logits if isinstance(logits, np.ndarray) else None
        return None if logits is None else self.backend.sample(logits, step.draws)

    def commit(self, step: Step, drawn: list[Drawn]) -> list[tuple[Sequence, Output]]:
        self.counters["steps"] += 1
        self.counters["largest_batch"] = max(self.counters["largest_batch"], len(step.sequences))
        outputs, row = [], 0
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            assert sequence.table
            drafted = max(span.wanted - 1, 0)
            known = span.start + len(span.tokens) - drafted
            self.counters["prompt_tokens_computed"] += max(min(known, len(sequence.request.prompt)) - span.start, 0)
            if sequence in step.guesses:
                rows = slice(row, row + span.wanted)
                logits = None if step.logits is None else step.logits[rows]
                output = self._extend(sequence, drawn[rows], logits, step.guesses[sequence])
                outputs.append((sequence, output))
                accepted = max(len(output.tokens) - 1, 0)
                known += accepted
                self.counters.update(
                    generated_tokens=len(output.tokens), drafted_tokens=drafted, accepted_tokens=accepted
                )
            self.pool.commit(sequence.table, sequence.tokens, known)
            sequence.still_since = None
            row += span.wanted
        return outputs

    def _guess(self, sequence: Sequence) -> Guess:
        may_draft = self._speculate and not sequence.transcript.finish and not sequence.suspect
        return self._guesser.guess(sequence) if may_draft else Guess([], [])

    def _draws(self, sequence: Sequence, draft: list[int]) -> Iterator[Draw]:
        """Each row is sampled as if the draft before it held, so that a device need not wait to see whether it does."""
        request, unspelled = sequence.request, sequence.transcript.unspelled
        for index in range(len(draft) + 1):
            tokens = sequence.tokens + draft[:index] if index else sequence.tokens
            allowed = self._agreeing_with(unspelled) if unspelled else None
            yield Draw(request.sampling, tokens, len(request.prompt), allowed, request.logprobs)
            unspelled = unspelled[len(self.vocabulary.spell(draft[index : index + 1])) :]

    def _extend(self, sequence: Sequence, drawn: list[Drawn], logits: Logits | None, guess: Guess) -> Output:
        """Takes row after row for as long as the draft turns out to be what was sampled."""
        request, transcript = sequence.request, sequence.transcript
        output = Output(request.attempt, transcript.total, [], None if request.logprobs is None else [])
        for index, (token, logprob) in enumerate(drawn):
            if self._speculate and request.tail and logits is not None:
                self._guesser.remember_ranking(sequence, logits[index])
            sequence.tokens.append(token)
            transcript.push(token)
            output.tokens.append(token)
            if output.logprobs is not None and logprob:
                output.logprobs.append(logprob)
            if transcript.finish or guess.tokens[index : index + 1] != [token]:
                break
        self._drafter.learn(guess, output.tokens)
        output.done = transcript.finish is not None
        if self._speculate and output.done:
            self._guesser.remember_answer(sequence)
        if not sequence.has_reported:
            output.cached_tokens, output.handoff_s = sequence.cached_tokens, sequence.handoff_s
        sequence.has_reported, sequence.suspect = True, False
        return output

    def _find_agreeing(self, text: bytes) -> TokenIds | None:
        # In order of id, so that a tie falls the same way under every mask.
        tokens = np.sort(np.array(self.vocabulary.agreeing_with(text), np.int64))
        return tokens if len(tokens) else None


def _measure_pace(backend: Backend, capacity: Capacity) -> Pace:
    """Also brings the weights into memory before the first request."""

    def fastest(tokens: int, runs: int) -> float:
        times = []
        for _ in range(runs):
            began = time.perf_counter()
            draws = [Draw(Sampling(), [], 0, None, None)]
            backend.sample(backend.forward([Span([0] * tokens, 0, range(blocks_for(tokens)), 1)], draws), draws)
            times.append(time.perf_counter() - began)
        return min(times)

    large = min(max(capacity.step_tokens // 2, 1), capacity.context)
    return Pace(step_s=fastest(1, 4), token_s=fastest(large, 2) / large)
