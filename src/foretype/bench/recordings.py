"""A programmer's edits: to one file, in the format of the editing-traces collection, or as a session in several."""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from foretype.protocol.errors import StartupError

MOST_BYTES = 128 << 20  # once unpacked

_Count = Annotated[int, Meta(ge=0)]
Patch = tuple[_Count, _Count, str]  # position, characters deleted, text inserted


class Edit(Struct):
    patches: Annotated[list[Patch], Meta(min_length=1)]


class Recording(Struct):
    edits: list[Edit] = msgspec.field(name="txns")
    start: str = msgspec.field(name="startContent", default="")


class Event(Struct, omit_defaults=True):
    """One with neither a text nor patches, such as a move of the cursor, only makes its file the latest used."""

    path: Annotated[str, Meta(min_length=1)]
    ms: float = -1
    open: str | None = None  # the file's whole text
    patches: list[Patch] = msgspec.field(default_factory=list)


class Session(Struct):
    events: list[Event]


@dataclass(frozen=True)
class Moment:
    """The file just after an edit."""

    text: str
    cursor: int
    is_keystroke: bool = False


def read_recording(path: Path) -> Recording | Session:
    """JSON, or gzipped JSON if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES} bytes")
        content = json.loads(data)
        is_session = isinstance(content, dict) and "events" in content
        recording = msgspec.convert(content, Session) if is_session else msgspec.convert(content, Recording)
        _check_positions(recording)
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read the recording {path}: {getattr(error, 'strerror', None) or error}") from None
    return recording


def save_session(session: Session, path: Path) -> None:
    data = msgspec.json.encode(session)
    try:
        path.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)
    except OSError as error:
        raise StartupError(f"cannot write the session to {path}: {error.strerror}") from None


def patched(text: str, patches: list[Patch]) -> str:
    for position, deleted, inserted in patches:
        text = f"{text[:position]}{inserted}{text[position + deleted :]}"
    return text


def play(recording: Recording) -> Iterator[Moment]:
    text = recording.start
    for edit in recording.edits:
        text = patched(text, edit.patches)
        position, _, inserted = edit.patches[-1]
        yield Moment(text, position + len(inserted), is_keystroke=len(inserted) == 1)


def _check_positions(recording: Recording | Session) -> None:
    if isinstance(recording, Recording):
        length = len(recording.start)
        for number, edit in enumerate(recording.edits):
            length = _length_after(edit.patches, length, f"txns[{number}]")
        return
    lengths: dict[str, int] = {}
    for number, event in enumerate(recording.events):
        length = lengths.get(event.path, 0) if event.open is None else len(event.open)
        lengths[event.path] = _length_after(event.patches, length, f"events[{number}]")


def _length_after(patches: list[Patch], length: int, name: str) -> int:
    for position, deleted, inserted in patches:
        if position + deleted > length:
            raise ValueError(f"{name} reaches character {position + deleted} of a text that has {length}")
        length += len(inserted) - deleted
    return length
