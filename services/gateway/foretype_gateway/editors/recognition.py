"""Which editor a request is from: its session, or else whichever of its key's latest windows it overlaps.

Routing, type-through, anchoring and the choice of revision use the editor. Cancelling needs an explicit session.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

from cachetools import LRUCache
from msgspec import Struct, msgpack
from msgspec.structs import replace

from foretype.text.infill import Cut, Infill
from foretype.text.line_endings import normalize_newlines
from foretype_gateway.editors.anchors import AnchorHistory, anchor
from foretype_gateway.editors.excerpts import ExcerptHistory
from foretype_gateway.editors.fingerprints import fingerprints_of, salted_digest
from foretype_gateway.editors.slides import Slide
from foretype_gateway.editors.suggestions import SuggestionKey
from foretype_gateway.editors.uptake import PendingSuggestion
from foretype_gateway.editors.windows import Window
from foretype_gateway.request import Chat, Input, MixedPrompt

_STATE_BYTES = 6 << 10  # an EditorState without its text
_INDEX_SHARE = 5  # a fifth of the memory is for the index from fingerprints to states
_FINGERPRINT_BYTES = 256  # an entry of that index
_SUGGESTIONS_KEPT = 8  # in each state
_MOST_CANDIDATES = 4
_OPENING_TOKENS = 64
_NAMING_CHARACTERS = 1024  # at the end of a plain prompt, whose digest names a new editor
_OWNERS_KEPT = 4096  # with their sessions and digests, of about 1 KiB each


class EditorState(Struct, kw_only=True):
    """What is remembered of an editor at one stretch of a file. An editor that jumps about has several states."""

    id: bytes
    name: str  # the same in all of an editor's states
    visits: int = 0  # of two gateways' copies, the one with more visits is newer
    revision: str = ""
    history: AnchorHistory = AnchorHistory()
    excerpts: ExcerptHistory = ExcerptHistory()
    last_submitted: bytes = b""  # the input's digest
    suggestions: tuple[SuggestionKey, ...] = ()  # the latest first
    pending: tuple[PendingSuggestion, ...] = ()  # its next prompts show whether these were accepted

    def note_suggestion(self, key: SuggestionKey) -> None:
        self.suggestions = tuple(dict.fromkeys((key, *self.suggestions)))[:_SUGGESTIONS_KEPT]


class WindowSignature:
    """A request's window, with the salted hashes by which its editor is looked up."""

    def __init__(self, owner: Sequence[str], session: str, given: Input, anchored: bool = True) -> None:
        """`owner` and `session` salt every hash, so requests that differ in them never match the same editor.

        Only the signature of an Infill or a text that is `anchored` here can be anchored by `Editors.visit`.
        """
        salt, self.owner, self.session_name, of_session = _owner_digests(*owner, session)
        if anchored and isinstance(given, Infill):
            self.window = Window.of(given.prefix, given.suffix)
        elif anchored and isinstance(given, str):
            self.window = Window.of(given, "")
        else:
            self.window = Window(normalize_newlines(_text_before_cursor(given)))
        prefix = self.window.prefix
        # Only an Infill can count as a repeat. The digest of another input just names a new editor.
        content = given if isinstance(given, Infill) else (len(prefix), prefix[-_NAMING_CHARACTERS:])
        self.digest = salted_digest(msgpack.encode(content), salt)
        # A session names its editor. Phrases are then only needed to find the anchors for this part of the file.
        self.fingerprints = fingerprints_of(prefix, salt) if self.window.sizes or not session else []
        if session:
            self.fingerprints.append(of_session)


def session_name(owner: Sequence[str], session: str) -> str:
    """The name of the editor that has this session."""
    return _owner_digests(*owner, session)[2]


@lru_cache(_OWNERS_KEPT)
def _owner_digests(*owner_and_session: str) -> tuple[bytes, bytes, str, bytes]:
    """The salt, the owner's digest, the session's name if there is one, and the session's fingerprint."""
    salt = blake2b(repr(owner_and_session).encode(), digest_size=16).digest()
    session_name = salted_digest(b"", salt).hex() if owner_and_session[-1] else ""
    return salt, salted_digest(b"owner", salt), session_name, salted_digest(b"session", salt)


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
        return self._most_voted(list(map(self._state_ids.get, fingerprints)))

    def visit(
        self, signature: WindowSignature, anchored: bool, remote_states: Sequence[EditorState] = ()
    ) -> tuple[EditorState, Cut | None]:
        """Finds or creates the editor's state. If `anchored`, it also cuts the window and updates the history.

        `remote_states` are another gateway's candidates.
        """
        votes = list(map(self._state_ids.get, signature.fingerprints))
        candidates = [*map(self._newer_copy, remote_states), *self._most_voted(votes)]
        cut = None
        if anchored:
            state, slide = _sliding_state(signature, candidates)
            cut, state.history = anchor(state.history, signature.window, slide)
        elif candidates:
            state = candidates[0]
        else:
            state = _new_state(signature)
        state.visits += 1
        try:
            self._states[state.id] = state
        except ValueError:  # it is larger than the whole memory
            return state, cut
        for fingerprint, vote in zip(signature.fingerprints, votes, strict=True):
            if vote != state.id:
                self._state_ids[fingerprint] = state.id
        return state, cut

    def _most_voted(self, votes: list[bytes | None]) -> list[EditorState]:
        """`votes` has a state's id for each fingerprint that is known."""
        ids = sorted(dict.fromkeys(filter(None, votes)), key=votes.count, reverse=True)
        return list(filter(None, map(self._states.get, ids)))[:_MOST_CANDIDATES]

    def _newer_copy(self, remote: EditorState) -> EditorState:
        own = self._states.get(remote.id)
        return own if own and own.visits >= remote.visits else remote


def _sliding_state(signature: WindowSignature, candidates: list[EditorState]) -> tuple[EditorState, Slide | None]:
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


def _text_before_cursor(given: Input) -> str:
    """Any other input than an Infill is treated as a prefix, so that its editor can be found too."""
    if isinstance(given, str):
        return given
    if isinstance(given, Infill):
        return given.prefix
    if isinstance(given, Chat):
        return "\n".join(content for _, content in given.turns)
    return str((given.parts if isinstance(given, MixedPrompt) else given)[:_OPENING_TOKENS])


def _size_of(state: EditorState) -> int:
    history = state.history
    texts = (history.track.prefix, history.track.travel.above, *history.starts, *history.ends)
    return _STATE_BYTES + state.excerpts.size_bytes + sum(map(str.__sizeof__, texts))
