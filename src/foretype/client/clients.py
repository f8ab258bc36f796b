"""The two clients, which differ only in how they wait."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, Unpack

import grpc

from foretype.client.channel import DEFAULT_ADDRESS, metadata_for, open_channel
from foretype.client.document_state import DocumentState
from foretype.client.documents import AsyncDocument, Document
from foretype.client.repeats import Repeats
from foretype.client.requests import Options, Outcome, complete_request, count_request, report_request
from foretype.client.results import Completion, ForetypeError, join_responses
from foretype.text.document import PositionUnit
from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub


class Client:
    """`tls` is True for the system's roots, or the PEM of a CA to trust."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls: bool | bytes = False) -> None:
        self._channel = open_channel(grpc, address, tls)
        self._stub, self._metadata = CompletionStub(self._channel), metadata_for(api_key)

    def stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Generator[pb.CompleteResponse, None, None]:
        """Closing the generator cancels the request."""
        request = complete_request(prompt, options)
        has_begun, repeats = False, Repeats()
        while True:
            call = self._stub.Complete(request, metadata=self._metadata)
            try:
                for response in call:
                    has_begun = True
                    yield response
                return
            except grpc.RpcError as error:
                if has_begun:
                    raise ForetypeError(error) from None
                pause_s = repeats.pause_after(ForetypeError(error))
            finally:
                call.cancel()
            time.sleep(pause_s)

    def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        return join_responses(list(self.stream(prompt, **options)))

    def open_document(
        self,
        text: str,
        unit: PositionUnit = "code-points",
        characters_before: int | None = None,
        characters_after: int | None = None,
        **options: Unpack[Options],
    ) -> Document:
        """An editing stream, whose positions count in `unit`. The text is sent now, so that the server can prepare."""
        state = DocumentState(text, unit, characters_before, characters_after, options)
        return Document(state, self._stub, self._metadata)

    def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        """Says what became of a suggestion. `characters` is for one that was accepted only in part."""
        with _own_errors():
            self._stub.Report(report_request(request_id, outcome, index, characters), metadata=self._metadata)

    def models(self) -> list[pb.Model]:
        with _own_errors():
            return list(self._stub.ListModels(pb.ListModelsRequest(), metadata=self._metadata).models)

    def count_tokens(self, texts: str | Sequence[str], model: str = "") -> list[int]:
        """One count for each text."""
        with _own_errors():
            return list(self._stub.CountTokens(count_request(texts, model), metadata=self._metadata).counts)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same for asyncio. Cancelling the task cancels the request."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls: bool | bytes = False) -> None:
        self._channel = open_channel(grpc.aio, address, tls)
        self._stub, self._metadata = CompletionStub(self._channel), metadata_for(api_key)

    async def stream(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[pb.CompleteResponse, None]:
        request = complete_request(prompt, options)
        has_begun, repeats = False, Repeats()
        while True:
            call = self._stub.Complete(request, metadata=self._metadata)
            try:
                async for response in call:
                    has_begun = True
                    yield response
                return
            except grpc.RpcError as error:
                if has_begun:
                    raise ForetypeError(error) from None
                pause_s = repeats.pause_after(ForetypeError(error))
            finally:
                call.cancel()
            await asyncio.sleep(pause_s)

    async def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        return join_responses([response async for response in self.stream(prompt, **options)])

    def open_document(
        self,
        text: str,
        unit: PositionUnit = "code-points",
        characters_before: int | None = None,
        characters_after: int | None = None,
        **options: Unpack[Options],
    ) -> AsyncDocument:
        """The text is sent on entering `async with`, or else with the first message."""
        state = DocumentState(text, unit, characters_before, characters_after, options)
        return AsyncDocument(state, self._stub, self._metadata)

    async def report(self, request_id: str, outcome: Outcome, index: int = 0, characters: int | None = None) -> None:
        with _own_errors():
            await self._stub.Report(report_request(request_id, outcome, index, characters), metadata=self._metadata)

    async def models(self) -> list[pb.Model]:
        with _own_errors():
            return list((await self._stub.ListModels(pb.ListModelsRequest(), metadata=self._metadata)).models)

    async def count_tokens(self, texts: str | Sequence[str], model: str = "") -> list[int]:
        with _own_errors():
            return list((await self._stub.CountTokens(count_request(texts, model), metadata=self._metadata)).counts)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise ForetypeError(error) from None
