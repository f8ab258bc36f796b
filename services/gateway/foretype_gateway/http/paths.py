"""Finds the route that was meant, however a client joined a pasted base URL and its own path."""

from functools import lru_cache
from typing import NamedTuple

_BASE_WORDS = {"v1", "chat", "completions", "completion", "infill"}  # what a pasted base URL may end with


class Route(NamedTuple):
    path: str
    model: str = ""  # the rest of /v1/models/NAME

    @property
    def is_ollama(self) -> bool:
        return self.path.startswith("/api/")


@lru_cache(maxsize=64)
def find_route(path: str) -> Route:
    """Takes //v1/completions/, /v1/v1/completions, /v1completions, /v1/completions/models, /v1/infill and the like."""
    segments = [segment.strip() for segment in path.split("/") if segment.strip()]
    words: list[str] = []
    for index, segment in enumerate(segments):
        word = segment.lower()
        words += ["v1", word[2:]] if word.startswith("v1") and word != "v1" else [word]
        if words[-1] == "models" and _BASE_WORDS.issuperset(words[:-1]):
            return Route("/v1/models", "/".join(segments[index + 1 :]))
    if words[-1:] == ["metrics"]:
        return Route(path)  # it needs no key, so a proxy must be able to keep it private by its one spelling
    if words[-2:-1] == ["api"] and {*_BASE_WORDS, "api", "generate"}.issuperset(words[:-1]):
        return Route(f"/api/{words[-1]}")
    if not words or not _BASE_WORDS.issuperset(words[:-1]):
        return Route("/" + "/".join(words))
    if words[-2:] == ["chat", "completions"]:
        return Route("/v1/chat/completions")
    if words[-1] in ("events", "reports") or (words[-1] in ("completions", "health") and "v1" in words):
        return Route(f"/v1/{words[-1]}")
    return Route(f"/{words[-1]}")
