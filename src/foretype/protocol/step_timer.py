"""How long a worker's step takes. Drafting and admission both decide by it."""

import math
from dataclasses import dataclass

_MEMORY_S = 3.0


@dataclass
class StepTimer:
    step_s: float  # one token: the time to read the weights
    token_s: float  # each token of a large step: the time to multiply

    def seconds(self, tokens: float) -> float:
        """Reading and multiplying overlap, so small steps cost about the same and large ones grow in proportion."""
        return math.hypot(self.step_s, self.token_s * tokens)

    def tokens_within(self, seconds: float) -> float:
        """The inverse of `seconds`."""
        return math.sqrt(max(seconds**2 - self.step_s**2, 0)) / self.token_s

    def scale(self, factor: float) -> None:
        self.step_s *= factor
        self.token_s *= factor

    def observe(self, tokens: int, seconds: float, memory_s: float = _MEMORY_S) -> None:
        """Moves towards what was measured, each term by its part in that step."""
        expected = self.seconds(tokens)
        error = min(seconds / expected, 4) - 1  # a paused process is no measurement
        weight = min(expected / memory_s, 0.25)
        reading = (self.step_s / expected) ** 2
        self.step_s *= 1 + weight * error * reading
        self.token_s *= 1 + weight * error * (1 - reading)
