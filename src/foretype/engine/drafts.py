"""Guesses at a sequence's next tokens. A wrong guess costs time and never changes the answer."""

from collections import defaultdict
from typing import NamedTuple

from foretype.engine.sequence import Sequence
from foretype.pace import Pace

MAX_DRAFT = 12
_NGRAMS = (8, 5, 3, 2, 1)
_LEARNING_RATE = 0.02
_ATTENTION_SAVED = 1.3  # an accepted token also saves a pass over its sequence's cache


class Guess(NamedTuple):
    tokens: list[int]
    source: str  # "tail", "given" or "ngram"
    evidence: int  # how many tokens before the guess matched its source


NO_GUESS = Guess([], "ngram", 0)


class Drafter:
    """Learns how often each kind of guess holds, and drafts only what is likely to repay its row in the step."""

    def __init__(self, pace: Pace, speculate: bool) -> None:
        self._pace = pace
        self._speculate = speculate
        self._hit_rates: defaultdict[tuple[str, int], float] = defaultdict(lambda: 0.5)

    def guess(self, sequence: Sequence) -> Guess:
        request, transcript = sequence.request, sequence.transcript
        if not self._speculate or transcript.finish or sequence.suspect:
            return NO_GUESS
        if draft := request.draft_after(sequence.tokens[request.length :]):
            guess = Guess(
                draft[:MAX_DRAFT], "tail" if transcript.unspelled else "given", len(request.draft) - len(draft)
            )
        elif transcript.unspelled:
            return NO_GUESS
        else:
            guess = self._look_up(sequence)
        # The last token of an answer is never fed back, so there is no point in drafting it.
        left = min(
            request.ending.room - transcript.total,
            request.ending.max_tokens - transcript.count + len(transcript.unspelled),
        )
        ends = (i for i, token in enumerate(guess.tokens) if transcript.would_end_on(token))
        return guess._replace(tokens=guess.tokens[: min(next(ends, MAX_DRAFT), left - 1)])

    def lengths(self, guesses: list[Guess], step_tokens: int, budget: int) -> list[int]:
        """How much of each guess to add to a step that has `step_tokens` already, and room for `budget` more."""
        chances = []
        for index, guess in enumerate(guesses):
            chance = 1.0
            for offset in range(len(guess.tokens)):
                chance *= self._hit_rates[_kind(guess, offset)]
                chances.append((chance, index))
        lengths = [0] * len(guesses)
        if chances:
            saving = _ATTENTION_SAVED * self._pace.seconds(len(guesses)) / len(guesses)
            for rows, (chance, index) in enumerate(sorted(chances, reverse=True)[:budget], start=step_tokens):
                if chance * saving < self._pace.seconds(rows + 1) - self._pace.seconds(rows):
                    break
                lengths[index] += 1
        return lengths

    def learn(self, guess: Guess, actual: list[int]) -> None:
        """Guesses that were not drafted teach too, so drafting resumes by itself after backing off."""
        for offset, (guessed, token) in enumerate(zip(guess.tokens, actual, strict=False)):
            kind = _kind(guess, offset)
            self._hit_rates[kind] += _LEARNING_RATE * ((guessed == token) - self._hit_rates[kind])

    @staticmethod
    def _look_up(sequence: Sequence) -> Guess:
        """What followed the latest tokens the last time, in the given draft or in the sequence itself."""
        # One character a token lets str.rfind do the search.
        text = sequence.haystack = sequence.haystack + "".join(map(chr, sequence.tokens[len(sequence.haystack) :]))
        given = "".join(map(chr, sequence.request.draft))
        for size in _NGRAMS:
            for source in (given, text):
                if size < len(source) and (found := source.rfind(text[-size:], 0, -1)) >= 0:
                    following = source[found + size : found + size + MAX_DRAFT]
                    if source is text:  # a match near the end is a loop, which goes on
                        following = (following * MAX_DRAFT)[:MAX_DRAFT]
                    return Guess([ord(character) for character in following], "ngram", size)
        return NO_GUESS


def _kind(guess: Guess, offset: int) -> tuple[str, int]:
    return guess.source, min(guess.evidence + offset, _NGRAMS[0])
