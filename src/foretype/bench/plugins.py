"""What editor plug-ins send of a file, and when."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from foretype.bench.recordings import Moment


class Layout(StrEnum):
    PREFIX = "prefix"  # the text before the cursor alone
    SUFFIX = "suffix"  # and the text after it, in the field of that name
    MARKERS = "markers"  # both in one prompt, in the model's fill-in-the-middle format


@dataclass(frozen=True)
class Plugin:
    before: int
    after: int
    by_lines: bool  # or else by characters
    header: str = ""
    other_files: int = 0  # pieces of OTHER_FILE_LINES lines each
    layout: Layout = Layout.SUFFIX
    debounce_s: float = 0  # it asks only when the typing has paused for this long
    throttle_s: float = 0  # and at most this often
    streams_edits: bool = False  # over gRPC's editing stream, where the server chooses the window
    holds_start: bool = False  # at a line, for as long as that is 0.4 to 4 times `before` from the cursor

    def windows(self, moments: Iterable[Moment]) -> Iterator[tuple[str, str]]:
        start = 0
        for moment in moments:
            if not self.holds_start:
                yield self.window(moment)
                continue
            text, cursor = moment.text, moment.cursor
            if not 0.4 * self.before <= cursor - start <= 4 * self.before:
                start = text.rfind("\n", 0, max(cursor - self.before, 0)) + 1
            yield text[start:cursor], text[cursor : cursor + self.after]

    def window(self, moment: Moment) -> tuple[str, str]:
        prefix, suffix = moment.text[: moment.cursor], moment.text[moment.cursor :]
        if self.streams_edits:
            return prefix, suffix
        if not self.by_lines:
            return self.header + prefix[-self.before :], suffix[: self.after]
        above, below = prefix.rsplit("\n", self.before + 1), suffix.split("\n", self.after + 1)
        return self.header + "\n".join(above[-self.before - 1 :]), "\n".join(below[: self.after + 1])


OTHER_FILE_LINES = 32
PLUGINS = {
    "lines": Plugin(96, 24, by_lines=True),
    "chars": Plugin(3000, 1000, by_lines=False),
    "stream": Plugin(0, 0, by_lines=False, streams_edits=True),
    # The best chance for a server that computes whatever it is sent.
    "short": Plugin(300, 120, by_lines=False, holds_start=True),
    # These have their defaults' sizes. Continue counts tokens, which come to about this many lines.
    "llama.vim": Plugin(256, 64, by_lines=True, other_files=2),
    "minuet": Plugin(12_000, 4000, by_lines=False, header="# language: text\n", debounce_s=0.4, throttle_s=1),
    "continue": Plugin(30, 20, by_lines=True, layout=Layout.MARKERS, debounce_s=0.35),
}
