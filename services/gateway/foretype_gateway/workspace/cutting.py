"""Ends a mixed suggestion where it is worth most, which is often before it becomes too unlikely to show.

A sure word with a doubtful one after it would otherwise be shown as one doubtful suggestion, and save nothing.
"""

import math
from bisect import bisect_left

from msgspec.structs import replace

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.transcript import FinishReason, Transcript
from foretype.text.vocabulary import Vocabulary

# These two are set so that about `min_confidence` of the suggestions shown are right. Most are well above the floor.
_FLOOR_POWER = 2.2
_CAUTION = 4.0  # a suggestion's worth is its length, times its probability to the power of this times `min_confidence`
LEAST_CONFIDENCE = 1e-300
_UNLIKELY = Logprob(-math.inf, [])


def least_probability(min_confidence: float) -> float:
    """Of any suggestion that is shown."""
    return max(math.pow(min_confidence, _FLOOR_POWER), LEAST_CONFIDENCE) if min_confidence else 0


class CutTranscript(Transcript):
    """Its tokens come with the mixture's log-probabilities, and spell no healed tail."""

    def __init__(self, vocabulary: Vocabulary, stopping: StopConditions) -> None:
        assert stopping.fit
        fit = replace(stopping.fit, min_confidence=least_probability(stopping.min_confidence))
        super().__init__(vocabulary, replace(stopping, fit=fit))
        self._power = _CAUTION * stopping.min_confidence
        self._token_ends = [0]
        self._log_confidences = [0.0]  # up to each of those
        self._best_length, self._best_worth = 0, -math.inf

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
                self.give_up()

    def settled(self) -> int:
        return min(super().settled(), self._best_length)

    def give_up(self) -> None:
        """Ends it at the best place so far."""
        del self.text[self._best_length :]
        self.finish = FinishReason.STOP

    def _consider(self, text: bytearray) -> None:
        if length := len(text.rstrip()):
            worth = math.log(length) + self._power * self._log_confidences[bisect_left(self._token_ends, length)]
            if worth >= self._best_worth:
                self._best_length, self._best_worth = len(text), worth
