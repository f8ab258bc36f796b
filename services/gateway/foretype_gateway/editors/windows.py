"""What an editor's windows show of how its plug-in cuts them: whether they slide, or begin at the top of the file."""

import re

from msgspec import Struct
from msgspec.structs import replace

from foretype.text.line_endings import normalize_newlines
from foretype_gateway.editors.slides import Slide, find_slide

LONGEST_FOLLOWED = 1 << 17  # characters of a prefix; a longer one is served whole
_SUFFIX_END_KEPT = 64  # characters kept of the suffix's end, to see whether it moves
_ABOVE_KEPT = 2048  # characters kept of the text that has slid out of the window
_FILE_OPENING = re.compile(
    r"""(?:import|from|use|using|package|module|namespace|require|extern)\b|#(?:!|include|pragma|ifndef)|"""
    r"""/\*|//!|<[?!]|<script|["']use |\"\"\"|(?:#|//|--) *(?:Copyright|SPDX|-\*-)"""
)

Sizes = tuple[int, ...]  # in lines, normalized characters, characters as sent, and bytes as sent


class Window(Struct, frozen=True):
    """The text around a cursor as the model reads it, and its size in each unit that plug-ins cut by."""

    prefix: str
    suffix: str = ""
    sizes: Sizes = ()  # only a window that is anchored needs these
    suffix_sizes: Sizes = ()

    @staticmethod
    def of(sent_prefix: str, sent_suffix: str) -> "Window":
        prefix, suffix = normalize_newlines(sent_prefix), normalize_newlines(sent_suffix)
        return Window(prefix, suffix, _sizes(sent_prefix, prefix), _sizes(sent_suffix, suffix))


class SlideHistory(Struct, frozen=True):
    """How a window's start has moved down its file. It detects sliding windows whose size in characters varies."""

    usual_length: int = 0  # of the prefix, in characters
    above: str = ""  # the last of the text that has left, and so is known to be above the window
    slides: int = 0  # how many in a row went down the file

    def is_steady(self, length: int) -> bool:
        """Whether it has kept about its length while sliding. That takes two slides, as one could be a deleted line."""
        deviation = abs(length - self.usual_length)
        return self.slides > 1 and 2 * deviation <= min(len(self.above), length // 2)

    def after(self, slide: Slide, earlier: str, later: str) -> "SlideHistory":
        if slide.distance <= 0:
            came_back = later[slide.head : slide.head - slide.distance]
            # Text that was not seen to leave may be the top of the file or a new snippet, so the history restarts.
            is_known = self.above.endswith(came_back) and self.above != came_back
            return replace(self, above=self.above.removesuffix(came_back)) if is_known else SlideHistory()
        is_same_run = self.slides and abs(len(earlier) - self.usual_length) <= len(earlier) // 4
        travel = self if is_same_run else SlideHistory(len(earlier))
        above = travel.above + earlier[slide.head : slide.head + slide.distance]
        travel = SlideHistory(travel.usual_length, above[-_ABOVE_KEPT:], travel.slides + 1)
        return replace(travel, usual_length=len(later)) if travel.is_steady(len(later)) else travel


class WindowState(Struct, frozen=True):
    """An editor's latest window, and what its windows so far show of how they are cut."""

    prefix: str = ""
    sizes: Sizes = ()
    suffix_sizes: Sizes = ()
    suffix_end: str = ""  # its last characters
    head: int = 0  # as in Slide
    full_sizes: Sizes = ()  # the sizes that stayed the same when the start slid; 0 in the other units
    travel: SlideHistory = SlideHistory()
    at_top: bool = False  # the window begins at the top of its file: its size changed, and its start did not
    start_slides: bool = False  # the start slides, so there is more of the file above the window
    end_slides: bool = False

    def slide_to(self, window: Window) -> Slide | None:
        if not self.prefix or len(window.prefix) > LONGEST_FOLLOWED:
            return None
        return find_slide(self.prefix, window.prefix, self.head)

    def followed_by(self, window: Window, slide: Slide | None) -> "WindowState":
        """`slide` is `self.slide_to(window)`."""
        prefix, suffix = window.prefix, window.suffix
        if len(prefix) > LONGEST_FOLLOWED:
            return WindowState()
        seen = WindowState(prefix, window.sizes, window.suffix_sizes, suffix[-_SUFFIX_END_KEPT:])
        if slide is None:
            if not prefix.startswith(self.prefix[: self.head]):
                return seen  # other snippets come first now, and where they end is not known
            seen = replace(seen, head=self.head, full_sizes=self.full_sizes, end_slides=self.end_slides)
            return replace(seen, start_slides=any(_equal_sizes(self.full_sizes, window.sizes)))

        same_head = slide.head == self.head
        full_sizes = self.full_sizes if same_head else ()
        travel = self.travel if same_head else SlideHistory()
        travel = travel.after(slide, self.prefix, prefix)
        at_top = self._is_at_top(window, slide, travel)
        if slide.distance and not at_top and any(kept := self._unchanged_sizes(window, slide)):
            kept_again = _equal_sizes(full_sizes, kept)
            full_sizes = kept_again if any(kept_again) else kept
        is_full = any(_equal_sizes(full_sizes, window.sizes)) and not at_top
        return replace(
            seen,
            head=slide.head,
            full_sizes=full_sizes,
            travel=travel,
            at_top=at_top,
            start_slides=is_full or travel.is_steady(len(prefix)),
            end_slides=self.end_slides or (slide.distance != 0 and self._end_moved(suffix)),
        )

    def _is_at_top(self, window: Window, slide: Slide, travel: SlideHistory) -> bool:
        if slide.distance > 0 or travel.above:
            return False
        if self.at_top or not any(_equal_sizes(self.sizes, window.sizes)):
            return True
        # A window that slides up still has its full size when it reaches the top, so the text must show that it has.
        return slide.distance < 0 and _FILE_OPENING.match(window.prefix, slide.head) is not None

    def _unchanged_sizes(self, window: Window, slide: Slide) -> Sizes:
        longer = self.prefix if slide.distance > 0 else window.prefix
        by_whole_lines = longer[slide.head + abs(slide.distance) - 1] == "\n"
        if slide.distance < 0 and by_whole_lines and not self._end_moved(window.suffix):
            # This could also be a whole file with lines added at its top, and as many deleted at the cursor.
            return ()
        # An edit at the top of a whole file can keep the prefix's size by chance, but hardly that of the suffix too.
        sizes = zip(_equal_sizes(self.sizes, window.sizes), self.suffix_sizes, window.suffix_sizes, strict=True)
        lines, *others = (size if before == now else 0 for size, before, now in sizes)
        if not by_whole_lines:
            lines = 0
        return (lines, *others)

    def _end_moved(self, suffix: str) -> bool:
        return not (suffix.endswith(self.suffix_end) or self.suffix_end.endswith(suffix))


def _sizes(sent: str, text: str) -> Sizes:
    return text.count("\n"), len(text), len(sent), len(sent if sent.isascii() else sent.encode())


def _equal_sizes(one: Sizes, other: Sizes) -> Sizes:
    """With 0 in each unit in which they differ."""
    if one == other:
        return one
    return tuple(size if size == other_size else 0 for size, other_size in zip(one, other, strict=False))
