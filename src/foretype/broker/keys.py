"""The names of all keys. docs/queues.md describes them."""

from hashlib import sha256

from foretype.protocol.messages import Priority

MEMBERS = "foretype:members"
LEASES = "foretype:leases"
LEADER = "foretype:leader"
EDITORS = "foretype:editors"
INBOX_PREFIX = "foretype:inbox:"
QUEUE_PREFIX = "foretype:queue:"


def inbox(member: str) -> str:
    return INBOX_PREFIX + member


def queue(model: str, priority: Priority) -> str:
    return f"{QUEUE_PREFIX}{model}:{priority.label}"


def usage(digest: bytes) -> str:
    """Of a key or a tenant. The digest is hashed once more, so that Redis holds nothing from the keys file."""
    return f"foretype:usage:{sha256(digest).hexdigest()[:24]}"


def session_usage(digest: bytes, session: str) -> str:
    return f"{usage(digest)}:{sha256(digest + session.encode()).hexdigest()[:24]}"


def window(digest: bytes) -> str:
    return f"foretype:window:{digest.hex()}"
