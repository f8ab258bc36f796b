"""A step, from its plan until its result has been committed."""

from dataclasses import dataclass

from foretype.engine.sequence import Part, Sequence
from foretype.protocol.request import Priority
from foretype.runner.plan import StepPlan

ORDINARY = "ordinary"  # the name of a row's one sample. Healing takes several from a row, under names of its own.


@dataclass(eq=False)
class Step:
    """It has no parts if there were only blocks to copy or to give back."""

    number: int
    plan: StepPlan
    parts: list[Part]  # one for each of the plan's spans
    tokens: int
    priority: Priority  # of its most urgent sequence

    @property
    def sequences(self) -> list[Sequence]:
        return [part.sequence for part in self.parts]

    @property
    def is_background(self) -> bool:
        """Whether nobody waits for it. The most urgent parts come first."""
        return bool(self.parts) and self.parts[0].sequence.background


def urgency_of(priority: Priority) -> int:
    """For a runner, which counts up from 1 for the least urgent."""
    return len(Priority) - priority
