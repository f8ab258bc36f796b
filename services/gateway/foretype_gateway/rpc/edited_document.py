"""The server's copy of an editing stream's document: it applies each change, and makes the request for a cursor."""

import secrets
from typing import Any

from msgspec.structs import replace

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.text.document import DEFAULT_AFTER, DEFAULT_BEFORE, MAX_DOCUMENT_LENGTH, MAX_EDITS, Document, PositionUnit
from foretype.text.infill import Infill
from foretype.text.unicode import decode_leniently
from foretype.text.workspace_limits import MAX_FILES
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.editors.document_window import MAX_SIDE, DocumentWindow, WindowChooser
from foretype_gateway.request import LIVE_EDITOR_MS, CompletionRequest, PluginTraits
from foretype_gateway.rpc.translate import read_request
from foretype_gateway.validation import MAX_PATH_CHARACTERS, check_range, check_size
from foretype_gateway.workspace.stream_workspace import StreamWorkspace

_UNITS: dict[int, PositionUnit] = {
    pb.POSITION_UNIT_UNSPECIFIED: "code-points",
    pb.POSITION_UNIT_CODE_POINTS: "code-points",
    pb.POSITION_UNIT_UTF16: "utf-16",
    pb.POSITION_UNIT_UTF8: "utf-8",
}
_PLUGIN = PluginTraits(default_answer_within_ms=LIVE_EDITOR_MS, default_workspace=True)
_WIDEST_CHARACTER = 4  # bytes
_ITEM_BYTES = 256  # of the objects that hold a context file, a stop or a bias


class EditedDocument:
    """Its methods take an Open or a Change that has bytes for its strings."""

    def __init__(self, opening: Any, earlier: "EditedDocument | None" = None) -> None:
        """`earlier` is the one that it replaces on the same stream, whose prompts are probably still cached."""
        if opening.unit not in _UNITS:
            raise invalid(f"unit {opening.unit} is not one of the PositionUnit values")
        before = opening.characters_before if opening.HasField("characters_before") else DEFAULT_BEFORE
        after = opening.characters_after if opening.HasField("characters_after") else DEFAULT_AFTER
        check_range("characters_before", before, 1, MAX_SIDE)
        check_range("characters_after", after, 0, MAX_SIDE)
        self.document = Document(_decode(opening.text), _UNITS[opening.unit])
        self._check_length()
        self.version: int = opening.version
        self._windows: WindowChooser = earlier._windows if earlier else WindowChooser()
        self._windows.before, self._windows.after = before, after
        self._own_session: str = earlier._own_session if earlier else secrets.token_hex(12)
        self._set_options(opening.options)
        self._workspace: StreamWorkspace = earlier._workspace if earlier else StreamWorkspace()
        if earlier:
            path = earlier._infill.path
            self._workspace.leave_document(earlier.document, path, keeps_it=path not in ("", self._infill.path))

    @property
    def size_bytes(self) -> int:
        return self.document.size_bytes + self._options_bytes + self._workspace.size_bytes

    def apply(self, change: Any) -> None:
        check_size("the number of edits in a change", len(change.edits), MAX_EDITS)
        if change.version != self.version + 1:
            raise _out_of_step(f"version {change.version} does not follow {self.version}")
        for edit in change.edits:
            try:
                self._workspace.edits.apply(self.document, edit.position, edit.deleted, _decode(edit.text))
            except ValueError as error:
                raise _out_of_step(str(error)) from None
            self._check_length()
        if change.HasField("length") and change.length != self.document.length:
            own = f"{self.document.length} in {self.document.unit}"
            raise _out_of_step(f"the client's length is {change.length}, and the server's is {own}")
        self.version = change.version
        if change.HasField("options"):
            earlier_path = self._infill.path
            self._set_options(change.options)
            if self._infill.path != earlier_path:
                self._workspace.leave_document(self.document, earlier_path, keeps_it=False)
        if change.files or change.removed_files:
            self._update_files(change)

    @property
    def session(self) -> str:
        return self.options.session or self._own_session

    def first_position(self) -> int:
        """For a document whose cursor is not known: the end of a window that begins at its top."""
        _, text = self.document.around(0, 0, self._windows.before)
        return self.document.length_of(text)

    def check_position(self, position: int) -> None:
        try:
            self.document.check_position(position)
        except ValueError as error:
            raise _out_of_step(str(error)) from None

    def request_at(self, cursor: int, with_workspace: bool = False) -> tuple[CompletionRequest, DocumentWindow]:
        self.check_position(cursor)
        window = self._windows.choose(self.document, cursor)
        infill = Infill(window.prefix, window.suffix, self._infill.files, self._infill.path)
        seen = self._workspace.seen_from(self.document, infill.path, cursor) if with_workspace else None
        if seen:
            infill = self._workspace.with_definitions(infill, seen, window.start == 0, self._windows.before)
        inputs = [infill.with_middle_lines(window.middle_lines)]
        return replace(
            self.options, inputs=inputs, anchoring=False, session=self.session, stream_workspace=seen
        ), window

    def note_served_in_time(self) -> None:
        """The latest request had a time to aim for, and its whole window fitted that."""
        self._workspace.definitions.note_served_in_time()

    def _update_files(self, change: Any) -> None:
        check_size("the number of files in a change", max(len(change.files), len(change.removed_files)), MAX_FILES)
        texts = [(decode_leniently(file.path), decode_leniently(file.text)) for file in change.files]
        for path, _ in texts:
            check_range("the length of a file's path", len(path), 1, MAX_PATH_CHARACTERS)
        self._workspace.update_files(texts, list(map(decode_leniently, change.removed_files)))

    def _set_options(self, options: Any) -> None:
        if options.prompt or options.token_ids or options.suffix or options.middle_lines:
            raise invalid("options cannot have prompt, token_ids, suffix or middle_lines; they come from the document")
        options.suffix = b""
        self.options = replace(read_request(options), plugin=_PLUGIN)
        [infill] = self.options.inputs
        assert isinstance(infill, Infill)
        self._infill = infill
        items = len(options.context_files) + len(options.stop) + len(options.logit_bias)
        self._options_bytes: int = _WIDEST_CHARACTER * options.ByteSize() + _ITEM_BYTES * items

    def _check_length(self) -> None:
        if self.document.length > MAX_DOCUMENT_LENGTH:
            length = f"{self.document.length} in {self.document.unit}"
            raise RequestError(
                Fault.TOO_LARGE, f"the document's length is {length}, and the limit is {MAX_DOCUMENT_LENGTH}"
            )


def _decode(data: bytes) -> str:
    """Bad bytes are not replaced, as that could shift every later position. Half of a surrogate pair is kept."""
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise invalid(f"text is not UTF-8, at its byte {error.start}") from None


def _out_of_step(problem: str) -> RequestError:
    return RequestError(Fault.OUT_OF_STEP, f"{problem}; open the document again")
