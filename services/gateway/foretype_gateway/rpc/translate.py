"""Converts protobuf requests to a CompletionRequest or a Report, and chunks to protobuf responses."""

from dataclasses import asdict
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from foretype.protocol.errors import Fault, RequestError, invalid
from foretype.protocol.messages import Report
from foretype.protocol.request import MAX_LOGIT_BIASES, Outcome, Priority
from foretype.text.infill import ContextFile, Infill
from foretype.text.unicode import decode_leniently
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.acceptance import parse_report
from foretype_gateway.request import (
    MAX_BODY_BYTES,
    MAX_CONTEXT_FILES,
    MAX_DEADLINE_MS,
    MAX_ITEMS,
    MAX_TOKENIZED,
    CompletionRequest,
    Input,
    check_counts,
    check_size,
)
from foretype_gateway.response.chunks import Chunk
from foretype_gateway.response.completion import Completion

_SAME_NAME = (
    "max_tokens", "ignore_eos", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "n", "logprobs", "token_healing", "deadline_ms", "anchoring",
    "min_confidence", "ranked",
)  # fmt: skip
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
    raw_kind = message_factory.GetMessageClass(_RAW_MESSAGES.FindMessageTypeByName(kind.DESCRIPTOR.full_name))
    try:
        return raw_kind.FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a {kind.DESCRIPTOR.name}") from None


def parse_request(data: bytes, seconds_left: float | None) -> CompletionRequest:
    request = read_request(parse_message(data, pb.CompleteRequest))
    if seconds_left is not None:
        request.call_deadline_ms = min(max(seconds_left * 1000, 1), MAX_DEADLINE_MS)
    return request


def read_request(raw: Any) -> CompletionRequest:
    check_counts(stops=len(raw.stop), files=len(raw.context_files))
    check_size("the number of token ids", len(raw.token_ids), MAX_ITEMS)
    check_size("the number of logit_bias entries", len(raw.logit_bias), MAX_LOGIT_BIASES)
    if raw.priority not in pb.Priority.values():
        raise invalid(f"priority {raw.priority} is not one of the Priority values")
    return CompletionRequest(
        [_input(raw)],
        model=decode_leniently(raw.model),
        stop=[decode_leniently(stop) for stop in raw.stop],
        prediction=decode_leniently(raw.prediction),
        session=decode_leniently(raw.session),
        cache_salt=decode_leniently(raw.cache_salt),
        language=decode_leniently(raw.language),
        path=decode_leniently(raw.path),
        priority=Priority(raw.priority - 1) if raw.priority else None,
        logit_bias={token: _as_written(bias) for token, bias in raw.logit_bias.items()},
        **{field.name: _as_written(value) for field, value in raw.ListFields() if field.name in _SAME_NAME},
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


def _as_written(value: Any) -> Any:
    """Rounds a 32-bit float to 7 digits. Otherwise 0.01 arrives as a little less, and fails a range check."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _input(raw: Any) -> Input:
    is_infill = raw.HasField("suffix") or len(raw.context_files) > 0
    if raw.token_ids and (raw.prompt or is_infill):
        raise invalid("token_ids cannot be combined with prompt, suffix or context_files")
    if raw.token_ids:
        return list(raw.token_ids)
    if not is_infill:
        return decode_leniently(raw.prompt)
    files = [ContextFile(decode_leniently(file.path), decode_leniently(file.text)) for file in raw.context_files]
    infill = Infill(decode_leniently(raw.prompt), decode_leniently(raw.suffix), files, decode_leniently(raw.path))
    return infill.with_middle_lines(raw.middle_lines)


def to_response(completion: Completion, chunk: Chunk, is_last: bool) -> pb.CompleteResponse:
    response = pb.CompleteResponse(
        request_id=completion.id,
        model=completion.model,
        index=chunk.index,
        text=chunk.text,
        token_ids=[token.id for token in chunk.tokens],
        finish_reason=f"FINISH_REASON_{chunk.finish.name}" if chunk.finish else None,
        probability=chunk.probability,
    )
    for token in chunk.tokens:
        if token.logprob:
            entry = response.logprobs.add(
                token_id=token.id, text=token.text.decode(errors="replace"), logprob=token.logprob.value
            )
            for other, value in token.logprob.alternatives:
                text = completion.vocabulary.pieces[other].decode(errors="replace")
                entry.alternatives.add(token_id=other, text=text, logprob=value)
    if is_last:
        response.revision = completion.revision_id
        response.usage.CopyFrom(pb.Usage(**asdict(completion.usage())))
        response.timings.CopyFrom(pb.Timings(**asdict(completion.timings())))
    return response
