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

    owner: str = ""  # the key or caller, and the salt. It keeps its editors and sessions, even in a shared cache.
    cache: str = ""  # for KV, tokenized text, suggestions and drafts: the owner, or with `share_cache` its tenant

    @classmethod
    def of(cls, key: ApiKey, cache_salt: str, caller: str = "") -> "Scope":
        """`caller` takes the place of a key on a gateway that has none."""
        return _scope(key.digest.hex() + caller, key.tenant, key.shares_cache, cache_salt)

    def session(self, name: str) -> str:
        """The name by which the cluster knows this owner's session. No session stays none."""
        return name and f"{self.owner}:{name}"


@lru_cache(maxsize=4096)
def _scope(identity: str, tenant: str, shares_cache: bool, cache_salt: str) -> Scope:
    owner = _digest("key", tenant, identity, cache_salt)
    return Scope(owner, _digest("tenant", tenant, cache_salt) if shares_cache else owner)


def _digest(*parts: str) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
