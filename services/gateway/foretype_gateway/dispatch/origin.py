"""Where and when a request enters the cluster. All its choices share this."""

from foretype.broker.link import Link
from foretype_gateway.access.admission import AdmittedRequest


class Origin:
    def __init__(self, admitted: AdmittedRequest, partition: int) -> None:
        self.partition = partition  # its editor's; it goes to another only while this one cannot serve it
        self._admitted = admitted
        self._created: dict[int, float] = {}  # by partition

    def created_in(self, link: Link) -> float:
        """On that partition's clock. It is converted only once, or a choice might seem newer than its siblings."""
        return self._created.setdefault(link.partition, link.cluster_time(self._admitted.arrived))

    def deadline_in(self, link: Link) -> float | None:
        deadline = self._admitted.deadline
        return self.created_in(link) + deadline.allowed_ms / 1000 if deadline else None
