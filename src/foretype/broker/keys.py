"""The names of all keys. docs/queues.md describes them."""

import itertools
from functools import cache
from hashlib import sha256

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from foretype.protocol.request import Priority

# A partition's slot lies this far into its equal part of all slots. Tools that make a Redis Cluster give each node a
# range of equal size, whose ends they round.
_SLOT_OFFSETS = range(16, 80)


class Keys:
    """Those of one partition."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.slot = key_slot(prefix.encode())
        self.members = prefix + "members"
        self.leases = prefix + "leases"
        self.leader = prefix + "leader"
        self.changed = prefix + "changed"
        self.sends = prefix + "sends"
        self.editors = prefix + "editors"
        self.inbox_prefix = prefix + "inbox:"
        self.queue_prefix = prefix + "queue:"

    def inbox(self, member: str) -> str:
        return self.inbox_prefix + member

    def queue(self, model: str, priority: Priority) -> str:
        return f"{self.queue_prefix}{model}:{priority.label}"

    def usage(self, digest: bytes) -> str:
        """Of a key or a tenant. The digest is hashed once more, so that Redis holds nothing from the keys file."""
        return f"{self._prefix}usage:{_short_hash(digest)}"

    def session_usage(self, digest: bytes, session: str) -> str:
        return f"{self.usage(digest)}:{_short_hash(digest + session.encode())}"

    def window(self, digest: bytes) -> str:
        return f"{self._prefix}window:{digest.hex()}"

    def seats(self, group: str) -> tuple[str, str]:
        """Each worker's seat, and when it expires."""
        name = f"{self._prefix}seats:{_short_hash(group.encode())}"
        return name, f"{name}:leases"


@cache
def keys_of(partition: int, partitions: int, is_cluster: bool) -> Keys:
    """The hash tag is PARTITION/PARTITIONS and the first number that spreads the partitions evenly over the slots."""
    if partitions == 1 and not is_cluster:
        return Keys("foretype:")
    first_slot = partition * REDIS_CLUSTER_HASH_SLOTS // partitions
    tags = (f"{{{partition}/{partitions}-{number}}}" for number in itertools.count())
    return Keys(f"foretype:{next(tag for tag in tags if key_slot(tag.encode()) - first_slot in _SLOT_OFFSETS)}:")


def _short_hash(data: bytes) -> str:
    return sha256(data).hexdigest()[:24]
