"""Guesses at a sequence's next tokens. A wrong guess costs time and never changes the answer."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foretype.engine.sequence import Sequence
from foretype.kernels.sampler import Logits
from foretype.text.vocabulary import Vocabulary

MAX_DRAFT = 12
_NGRAMS = (1, 2, 3, 5, 8)
_MOST_MATCHES = 512  # that are tried against a healed tail, for each length and source
_TENANTS, _ANSWER_TOKENS = 256, 4096  # how many have their latest answers kept, and how much of those
_LEAD_IN = 4  # prompt tokens kept before each answer
_RANKINGS, _RANKED_TOKENS = 8192, 256
_SAMPLED = 64  # one logit in so many

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Kind(NamedTuple):
    """Guessed tokens of one kind are about equally likely to hold."""

    source: str  # "given", "tail", "stem", "ranking", "word" or "ngram"
    evidence: int  # how many tokens before it matched that source


class Guess(NamedTuple):
    tokens: list[int]
    kinds: list[Kind]


class Guesser:
    """Token lists are searched as strings, with one character a token. Nothing that it keeps crosses tenants."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._answers: OrderedDict[str, str] = OrderedDict()
        self._rankings: OrderedDict[tuple[object, ...], NDArray[np.int32]] = OrderedDict()

    def guess(self, sequence: Sequence) -> Guess:
        request, transcript = sequence.request, sequence.transcript
        guess = self._unclipped(sequence)
        if sequence.healing and (ahead := sequence.healing.need.ahead):
            spells_the_tail = self._vocabulary.spell(guess.tokens).startswith(sequence.unspelled)
            if sequence.healing.need.is_comparing or not spells_the_tail:
                guess = _run(list(ahead), "stem", 0)
        # The last token of an answer is never fed back, so there is no point in drafting it.
        left = min(
            request.stopping.room - (len(sequence.tokens) - len(request.prompt)),
            request.stopping.max_tokens - transcript.count + len(sequence.unspelled),
        )
        ends = (i for i, token in enumerate(guess.tokens) if transcript.would_end_on(token))
        length = min(next(ends, MAX_DRAFT), left - 1, MAX_DRAFT)
        return Guess(guess.tokens[:length], guess.kinds[:length])

    def remember_answer(self, sequence: Sequence) -> None:
        """A user who types past a suggestion is often given much of it again."""
        request = sequence.request
        answer = sequence.tokens[max(len(request.prompt) - _LEAD_IN, 0) :]
        answers = self._answers.get(request.tenant, "") + _as_text(answer)
        _keep(self._answers, request.tenant, answers[-_ANSWER_TOKENS:], _TENANTS)

    def remember_ranking(self, sequence: Sequence, logits: Logits) -> None:
        """The best next tokens. If the user types another than the first, the model will be asked here again."""
        # A sample gives a floor that about twice as many reach, for far less than selecting from the whole row.
        floor = np.sort(logits[::_SAMPLED])[-2 * _RANKED_TOKENS // _SAMPLED :][0]
        best = np.flatnonzero(logits >= floor)
        ranking = best[np.argsort(-logits[best])[:_RANKED_TOKENS]].astype(np.int32)
        _keep(self._rankings, _place(sequence), ranking, _RANKINGS)

    def _unclipped(self, sequence: Sequence) -> Guess:
        request, unspelled = sequence.request, sequence.unspelled
        draft = request.draft_after(sequence.tokens[request.length :]) or []
        given = _run(draft[:MAX_DRAFT], "tail" if unspelled else "given", len(request.draft) - len(draft))
        if given.tokens and len(self._vocabulary.spell(given.tokens)) >= len(unspelled):
            return given
        text = sequence.haystack = sequence.haystack + _as_text(sequence.tokens[len(sequence.haystack) :])
        others = (_as_text(request.draft), self._answers.get(request.tenant, ""))
        if not unspelled:
            return _what_followed(text, *others)
        word = self._best_ranked(sequence) or self._word_seen_before(unspelled, text, *others)
        if word is None or len(self._vocabulary.spell(word.tokens)) < len(unspelled):
            return word or given
        rest = _what_followed(text + _as_text(word.tokens), *others)
        return Guess(word.tokens + rest.tokens, word.kinds + rest.kinds)

    def _best_ranked(self, sequence: Sequence) -> Guess | None:
        pieces, unspelled = self._vocabulary.pieces, sequence.unspelled
        ranking = self._rankings.get(_place(sequence))
        for token in () if ranking is None else ranking.tolist():
            if pieces[token] and (pieces[token].startswith(unspelled) or unspelled.startswith(pieces[token])):
                return _run([token], "ranking", 0)
        return None

    def _word_seen_before(self, start: bytes, text: str, given: str, answers: str) -> Guess | None:
        for size in reversed((0, *_NGRAMS)):
            for source in (given, text, answers):
                for at in islice(_after_matches(source, text, size), _MOST_MATCHES):
                    if self._vocabulary.pieces[ord(source[at])].startswith(start):
                        return _run([ord(source[at])], "word", size)
        return None


def _what_followed(text: str, given: str, answers: str) -> Guess:
    """What came after the longest match of the end of `text`, the last time."""
    evidence, following = 0, ""
    for source in (given, text, answers):
        for size in _NGRAMS:
            if size > evidence:
                if (at := next(_after_matches(source, text, size), None)) is None:
                    break
                evidence, following = size, source[at : at + MAX_DRAFT]
                if source is text:  # a match near the end is a loop, which goes on
                    following = (following * MAX_DRAFT)[:MAX_DRAFT]
    return _run([ord(character) for character in following], "ngram", evidence)


def _after_matches(source: str, text: str, size: int) -> Iterator[int]:
    """The places in `source` that follow the last `size` tokens of `text`, the latest first."""
    end = len(source) - 1
    while size <= min(end, len(text)) and (found := source.rfind(text[len(text) - size :], 0, end)) >= 0:
        yield found + size
        end = found + size - 1


def _run(tokens: list[int], source: str, evidence: int) -> Guess:
    return Guess(tokens, [Kind(source, min(evidence + offset, _NGRAMS[-1])) for offset in range(len(tokens))])


def _place(sequence: Sequence) -> tuple[object, ...]:
    return sequence.request.tenant, len(sequence.tokens), *sequence.tokens[-_NGRAMS[-1] :]


def _as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


def _keep(recent: OrderedDict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
