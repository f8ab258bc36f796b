"""A model's files, in a folder or on the hub, as safetensors or GGUF, with any adapter, and their fingerprints."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from foretype.model.adapters.adapter import Adapter
from foretype.model.adapters.changes import Change
from foretype.model.adapters.fitting import fit
from foretype.model.cache_folder import remove_oldest, written_whole
from foretype.model.config import Json
from foretype.model.families import parse_config, with_text_config
from foretype.model.hub import download, is_inside_folder
from foretype.model.location import INDEX, WHOLE, Location, file_version, locate, locate_adapter
from foretype.model.quantization_config import parse_quantization
from foretype.model.spec import split_revision
from foretype.protocol.errors import StartupError

if TYPE_CHECKING:
    from foretype.model.gguf_file.model import GgufModel

_REMEMBERED_DIGESTS = 1024
_TEMPLATE = "chat_template.jinja"
_ADAPTERS_OWN = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")  # go before its base's


class CheckpointChanged(StartupError):
    """What was read of it may be a mixture of two models."""


class Checkpoint:
    """Opening one fetches its small files only, so an unsupported model is refused before its weights download.

    Each small file is read once, so what is fingerprinted is what is used, even if the folder changes meanwhile.
    For GGUF, those files are made from the header.

    With an adapter, `config` and the tokenizer are those of the merged model. `model`, `folder` and `weight_files` are
    the base's.
    """

    def __init__(self, model: str, revision: str | None = None, adapter: str = "") -> None:
        """`adapter` is SOURCE[@REVISION]. Without it, `model` may itself be an adapter."""
        location = locate(model, revision)
        self.adapter = _open_adapter(model, location, adapter)
        self._weight_digests: list[str] = []
        self._has_adapters_template = False  # in tokenizer_config.json
        if self.adapter and location.has_adapter and not location.has_weights:
            self._open_base_of(self.adapter)
        else:
            self._open(model, location)
        self.config = self.base_config
        self.changes: dict[str, Change] = {}  # the adapter's, by the names in StoredTensors
        if self.adapter:
            if self.quantization and self.quantization.name == "AWQ":
                self.adapter.check_awq_base(self.model)
            self.changes, self.config = fit(self.adapter.source, self.adapter.changes, self.model, self.base_config)
            self._take_documents_of(self.adapter)

    def read_json(self, name: str, required: bool = True) -> Json:
        try:
            if name not in self._contents:
                if self.is_gguf:  # what lies beside the file may be another model's
                    raise FileNotFoundError
                self._contents[name] = (self.folder / name).read_bytes()
        except FileNotFoundError:
            if not required:
                return {}
            raise StartupError(f"{self.model} has no {name}; Foretype needs a transformers checkpoint") from None
        except OSError as error:
            raise StartupError(f"cannot read {name} of {self.model}: {error}") from None
        return _parse_json(self._contents[name], f"{name} of {self.model}")

    def chat_template(self) -> str | list[Json] | None:
        """A template, a list of named ones, or None. A file of its own goes before tokenizer_config.json."""
        if self.adapter and (file := self.adapter.location.folder / _TEMPLATE).exists():
            return file.read_text(encoding="utf-8")
        # Beside a GGUF file, it may be another model's.
        if not (self.is_gguf or self._has_adapters_template) and (file := self.folder / _TEMPLATE).exists():
            return file.read_text(encoding="utf-8")
        return self.read_json("tokenizer_config.json", required=False).get("chat_template")

    @property
    def source(self) -> str:
        return self._location.source

    @property
    def weight_files(self) -> list[Path]:
        return list(self._weight_versions)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or set(self.stored_types().values()) - {"F32", "F16", "BF16"})

    def stored_types(self) -> dict[str, str]:
        """For GGUF, each tensor's type, such as "Q4_K", by its name in StoredTensors. Empty for safetensors."""
        return self.gguf.stored_types() if self.gguf else {}

    def check_unchanged(self) -> None:
        """Call it after reading the weights."""
        for path, version in self._versions.items():
            if not path.exists() or file_version(path) != version:
                owner = self.adapter.source if self.adapter and path in self.adapter.versions else self.model
                raise CheckpointChanged(f"the weights of {owner} changed while they were loading; start again")

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return self._digest_of("tokenizer.json")[:16]

    def fingerprint(self, cache_dir: Path) -> str:
        """Names the config, tokenizer, weights and adapter by content. KV is only ever shared under an equal one."""
        if not self._weight_digests:
            files = self.weight_files + ([self.adapter.weight_file] if self.adapter else [])
            self._weight_digests = [self._remembered_digest(path, cache_dir / "digests") for path in files]
        parts = [self._digest_of("config.json"), self.tokenizer_fingerprint, *self._weight_digests]
        if self.adapter:
            parts.append(hashlib.sha256(self.adapter.config_bytes).hexdigest())
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]

    def _open(self, model: str, location: Location) -> None:
        self.model, self._location, self.folder = model, location, location.folder
        self.is_gguf = bool(location.gguf_files)
        self.gguf = self._open_gguf() if self.is_gguf else None
        self.gguf_metadata: Json = self.gguf.metadata if self.gguf else {}  # the header's, without the vocabulary
        self._contents: dict[str, bytes] = dict(self.gguf.documents) if self.gguf else {}
        self.base_config = parse_config(self.read_json("config.json"))
        self.quantization = parse_quantization(with_text_config(self.read_json("config.json")))

    def _open_base_of(self, adapter: Adapter) -> None:
        try:
            base = adapter.named_base()
            location = locate(base, adapter.options.revision)
            if location.has_adapter:
                raise StartupError(f"{base} has an adapter too")
            self._open(base, location)
        except StartupError as error:
            raise StartupError(
                f"{adapter.source} is an adapter whose base cannot be opened ({error}); "
                f"name the base yourself, with --model BASE --adapter {adapter.source}"
            ) from None

    def _take_documents_of(self, adapter: Adapter) -> None:
        """Training may have added tokens, or changed the end of a turn. Settings that it lacks stay the base's."""
        for name in _ADAPTERS_OWN:
            try:
                content = (adapter.location.folder / name).read_bytes()
            except FileNotFoundError:
                continue
            except OSError as error:
                raise StartupError(f"cannot read {name} of {adapter.source}: {error}") from None
            own = _parse_json(content, f"{name} of {adapter.source}")
            if name != "tokenizer.json":
                self._has_adapters_template |= bool(own.get("chat_template"))
                content = json.dumps(self.read_json(name, required=False) | own).encode()
            self._contents[name] = content

    def _open_gguf(self) -> "GgufModel":
        from foretype.model.gguf_file.model import GgufModel  # it brings numpy, which a gateway otherwise does without

        try:
            if not self._location.repository:
                _ = self._weight_versions  # taken now, because the header is read from those same files
            return GgufModel(self.model, self._location)
        except OSError as error:
            raise StartupError(f"cannot read {self.model}: {error}") from None

    @property
    def _versions(self) -> dict[Path, str]:
        return self._weight_versions | (self.adapter.versions if self.adapter else {})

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
        return {path: file_version(path) for path in paths}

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
        note = memory / self._versions[path]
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


def _open_adapter(model: str, location: Location, given: str) -> Adapter | None:
    if not given:
        return Adapter(model, location) if location.has_adapter else None
    source, revision = split_revision(given)
    own = locate_adapter(source, revision)
    if location.has_adapter and own.folder.resolve() != location.folder.resolve():
        raise StartupError(
            f"{model} has an adapter already, and a model takes one; with --adapter, give --model a base"
        )
    return Adapter(source, own)


def _parse_json(content: bytes, what: str) -> Json:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise StartupError(f"cannot read {what}: {error}") from None
    if not isinstance(parsed, dict):
        raise StartupError(f"{what} must hold a JSON object")
    return parsed
