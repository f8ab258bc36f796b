"""How processes are named, and which partition a name or an editor belongs to.

A process has one name, such as `decode-3f9a0c71e2`. In each partition that it joins it has an id, which is new at every
joining: `decode-3f9a0c71e2-2@5` has joined the partition 5 for the second time. An id is thus a whole address.
"""

import secrets
from enum import StrEnum
from hashlib import blake2b


class Role(StrEnum):
    GATEWAY = "gateway"
    SCHEDULER = "scheduler"
    PREFILL = "prefill"
    DECODE = "decode"


def new_name(role: str) -> str:
    return f"{role}-{secrets.token_hex(5)}"


def member_id(name: str, joining: int, partition: int, partitions: int) -> str:
    return name + (f"-{joining}" if joining > 1 else "") + (f"@{partition}" if partitions > 1 else "")


def name_of(member: str) -> str:
    return "-".join(member.partition("@")[0].split("-")[:2])


def partition_of(member: str) -> int:
    number = member.partition("@")[2]
    return int(number) if number.isdecimal() and len(number) < 10 else 0


def partition_for(identity: bytes, partitions: int) -> int:
    """The same in every process."""
    return int.from_bytes(blake2b(identity, digest_size=8).digest()) % partitions
