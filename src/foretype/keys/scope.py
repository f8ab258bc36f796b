"""Whom a prompt belongs to, and with it everything that is derived from it.

A cache hit shows in `cached_tokens` and in the time that an answer takes, so whoever shares a cache can find out what
is in it, one guess at a time. Every cache of prompts is therefore keyed by a Scope, and by nothing wider.
"""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

from foretype.keys.file import ApiKey


@dataclass(frozen=True)
class Scope:
    """Both names are digests, which may pass through Redis: they reveal neither a key nor a salt."""

    owner: str = ""  # the key and the salt. Editors and sessions are its own, even if its tenant shares a cache.
    cache: str = ""  # for KV, tokenized text, suggestions and drafts: the owner, or with `share_cache` its tenant

    @classmethod
    def of(cls, key: ApiKey, cache_salt: str) -> "Scope":
        return _scope(key.digest, key.tenant, key.shares_cache, cache_salt)

    def session(self, name: str) -> str:
        """The name by which the cluster knows this owner's session. No session stays none."""
        return name and f"{self.owner}:{name}"


@lru_cache(maxsize=4096)
def _scope(key_digest: bytes, tenant: str, shares_cache: bool, cache_salt: str) -> Scope:
    owner = _digest("key", tenant, key_digest.hex(), cache_salt)
    return Scope(owner, _digest("tenant", tenant, cache_salt) if shares_cache else owner)


def _digest(*parts: str) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
