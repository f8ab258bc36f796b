"""The methods of foretype.v1.Completion. They get their messages as bytes, which translate.py reads."""

import time
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc

from foretype.protocol.errors import RequestError
from foretype.startup.settings import GatewaySettings
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.acceptance import AcceptanceLedger
from foretype_gateway.access.call import Call
from foretype_gateway.gate import Gate
from foretype_gateway.models.availability import Availability
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.pipeline import Pipeline
from foretype_gateway.request_log import CLIENT_GONE, for_client
from foretype_gateway.rpc.documents import OpenDocuments
from foretype_gateway.rpc.editing import OPEN_WITHIN_S, Editing, EditingStream
from foretype_gateway.rpc.pacing import Pacers
from foretype_gateway.rpc.replies import Replies, write_responses
from foretype_gateway.rpc.translate import parse_count_request, parse_message, parse_request, read_report
from foretype_gateway.timeouts import WRITE_TIMEOUT_S, SharedTimeout

_Response = TypeVar("_Response")


class CompletionService:
    def __init__(
        self,
        settings: GatewaySettings,
        gate: Gate,
        pipeline: Pipeline,
        acceptance: AcceptanceLedger,
        catalog: Catalog,
        availability: Availability,
    ) -> None:
        self._gate = gate
        self._pipeline = pipeline
        self._acceptance = acceptance
        self._catalog = catalog
        self._availability = availability
        self._write_timeout = SharedTimeout(WRITE_TIMEOUT_S)
        self.documents = OpenDocuments(settings.max_documents, settings.document_memory_mb << 20)
        timeouts = SharedTimeout(OPEN_WITHIN_S), SharedTimeout(settings.document_idle_s)
        self._editing = Editing(gate, pipeline, acceptance, self.documents, Pacers(), *timeouts)
        self.arrivals = 0  # of completions

    def handlers(self) -> dict[str, Any]:
        async def edit(_: Any, context: Any) -> None:
            await self.answer("Edit", context, partial(self._edit, context.read))

        def unary(name: str, method: Callable[[bytes, Call, Replies], Awaitable[Any]]) -> Any:
            async def handle(data: bytes, context: Any) -> Any:
                return await self.answer(name, context, partial(method, data))

            return grpc.unary_unary_rpc_method_handler(handle, response_serializer=serialize)

        serialize = methodcaller("SerializeToString")
        return {
            "Complete": grpc.unary_stream_rpc_method_handler(self._complete, response_serializer=serialize),
            "Edit": grpc.stream_stream_rpc_method_handler(edit, response_serializer=serialize),
            "Report": unary("Report", self._report),
            "ListModels": unary("ListModels", self._list_models),
            "CountTokens": unary("CountTokens", self._count_tokens),
        }

    async def answer(
        self, name: str, context: Any, method: Callable[[Call, Replies], Awaitable[_Response]]
    ) -> _Response | None:
        """Runs any method but Complete, and turns whatever ends it into the call's status."""
        call, replies = self._begin(context)
        try:
            with replies.headers_soon():
                response = await method(call, replies)
            await replies.send_headers()
            return response
        except CLIENT_GONE:
            await replies.give_up()
        except Exception as raised:
            error = for_client(call, raised)
            assert isinstance(error, RequestError)
            self._gate.log_refusal(call, name, error)
            await replies.abort(error)
        return None

    def _begin(self, context: Any) -> tuple[Call, Replies]:
        peer = _address_of(context.peer())
        call = self._gate.new_call("grpc", peer, dict(context.invocation_metadata() or ()), context.time_remaining())
        return call, Replies(context, call.id, self._write_timeout)

    async def _complete(self, data: bytes, context: Any) -> None:
        # Not a generator: a cancelled call would leave one paused at its yield, with its work still running.
        self.arrivals += 1
        arrived = time.monotonic()
        call, replies = self._begin(context)
        try:
            with replies.headers_soon(), self._gate.open_completion(call) as open_call:
                request = await offload_if_large(len(data), parse_request, data)
                await self._pipeline.complete(request, open_call, arrived, partial(write_responses, replies.write))
        except CLIENT_GONE:
            await replies.give_up()
        except RequestError as error:
            await replies.abort(error)

    async def _edit(self, read: Callable[[], Awaitable[Any]], call: Call, replies: Replies) -> None:
        await EditingStream(self._editing, call, replies).serve(read)

    async def _report(self, data: bytes, call: Call, _: Replies) -> pb.ReportResponse:
        key = self._gate.authenticate(call)
        self._acceptance.report(read_report(parse_message(data, pb.ReportRequest), key.tenant))
        return pb.ReportResponse()

    async def _list_models(self, _data: bytes, call: Call, _: Replies) -> pb.ListModelsResponse:
        key = self._gate.authenticate(call)
        availability = self._availability
        response = pb.ListModelsResponse()
        for name in self._catalog.names_for(key):
            response.models.add(
                name=name,
                context=availability.context(name),
                revisions=availability.revision_ids(name),
                fill_in_the_middle=availability.model(name).has_fim,
                problem=availability.problem(name),
                phrases=availability.phrases(name, key),
            )
        return response

    async def _count_tokens(self, data: bytes, call: Call, _: Replies) -> pb.CountTokensResponse:
        async with self._gate.open_counted(call) as key:
            asked, texts = await offload_if_large(len(data), parse_count_request, data)
            model = self._availability.model(self._catalog.resolve(asked, key))
            counts = await run_tokenizer(len(data), lambda: list(map(model.count_tokens, texts)))
        return pb.CountTokensResponse(counts=counts)


@lru_cache(maxsize=1024)
def _address_of(peer: str) -> str:
    """gRPC writes a peer as a URI, such as ipv4:127.0.0.1:5000."""
    return unquote(peer).partition(":")[2]
