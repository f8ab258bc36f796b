"""The Python client, over gRPC.

    with Client() as client:
        print(client.complete("def fibonacci(n):", max_tokens=32).text)

Options are the fields of CompleteRequest in completion.proto. A failure raises ForetypeError.
"""

import json
import re
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from foretype.startup.network import is_this_host
from foretype.text.unicode import fix_surrogates
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

# A gateway that stops answers CANCELLED to a call that it has not begun. gRPC repeats no call that has had a response.
_RETRY = {
    "maxAttempts": 3,
    "initialBackoff": "0.01s",
    "maxBackoff": "0.1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["CANCELLED"],
}
_CHANNEL_OPTIONS = [("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY}]}))]
Outcome = Literal["shown", "accepted", "dismissed"]


class Options(TypedDict, total=False):
    model: str
    suffix: str | None
    context_files: Sequence[tuple[str, str]]  # (path, text)
    path: str
    max_tokens: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    temperature: float | None
    top_p: float | None
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float | None
    n: int | None
    logprobs: int | None
    token_healing: bool | None
    prediction: str
    priority: str | None  # "interactive", "standard" or "batch"
    deadline_ms: int
    session: str
    anchoring: bool | None
    min_confidence: float | None
    ranked: bool
    cache_salt: str


class ForetypeError(Exception):
    def __init__(self, error: Any) -> None:
        super().__init__(error.details())
        self.code: grpc.StatusCode = error.code()
        hints = [value for name, value in tuple(error.trailing_metadata() or ()) if name == "retry-after-ms"]
        self.retry_after_s: float | None = int(hints[0]) / 1000 if hints else None


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    logprobs: list[pb.TokenLogprob]
    finish_reason: str  # "stop", "length" or "cancelled"
    probability: float | None = field(default=None, kw_only=True)  # with `ranked`


@dataclass(frozen=True)
class Completion(Choice):
    """The first choice, with what belongs to the whole request."""

    choices: list[Choice]
    usage: pb.Usage
    timings: pb.Timings
    request_id: str
    model: str = ""
    revision: str = ""


class Client:
    """`tls` is True for the system's roots, or the PEM of a CA to trust."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls: bool | bytes = False) -> None:
        self._channel = _open_channel(grpc, address, tls)
        self._stub, self._metadata = CompletionStub(self._channel), _metadata(api_key)

    def stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[pb.CompleteResponse, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.Complete(_request(prompt, options), metadata=self._metadata)
        try:
            yield from call
        except grpc.RpcError as error:
            raise ForetypeError(error) from None
        finally:
            call.cancel()

    def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        return _join(list(self.stream(prompt, **options)))

    def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        """Says what became of a suggestion. `characters` is for one that was accepted only in part."""
        try:
            self._stub.Report(_report(request_id, outcome, index, characters), metadata=self._metadata)
        except grpc.RpcError as error:
            raise ForetypeError(error) from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio. Cancelling the task cancels the request."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls: bool | bytes = False) -> None:
        self._channel = _open_channel(grpc.aio, address, tls)
        self._stub, self._metadata = CompletionStub(self._channel), _metadata(api_key)

    async def stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[pb.CompleteResponse, None]:
        call = self._stub.Complete(_request(prompt, options), metadata=self._metadata)
        try:
            async for response in call:
                yield response
        except grpc.RpcError as error:
            raise ForetypeError(error) from None
        finally:
            call.cancel()

    async def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        return _join([response async for response in self.stream(prompt, **options)])

    async def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        try:
            await self._stub.Report(_report(request_id, outcome, index, characters), metadata=self._metadata)
        except grpc.RpcError as error:
            raise ForetypeError(error) from None

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _open_channel(api: Any, address: str, tls: bool | bytes) -> Any:
    """Besides HOST:PORT and gRPC's own forms of address, it takes a URL such as https://HOST:PORT/."""
    address = address.strip()
    if url := re.fullmatch(r"(?:http|grpc)(s?)://([^/]*).*", address, re.IGNORECASE):
        address, tls = url[2], tls or bool(url[1])
    if is_this_host(address) and not re.search(r":\d+$", address):
        address += ":50051"
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_this_host(address)))]
    if not tls:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)
    return api.secure_channel(address, credentials, options)


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _request(prompt: str | Sequence[int], options: Options) -> pb.CompleteRequest:
    fields: dict[str, Any] = {
        name: fix_surrogates(value) if isinstance(value, str) else value for name, value in options.items()
    }
    if isinstance(prompt, str):
        fields["prompt"] = fix_surrogates(prompt)
    elif prompt:
        fields["token_ids"] = prompt
    else:
        raise ValueError("prompt is an empty list of token ids")
    stop = fields.get("stop") or []
    fields["stop"] = [stop] if isinstance(stop, str) else [fix_surrogates(each) for each in stop]
    files = options.get("context_files", ())
    fields["context_files"] = [
        pb.ContextFile(path=fix_surrogates(path), text=fix_surrogates(text)) for path, text in files
    ]
    if priority := options.get("priority"):
        fields["priority"] = f"PRIORITY_{priority.upper()}"
    return pb.CompleteRequest(**fields)


def _report(request_id: str, outcome: Outcome, index: int, characters: int | None) -> pb.ReportRequest:
    name = f"OUTCOME_{outcome.upper()}"
    return pb.ReportRequest(request_id=request_id, outcome=name, index=index, characters=characters)


def _join(responses: list[pb.CompleteResponse]) -> Completion:
    count = max(response.index for response in responses) + 1
    choices = [_choice(response for response in responses if response.index == index) for index in range(count)]
    last = responses[-1]
    totals = {name: getattr(last, name) for name in ("usage", "timings", "request_id", "model", "revision")}
    return Completion(**vars(choices[0]), choices=choices, **totals)


def _choice(responses: Iterable[pb.CompleteResponse]) -> Choice:
    whole, text = pb.CompleteResponse(), ""
    for response in responses:
        whole.MergeFrom(response)
        text += response.text
    reason = pb.FinishReason.Name(whole.finish_reason).removeprefix("FINISH_REASON_").lower()
    probability = whole.probability if whole.HasField("probability") else None
    return Choice(text, list(whole.token_ids), list(whole.logprobs), reason, probability=probability)
