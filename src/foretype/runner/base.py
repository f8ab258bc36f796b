"""The one interface between the engine and a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from foretype.kernels.backend import Capacity
from foretype.kv.memory import BlockMemory
from foretype.runner.plan import StepPlan, StepResult

__all__ = ["Capacity", "Runner"]


class Runner(ABC):
    """`submit` and `collect` may block, and are for one thread at a time. The other methods return at once.

    When the device runs out of memory, either raises MemoryError. That drops only the newest step.
    """

    name: str
    layout: str
    """Two runners with the same model and layout can exchange blocks byte for byte."""
    memory: BlockMemory
    capacity: Capacity
    shares_device = False
    """Whether it takes turns with the other workers of its host, by the plans' urgency."""
    max_in_flight = 1
    """How many steps may be submitted and not yet collected."""
    stages = 1
    """Of a pipeline, where each step in flight is at another stage, and no span may continue the step before."""
    padded_sizes: Sequence[int] = ()
    """In rising order. A step is padded to the next of these. The last, if there are any, is the largest step."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> None: ...

    @abstractmethod
    def collect(self) -> StepResult | None:
        """Waits for the oldest step, whose KV is then in place. None if it was interrupted."""

    def interrupt(self) -> None:  # noqa: B027
        """Gives up the running step, on a device that can."""

    def rest(self) -> None:  # noqa: B027
        """No step will follow for now, so other workers may have the device."""

    def should_wait(self, urgency: int, sequences: int, seconds_left: float) -> bool:
        """Whether these sequences should leave the device to a prefill worker that shares it, until more join them."""
        return False
