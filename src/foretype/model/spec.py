"""The value of --model."""

from typing import NamedTuple

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


class ModelSpec(NamedTuple):
    name: str  # what clients ask for, and what the queues are called
    source: str  # a hub name or a folder
    revision: str | None


def split_models(text: str) -> list[str]:
    """A gateway, and `foretype up`, take several with commas."""
    return [each for each in text.split(",") if each.strip()]


def parse_model(text: str) -> ModelSpec:
    """[NAME=]SOURCE[@REVISION]. A path is taken as it is, whatever characters it holds."""
    name, source = "", text.strip()
    if "=" in source and not source.startswith((".", "/", "~")):
        name, source = source.split("=", 1)
    revision = None
    if "@" in source and not source.startswith((".", "/", "~")):
        source, revision = source.rsplit("@", 1)
    return ModelSpec(name or source.rstrip("/"), source, revision)
