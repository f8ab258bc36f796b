"""Plays a session's events to an editing stream, as a language server would."""

from collections.abc import Sequence

from foretype.bench.recordings import Event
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
            for position, deleted, inserted in event.patches:
                text = f"{text[:position]}{inserted}{text[position + deleted :]}"
                if event.path == path:
                    self._document.edit(position, deleted, inserted)
            if event.path != path and text != self._texts.get(event.path):
                changed.append(event.path)
            self._texts[event.path] = text
        self._document.set_files({each: self._texts[each] for each in changed})
