"""The lists of --phrases, each kept up to date with its file."""

import asyncio
import logging
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from foretype.model.checkpoint import Checkpoint
from foretype.phrases import build
from foretype.phrases.index import PhraseIndex
from foretype.protocol.errors import StartupError
from foretype.startup.watched_file import WatchedFile
from foretype.text.list_file import ListFileError, check_size
from foretype.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_LISTS = 64
_LONGEST_PROBLEM = 300  # characters, as every heartbeat carries it


def parse_phrases(setting: str) -> dict[str, Path]:
    """By name, in lower case. It refuses what can be told without reading the files."""
    files: dict[str, Path] = {}
    for entry in filter(str.strip, setting.split(",")):
        name, _, file = (part.strip() for part in entry.partition("="))
        if not (file and re.fullmatch(r"[\w.-]{1,64}", name)):
            raise StartupError(f"--phrases takes NAME=FILE, with up to 64 letters, digits or ._- as NAME; not {entry}")
        if name.lower() in files:
            raise StartupError(f"--phrases has the name {name} twice")
        files[name.lower()] = Path(file).expanduser()
        check_size(files[name.lower()], build.MAX_FILE_BYTES)
    if len(files) > MAX_LISTS:
        raise StartupError(f"--phrases has {len(files)} lists, and the limit is {MAX_LISTS}")
    return files


def load_index(tokenizer_json: bytes, scratch: Path, path: Path) -> PhraseIndex:
    check_size(path, build.MAX_FILE_BYTES)
    try:
        with TemporaryDirectory(prefix="phrases-", dir=scratch) as name:
            folder = Path(name)
            (folder / build.TOKENIZER).write_bytes(tokenizer_json)
            command = [sys.executable, "-P", "-m", build.__name__, str(path), name]
            ended = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
            if ended.returncode == build.BAD_FILE:
                raise StartupError(ended.stdout)
            if ended.returncode:  # such as for lack of memory or disk
                raise OSError(ended.stderr.strip().rpartition("\n")[2] or f"exit code {ended.returncode}")
            return PhraseIndex(folder)
    except OSError as error:
        raise ListFileError(path, f"could not be indexed in {scratch}: {error}") from None


class PhraseLists:
    def __init__(self, files: dict[str, Path], checkpoint: Checkpoint, scratch: Path) -> None:
        load = partial(load_index, Tokenizer(checkpoint).literal_json().encode() if files else b"", scratch)
        self._lists = {name: WatchedFile(path, load, f"phrases {name}") for name, path in files.items()}
        for name, size in self.sizes().items():
            log.info("the list %s has %d phrases", name, size)

    def get(self, name: str) -> PhraseIndex | None:
        return self._lists[name].value if name in self._lists else None

    def sizes(self) -> dict[str, int]:
        return {name: len(each.value) for name, each in self._lists.items()}

    def problems(self) -> dict[str, str]:
        return {name: each.problem[:_LONGEST_PROBLEM] for name, each in self._lists.items() if each.problem}

    async def keep_reloading(self) -> None:
        await asyncio.gather(*(each.keep_reloading() for each in self._lists.values()))
