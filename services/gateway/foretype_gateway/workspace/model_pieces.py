"""Reads the tokens of one run of the model as pieces of new text."""

from collections.abc import Sequence

from foretype.protocol.request import Logprob
from foretype.text.vocabulary import Vocabulary
from foretype_gateway.workspace.evidence import ModelPiece


class ModelPieces:
    def __init__(self, vocabulary: Vocabulary, tail: bytes) -> None:
        """The first tokens spell `tail` again."""
        self._pieces = vocabulary.pieces
        self._unspelled = len(tail)
        self._read = 0
        self._typed_logprob = 0.0
        self._word_ends_logprob = 0.0  # that a token ends where the tail does, which counts for the piece after it
        self.count = 0  # of the pieces that it has given

    def next(self, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> ModelPiece | None:
        """These are all of the run's so far. None if they have no further piece."""
        while self._read < len(tokens):
            token, logprob, typed = tokens[self._read], logprobs[self._read], self._unspelled
            piece = self._pieces[token]
            self._read += 1
            self._unspelled = max(typed - len(piece), 0)
            given_typed = 0.0 if len(piece) < typed else logprob.given(typed)
            self._typed_logprob += logprob.value - given_typed
            if typed and len(piece) <= typed:
                self._word_ends_logprob = given_typed
                continue
            given_typed, self._word_ends_logprob = given_typed + self._word_ends_logprob, 0.0
            self.count += 1
            return ModelPiece(piece[typed:], given_typed, token, self._typed_logprob)
        return None
