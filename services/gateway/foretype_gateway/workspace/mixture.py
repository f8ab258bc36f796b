"""Chooses each piece of a suggestion from the model's token and the workspace's counts, and says how likely it is.

No fixed share serves, since the two are right in different places. Each candidate's chance of being typed is a logistic
function of its evidence, with weights that were fitted to recorded edits.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from foretype_gateway.workspace import evidence, weights
from foretype_gateway.workspace.counts import Place, Query, Workspace, find_places, follow_places
from foretype_gateway.workspace.evidence import Features, ModelPiece, Position

_KEPT_BYTES = 512  # of the text before the next piece
_FOLLOWING_BYTES = 8  # a piece is worth its own length, and about this much of what it leads to
_RENAMED_AGAIN = 0.8  # how often a word is replaced as it was the last time, in the recordings
RARE = 0.02  # what the pieces that no place has are taken to count for
# A word or a symbol with the space before it, a line break, or spaces. It never splits a character.
_next_piece = re.compile(rb" ?(?:(?:\w|[\xc2-\xf4][\x80-\xbf]+){1,48}|[!-~])|\n| {1,48}").match


class Piece(NamedTuple):
    text: bytes
    probability: float  # that the user types it, having typed those before it
    is_the_models: bool


class Candidate(NamedTuple):
    text: bytes
    is_the_models: bool
    features: Features


class Mixture:
    """For one suggestion. Its choices depend on nothing but the workspace and the model's pieces."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._before = workspace.above[-_KEPT_BYTES:]
        self._rest_of_line = workspace.below[:_KEPT_BYTES].partition(b"\n")[0].strip()
        self._rest_of_new_name = workspace.rest_of_new_name
        self._is_first = True
        self._votes: list[tuple[Place, float]] | None = None

    def choose(self, model: ModelPiece | None) -> Piece | None:
        """The better next piece. Without the model's there may be none."""
        goes_on = _chance(self.cursor_features(model), weights.CURSOR) if self._is_first else 1
        pieces = [
            Piece(each.text, goes_on * self._chance_of(each), each.is_the_models) for each in self.candidates(model)
        ]
        if self._rest_of_new_name:
            pieces.append(Piece(self._rest_of_new_name, _RENAMED_AGAIN, False))
        return max(pieces, key=lambda piece: piece.probability * (len(piece.text) + _FOLLOWING_BYTES), default=None)

    def take(self, text: bytes) -> None:
        self._before = (self._before + text)[-_KEPT_BYTES:]
        followed = follow_places([place for place, _ in self._votes or ()], text, Query(self._before))
        self._is_first, self._votes = False, _weighed(followed) or None
        rest = self._rest_of_new_name
        self._rest_of_new_name = rest[len(text) :] if rest.startswith(text) else b""

    def candidates(self, model: ModelPiece | None) -> list[Candidate]:
        """Where the model's piece is the start of what the counts say, the two agree so far.

        So the counts never beat a token that ends the answer: only the model knows that the gap has been filled.
        """
        position = self._position()
        found = [Candidate(model.text, True, evidence.of_piece(model.text, position, model))] if model else []
        votes: defaultdict[bytes, float] = defaultdict(float)
        for place, weight in self.votes():
            if piece := _next_piece(place.text, place.at):
                votes[piece[0]] += weight
        counted = max(votes, key=votes.__getitem__, default=b"")
        if counted and not (model and counted.startswith(model.text)):
            found.append(Candidate(counted, False, evidence.of_piece(counted, position, model)))
        return found

    def cursor_features(self, model: ModelPiece | None) -> Features:
        return evidence.of_cursor(self._position(), self._workspace.last_edit, model)

    def votes(self) -> list[tuple[Place, float]]:
        """The places that say what comes next, and how much each counts."""
        if self._votes is None:
            self._votes = _weighed(find_places(self._workspace, Query(self._before)))
        return self._votes

    def _position(self) -> Position:
        return Position(self._before.rpartition(b"\n")[2], self._rest_of_line, self._is_first)

    def _chance_of(self, candidate: Candidate) -> float:
        agreeing = others = other_words = 0.0  # the last is the part of the others that makes another word of this one
        for place, weight in self.votes():
            if place.agrees_with(candidate.text):
                agreeing += weight
            else:
                others += weight
                other_words += weight * place.is_in_a_word
        total = RARE + agreeing + others
        counted = {
            "agreeing": math.log1p(agreeing),
            "others": math.log1p(others),
            "share": agreeing / total,
            "other words' share by word length": other_words / total * candidate.features["word length"],
        }
        return _chance(candidate.features | counted, weights.MODEL if candidate.is_the_models else weights.COUNTS)


def _weighed(places: list[Place]) -> list[tuple[Place, float]]:
    return [(place, math.exp(_weigh(evidence.of_place(place), weights.PLACE))) for place in places]


def _weigh(features: Features, by_name: Mapping[str, float]) -> float:
    total = 0.0
    for name, value in features.items():
        total += by_name.get(name, 0) * value
    return total


def _chance(features: Features, by_name: Mapping[str, float]) -> float:
    return 1 / (1 + math.exp(-_weigh(features, by_name)))
