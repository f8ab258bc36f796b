"""Which editor a request is from: its session, or else whichever of its key's latest windows it overlaps.

Routing, type-through, anchoring and the choice of revision go by this. Only a session ever cancels anything.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

from cachetools import LRUCache
from msgspec import Struct, msgpack
from msgspec.structs import replace

from foretype.text.anchors import AnchorHistory, Cut, anchor
from foretype.text.fingerprints import sample_phrases
from foretype.text.infill import Infill
from foretype.text.windows import Window
from foretype_gateway.request import Chat, Input, Mixed
from foretype_gateway.suggestions import SuggestionKey

_PLACE_BYTES = 6 << 10  # all but its text
_INDEX_SHARE, _FINGERPRINT_BYTES = 5, 256  # a fifth of the memory is for finding places
_SUGGESTIONS_A_PLACE = 8
_MOST_CANDIDATES = 4
_OPENING_TOKENS = 64


class Place(Struct, kw_only=True):
    """An editor at one stretch of a file. It has several if it jumps about."""

    id: bytes
    editor: str
    visits: int = 0  # tells the newer of two gateways' copies
    revision: str = ""
    history: AnchorHistory = AnchorHistory()
    asked: bytes = b""  # a digest of the input that was last submitted
    suggestions: tuple[SuggestionKey, ...] = ()  # the latest first

    def note_suggestion(self, key: SuggestionKey) -> None:
        self.suggestions = tuple(dict.fromkeys((key, *self.suggestions)))[:_SUGGESTIONS_A_PLACE]


class Sighting:
    """What a request shows of its editor."""

    def __init__(self, owner: Sequence[str], session: str, given: Input) -> None:
        """Editors of different `owner`s are never taken for each other."""
        self.window = window = _window_of(given)
        self._salt = blake2b(repr((*owner, session)).encode(), digest_size=16).digest()
        self.session_name = self._digest(b"").hex() if session else ""
        self.digest = self._digest(msgpack.encode(given))
        self.fingerprints = [self._digest(b"phrase " + phrase) for phrase in sample_phrases(window.prefix)]
        if session:
            self.fingerprints.append(self._digest(b"session"))

    def _digest(self, data: bytes) -> bytes:
        return blake2b(data, digest_size=12, key=self._salt).digest()


class Editors:
    def __init__(self, limit_bytes: int) -> None:
        index_bytes = limit_bytes // _INDEX_SHARE
        self._places: LRUCache[bytes, Place] = LRUCache(limit_bytes - index_bytes, _size_of)
        self._place_ids: LRUCache[bytes, bytes] = LRUCache(index_bytes // _FINGERPRINT_BYTES)

    @property
    def size_bytes(self) -> int:
        return int(self._places.currsize + _FINGERPRINT_BYTES * self._place_ids.currsize)

    def candidates(self, fingerprints: list[bytes]) -> list[Place]:
        """The places that share the most of these."""
        votes = Counter(self._place_ids.get(fingerprint, b"") for fingerprint in fingerprints)
        places = (self._places.get(place_id) for place_id, _ in votes.most_common())
        return [place for place in places if place][:_MOST_CANDIDATES]

    def visit(self, sighting: Sighting, anchored: bool, elsewhere: Sequence[Place] = ()) -> tuple[Place, Cut | None]:
        """`elsewhere` are another gateway's candidates. A request that is not `anchored` leaves the history alone."""
        candidates = [*map(self._newer_copy, elsewhere), *self.candidates(sighting.fingerprints)]
        slides = ((each, each.history.track.slide_to(sighting.window)) for each in candidates if anchored)
        place, slide = next(((each, slide) for each, slide in slides if slide), (None, None))
        if place is None:
            place = self._new_place(sighting, candidates, anchored)
        cut = None
        if anchored:
            cut, place.history = anchor(place.history, sighting.window, slide)
        place.visits += 1
        if _size_of(place) <= self._places.maxsize:
            self._places[place.id] = place
            self._place_ids.update(dict.fromkeys(sighting.fingerprints, place.id))
        return place, cut

    def _new_place(self, sighting: Sighting, candidates: list[Place], anchored: bool) -> Place:
        if not candidates:
            return Place(id=sighting.digest, editor=sighting.session_name or sighting.digest.hex())
        # The old place stays, as its editor may come back, or may be a colleague who has the same file open.
        return replace(candidates[0], id=sighting.digest) if anchored else candidates[0]

    def _newer_copy(self, place: Place) -> Place:
        own = self._places.get(place.id)
        return own if own and own.visits >= place.visits else place


def _window_of(given: Input) -> Window:
    """Input that is not cut to a cursor has an editor too."""
    if isinstance(given, Infill):
        return Window.of(given.prefix, given.suffix)
    if isinstance(given, Chat):
        return Window.of("\n".join(content for _, content in given.turns), "")
    if isinstance(given, Mixed):
        return Window.of(str(given.parts[:_OPENING_TOKENS]), "")
    return Window.of(given if isinstance(given, str) else str(given[:_OPENING_TOKENS]), "")


def _size_of(place: Place) -> int:
    history = place.history
    texts = (history.track.prefix, history.track.travel.above, *history.starts, *history.ends)
    return _PLACE_BYTES + sum(map(sys.getsizeof, texts))
