"""Finds a model's files, in a folder or on the hub, and fingerprints them."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path

from foretype.errors import StartupError
from foretype.model.config import Json, parse_config

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


class Checkpoint:
    """Opening one fetches its small files only, so an unsupported model is refused before its weights download."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self._revision = revision
        self._is_local = Path(model).expanduser().is_dir()
        if not self._is_local and (model.startswith((".", "/", "~")) or model.count("/") > 1):
            raise StartupError(f"the model folder {model} does not exist; give --model a folder or a hub name")
        self.folder = Path(model).expanduser() if self._is_local else self._download(_DESCRIPTION_FILES)
        self.config = parse_config(self.read_json("config.json"))

    def read_json(self, name: str, required: bool = True) -> Json:
        try:
            parsed = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            if not required:
                return {}
            raise StartupError(f"{self.model} has no {name}; Foretype needs a transformers checkpoint") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {name} of {self.model}: {error}") from None
        if not isinstance(parsed, dict):
            raise StartupError(f"{name} of {self.model} must hold a JSON object")
        return parsed

    @cached_property
    def weight_files(self) -> list[Path]:
        index = self.read_json("model.safetensors.index.json", required=False)
        names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        paths = [self.folder / name for name in names]
        if not self._is_local and not all(path.exists() for path in paths):
            self._revision = self.folder.name  # the commit that the small files came from
            self._download(names)
        for path in paths:
            if not path.exists():
                raise StartupError(f"{self.model} has no {path.name}; Foretype reads safetensors weights only")
        return paths

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        self.read_json("tokenizer.json")
        return _digest(self.folder / "tokenizer.json")[:16]

    def fingerprint(self, cache_dir: Path, int8: bool) -> str:
        """Names the config, tokenizer and weights by content. KV is only ever shared under an equal fingerprint."""
        parts = [_digest(self.folder / "config.json"), self.tokenizer_fingerprint]
        parts += [_remembered_digest(path, cache_dir / "digests") for path in self.weight_files]
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:16] + ("-int8" if int8 else "")

    def _download(self, names: list[str]) -> Path:
        from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

        try:
            return Path(snapshot_download(self.model, revision=self._revision, allow_patterns=names))
        except Exception as error:  # the hub's errors share no base class
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise StartupError(f"cannot fetch {self.model}; check --model and the network ({reason})") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path, memory: Path) -> str:
    stat = path.stat()
    note = memory / f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
    if not note.exists():
        memory.mkdir(parents=True, exist_ok=True)
        draft = note.with_suffix(f".{os.getpid()}")
        draft.write_text(_digest(path))
        draft.replace(note)
    return note.read_text()
