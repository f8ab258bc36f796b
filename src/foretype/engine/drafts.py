"""How much of each guess is worth adding to a step."""

from foretype.engine.guesses import Guess, Kind
from foretype.protocol.step_timer import StepTimer

_LEARNING_RATE = 0.02
_ATTENTION_SAVED = 1.3  # an accepted token also saves a pass over its sequence's cache


class Drafter:
    """Learns how often each kind of guess holds, and drafts only what is likely to repay its row in the step."""

    def __init__(self, step_timer: StepTimer) -> None:
        self._pace = step_timer
        self._hit_rates: dict[Kind, float] = {}

    def lengths(self, guesses: list[Guess], step_tokens: int, budget: int) -> list[int]:
        """For a step that has `step_tokens` already, and room for `budget` more."""
        chances = []
        for index, guess in enumerate(guesses):
            chance = 1.0
            for kind in guess.kinds:
                chance *= self._hit_rate(kind)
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
        for guessed, kind, token in zip(guess.tokens, guess.kinds, actual, strict=False):
            rate = self._hit_rate(kind)
            self._hit_rates[kind] = rate + _LEARNING_RATE * ((guessed == token) - rate)

    def _hit_rate(self, kind: Kind) -> float:
        """It starts at about what was measured on source code."""
        if kind.source == "stem":  # healing reads these rows whether or not the tokens are chosen
            return 1.0
        if kind in self._hit_rates:
            return self._hit_rates[kind]
        if kind.source == "ranking":
            return 0.95
        evidence = kind.evidence if kind.source == "ngram" else kind.evidence + 2
        return evidence / (evidence + 2)
