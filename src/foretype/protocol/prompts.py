"""How a prompt gets from a gateway to a worker.

It passes through Redis whole only once, in its queue. The scheduler never decodes it: the gateway gives it the length
and the hashes that it routes by. The worker then gets only the difference from its editor's previous prompt.
"""

from bisect import bisect_left
from hashlib import blake2b

import msgspec
from cachetools import LRUCache
from msgspec import Raw

from foretype.kv import BLOCK_TOKENS
from foretype.protocol.messages import PromptEdit, QueuedRequest, Request

SLOTS = 256  # the prompts that a worker remembers for each partition
_SENT_BYTES = 32 << 20  # of those, what a partition's scheduler remembers. The others are sent whole.
_HASHED_BYTES = 16 << 20  # of prompts whose hashes a gateway remembers
_BLOCK_BYTES = 5 * BLOCK_TOKENS + 48  # the most that a block takes there, with its hash
_COMPARED_BYTES = 32  # at a time
_ARRAY_32 = b"\xdd"  # msgpack's header of a long array, before its length
_HEADER_BYTES = {0xDC: 3, 0xDD: 5}  # by its first byte; a short array's has only that
_NO_TOKENS = Raw(msgspec.msgpack.encode([]))

decode_queued = msgspec.msgpack.Decoder(QueuedRequest).decode
_decode_tokens = msgspec.msgpack.Decoder(list[int]).decode
# By the request's cache scope and its whole blocks. Only the event loop's thread uses it.
_recent_hashes: LRUCache[tuple[str, str, bytes], tuple[int, ...]] = LRUCache(
    _HASHED_BYTES, lambda hashes: _BLOCK_BYTES * (len(hashes) + 3)
)


def for_scheduler(request: Request) -> QueuedRequest:
    encoded = msgspec.msgpack.encode(request.prompt)
    fields = msgspec.structs.asdict(request)
    fields["prompt"] = Raw(encoded)
    # Scoring a prompt computes all of it, whatever is cached.
    hashes = [] if request.score_prompt else _cached_prefix_hashes(request, encoded)
    return QueuedRequest(**fields, prompt_tokens=len(request.prompt), prefix_hashes=hashes)


def without_prompt(request: QueuedRequest) -> QueuedRequest:
    return msgspec.structs.replace(request, prompt=_NO_TOKENS, prefix_hashes=[])


def _cached_prefix_hashes(request: Request, encoded: bytes) -> list[int]:
    """Most keystrokes change only the tokens after the prompt's last whole block."""
    rest = request.prompt[len(request.prompt) // BLOCK_TOKENS * BLOCK_TOKENS :]
    rest_bytes = len(_without_header(msgspec.msgpack.encode(rest)))
    blocks = encoded[_HEADER_BYTES.get(encoded[0], 1) : len(encoded) - rest_bytes]
    key = request.tenant, request.cache_salt, blocks
    hashes = _recent_hashes.get(key)
    if hashes is None:
        hashes = _recent_hashes[key] = tuple(hash_prefixes(request.prompt, request.cache_scope))
    return list(hashes)


def _without_header(encoded: bytes | memoryview) -> bytes:
    return bytes(encoded[_HEADER_BYTES.get(encoded[0], 1) :])


def hash_prefixes(prompt: list[int], cache_scope: str) -> list[int]:
    """For each whole block of the prompt, a hash of its cache scope and of all tokens up to the block's end.

    Python's hash of integers, unlike that of text, is the same in every process.
    """
    hashes = []
    prefix_hash = int.from_bytes(blake2b(cache_scope.encode(), digest_size=7).digest())
    for block in zip(*[iter(prompt)] * BLOCK_TOKENS, strict=False):
        prefix_hash = hash((prefix_hash, block))
        hashes.append(prefix_hash)
    return hashes


class SentPrompts:
    """The scheduler's side: what each worker has in each of its slots. Editors that share a slot only cost time."""

    def __init__(self, limit_bytes: int = _SENT_BYTES) -> None:
        # By worker and slot: the attempt, its scope and its prompt.
        self._sent: LRUCache[tuple[str, int], tuple[str, str, bytes]] = LRUCache(limit_bytes, lambda sent: len(sent[2]))

    def edit_for(self, worker: str, request: QueuedRequest) -> PromptEdit:
        """The worker must get every edit, in this order."""
        prompt = _without_header(memoryview(request.prompt))
        slot = hash((request.tenant, request.session or request.editor)) % SLOTS
        own_scope = request.cache_scope
        base, scope, previous = self._sent.pop((worker, slot), ("", "", b""))
        if len(prompt) <= self._sent.maxsize:
            self._sent[worker, slot] = request.attempt, own_scope, prompt
        if scope != own_scope:
            base, previous = "", b""

        sizes = range(_COMPARED_BYTES, min(len(prompt), len(previous)) + 1, _COMPARED_BYTES)
        view = memoryview(previous)
        same_start = bisect_left(sizes, True, key=lambda size: not prompt.startswith(view[:size]))
        same_end = bisect_left(
            sizes, True, hi=len(sizes) - same_start, key=lambda size: not prompt.endswith(view[-size:])
        )
        start, end = same_start * _COMPARED_BYTES, same_end * _COMPARED_BYTES
        return PromptEdit(slot, base, start, prompt[start : len(prompt) - end], end, request.prompt_tokens)


class MissingPrompt(Exception):
    """An edit does not follow the one before it, so a message has been lost."""


class ReceivedPrompts:
    """A worker's side, for one partition."""

    def __init__(self) -> None:
        self._slots: dict[int, tuple[str, bytes]] = {}

    def apply(self, attempt: str, edit: PromptEdit) -> list[int]:
        """The prompt, which is empty if the queue's entry held something other than token ids."""
        base, previous = self._slots.get(edit.slot % SLOTS, ("", b""))
        if edit.base and edit.base != base:
            raise MissingPrompt(f"the prompt of {edit.base} never came")
        prompt = previous[: edit.kept_start] + edit.new + previous[len(previous) - edit.kept_end :]
        self._slots[edit.slot % SLOTS] = attempt, prompt
        try:
            return _decode_tokens(_ARRAY_32 + edit.tokens.to_bytes(4) + prompt)
        except (msgspec.MsgspecError, OverflowError):
            return []
