"""Where and when a request enters the cluster. All its choices share this."""

from dataclasses import dataclass, field

from foretype.broker.link import Link


@dataclass
class Origin:
    partition: int  # its editor's; it goes to another only while this one cannot serve it
    arrived: float  # on the monotonic clock
    allowed_s: float | None
    _created: dict[int, float] = field(default_factory=dict)

    def created_in(self, link: Link) -> float:
        """On that partition's clock. It is converted only once, or a choice might seem newer than its siblings."""
        return self._created.setdefault(link.partition, link.cluster_time(self.arrived))

    def deadline_in(self, link: Link) -> float | None:
        return self.created_in(link) + self.allowed_s if self.allowed_s else None
