"""Where the files of a --model or an --adapter are, and of which kind."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from foretype.model import hub
from foretype.model.gguf_file.names import choose_model, listed, models_among, parts_of
from foretype.model.spec import is_path, split_hub_name
from foretype.protocol.errors import StartupError

INDEX = "model.safetensors.index.json"
WHOLE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
_DESCRIPTION_FILES = [
    ADAPTER_CONFIG,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
]


class Location(NamedTuple):
    folder: Path  # for the hub, the one in its cache, which is named after the commit and may not exist yet
    repository: str | None = None
    gguf_files: tuple[str, ...] = ()  # within the folder
    listing: hub.Listing | None = None  # of a repository with GGUF files or an adapter
    names: frozenset[str] = frozenset()  # of the files, unless they are GGUF. Without `listing`, those that are here.

    @property
    def source(self) -> str:
        """As --model would name exactly these files: a full path, or a hub name with its commit."""
        if not self.repository:
            return str(self.folder.joinpath(*self.gguf_files[:1]).absolute())
        return f"{':'.join((self.repository, *self.gguf_files[:1]))}@{self.folder.name}"

    @property
    def has_adapter(self) -> bool:
        return _has_adapter(self.names)

    @property
    def has_weights(self) -> bool:
        """Of a whole model, in safetensors."""
        return _has_safetensors(self.names - {ADAPTER_WEIGHTS})


def file_version(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"


def locate_adapter(source: str, revision: str | None) -> Location:
    path = Path(source).expanduser()
    if path.is_file() or (not path.exists() and (is_path(source) or source.count("/") > 1)):
        fault = "is a file" if path.is_file() else "does not exist"
        raise StartupError(f"{source} {fault}; give --adapter the folder or the hub name of a PEFT adapter")
    try:
        return locate(source, revision)
    except StartupError as error:  # the hub's refusals say which flag to check
        raise StartupError(str(error).replace("--model", "--adapter")) from None


def locate(model: str, revision: str | None) -> Location:
    """Fetches no weights."""
    path = Path(model).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.is_file():
        return _local_gguf(path)
    repository, wanted = split_hub_name(model)
    is_gguf = model.lower().endswith(".gguf")
    # a/b/c.gguf may also be a file in the repository a/b.
    is_path_of_file = is_gguf and ":" not in model and (not wanted or Path(path.parts[0]).is_dir())
    if is_path(model) or repository.count("/") > 1 or is_path_of_file:
        raise StartupError(
            f"the model {'file' if is_gguf else 'folder'} {model} does not exist; "
            "give --model a folder, a GGUF file or a hub name"
        )
    if wanted and "/" not in repository:
        raise StartupError(
            f"{model} is not a hub name such as OWNER/NAME:Q4_K_M; "
            f"for a model in Ollama, give --model the file that `ollama show --modelfile {model}` names"
        )
    return _on_hub(repository, wanted, revision)


def _in_folder(folder: Path) -> Location:
    names = [path.name for path in folder.glob("*") if not path.is_dir()]
    # A GGUF file beside an adapter is usually an export that has it merged already.
    models = [] if _has_safetensors(names) or _has_adapter(names) else models_among(names)
    if len(models) > 1:
        raise StartupError(f"{folder} has several GGUF models; give --model one of them: {listed(models)}")
    return _local_gguf(folder / models[0]) if models else Location(folder, names=frozenset(names))


def _has_safetensors(names: Collection[str]) -> bool:
    """An index alone is often copied beside GGUF files."""
    shards = (name for name in names if name.endswith(".safetensors") and not name.startswith(".") and "/" not in name)
    return WHOLE in names or (INDEX in names and any(shards))


def _has_adapter(names: Collection[str]) -> bool:
    return any(name in names for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE))


def _local_gguf(file: Path) -> Location:
    names = parts_of(file.name)
    for name in names:
        if not (file.parent / name).is_file():
            raise StartupError(f"{file.parent / name} is missing, and is a part of the model")
    return Location(file.parent, gguf_files=tuple(names))


@cache
def _on_hub(repository: str, wanted: str, revision: str | None) -> Location:
    """Remembered, so that the services which `foretype up` forks get its commit without asking the hub again."""
    cached = None if wanted else hub.cached_snapshot(repository, revision)
    listing = None
    if cached and (cached / "tokenizer.json").exists() and not any(cached.rglob("[!.]*.gguf")):
        folder = hub.refresh(repository, revision, _DESCRIPTION_FILES)
    else:
        listing = hub.list_files(repository, revision)
        names = listing.sizes
        if wanted or (models_among(names) and not _has_safetensors(names) and not _has_adapter(names)):
            files = parts_of(choose_model(repository, names, wanted))
            return Location(listing.folder, repository, tuple(files), listing)
        folder = hub.download(repository, revision, _DESCRIPTION_FILES)
    here = frozenset(path.name for path in folder.glob("*"))
    if not _has_adapter(listing.sizes if listing else here):
        return Location(folder, repository, names=here)
    listing = listing or hub.list_files(repository, revision)
    if listing.commit != folder.name:  # the branch has just moved
        listing = hub.list_files(repository, folder.name)
    return Location(folder, repository, listing=listing, names=frozenset(listing.sizes))
