"""Which editor a request is from: its session, or else whichever of its key's latest windows it overlaps.

Routing, type-through, anchoring and the choice of revision use the editor. Cancelling needs an explicit session.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

from cachetools import LRUCache
from msgspec import Struct, msgpack
from msgspec.structs import replace

from foretype.text.infill import Cut, Infill
from foretype_gateway.editors.anchors import AnchorHistory, anchor
from foretype_gateway.editors.fingerprints import sample_phrases
from foretype_gateway.editors.slides import Slide
from foretype_gateway.editors.suggestions import SuggestionKey
from foretype_gateway.editors.uptake import Pending
from foretype_gateway.editors.windows import Window
from foretype_gateway.request import Chat, Input, MixedPrompt

_STATE_BYTES = 6 << 10  # an EditorState without its text
_INDEX_SHARE = 5  # a fifth of the memory is for the index from fingerprints to states
_FINGERPRINT_BYTES = 256  # an entry of that index
_SUGGESTIONS_KEPT = 8  # in each state
_MOST_CANDIDATES = 4
_OPENING_TOKENS = 64


class EditorState(Struct, kw_only=True):
    """What is remembered of an editor at one stretch of a file. An editor that jumps about has several states."""

    id: bytes
    name: str  # the same in all of an editor's states
    visits: int = 0  # of two gateways' copies, the one with more visits is newer
    revision: str = ""
    history: AnchorHistory = AnchorHistory()
    last_submitted: bytes = b""  # the input's digest
    suggestions: tuple[SuggestionKey, ...] = ()  # the latest first
    pending: tuple[Pending, ...] = ()  # the suggestions that its next prompts will tell the fate of

    def note_suggestion(self, key: SuggestionKey) -> None:
        self.suggestions = tuple(dict.fromkeys((key, *self.suggestions)))[:_SUGGESTIONS_KEPT]


class WindowSignature:
    """A request's window, with the salted hashes by which its editor is looked up."""

    def __init__(self, owner: Sequence[str], session: str, given: Input) -> None:
        """`owner` and `session` salt every hash, so requests that differ in them never match the same editor."""
        self.window = _window_of(given)
        self._salt = blake2b(repr((*owner, session)).encode(), digest_size=16).digest()
        self.owner = self._digest(b"owner")
        self.session_name = self._digest(b"").hex() if session else ""
        self.digest = self._digest(msgpack.encode(given))
        self.fingerprints = [self._digest(b"phrase " + phrase) for phrase in sample_phrases(self.window.prefix)]
        if session:
            self.fingerprints.append(self._digest(b"session"))

    def _digest(self, data: bytes) -> bytes:
        return blake2b(data, digest_size=12, key=self._salt).digest()


class Editors:
    def __init__(self, limit_bytes: int) -> None:
        index_bytes = limit_bytes // _INDEX_SHARE
        self._states: LRUCache[bytes, EditorState] = LRUCache(limit_bytes - index_bytes, _size_of)
        self._state_ids: LRUCache[bytes, bytes] = LRUCache(index_bytes // _FINGERPRINT_BYTES)  # by fingerprint

    @property
    def size_bytes(self) -> int:
        return int(self._states.currsize + _FINGERPRINT_BYTES * self._state_ids.currsize)

    def candidates(self, fingerprints: list[bytes]) -> list[EditorState]:
        """The states that share the most of these fingerprints."""
        votes = Counter(self._state_ids.get(fingerprint, b"") for fingerprint in fingerprints)
        states = (self._states.get(state_id) for state_id, _ in votes.most_common())
        return [state for state in states if state][:_MOST_CANDIDATES]

    def visit(
        self, signature: WindowSignature, anchored: bool, remote_states: Sequence[EditorState] = ()
    ) -> tuple[EditorState, Cut | None]:
        """Finds or creates the editor's state. If `anchored`, it also cuts the window and updates the history.

        `remote_states` are another gateway's candidates.
        """
        candidates = [*map(self._newer_copy, remote_states), *self.candidates(signature.fingerprints)]
        cut = None
        if anchored:
            state, slide = _follow(signature, candidates)
            cut, state.history = anchor(state.history, signature.window, slide)
        elif candidates:
            state = candidates[0]
        else:
            state = _new_state(signature)
        state.visits += 1
        if _size_of(state) <= self._states.maxsize:
            self._states[state.id] = state
            self._state_ids.update(dict.fromkeys(signature.fingerprints, state.id))
        return state, cut

    def _newer_copy(self, remote: EditorState) -> EditorState:
        own = self._states.get(remote.id)
        return own if own and own.visits >= remote.visits else remote


def _follow(signature: WindowSignature, candidates: list[EditorState]) -> tuple[EditorState, Slide | None]:
    """The first candidate whose last window slides to this one, with that slide; or else a new state."""
    for state in candidates:
        if slide := state.history.track.slide_to(signature.window):
            return state, slide
    if candidates:
        # A copy, so that the old state stays: its editor may come back, or be a colleague with the same file open.
        return replace(candidates[0], id=signature.digest), None
    return _new_state(signature), None


def _new_state(signature: WindowSignature) -> EditorState:
    return EditorState(id=signature.digest, name=signature.session_name or signature.digest.hex())


def _window_of(given: Input) -> Window:
    """Any other input than an Infill is treated as a prefix, so that its editor can be found too."""
    if isinstance(given, Infill):
        return Window.of(given.prefix, given.suffix)
    if isinstance(given, Chat):
        return Window.of("\n".join(content for _, content in given.turns), "")
    if isinstance(given, MixedPrompt):
        return Window.of(str(given.parts[:_OPENING_TOKENS]), "")
    return Window.of(given if isinstance(given, str) else str(given[:_OPENING_TOKENS]), "")


def _size_of(state: EditorState) -> int:
    history = state.history
    texts = (history.track.prefix, history.track.travel.above, *history.starts, *history.ends)
    return _STATE_BYTES + sum(map(sys.getsizeof, texts))
