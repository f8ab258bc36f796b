"""What an editor's windows show of how its plug-in cuts them: whether they slide, or begin at the top of the file."""

import re
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from foretype.text.line_endings import to_model
from foretype.text.slides import Slide, find_slide

LONGEST_FOLLOWED = 1 << 17  # characters of a prefix; a longer one is served whole
_SUFFIX_END = 64  # characters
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
    distance: int = 0  # so this much of the file is known to be above the window
    slides: int = 0

    def is_steady(self, length: int) -> bool:
        """One slide is not enough: it looks just like the removal of a whole file's first line."""
        return self.slides > 1 and 2 * abs(length - self.usual_length) <= min(self.distance, length // 2)

    def after(self, moved: int, earlier_length: int, length: int) -> "Travel":
        if moved <= 0:
            return replace(self, distance=self.distance + moved) if self.distance + moved > 0 else Travel()
        goes_on = self.slides and abs(earlier_length - self.usual_length) <= earlier_length // 4
        travel = self if goes_on else Travel(earlier_length)
        travel = Travel(travel.usual_length, travel.distance + moved, travel.slides + 1)
        return replace(travel, usual_length=length) if travel.is_steady(length) else travel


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

        travel = self.travel if slide.head == self.head else Travel()
        travel = travel.after(slide.distance, len(self.prefix), len(prefix))
        at_top = self._is_at_top(window, slide, travel)
        full_sizes = self._full_sizes(window, slide) if slide.distance and not at_top else self.full_sizes
        is_full = any(_alike(full_sizes, window.sizes)) and not at_top
        same_end = suffix.endswith(self.suffix_end) or self.suffix_end.endswith(suffix)
        return replace(
            seen,
            head=slide.head,
            full_sizes=full_sizes,
            travel=travel,
            at_top=at_top,
            start_slides=is_full or travel.is_steady(len(prefix)),
            end_slides=self.end_slides or not (same_end or slide.distance == 0),
        )

    def _is_at_top(self, window: Window, slide: Slide, travel: Travel) -> bool:
        if slide.distance > 0 or travel.distance:
            return False
        if self.at_top or not any(_alike(self.sizes, window.sizes)):
            return True
        # A window that slides up has its full size even as it touches the top, so only its text can tell.
        return slide.distance < 0 and _FILE_OPENING.match(window.prefix, slide.head) is not None

    def _full_sizes(self, window: Window, slide: Slide) -> Sizes:
        # An edit at the top of a whole file can keep the prefix's size by chance, but hardly that of the suffix too.
        if not any(before == now for before, now in zip(self.suffix_sizes, window.suffix_sizes, strict=True)):
            return self.full_sizes
        longer = self.prefix if slide.distance > 0 else window.prefix
        by_whole_lines = longer[slide.head + abs(slide.distance) - 1] == "\n"
        lines, *others = _alike(self.sizes, window.sizes)
        kept = (lines if by_whole_lines else 0, *others)
        return next((sizes for sizes in (_alike(self.full_sizes, kept), kept) if any(sizes)), self.full_sizes)


def _sizes(sent: str, text: str) -> Sizes:
    return text.count("\n"), len(text), len(sent), len(sent.encode())


def _alike(one: Sizes, other: Sizes) -> Sizes:
    return tuple(size if size == other_size else 0 for size, other_size in zip(one, other, strict=False))
