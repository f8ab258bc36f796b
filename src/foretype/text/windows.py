"""What an editor's windows show of how its plug-in cuts them: whether they slide, or begin at the top of the file."""

import re
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from foretype.text.line_endings import to_model
from foretype.text.slides import Slide, find_slide

LONGEST_FOLLOWED = 1 << 17  # characters of a prefix; a longer one is served whole
_SUFFIX_END, _ABOVE_KEPT = 64, 2048  # characters
_FILE_OPENING = re.compile(
    r"""(?:import|from|use|using|package|module|namespace|require|extern)\b|#(?:!|include|pragma|ifndef)|"""
    r"""/\*|//!|<[?!]|<script|["']use |\"\"\"|(?:#|//|--) *(?:Copyright|SPDX|-\*-)"""
)

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """The text around a cursor as the model reads it, and its size in each unit that plug-ins cut by."""

    prefix: str
    suffix: str
    sizes: Sizes
    suffix_sizes: Sizes

    @staticmethod
    def of(sent_prefix: str, sent_suffix: str) -> "Window":
        prefix, suffix = to_model(sent_prefix), to_model(sent_suffix)
        return Window(prefix, suffix, _sizes(sent_prefix, prefix), _sizes(sent_suffix, suffix))


class Travel(Struct, frozen=True):
    """A start's way down its file. It shows a window whose size wavers, such as one of so many tokens."""

    usual_length: int = 0
    above: str = ""  # the last of the text that has left, and so is known to be above the window
    slides: int = 0

    def is_steady(self, length: int) -> bool:
        """One slide is not enough: it looks just like the removal of a whole file's first line."""
        return self.slides > 1 and 2 * abs(length - self.usual_length) <= min(len(self.above), length // 2)

    def after(self, slide: Slide, earlier: str, later: str) -> "Travel":
        if slide.distance <= 0:
            came_back = later[slide.head : slide.head - slide.distance]
            # Any other text may be the top of the file, or one more snippet.
            is_known = self.above.endswith(came_back) and self.above != came_back
            return replace(self, above=self.above.removesuffix(came_back)) if is_known else Travel()
        goes_on = self.slides and abs(len(earlier) - self.usual_length) <= len(earlier) // 4
        travel = self if goes_on else Travel(len(earlier))
        above = travel.above + earlier[slide.head : slide.head + slide.distance]
        travel = Travel(travel.usual_length, above[-_ABOVE_KEPT:], travel.slides + 1)
        return replace(travel, usual_length=len(later)) if travel.is_steady(len(later)) else travel


class Track(Struct, frozen=True):
    """The latest window, and what is known after it."""

    prefix: str = ""
    sizes: Sizes = ()
    suffix_sizes: Sizes = ()
    suffix_end: str = ""
    head: int = 0
    full_sizes: Sizes = ()  # those that stayed the same when the start slid; 0 for the other units
    travel: Travel = Travel()
    at_top: bool = False  # it grew or shrank, and no text has left at its start
    start_slides: bool = False  # so there is more of the file above it
    end_slides: bool = False

    def slide_to(self, window: Window) -> Slide | None:
        if not self.prefix or len(window.prefix) > LONGEST_FOLLOWED:
            return None
        return find_slide(self.prefix, window.prefix, self.head)

    def followed_by(self, window: Window, slide: Slide | None) -> "Track":
        """`slide` is `self.slide_to(window)`."""
        prefix, suffix = window.prefix, window.suffix
        if len(prefix) > LONGEST_FOLLOWED:
            return Track()
        seen = Track(prefix, window.sizes, window.suffix_sizes, suffix[-_SUFFIX_END:])
        if slide is None:
            if not prefix.startswith(self.prefix[: self.head]):
                return seen  # other snippets come first now, and where they end is not known
            seen = replace(seen, head=self.head, full_sizes=self.full_sizes, end_slides=self.end_slides)
            return replace(seen, start_slides=any(_alike(self.full_sizes, window.sizes)))

        travel, full_sizes = (self.travel, self.full_sizes) if slide.head == self.head else (Travel(), ())
        travel = travel.after(slide, self.prefix, prefix)
        at_top = self._is_at_top(window, slide, travel)
        if slide.distance and not at_top and any(kept := self._sizes_kept(window, slide)):
            kept_again = _alike(full_sizes, kept)
            full_sizes = kept_again if any(kept_again) else kept
        is_full = any(_alike(full_sizes, window.sizes)) and not at_top
        return replace(
            seen,
            head=slide.head,
            full_sizes=full_sizes,
            travel=travel,
            at_top=at_top,
            start_slides=is_full or travel.is_steady(len(prefix)),
            end_slides=self.end_slides or (slide.distance != 0 and self._end_moved(suffix)),
        )

    def _is_at_top(self, window: Window, slide: Slide, travel: Travel) -> bool:
        if slide.distance > 0 or travel.above:
            return False
        if self.at_top or not any(_alike(self.sizes, window.sizes)):
            return True
        # A window that slides up has its full size even as it touches the top, so only its text can tell.
        return slide.distance < 0 and _FILE_OPENING.match(window.prefix, slide.head) is not None

    def _sizes_kept(self, window: Window, slide: Slide) -> Sizes:
        longer = self.prefix if slide.distance > 0 else window.prefix
        by_whole_lines = longer[slide.head + abs(slide.distance) - 1] == "\n"
        if slide.distance < 0 and by_whole_lines and not self._end_moved(window.suffix):
            return ()  # just as if lines were added at the top of a whole file, and as many deleted at the cursor
        # An edit at the top of a whole file can keep the prefix's size by chance, but hardly that of the suffix too.
        sizes = zip(_alike(self.sizes, window.sizes), self.suffix_sizes, window.suffix_sizes, strict=True)
        lines, *others = (size if before == now else 0 for size, before, now in sizes)
        return lines if by_whole_lines else 0, *others

    def _end_moved(self, suffix: str) -> bool:
        return not (suffix.endswith(self.suffix_end) or self.suffix_end.endswith(suffix))


def _sizes(sent: str, text: str) -> Sizes:
    return text.count("\n"), len(text), len(sent), len(sent.encode())


def _alike(one: Sizes, other: Sizes) -> Sizes:
    return tuple(size if size == other_size else 0 for size, other_size in zip(one, other, strict=False))
