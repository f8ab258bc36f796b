"""A programmer's edits to one file, in the format of the editing-traces collection."""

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


@dataclass(frozen=True)
class Moment:
    """The file just after an edit."""

    text: str
    cursor: int
    is_keystroke: bool = False


def read_recording(path: Path) -> Recording:
    """JSON, or gzipped JSON if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES} bytes")
        recording = msgspec.convert(json.loads(data), Recording)
        _check_positions(recording)
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read the recording {path}: {getattr(error, 'strerror', None) or error}") from None
    return recording


def play(recording: Recording) -> Iterator[Moment]:
    text = recording.start
    for edit in recording.edits:
        for position, deleted, inserted in edit.patches:
            text = f"{text[:position]}{inserted}{text[position + deleted :]}"
        yield Moment(text, position + len(inserted), is_keystroke=len(inserted) == 1)


def _check_positions(recording: Recording) -> None:
    length = len(recording.start)
    for number, edit in enumerate(recording.edits):
        for position, deleted, inserted in edit.patches:
            if position + deleted > length:
                raise ValueError(f"txns[{number}] reaches character {position + deleted} of a text that has {length}")
            length += len(inserted) - deleted
