"""What speaks for or against a piece of a suggestion, as named numbers. weights.py says how much each counts."""

import math
import re
from typing import NamedTuple

from foretype_gateway.workspace.counts import Place, Source, is_word
from foretype_gateway.workspace.files import WORD_BYTES
from foretype_gateway.workspace.recent_edits import EditKind, LastEdit

Features = dict[str, float]

_LEAST_LOGPROB = -7.0
_MOST_PROBABILITY = 0.995
_LEAST_TYPED_LOGPROB = -15.0
_NEAR_BYTES = 200
_LONGEST_WORD = 40
_LETTERS = b"".join(filter(is_word, (bytes([byte]) for byte in range(256))))
_is_compound = re.compile(rb"[a-z][A-Z_]").search
_has_word = re.compile(rb"[%b]" % WORD_BYTES).search


class ModelPiece(NamedTuple):
    """The model's next token."""

    text: bytes  # without what it spells of the text so far. Empty for a control token.
    logprob: float  # given what it spells of that
    token: int
    typed_logprob: float = 0.0  # how likely the model found the letters of the last word


class Position(NamedTuple):
    """Where a piece would go."""

    line: bytes  # up to there, with the suggestion so far
    rest_of_line: bytes
    is_first: bool  # of the suggestion

    @property
    def word(self) -> bytes:
        return _word_before(self.line, len(self.line))


def _word_before(text: bytes, end: int) -> bytes:
    before = text[max(end - _LONGEST_WORD, 0) : end]
    return before[len(before.rstrip(_LETTERS)) :]


def of_place(place: Place) -> Features:
    """How much one place counts."""
    features: Features = {
        place.source: 1,
        "level": place.level,
        "matched length": math.log(place.matched_bytes),
        "whole line": place.is_whole_line,
        "same line above": place.follows_same_line,
    }
    if place.is_in_a_word:
        features["letters of its word"] = math.log(len(_word_before(place.text, place.at)))
    if place.source is not Source.FILES:
        is_recent_edit = place.source in (Source.WRITTEN, Source.DELETED)
        features[f"{place.source} age" if is_recent_edit else "distance"] = math.log1p(place.distance / _NEAR_BYTES)
    return features


def of_cursor(position: Position, last_edit: LastEdit | None, model: ModelPiece | None) -> Features:
    """Whether the user is about to type anything at the cursor, and not to delete, move on or take a typo back."""
    features: Features = {
        "always": 1,
        "in mid-line": bool(position.rest_of_line),
        "blank line": not position.line.strip(),
        "word length": math.log1p(len(position.word)),
        "typed letters": max(model.typed_logprob, _LEAST_TYPED_LOGPROB) if model else 0,
    }
    if last_edit is None:
        return features | {"no known edit": 1}
    if last_edit.kind is not EditKind.TYPED:
        features[last_edit.kind.name.lower()] = 1
    return features | {"edits on the line": math.log(last_edit.edits_on_line)}


def of_piece(text: bytes, position: Position, model: ModelPiece | None) -> Features:
    """Whether this is what the user would type next. `model` is its own piece, or the one that it would replace."""
    rest, word = position.rest_of_line, position.word
    is_in_word = bool(word and is_word(text))
    features: Features = {
        "always": 1,
        "first": position.is_first,
        "in a word": is_in_word,
        "word length": math.log(len(word) or 1),
        "word length, going on": math.log(len(word)) if is_in_word else 0,
        "length in a word" if is_in_word else "length": math.log(len(text) or 1),
        "compound name": is_in_word and bool(_is_compound(word + text)),
        "blank line": not position.line.strip(),
        "new word in mid-line": bool(rest) and not is_in_word,
        "words follow": not position.is_first and bool(_has_word(rest)),
        "repeats what follows": bool(rest) and rest[:1] == text.lstrip()[:1],
    }
    if model is None:
        return features | {"no model": 1}
    logprob = max(model.logprob, _LEAST_LOGPROB)
    probability = min(math.exp(logprob), _MOST_PROBABILITY)
    features["model's doubt"] = math.log(1 - probability)
    if text is model.text:
        features["model's log-probability"] = logprob
    if position.is_first and is_in_word:
        features["typed letters"] = max(model.typed_logprob, _LEAST_TYPED_LOGPROB)
    return features
