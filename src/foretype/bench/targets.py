"""The servers that can be measured: Foretype over gRPC, and anything that serves OpenAI's /v1/completions."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import grpc

from foretype.bench.session_stream import SessionStream
from foretype.bench.workloads import Ask
from foretype.client import AsyncClient, AsyncDocument, ForetypeError, Options
from foretype.protocol.errors import StartupError
from foretype.v1 import completion_pb2 as pb


class PromptUsage(NamedTuple):
    tokens: int
    cached: int
    cut_for_time: int = 0


class ServedBy(NamedTuple):
    model: str
    revision: str

    def __str__(self) -> str:
        return f"{self.model} at {self.revision}" if self.revision else self.model


Part = str | PromptUsage | ServedBy
Stream = Callable[[Ask], AsyncGenerator[Part, None]]

_REFUSING_CODES = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED)
_REFUSING_STATUSES = (429, 503, 504)


class Unanswered(Exception):
    def __init__(self, reason: str, refused: bool = False) -> None:
        """It is `refused` for load or lateness, which is no fault."""
        super().__init__(reason)
        self.status = "refused" if refused else "failed"


class Superseded(Unanswered):
    def __init__(self) -> None:
        super().__init__("a newer change of its document came first")
        self.status = "cancelled"


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    api_key: str | None = field(default=None, repr=False)
    model: str = ""
    extra: dict[str, Any] = field(default_factory=dict)  # fields for every request

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Stream]:
        scheme, _, address = self.url.partition("://")
        if scheme not in ("grpc", "grpcs", "http", "https"):
            raise StartupError(f"--target {self.url} must begin with grpc://, grpcs://, http:// or https://")
        connection = _Grpc(self, address.rstrip("/"), scheme == "grpcs") if scheme.startswith("grpc") else _OpenAi(self)
        try:
            yield connection.stream
        finally:
            await connection.close()

    def fields(self, ask: Ask) -> dict[str, Any]:
        ending = {"ignore_eos": True} if ask.rest_of_line is None else {"stop": ["\n"]}
        own = {name: value for name in ("priority", "deadline_ms", "context_files") if (value := getattr(ask, name))}
        own |= {} if ask.suffix is None else {"suffix": ask.suffix}
        return {"model": self.model, "max_tokens": ask.max_tokens, "temperature": 0, **ending, **own, **self.extra}


class _Grpc:
    def __init__(self, target: Target, address: str, tls: bool) -> None:
        if unknown := target.extra.keys() - Options.__optional_keys__:
            raise StartupError(f"--extra has {', '.join(unknown)}, which a gRPC request does not")
        self._target, self._address, self._tls = target, address, tls
        self._clients: dict[tuple[str | None, int], AsyncClient] = {}
        self._documents: dict[int, AsyncDocument] = {}
        self._session: SessionStream | None = None

    async def stream(self, ask: Ask) -> AsyncGenerator[Part, None]:
        key = ask.api_key or self._target.api_key
        client = self._clients.get((key, ask.connection))
        if client is None:
            client = self._clients[key, ask.connection] = AsyncClient(self._address, key, self._tls)
        try:
            async with aclosing(self._responses(client, ask)) as responses:
                async for response in responses:
                    if response.finish_reason == pb.FINISH_REASON_CANCELLED:
                        raise Superseded
                    yield response.text
                    if response.HasField("usage"):
                        usage = response.usage
                        yield PromptUsage(usage.prompt_tokens, usage.cached_tokens, usage.cut_for_time_tokens)
                        yield ServedBy(response.model, response.revision)
        except ForetypeError as error:
            raise Unanswered(str(error), error.code in _REFUSING_CODES) from None

    def _responses(self, client: AsyncClient, ask: Ask) -> AsyncGenerator[pb.CompleteResponse, None]:
        fields = self._target.fields(ask)
        if ask.document is None:
            return client.stream(ask.prompt, **fields)
        text = ask.prompt + fields.pop("suffix", "")
        if ask.document not in self._documents:
            # As with every other plug-in, the whole window is measured unless a time to aim for is given.
            self._documents[ask.document] = client.open_document(text, **{"answer_within_ms": 0, **fields})
        document = self._documents[ask.document]
        if ask.step:
            self._session = self._session or SessionStream(document)
            self._session.play(ask.step.events)
            return document.stream(ask.step.cursor)
        document.set_text(text)
        return document.stream(len(ask.prompt))

    async def close(self) -> None:
        for document in self._documents.values():
            await document.close()
        for client in self._clients.values():
            await client.close()


class _OpenAi:
    def __init__(self, target: Target) -> None:
        self._target, self._model = target, target.model
        self._base = target.url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        # A connection for each request, as plug-ins have, since closing it is how they cancel.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def stream(self, ask: Ask) -> AsyncGenerator[Part, None]:
        key = ask.api_key or self._target.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            if not self._model:
                async with self._http.get(f"{self._base}/models", headers=headers) as reply:
                    self._model = (await (await _checked(reply)).json())["data"][0]["id"]
            async with self._http.post(f"{self._base}/completions", json=self._body(ask), headers=headers) as reply:
                finished = False
                async for line in (await _checked(reply)).content:
                    if line.startswith(b"data:") and b"{" in line:
                        event = json.loads(line[5:])
                        if error := event.get("error"):
                            raise Unanswered(str(error), "deadline" in str(error))
                        for choice in event["choices"]:
                            finished = finished or bool(choice.get("finish_reason"))
                            if choice["text"] or finished:
                                yield choice["text"]
                        usage = event.get("usage") or {}
                        if details := usage.get("prompt_tokens_details"):
                            cached, cut = details.get("cached_tokens", 0), details.get("cut_for_time_tokens", 0)
                            yield PromptUsage(usage["prompt_tokens"], cached, cut)
                if not finished:
                    raise Unanswered("the stream ended without a finish reason")
                yield ServedBy(event.get("model") or self._model, event.get("system_fingerprint") or "")
        except (aiohttp.ClientError, ValueError, LookupError) as error:
            raise Unanswered(f"{type(error).__name__}: {error}") from None

    async def close(self) -> None:
        await self._http.close()

    def _body(self, ask: Ask) -> dict[str, Any]:
        if ask.document is not None:
            raise StartupError("--plugin stream needs a grpc:// target")
        body = {"stream_options": {"include_usage": True}} | self._target.fields(ask)
        if ask.context_files:
            body["context_files"] = [{"path": path, "text": text} for path, text in ask.context_files]
        if ask.slot is not None:
            body["id_slot"] = ask.slot
        return body | {"model": self._model, "prompt": ask.prompt, "stream": True}


async def _checked(reply: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if reply.status != 200:
        raise Unanswered(f"HTTP {reply.status}: {(await reply.text())[:200]}", reply.status in _REFUSING_STATUSES)
    return reply
