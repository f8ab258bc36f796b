"""What an editing stream holds beside its document. It is in this gateway's memory only, and ends with its call."""

from dataclasses import replace

from foretype.text.document import Document
from foretype.text.infill import Infill
from foretype.text.secret_files import holds_private_key
from foretype.text.workspace_limits import MAX_FILE_CHARACTERS, LatestFiles
from foretype_gateway.workspace.counts import REACH, Workspace
from foretype_gateway.workspace.definitions import choose_definitions, definitions_in
from foretype_gateway.workspace.files import IndexedFile, as_bytes
from foretype_gateway.workspace.held_definitions import Chosen, HeldDefinitions
from foretype_gateway.workspace.recent_edits import RecentEdits

_DEFINITIONS_SHARE = 0.13  # of a window's characters before the cursor, which they may add to it
_MARK_CHARACTERS = 128


class StreamWorkspace:
    def __init__(self) -> None:
        self.edits = RecentEdits()
        self.definitions = HeldDefinitions()
        self._files: LatestFiles[IndexedFile] = LatestFiles()
        self._latest_first: list[IndexedFile] = []
        self._files_bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._files_bytes + self.edits.size_bytes

    def update_files(self, texts: list[tuple[str, str]], removed: list[str]) -> None:
        """`texts` are (path, text). This is the only time that a file is indexed."""
        self.definitions.forget(set(removed))
        for path in removed:
            self._files.remove(path)
        for path, text in texts:
            self._files.set(path, IndexedFile.of(path, text), min(len(text), MAX_FILE_CHARACTERS))
        self._latest_first = self._files.oldest_first()[::-1]
        self._files_bytes = sum([file.size_bytes for file in self._latest_first])

    def leave_document(self, document: Document, path: str, keeps_it: bool) -> None:
        """If it `keeps_it`, the document becomes one of the files."""
        text = document.text
        self.edits.leave_document(path, holds_private_key(text))
        if keeps_it:
            self.update_files([(path, text)], [])

    def with_definitions(self, infill: Infill, seen: Workspace, is_at_the_top: bool, characters_before: int) -> Infill:
        def choose() -> Chosen:
            own = definitions_in(seen.below) | definitions_in(seen.above)
            sources = [(infill.path, own), *((file.path, file.definitions) for file in seen.files)]
            return choose_definitions(
                infill.prefix, infill.suffix, sources, int(_DEFINITIONS_SHARE * characters_before)
            )

        start = "" if is_at_the_top else infill.prefix[: min(_MARK_CHARACTERS, characters_before // 2)]
        held = self.definitions.for_window(infill.path, start, len(infill.prefix), choose)
        return replace(infill, definitions=held.chosen, earlier_definitions=held.earlier)

    def seen_from(self, document: Document, path: str, cursor: int) -> Workspace:
        above, below = document.around(cursor, REACH, REACH)
        return Workspace(
            above=as_bytes(above.removesuffix("\r")),  # the cursor may be inside a CRLF
            below=as_bytes(below),
            files=[file for file in self._latest_first if file.path != path],
            written=self.edits.written(),
            deleted=self.edits.deleted(),
            last_edit=self.edits.last_edit_near(cursor),
            rest_of_new_name=as_bytes(self.edits.rest_of_new_name(document, cursor)),
        )
