"""Where and when a request enters the cluster. All its choices share this."""

from foretype.broker.link import Link
from foretype_gateway.access.admission import Deadline


class Origin:
    def __init__(self, arrived: float, deadline: Deadline | None, partition: int) -> None:
        """`arrived` is on the monotonic clock."""
        self.partition = partition  # its editor's; it goes to another only while this one cannot serve it
        self.arrived = arrived
        self._deadline = deadline
        self._created: dict[int, float] = {}  # by partition

    def created_in(self, link: Link) -> float:
        """On that partition's clock. It is converted only once, or a choice might seem newer than its siblings."""
        return self._created.setdefault(link.partition, link.cluster_time(self.arrived))

    def deadline_in(self, link: Link) -> float | None:
        return self.created_in(link) + self._deadline.allowed_ms / 1000 if self._deadline else None
