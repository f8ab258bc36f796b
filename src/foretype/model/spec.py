"""The values of --model and --adapter."""

import re
from typing import NamedTuple

from foretype.protocol.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_HUB_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/", re.IGNORECASE)


class ModelSpec(NamedTuple):
    name: str  # what clients ask for, and what the queues are called
    source: str  # a hub name, a folder or a GGUF file
    revision: str | None
    adapter: str = ""  # SOURCE[@REVISION], from --adapter


def split_models(text: str) -> list[str]:
    """A gateway, and `foretype up`, take several with commas."""
    return [each for each in text.split(",") if each.strip()]


def parse_models(models: str, adapters: str) -> list[ModelSpec]:
    """One for each entry of `split_models`."""
    return _with_adapters([parse_model(text) for text in split_models(models)], adapters)


def parse_model(text: str, adapters: str = "") -> ModelSpec:
    """[NAME=]SOURCE[@REVISION]. A path is taken as it is, whatever characters it holds."""
    name, source = "", text.strip()
    if "=" in source and not is_path(source):
        name, source = source.split("=", 1)
    source, revision = split_revision(source)
    return _with_adapters([ModelSpec(name or _usual_name(source), source, revision)], adapters)[0]


def split_revision(text: str) -> tuple[str, str | None]:
    source, at, revision = text.rpartition("@")
    return (source, revision) if at and not is_path(text) else (text, None)


def split_hub_name(source: str) -> tuple[str, str]:
    """The repository, and which of its GGUF models is wanted: a quantization, a file, or "" if none is named."""
    repository, _, wanted = _HUB_HOST.sub("", source).partition(":")
    if not wanted and repository.lower().endswith(".gguf") and repository.count("/") > 1:
        owner, name, wanted = repository.split("/", 2)
        repository = f"{owner}/{name}"
    return repository, "" if wanted.lower() == "latest" else wanted


def _with_adapters(specs: list[ModelSpec], adapters: str) -> list[ModelSpec]:
    names = list(dict.fromkeys(spec.name for spec in specs))
    chosen: dict[str, str] = {}
    for entry in map(str.strip, split_models(adapters)):
        # By the models' names, as one of those may itself be a path.
        if name := next((name for name in names if entry.startswith(f"{name}=")), None):
            source = entry.removeprefix(f"{name}=")
        elif "=" in entry and not is_path(entry):
            raise StartupError(f"--adapter {entry} names no model of --model; those are: {', '.join(names)}")
        elif len(names) == 1:
            name, source = names[0], entry
        else:
            raise StartupError(f"--adapter {entry} must start with NAME= for one of these models: {', '.join(names)}")
        if not source:
            raise StartupError(f"--adapter {entry} lacks a folder or a hub name")
        if name in chosen:
            raise StartupError(f"--adapter gives {name} two adapters, and a model takes one")
        chosen[name] = source
    return [spec._replace(adapter=chosen.get(spec.name, "")) for spec in specs]


def is_path(text: str) -> bool:
    return text.startswith((".", "/", "~"))


def _usual_name(source: str) -> str:
    """A gateway and a worker meet by name, so the ways to write one quantization must give one name."""
    if is_path(source) or "/" not in source:
        return source.rstrip("/")
    repository, wanted = split_hub_name(source)
    if wanted.lower().endswith(".gguf"):
        return _HUB_HOST.sub("", source)
    return f"{repository}:{wanted.upper()}" if wanted else repository.rstrip("/")
