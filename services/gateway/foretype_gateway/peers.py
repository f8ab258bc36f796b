"""The other gateways."""

from collections.abc import Collection

from foretype.broker.cluster import Cluster
from foretype.protocol.names import Role, name_of


class Peers:
    def __init__(self, own_name: str) -> None:
        self._own_name = own_name
        self._ids: dict[int, dict[str, str]] = {}  # in each partition that this gateway has joined, by name

    def update(self, cluster: Cluster) -> None:
        ids = {name_of(member): member for member, status in cluster.members.items() if status.role is Role.GATEWAY}
        ids.pop(self._own_name, None)
        self._ids[cluster.partition] = ids

    def forget(self, partition: int) -> None:
        self._ids.pop(partition, None)

    def names_in(self, partition: int) -> Collection[str]:
        return self._ids.get(partition, {}).keys()

    def has(self, member: str, partition: int) -> bool:
        return self._ids.get(partition, {}).get(name_of(member)) == member

    def find(self, name: str) -> str | None:
        """Its id in any partition."""
        return next((ids[name] for ids in self._ids.values() if name in ids), None)
