"""The routes that tell about the models: their list, their health, their settings and their tokens."""

import time
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from msgspec import Struct, field

from foretype.keys.file import ApiKey
from foretype.protocol.request import SamplingParams
from foretype.protocol.status import THIS_VERSION
from foretype.startup.settings import GatewaySettings
from foretype_gateway.http import ollama, tabby
from foretype_gateway.http.adapter import Json
from foretype_gateway.http.llama import sampling_settings
from foretype_gateway.http.parsing import parse_json
from foretype_gateway.http.replies import json_reply
from foretype_gateway.models.availability import Availability
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.processes.siblings import Siblings
from foretype_gateway.validation import MAX_TOKENIZED, check_size, check_tokens


class _TokenizeBody(Struct):
    model: str = ""
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM has a route of the same name, with these.
    prompt: str = ""
    add_special_tokens: bool = True
    messages: Any = None
    return_token_strs: bool = False

    def __post_init__(self) -> None:
        for name in ("messages", "return_token_strs"):
            if getattr(self, name):
                raise ValueError(f"{name} is not supported on this route; leave it out")


class _DetokenizeBody(Struct):
    model: str = ""
    tokens: list[int] = field(default_factory=list)


class ModelRoutes:
    def __init__(
        self, settings: GatewaySettings, catalog: Catalog, availability: Availability, siblings: Siblings
    ) -> None:
        self._siblings = siblings
        self._settings = settings
        self._catalog = catalog
        self._availability = availability
        self._started = int(time.time())

    def models(self, asked: str, key: ApiKey) -> web.Response:
        def entry(name: str) -> Json:
            identity = {"id": name, "object": "model", "created": self._started, "owned_by": "foretype"}
            revisions = self._availability.revision_ids(name)
            facts = {"max_model_len": self._availability.context(name), "revisions": revisions}
            return identity | facts | {"phrases": self._availability.phrases(name, key)}

        if asked:
            return json_reply(entry(self._catalog.resolve(asked, key)))
        return json_reply({"object": "list", "data": [entry(name) for name in self._catalog.names_for(key)]})

    def ollama_tags(self, key: ApiKey) -> web.Response:
        def entry(name: str) -> Json:
            return ollama.list_entry(self._model(name, key), self._availability.revision_ids(name), self._started)

        return json_reply({"models": [entry(name) for name in self._catalog.names_for(key)]})

    async def ollama_show(self, data: bytes, key: ApiKey) -> web.Response:
        body = await offload_if_large(len(data), parse_json, data, ollama.ShowBody)
        name = self._catalog.resolve(body.model or body.name, key)
        return json_reply(
            ollama.describe_model(self._model(name, key), self._availability.context(name), self._started)
        )

    def health(self, query: Mapping[str, str], key: ApiKey, for_tabby: bool) -> web.Response:
        """Reasons and warnings may name any model, so a caller that may not see them all gets fewer."""
        availability, visible = self._availability, self._catalog.names_for(key)
        asked = query.get("model") or None
        if asked and (visible or asked not in self._catalog.models):  # a probe without a key may still name its model
            asked = self._catalog.resolve(asked, key)
        may_know = asked in visible or len(visible) == len(self._catalog.models)
        found = (availability.warnings(asked) if may_know else []) + self._siblings.warnings()
        about = {"version": THIS_VERSION.release, **({"warnings": found} if found else {})}
        if problem := availability.problem(asked):
            reason = problem if may_know or availability.is_draining else "`foretype status` says why"
            return json_reply({"status": "unavailable", "reason": reason, **about}, 503)
        reply: Json = {"status": "ok", **about, **(tabby.health_fields() if for_tabby else {})}
        if not asked:
            problems = {name: availability.problem(name) for name in visible}
            if unserved := {name: problem for name, problem in problems.items() if problem}:
                reply["unserved"] = unserved
        return json_reply(reply)

    def props(self, query: Mapping[str, str], key: ApiKey) -> web.Response:
        settings = self._settings
        name = self._catalog.resolve(query.get("model", ""), key, is_a_hint=True)
        defaults = sampling_settings(SamplingParams(settings.default_temperature), settings.default_max_tokens)
        return json_reply(
            {
                "default_generation_settings": {"n_ctx": self._availability.context(name), "params": defaults},
                "total_slots": sum(revision.slots for revision in self._availability.revisions[name]),
                "model_alias": name,
                "model_path": name,  # the server's own paths are not shown to clients
                "chat_template": self._model(name, key).chat.source,
                "modalities": {"vision": False, "audio": False},
                "is_sleeping": False,
            }
        )

    async def tokenize(self, data: bytes, key: ApiKey) -> web.Response:
        body = await offload_if_large(len(data), parse_json, data, _TokenizeBody)
        text = body.prompt if body.content is None else body.content
        is_vllms = body.content is None and bool(text)
        check_size("the length of content in characters", len(text), MAX_TOKENIZED)
        model = self._model(body.model, key)
        context = self._availability.context(model.name)

        def described(token: int) -> Json:
            piece = model.piece_of(token) if token < len(model.vocabulary.pieces) else b""
            try:
                return {"id": token, "piece": piece.decode()}
            except UnicodeDecodeError:
                return {"id": token, "piece": list(piece)}

        def work() -> web.Response:
            opening = model.tokenizer.opening if (body.add_special_tokens if is_vllms else body.add_special) else []
            tokens = opening + model.tokenizer.encode(text, markers=body.parse_special).ids
            counts = {"count": len(tokens), "max_model_len": context} if is_vllms else {}
            return json_reply({"tokens": list(map(described, tokens)) if body.with_pieces else tokens, **counts})

        return await run_tokenizer(len(text), work)

    async def detokenize(self, data: bytes, key: ApiKey) -> web.Response:
        body = await offload_if_large(len(data), parse_json, data, _DetokenizeBody)
        check_size("the number of tokens", len(body.tokens), MAX_TOKENIZED)
        model = self._model(body.model, key)

        def work() -> web.Response:
            check_tokens(body.tokens, len(model.vocabulary.pieces))
            return json_reply({"content": model.spell_with_control_tokens(body.tokens).decode(errors="replace")})

        return await run_tokenizer(len(body.tokens), work)

    def _model(self, asked: str, key: ApiKey) -> ServedModel:
        return self._availability.model(self._catalog.resolve(asked, key, is_a_hint=True))
