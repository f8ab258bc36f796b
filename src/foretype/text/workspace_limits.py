"""How much an editing stream's workspace holds. The gateway and its clients keep the same files, by this one rule."""

from collections import OrderedDict
from typing import Generic, TypeVar

MAX_FILES = 256
MAX_FILE_CHARACTERS = 128 << 10  # of a longer file, the start is used
MAX_CHARACTERS = 2 << 20  # of all files together

_File = TypeVar("_File")


class LatestFiles(Generic[_File]):
    """By path. Beyond the limits, the files that were set longest ago are dropped."""

    def __init__(self) -> None:
        self._files: OrderedDict[str, tuple[_File, int]] = OrderedDict()
        self._characters = 0

    def set(self, path: str, file: _File, characters: int) -> None:
        self.remove(path)
        self._files[path] = file, characters
        self._characters += characters
        while len(self._files) > MAX_FILES or self._characters > MAX_CHARACTERS:
            self.remove(next(iter(self._files)))

    def remove(self, path: str) -> None:
        if path in self._files:
            self._characters -= self._files.pop(path)[1]

    def oldest_first(self) -> list[_File]:
        return [file for file, _ in self._files.values()]
