"""Keeps a gateway's open documents within their number and their memory.

When there is no room, the key that holds the most loses its least recently used document, which its client can open
again. Refusing the newcomer instead would let one key keep all others out.
"""

from collections import Counter, OrderedDict, defaultdict
from typing import Protocol

from foretype.protocol.errors import Fault, RequestError
from foretype_gateway import metrics


class Closable(Protocol):
    def close(self, error: RequestError) -> None: ...


class OpenDocuments:
    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        # By key, and the least recently used first.
        self._sizes: defaultdict[bytes, OrderedDict[Closable, int]] = defaultdict(OrderedDict)
        self._bytes_by_key: Counter[bytes] = Counter()
        self._is_shut_down = False
        self.count = 0
        self.size_bytes = 0
        metrics.OPEN_DOCUMENTS.set_function(lambda: self.count)
        metrics.DOCUMENT_BYTES.set_function(lambda: self.size_bytes)

    def note_use(self, key: bytes, document: Closable, size_bytes: int) -> None:
        """Adds the document, or updates its size. Its own size counts in deciding who makes room for it."""
        if self._is_shut_down:
            self.remove(key, document)
            document.close(_shutting_down())
            return
        sizes = self._sizes[key]
        is_new = document not in sizes
        added_bytes = size_bytes - sizes.pop(document, 0)
        sizes[document] = size_bytes
        self.count += is_new
        self.size_bytes += added_bytes
        self._bytes_by_key[key] += added_bytes
        while self.count > self._max_count:
            self._evict_from(max(self._sizes, key=lambda each: len(self._sizes[each])), "--max-documents")
        while self.count > 1 and self.size_bytes > self._max_bytes:
            self._evict_from(max(self._sizes, key=self._bytes_by_key.__getitem__), "--document-memory-mb")

    def remove(self, key: bytes, document: Closable) -> None:
        if document in self._sizes.get(key, ()):
            size_bytes = self._sizes[key].pop(document)
            self.count -= 1
            self.size_bytes -= size_bytes
            self._bytes_by_key[key] -= size_bytes
            if not self._sizes[key]:
                del self._sizes[key], self._bytes_by_key[key]

    def shut_down(self) -> None:
        self._is_shut_down = True
        for documents in self._sizes.values():
            for document in documents:
                document.close(_shutting_down())

    def _evict_from(self, key: bytes, limit: str) -> None:
        idlest = next(iter(self._sizes[key]))
        self.remove(key, idlest)
        idlest.close(
            RequestError(Fault.DOCUMENT_CLOSED, f"this gateway has reached its {limit}; open the document again")
        )


def _shutting_down() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "this gateway is shutting down; open the document again", 0)
