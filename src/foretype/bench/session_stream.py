"""Plays a session's events to an editing stream, as a language server would."""

from collections.abc import Sequence

from foretype.bench.recordings import Event, patched
from foretype.client import AsyncDocument


class SessionStream:
    def __init__(self, document: AsyncDocument) -> None:
        """The document is empty, and has no path yet."""
        self._document = document
        self._texts: dict[str, str] = {}
        self._path = ""

    def play(self, events: Sequence[Event]) -> None:
        """The last event's file becomes the document."""
        path = events[-1].path
        changed = []
        for event in events:
            text = self._texts.get(event.path, "") if event.open is None else event.open
            if event.path == path and (path != self._path or event.open is not None):
                self._document.switch_to(text, path=path)
                self._path = path
            text = patched(text, event.patches)
            if event.path == path:
                for patch in event.patches:
                    self._document.edit(*patch)
            elif text != self._texts.get(event.path):
                changed.append(event.path)
            self._texts[event.path] = text
        self._document.set_files({each: self._texts[each] for each in changed})
