"""Reads the entries of a ranked list, which come as tokens."""

from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from foretype.protocol.errors import Fault, RequestError
from foretype.protocol.request import Ranked, StopConditions
from foretype.text.blocked import WordFilter
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary
from foretype_gateway.prompt.tokenizing import TokenizedInput


class Entry(NamedTuple):
    tokens: list[int]
    probability: float
    ending: StopConditions  # these two are for its transcript
    tail: bytes
    replaces: str | None  # for a phrase: what was typed, if the phrase is written otherwise


def read_entries(ranked: list[Ranked], asked: TokenizedInput, vocabulary: Vocabulary) -> list[Entry]:
    """The worker has seen to the phrases and the blocked words. They are checked here, so that no build can skip it."""
    assert asked.ranked
    if asked.ranked.phrases and not all(each.is_phrase for each in ranked):
        raise RequestError(Fault.UNAVAILABLE, "the scheduler or a worker is too old for phrases; upgrade it", 1)
    entries = [_read(each, asked, vocabulary) for each in ranked]
    return [entry for entry in entries if not (asked.blocked and _is_blocked(entry, asked, vocabulary))]


def _read(ranked: Ranked, asked: TokenizedInput, vocabulary: Vocabulary) -> Entry:
    assert asked.ranked
    ending, tail, replaces = asked.ending, asked.tail, None
    if phrases := asked.ranked.phrases:
        lead = b" " if phrases.after_space else b""
        tail, replaces = lead + phrases.typed.encode(), ""
        if not vocabulary.spell(ranked.tokens).startswith(tail):
            tail, replaces = lead, phrases.typed
        ending = StopConditions(len(ranked.tokens) + 1, len(ranked.tokens) + 1)
    else:  # it may have taken more than `max_tokens`, to finish a word
        ends = accumulate(len(vocabulary.pieces[token]) for token in ranked.tokens)
        ending = replace(ending, max_tokens=max(ending.max_tokens, sum(end > len(tail) for end in ends)))
    return Entry(ranked.tokens, ranked.probability, ending, tail, replaces)


def _is_blocked(entry: Entry, asked: TokenizedInput, vocabulary: Vocabulary) -> bool:
    transcript = Transcript(vocabulary, entry.ending, entry.tail)
    for token in entry.tokens:
        if not transcript.finish:
            transcript.push(token)
    phrases = asked.ranked and asked.ranked.phrases
    kept = phrases.typed if phrases and not entry.replaces else ""
    text = kept + transcript.text[: transcript.settled()].decode(errors="ignore")
    return WordFilter(asked.blocked, asked.before).finds_any_in(text, is_whole=True)
