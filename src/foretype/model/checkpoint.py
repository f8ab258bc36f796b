"""A model's files, in a folder or on the hub, as safetensors or GGUF, and their fingerprints."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from foretype.model.cache_folder import remove_oldest, written_whole
from foretype.model.config import Json
from foretype.model.families import parse_config, with_text_config
from foretype.model.hub import download, is_inside_folder
from foretype.model.location import INDEX, WHOLE, locate
from foretype.model.quantization_config import parse_quantization
from foretype.protocol.errors import StartupError

if TYPE_CHECKING:
    from foretype.model.gguf_file.model import GgufModel

_REMEMBERED_DIGESTS = 1024


class CheckpointChanged(StartupError):
    """What was read of it may be a mixture of two models."""


class Checkpoint:
    """Opening one fetches its small files only, so an unsupported model is refused before its weights download.

    Each small file is read once, so what is fingerprinted is what is used, even if the folder changes meanwhile.
    For GGUF, those files are made from the header.
    """

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self._location = locate(model, revision)
        self.folder = self._location.folder
        self.is_gguf = bool(self._location.gguf_files)
        self.gguf = self._open_gguf() if self.is_gguf else None
        self.gguf_metadata: Json = self.gguf.metadata if self.gguf else {}  # the header's, without the vocabulary
        self._contents: dict[str, bytes] = dict(self.gguf.documents) if self.gguf else {}
        self._weight_digests: list[str] = []
        self.config = parse_config(self.read_json("config.json"))
        self.quantization = parse_quantization(with_text_config(self.read_json("config.json")))

    def read_json(self, name: str, required: bool = True) -> Json:
        try:
            if name not in self._contents:
                if self.is_gguf:  # what lies beside the file may be another model's
                    raise FileNotFoundError
                self._contents[name] = (self.folder / name).read_bytes()
            parsed = json.loads(self._contents[name])
        except FileNotFoundError:
            if not required:
                return {}
            raise StartupError(f"{self.model} has no {name}; Foretype needs a transformers checkpoint") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {name} of {self.model}: {error}") from None
        if not isinstance(parsed, dict):
            raise StartupError(f"{name} of {self.model} must hold a JSON object")
        return parsed

    @property
    def weight_files(self) -> list[Path]:
        return list(self._weight_versions)

    def stored_types(self) -> dict[str, str]:
        """For GGUF, each tensor's type, such as "Q4_K", by its name in StoredTensors. Empty for safetensors."""
        return self.gguf.stored_types() if self.gguf else {}

    def check_unchanged(self) -> None:
        """Call it after reading the weights."""
        for path, version in self._weight_versions.items():
            if not path.exists() or _version(path) != version:
                raise CheckpointChanged(f"the weights of {self.model} changed while they were loading; start again")

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return self._digest_of("tokenizer.json")[:16]

    def fingerprint(self, cache_dir: Path) -> str:
        """Names the config, tokenizer and weights by content. KV is only ever shared under an equal fingerprint."""
        if not self._weight_digests:
            self._weight_digests = [self._remembered_digest(path, cache_dir / "digests") for path in self.weight_files]
        parts = [self._digest_of("config.json"), self.tokenizer_fingerprint, *self._weight_digests]
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]

    def _open_gguf(self) -> "GgufModel":
        from foretype.model.gguf_file.model import GgufModel  # it brings numpy, which a gateway otherwise does without

        try:
            if not self._location.repository:
                _ = self._weight_versions  # taken now, because the header is read from those same files
            return GgufModel(self.model, self._location)
        except OSError as error:
            raise StartupError(f"cannot read {self.model}: {error}") from None

    @cached_property
    def _weight_versions(self) -> dict[Path, str]:
        if (repository := self._location.repository) and self._missing_weights():
            commit = self.folder.name  # the one that the small files came from
            if not self.is_gguf:
                download(repository, commit, [WHOLE])
            if missing := self._missing_weights():
                download(repository, commit, missing)
        if missing := self._missing_weights():
            raise StartupError(f"{self.model} has no {missing[0]}; Foretype reads safetensors and GGUF weights only")
        paths = [(self.folder / name).resolve() for name in self._weight_names()]
        return {path: _version(path) for path in paths}

    def _weight_names(self) -> list[str]:
        """A whole file goes before an index of shards, as in transformers."""
        if self.is_gguf:
            return list(self._location.gguf_files)
        if (self.folder / WHOLE).exists() or not (self.folder / INDEX).exists():
            return [WHOLE]
        shards = self.read_json(INDEX).get("weight_map")
        if not (isinstance(shards, dict) and shards and all(isinstance(name, str) for name in shards.values())):
            raise StartupError(f"{INDEX} of {self.model} needs a weight_map from tensors to files")
        for name in shards.values():
            if not (name.endswith(".safetensors") and is_inside_folder(name)):
                raise StartupError(f"{INDEX} of {self.model} names {name}, which is no safetensors file in its folder")
        return sorted(set(shards.values()))

    def _missing_weights(self) -> list[str]:
        return [name for name in self._weight_names() if not (self.folder / name).exists()]

    def _digest_of(self, name: str) -> str:
        if name not in self._contents:
            self.read_json(name)
        return hashlib.sha256(self._contents[name]).hexdigest()

    def _remembered_digest(self, path: Path, memory: Path) -> str:
        note = memory / self._weight_versions[path]
        with suppress(OSError, UnicodeDecodeError):
            if re.fullmatch("[0-9a-f]{64}", digest := note.read_text()):
                return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.check_unchanged()
        with suppress(OSError):  # a read-only cache only costs the time to hash again
            memory.mkdir(parents=True, exist_ok=True)
            with written_whole(note) as written:
                written.write(digest.encode())
            remove_oldest(memory, _REMEMBERED_DIGESTS)
        return digest


def _version(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
