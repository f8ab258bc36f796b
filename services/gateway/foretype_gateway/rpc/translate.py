"""Converts protobuf requests to a CompletionRequest or a Report, and chunks to protobuf responses."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from msgspec.structs import asdict

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.protocol.messages import Report
from foretype.protocol.request import MAX_LOGIT_BIASES, Outcome, Priority
from foretype.text.infill import ContextFile, Infill
from foretype.text.transcript import FinishReason
from foretype.text.unicode import decode_leniently
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.acceptance import parse_report
from foretype_gateway.request import CompletionRequest, Input, SamplingOptions, StopOptions, phrase_options
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion
from foretype_gateway.validation import (
    MAX_BODY_BYTES,
    MAX_CONTEXT_FILES,
    MAX_ITEMS,
    MAX_TOKENIZED,
    check_counts,
    check_size,
)

_INPUT_FIELDS = frozenset(("prompt", "token_ids", "suffix", "context_files", "middle_lines"))
_SAMPLING_FIELDS = frozenset(SamplingOptions.__struct_fields__)
_STOP_FIELDS = frozenset(StopOptions.__struct_fields__)
_PRIORITIES = {pb.PRIORITY_UNSPECIFIED: None} | {pb.Priority.Value(f"PRIORITY_{each.name}"): each for each in Priority}
_FINISH_REASONS = {each: f"FINISH_REASON_{each.name}" for each in FinishReason}
_OUTCOMES = {pb.Outcome.Value(f"OUTCOME_{outcome.name}"): outcome for outcome in Outcome}


def _with_bytes_for_strings() -> descriptor_pool.DescriptorPool:
    """Our messages with bytes for their strings, as protobuf refuses a message that has half a character in one."""
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        for field in message.field:
            if field.type == field.TYPE_STRING:
                field.type = field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_RAW_MESSAGES = _with_bytes_for_strings()


def parse_message(data: bytes, kind: type[Message]) -> Any:
    """A message like one of `kind`, with bytes for its strings."""
    if len(data) > MAX_BODY_BYTES:
        raise RequestError(Fault.TOO_LARGE, f"the message has {len(data)} bytes, and the limit is {MAX_BODY_BYTES}")
    try:
        return _raw_class(kind.DESCRIPTOR.full_name).FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {kind.DESCRIPTOR.name}") from None


@cache
def _raw_class(name: str) -> type[Message]:
    return message_factory.GetMessageClass(_RAW_MESSAGES.FindMessageTypeByName(name))


def parse_request(data: bytes) -> CompletionRequest:
    return read_request(parse_message(data, pb.CompleteRequest))


def read_request(raw: Any) -> CompletionRequest:
    """It looks only at the fields that are set, which are usually few. Most have the same name on both sides."""
    given = {field.name: value for field, value in raw.ListFields()}
    check_counts(
        stops=len(given.get("stop", ())),
        files=len(given.get("context_files", ())),
        bad_words=len(given.get("bad_words", ())),
        choices=len(given.get("guided_choice", ())),
    )
    request: dict[str, Any] = {}
    sampling: dict[str, Any] = {}
    ending: dict[str, Any] = {}
    for name, value in given.items():
        options = sampling if name in _SAMPLING_FIELDS else ending if name in _STOP_FIELDS else request
        if name not in _INPUT_FIELDS:
            options[name] = _option(name, value)
    phrases = request.pop("phrases", ""), request.pop("guided_choice", ()), request.pop("typed", None)
    request["phrases"] = phrase_options(*phrases)
    return CompletionRequest(
        [_input(given)], sampling=SamplingOptions(**sampling), ending=StopOptions(**ending), **request
    )


def read_report(raw: Any, tenant: str) -> Report:
    if raw.outcome not in _OUTCOMES:
        raise invalid("outcome must be shown, accepted or dismissed")
    characters = raw.characters if raw.HasField("characters") else None
    return parse_report(decode_leniently(raw.request_id), tenant, _OUTCOMES[raw.outcome], raw.index, characters)


def parse_count_request(data: bytes) -> tuple[str, list[str]]:
    """The model's name, and the texts."""
    raw = parse_message(data, pb.CountTokensRequest)
    check_size("the number of texts", len(raw.texts), MAX_CONTEXT_FILES)
    texts = [decode_leniently(text) for text in raw.texts]
    check_size("the length of the texts in characters", sum(map(len, texts)), MAX_TOKENIZED)
    return decode_leniently(raw.model), texts


def _option(name: str, value: Any) -> Any:
    if isinstance(value, float):
        return _as_written(value)
    if isinstance(value, bytes):
        return decode_leniently(value)
    if name in ("stop", "bad_words", "guided_choice"):
        return [decode_leniently(text) for text in value]
    if name == "logit_bias":
        check_size("the number of logit_bias entries", len(value), MAX_LOGIT_BIASES)
        return {token: _as_written(bias) for token, bias in value.items()}
    if name == "priority":
        if value not in _PRIORITIES:
            raise invalid(f"priority {value} is not one of the Priority values")
        return _PRIORITIES[value]
    return value


def _as_written(value: float) -> float:
    """Rounds a 32-bit float to 7 digits. Otherwise 0.01 arrives as a little less, and fails a range check."""
    return float(f"{value:.7g}")


def _input(given: dict[str, Any]) -> Input:
    is_infill = "suffix" in given or "context_files" in given
    if "token_ids" in given:
        check_size("the number of token ids", len(given["token_ids"]), MAX_ITEMS)
        if is_infill or "prompt" in given:
            raise invalid("token_ids cannot be combined with prompt, suffix or context_files")
        return list(given["token_ids"])
    prompt = decode_leniently(given.get("prompt", b""))
    if not is_infill:
        return prompt
    suffix, path = decode_leniently(given.get("suffix", b"")), decode_leniently(given.get("path", b""))
    files = [
        ContextFile(decode_leniently(each.path), decode_leniently(each.text)) for each in given.get("context_files", ())
    ]
    return Infill(prompt, suffix, files, path).with_middle_lines(given.get("middle_lines", 0))


def to_response(completion: Completion, chunk: Chunk, is_last: bool) -> pb.CompleteResponse:
    response = pb.CompleteResponse(
        request_id=completion.id,
        model=completion.model,
        index=chunk.index,
        text=chunk.text,
        token_ids=[token.id for token in chunk.tokens],
        finish_reason=chunk.finish and _FINISH_REASONS[chunk.finish],
        probability=chunk.probability,
        replaces=chunk.replaces,
    )
    for token in chunk.tokens:
        if token.logprob:
            entry = response.logprobs.add(
                token_id=token.id, text=token.text.decode(errors="replace"), logprob=token.logprob.value
            )
            for other, value in token.logprob.alternatives:
                text = completion.revision.model.vocabulary.pieces[other].decode(errors="replace")
                entry.alternatives.add(token_id=other, text=text, logprob=value)
    if is_last:
        response.revision = completion.revision_id
        response.usage.CopyFrom(pb.Usage(**asdict(completion.usage())))
        response.timings.CopyFrom(pb.Timings(**asdict(completion.timings())))
    return response
