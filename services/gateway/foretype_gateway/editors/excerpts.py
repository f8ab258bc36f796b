"""Excerpts: the parts of a window that may be served in its place, when all of it would be late.

    prefix:  | head | left out | above | middle |          suffix:  | below | left out |
                               start   split    cursor              cursor  end

As with an anchor, an excerpt only ever takes from the text of its own request. What is remembered of earlier ones only
decides where it begins and ends, so that the prompt begins as an earlier one did.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from foretype_gateway.editors.anchors import Split, choose_split, has_same_suffix

# The floor, in characters: with less, a suggestion is so seldom right that it is better to be late.
LEAST_BEFORE = 160
LEAST_AFTER = 60
_LEAST_HELD = 96  # an earlier start stays in use until the cursor is this near it
_SUFFIX_SHARE = 0.25  # of the characters by which a new excerpt grows beyond the floor
_LONGEST_HEAD = 128  # characters of a header that a new excerpt keeps, such as a line that names the language
_LONGEST_DETOUR = 96  # characters by which a side may grow, to end with a whole line
_MARK_CHARACTERS = 64
_KEPT = 3  # excerpts of an editor
# The cursor has stayed near while the text that was this far above it is still within _NEAR characters.
_PLACE_DISTANCE = 256
_NEAR = 1536


class Excerpt(NamedTuple):
    """prefix[:head] + prefix[start:], suffix[:end], and some of the context files. Offsets are in the text with LF."""

    head: int
    start: int
    split: int  # where the middle begins, counted without the text that is left out
    end: int
    files: frozenset[int]  # their checksums

    def lacks_part_of(self, other: "Excerpt") -> bool:
        return self.head < other.head or self.start > other.start or self.end < other.end or self.files < other.files


class Candidate(NamedTuple):
    """An excerpt, and those of its sides that nothing has cached yet, so that they may as well be longer."""

    excerpt: Excerpt
    has_new_start: bool = False
    has_new_end: bool = False


class ServedExcerpt(Struct, frozen=True, array_like=True):
    """What finds an excerpt again in a later window."""

    mark: str  # its first characters
    length: int  # from its start to the cursor
    has_head: bool
    split: Split
    files: frozenset[int]


class ExcerptHistory(Struct, frozen=True):
    """What an editor has been served under a time to aim for. It moves between hosts, so times are the wall clock's."""

    served: tuple[ServedExcerpt, ...] = ()  # the latest first
    place: str = ""  # a little of the text above the cursor
    stay: int = 0  # requests in a row near that place
    checksums: bytes = b""  # of the latest prompt's beginnings, 32 bits each
    served_at: float = 0.0
    decoders_checksum: int = 0  # as its revision had it then
    affordable_tokens: int = 0  # by the scheduler's latest estimate
    recheck_at: float = 0.0  # until then, its excerpt is served again without a new estimate

    @property
    def size_bytes(self) -> int:
        return len(self.checksums) + sum(512 + 64 * len(each.files) for each in self.served)


class Excerpter:
    """Cuts excerpts from one request's text."""

    def __init__(
        self,
        prefix: str,
        suffix: str,
        whole: Excerpt,
        clients_split: int | None = None,
        spare_files: frozenset[int] = frozenset(),
    ) -> None:
        """`whole` is what would be served if there were time. `clients_split` is an offset in the prefix.

        `spare_files` are no longer part of the whole, but an excerpt that had them may keep them.
        """
        self._usable_files = whole.files | spare_files
        self.prefix = prefix
        self.suffix = suffix
        self.whole = whole
        self._clients_split = clients_split
        self._line_start = max(prefix.rfind("\n") + 1, whole.start)

    def candidates(self, served: Sequence[ServedExcerpt]) -> list[Candidate]:
        """The best first: the whole window; those whose start may be cached, the longest first; and new ones."""
        whole, least_end = self.whole, self._end_after(LEAST_AFTER)
        held = [Candidate(self._excerpt(whole.head, whole.start, least_end, whole.files), has_new_end=True)]
        for earlier in served:
            held += self._held(earlier, least_end)
        held.sort(key=lambda each: (each.excerpt.start, -len(each.excerpt.files), -each.excerpt.end))

        start = self._start_before(LEAST_BEFORE)
        head = whole.head if whole.head <= _LONGEST_HEAD else 0
        file_sets = (whole.files, *(earlier.files & whole.files for earlier in served), frozenset[int]())
        new = [Candidate(self._excerpt(head, start, least_end, files), True, True) for files in file_sets]
        distinct: dict[Excerpt, Candidate] = {}
        for candidate in (Candidate(whole), *held, *new):
            distinct.setdefault(candidate.excerpt, candidate)
        return list(distinct.values())

    def same_as(self, earlier: ServedExcerpt) -> Excerpt | None:
        """None unless this request still has its start and its suffix."""
        start = self._find_start(earlier)
        if start is None or not has_same_suffix(earlier.split, self.suffix):
            return None
        end = max(earlier.split.below_length, self._end_of_cursors_line())
        return self._excerpt_like(earlier, start, end)

    def grown(self, candidate: Candidate, characters: int) -> Excerpt:
        """With about so many more characters, on its new sides."""
        head, start, split, end, files = candidate.excerpt
        if not candidate.has_new_start:
            return Excerpt(head, start, split, max(self._end_after(end + characters, may_exceed=False), end), files)
        longer = max(self._end_after(end + int(_SUFFIX_SHARE * characters), may_exceed=False), end)
        before = len(self.prefix) - start + characters - (longer - end)
        return self._excerpt(head, min(self._start_before(before, may_exceed=False), start), longer, files)

    def remember(self, excerpt: Excerpt, served: tuple[ServedExcerpt, ...]) -> tuple[ServedExcerpt, ...]:
        length = len(self.prefix) - excerpt.start
        latest = ServedExcerpt(
            mark=self.prefix[excerpt.start : excerpt.start + min(_MARK_CHARACTERS, length)],
            length=length,
            has_head=excerpt.head > 0,
            split=Split.of(self.kept_prefix(excerpt), excerpt.split, self.suffix[: excerpt.end]),
            files=excerpt.files,
        )
        others = (each for each in served if (each.mark, each.files) != (latest.mark, latest.files))
        return (latest, *others)[:_KEPT]

    def kept_prefix(self, excerpt: Excerpt) -> str:
        return self.prefix[: excerpt.head] + self.prefix[excerpt.start :]

    @property
    def place(self) -> str:
        start = max(len(self.prefix) - _PLACE_DISTANCE - _MARK_CHARACTERS, 0)
        return self.prefix[start : start + _MARK_CHARACTERS]

    def is_near(self, place: str) -> bool:
        return place in self.prefix[-_NEAR:] + self.suffix[:_NEAR]

    def _held(self, earlier: ServedExcerpt, least_end: int) -> Iterator[Candidate]:
        if same := self.same_as(earlier):
            yield Candidate(same)
        if (start := self._find_start(earlier)) is not None:
            yield Candidate(self._excerpt_like(earlier, start, least_end), has_new_end=True)

    def _find_start(self, earlier: ServedExcerpt) -> int | None:
        """Where the mark is repeated, the one whose distance from the cursor has changed least."""
        prefix, mark, head = self.prefix, earlier.mark, self.whole.head
        expected = max(len(prefix) - earlier.length, head)
        latest = max(min(self._line_start, len(prefix) - _LEAST_HELD), self.whole.start)
        found = prefix.rfind(mark, head, expected + len(mark)), prefix.find(mark, expected)
        return min((at for at in found if 0 <= at <= latest), key=lambda at: abs(at - expected), default=None)

    def _excerpt_like(self, earlier: ServedExcerpt, start: int, end: int) -> Excerpt:
        head = self.whole.head if earlier.has_head else 0
        return self._excerpt(head, start, end, earlier.files & self._usable_files, (earlier.split,))

    def _excerpt(
        self, head: int, start: int, end: int, files: frozenset[int], splits: tuple[Split, ...] = ()
    ) -> Excerpt:
        if self._clients_split is not None and self._clients_split >= start:
            return Excerpt(head, start, self._clients_split - start + head, end, files)
        split = choose_split(splits, self.prefix[:head] + self.prefix[start:], head, self.suffix[:end])
        return Excerpt(head, start, split.at, end, files)

    def _start_before(self, characters: int, may_exceed: bool = True) -> int:
        """About so far before the cursor: at a line, or in a long line at a word. Never within the cursor's line."""
        prefix, earliest = self.prefix, self.whole.start
        at = min(len(prefix) - characters, self._line_start)
        if at <= earliest:
            return earliest
        for separator in ("\n", " "):
            if may_exceed:
                found = prefix.rfind(separator, max(at - _LONGEST_DETOUR, earliest), at)
            else:
                found = prefix.find(separator, at - 1, min(at + _LONGEST_DETOUR, self._line_start))
            if found >= 0:
                return found + 1
        return at

    def _end_after(self, characters: int, may_exceed: bool = True) -> int:
        """As `_start_before`, in the suffix."""
        suffix, latest, least = self.suffix, self.whole.end, self._end_of_cursors_line()
        at = max(characters, least)
        if at >= latest:
            return latest
        for separator in ("\n", " "):
            if may_exceed:
                found = suffix.find(separator, at - 1, min(at + _LONGEST_DETOUR, latest))
            else:
                found = suffix.rfind(separator, max(at - _LONGEST_DETOUR, least - 1), at)
            if found >= 0:
                return found + 1
        return at

    def _end_of_cursors_line(self) -> int:
        return min(self.suffix.find("\n") + 1 or len(self.suffix), self.whole.end)
