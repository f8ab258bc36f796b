"""Tokens that a sequence may produce next. A wrong proposal costs time and never changes the answer."""

import math
from typing import NamedTuple

from msgspec import Struct

SHORT_DRAFT = 12  # tokens, until a sequence has copied from one place for a while
LONGEST_DRAFT = 256
MOST_EVIDENCE = 32
SIZES = (1, 2, 3, 5, 8)  # of the n-grams that are searched for
_LONG_MATCHES = (12, 20, MOST_EVIDENCE)


class Kind(NamedTuple):
    """Proposed tokens of one kind are about equally likely to hold."""

    source: str
    evidence: int  # how many tokens before it matched that source


_SOURCES = (
    "given",  # the request's own draft
    "tail",  # the same, while it spells the healed tail
    "stem",  # tokens whose rows healing needs
    "ranking",  # the model's ranking at this place, from an earlier request
    "word",  # a token that completes the healed tail elsewhere in the text
    "ngram",  # what followed the latest tokens elsewhere
    "resumed",  # the same, just after the place where a long copy broke off
    "next line",  # the line after the one in which it broke off
    "model",  # a draft model's token. Its evidence is that model's probability, in eighths.
    "confirmed",  # the same, where one of the other sources agrees
)


def _kind(source: str, evidence: int) -> Kind:
    if source == "stem":
        return Kind(source, 0)
    if source == "next line" and evidence >= 2:
        return Kind("copy", MOST_EVIDENCE)  # it has found its place again
    if evidence < _LONG_MATCHES[0]:
        return Kind(source, min(evidence, SIZES[-1]))
    return Kind("copy", max(size for size in _LONG_MATCHES if size <= evidence))  # the source no longer matters


_EVIDENCES = range(MOST_EVIDENCE + 2 * LONGEST_DRAFT + 1)  # a proposal may cover two steps
KINDS = sorted({_kind(source, evidence) for source in _SOURCES for evidence in _EVIDENCES})
_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_BY_EVIDENCE = {source: bytes(_NUMBERS[_kind(source, evidence)] for evidence in _EVIDENCES) for source in _SOURCES}


class Proposal(Struct, frozen=True):
    tokens: list[int]
    kinds: bytes  # for each token, its index in KINDS
    replaced: "Proposal | None" = None  # by this one. It is not drafted, but its kinds still learn.


class DraftLimits(Struct, frozen=True):
    """What is worth proposing for one step."""

    longest: int
    sizes_ahead: tuple[int, ...]  # the n-grams that can be trusted beyond a step that is still running
    search_every: int = 1  # tokens, for a sequence that is copying from nowhere while its last step is running


NOTHING = Proposal([], b"")


def from_source(tokens: list[int], source: str, evidence: int) -> Proposal:
    """Each token that holds is more evidence for the next."""
    evidence = min(evidence, MOST_EVIDENCE)
    return Proposal(tokens, _BY_EVIDENCE[source][evidence : evidence + len(tokens)])


def from_model(so_far: Proposal, token: int, logprob: float, copied: Proposal) -> Proposal:
    """With one more token from a draft model."""
    tokens = [*so_far.tokens, token]
    source = "confirmed" if copied.tokens[: len(tokens)] == tokens else "model"
    return Proposal(tokens, so_far.kinds + from_source([token], source, round(8 * math.exp(logprob))).kinds)
