"""Tells from an editor's next prompts whether a suggestion was accepted. It keeps hashes, and not the text."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

_CONTEXT = 48  # characters before the cursor, by which its place is recognized
_MOST_TYPED_SINCE = 24  # characters after an accepted suggestion; many plug-ins ask only when the typing pauses
_SHORTEST = 2  # characters. Accepting a single one looks just like typing it.
_MOST_PENDING = 4


class AcceptedEnding(NamedTuple):
    """How the text before the cursor ends if this many characters are accepted."""

    characters: int
    length: int  # of the text that was hashed: those characters, and the context before them
    digest: bytes


class PendingSuggestion(Struct, frozen=True):
    """A suggestion whose fate is not known yet."""

    request_id: str
    place: bytes  # a digest of the text just before its cursor
    endings: tuple[AcceptedEnding, ...]  # for all of it, and for its first line
    is_prefetched: bool = False  # asked for ahead, and shown only if the one before it is accepted
    last_characters: str = ""  # one for each ending, so that only the places that end in it need to be hashed


class Verdict(NamedTuple):
    request_id: str
    characters: int  # accepted; 0 if it was dismissed


class Review(NamedTuple):
    verdicts: list[Verdict]
    pending: tuple[PendingSuggestion, ...]
    is_prefetch: bool  # whether this prompt only assumes that the last suggestion will be accepted


def remember(
    pending: Sequence[PendingSuggestion], request_id: str, prefix: str, suggestion: str, is_prefetched: bool
) -> tuple[PendingSuggestion, ...]:
    """Of several answers to one prompt, only the first counts."""
    context = prefix[-_CONTEXT:]
    place = _digest(context)
    if not suggestion.strip() or any(each.place == place for each in pending):
        return tuple(pending)
    whole, first_line = suggestion.rstrip(), suggestion.partition("\n")[0].rstrip()
    taken = [text for text in dict.fromkeys((whole, first_line)) if len(text) >= _SHORTEST]
    endings = [AcceptedEnding(len(text), len(context + text), _digest(context + text)) for text in taken]
    new = PendingSuggestion(request_id, place, tuple(endings), is_prefetched, "".join([text[-1] for text in taken]))
    return (*pending, new)[-_MOST_PENDING:]


def review(pending: Sequence[PendingSuggestion], prefix: str, prefetches: bool) -> Review:
    """Judges the pending suggestions, the oldest first, by an editor's newest prompt.

    A plug-in that `prefetches` asks what follows a suggestion as soon as it shows it. So for such a one, only a prompt
    that goes beyond the suggestion shows that it was accepted.
    """
    matches = [_find_accepted(each, prefix) for each in pending]
    place = _digest(prefix[-_CONTEXT:])
    verdicts: list[Verdict] = []
    kept: list[PendingSuggestion] = []
    is_prefetch = follows_accepted = False
    for index, (each, (characters, distance)) in enumerate(zip(pending, matches, strict=True)):
        if follows_accepted:
            each = replace(each, is_prefetched=False)
        follows_accepted = False
        if index + 1 < len(pending) and pending[index + 1].is_prefetched and matches[index + 1][0] and each.endings:
            characters, distance = each.endings[0].characters, 1  # the prompt holds what was fetched to follow it
        if each.place == place:
            kept.append(each)
        elif characters and prefetches and not distance:
            kept.append(each)
            is_prefetch = True
        elif characters or not each.is_prefetched:
            verdicts.append(Verdict(each.request_id, characters))
            follows_accepted = bool(characters)
    return Review(verdicts, tuple(kept), is_prefetch)


def _find_accepted(pending: PendingSuggestion, prefix: str) -> tuple[int, int]:
    """How many of its characters are in their place near the prefix's end, and how many others follow them."""
    for index, (characters, length, digest) in enumerate(pending.endings):
        last = pending.last_characters[index : index + 1]
        for end in range(len(prefix), max(len(prefix) - _MOST_TYPED_SINCE, length) - 1, -1):
            if last in prefix[end - 1] and _digest(prefix[end - length : end]) == digest:
                return characters, len(prefix) - end
    return 0, 0


def _digest(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=8).digest()
