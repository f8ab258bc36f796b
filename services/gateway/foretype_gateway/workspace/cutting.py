"""Ends a mixed suggestion where it is worth most, and withholds one that is worth too little.

Cut only where it becomes unlikely, a sure word with a doubtful one after it would be shown as one doubtful suggestion.
And a long suggestion is worth showing at odds at which a short one is not.
"""

import math
from bisect import bisect_left

from msgspec.structs import replace

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.transcript import EndCause, FinishReason, Transcript
from foretype.text.vocabulary import Vocabulary

# docs/workspace.md has the formulas. These are set so that at a `min_confidence` of 0.5, half of those shown are right.
_WORTH_OF_BEING_RIGHT = 3  # in characters, beside those that it saves
_LEAST_WORTH = 8
_CAUTION = 4
_FURTHER_CHARACTERS = 24  # decoding ends where even so many sure ones more would not make a better suggestion
LEAST_CONFIDENCE = 1e-300
_UNLIKELY = Logprob(-math.inf, [])


class CutTranscript(Transcript):
    """Its tokens come with the mixture's log-probabilities, and spell no healed tail."""

    def __init__(self, vocabulary: Vocabulary, stopping: StopConditions) -> None:
        assert stopping.fit
        confidence = stopping.min_confidence
        fit = replace(stopping.fit, min_confidence=max(confidence**3, LEAST_CONFIDENCE))
        super().__init__(vocabulary, replace(stopping, fit=fit))
        self._least_worth = _LEAST_WORTH * confidence**2
        self._caution = _CAUTION * confidence
        self._token_ends = [0]
        self._log_confidences = [0.0]  # up to each of those
        self._best_length, self._best_score = 0, -math.inf

    def push(self, token: int, logprob: Logprob | None = None) -> None:
        cut_here = self.copy()
        Transcript.push(cut_here, token, _UNLIKELY)  # so the rules that make a suggestion fit choose the place
        self._consider(cut_here.text)
        super().push(token, logprob)
        self._token_ends.append(self._token_ends[-1] + len(self._pieces[token]))
        self._log_confidences.append(self._log_confidence)
        if self.finish:
            self._consider(self.text)
            if self._best_length < len(self.text):
                self.end_at_best()
        elif self._score(len(self.text) + _FURTHER_CHARACTERS, self._log_confidence) < self._best_score:
            self.end_at_best()

    def settled(self) -> int:
        return min(super().settled(), self._best_length)

    def end_at_best(self) -> None:
        del self.text[self._best_length :]
        self.finish, self.cause = FinishReason.STOP, EndCause.MIN_CONFIDENCE

    def _consider(self, text: bytearray) -> None:
        length = len(text.rstrip())
        log_confidence = self._log_confidences[bisect_left(self._token_ends, length)]
        is_worth_showing = length and math.exp(log_confidence) * (length + _WORTH_OF_BEING_RIGHT) >= self._least_worth
        if is_worth_showing and (score := self._score(length, log_confidence)) >= self._best_score:
            self._best_length, self._best_score = len(text), score

    def _score(self, length: int, log_confidence: float) -> float:
        return math.log(length + _WORTH_OF_BEING_RIGHT) + self._caution * log_confidence
