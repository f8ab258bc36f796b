"""All that differs between a prefill worker and a decode worker. Each of the two services supplies one role."""

from contextlib import AbstractContextManager
from typing import Protocol

from foretype.broker.cluster import Cluster
from foretype.engine.sequence import Sequence
from foretype.protocol.messages import Message
from foretype.protocol.status import DecodeStatus, PrefillStatus, WorkerStatus
from foretype.worker.loop import StepRole


class WorkerRole(StepRole, Protocol):
    """Its part in each step is that of StepRole. Each `on_` method is called after the worker has done its own part."""

    def running(self) -> AbstractContextManager[None]:
        """Entered on the event loop, for as long as the worker runs."""

    def status(self, common: WorkerStatus) -> PrefillStatus | DecodeStatus:
        """Adds the role's own fields."""

    def partitions_with_offers(self) -> set[int]:
        """Those in which a decode worker has yet to pull KV from here. The worker must not leave them."""

    def on_message(self, message: Message) -> None:
        """Starts the requests that the message brings. Their prompts are whole."""

    def on_cancel(self, attempt: str) -> None: ...

    def on_removed(self, sequence: Sequence) -> None: ...

    def on_cluster(self, cluster: Cluster) -> None: ...

    def on_disconnect(self, partition: int) -> None: ...
