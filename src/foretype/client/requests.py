"""Turns a caller's arguments into messages."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from foretype.text.unicode import fix_surrogates
from foretype.v1 import completion_pb2 as pb

Outcome = Literal["shown", "accepted", "dismissed"]


class Options(TypedDict, total=False):
    model: str
    suffix: str | None
    context_files: Sequence[tuple[str, str]]  # (path, text)
    path: str
    language: str  # as editors name it, such as "python" or "typescriptreact"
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
    min_confidence_is_default: bool
    answer_within_ms: int | None
    workspace: bool | None
    ranked: bool
    phrases: str
    guided_choice: Sequence[str]
    typed: str | None
    bad_words: Sequence[str]
    cache_salt: str
    logit_bias: Mapping[int, float]
    middle_lines: int


def complete_request(prompt: str | Sequence[int], options: Options) -> pb.CompleteRequest:
    fields: dict[str, Any] = {
        name: fix_surrogates(value) if isinstance(value, str) else value for name, value in options.items()
    }
    if isinstance(prompt, str):
        fields["prompt"] = fix_surrogates(prompt)
    elif prompt:
        fields["token_ids"] = prompt
    else:
        raise ValueError("prompt is an empty list of token ids")
    for name in ("stop", "guided_choice", "bad_words"):
        if texts := fields.pop(name, None):
            fields[name] = [texts] if isinstance(texts, str) else [fix_surrogates(each) for each in texts]
    files = options.get("context_files", ())
    fields["context_files"] = [
        pb.ContextFile(path=fix_surrogates(path), text=fix_surrogates(text)) for path, text in files
    ]
    if priority := options.get("priority"):
        fields["priority"] = f"PRIORITY_{priority.upper()}"
    return pb.CompleteRequest(**fields)


def report_request(request_id: str, outcome: Outcome, index: int, characters: int | None) -> pb.ReportRequest:
    name = f"OUTCOME_{outcome.upper()}"
    return pb.ReportRequest(request_id=request_id, outcome=name, index=index, characters=characters)


def count_request(texts: str | Sequence[str], model: str) -> pb.CountTokensRequest:
    return pb.CountTokensRequest(model=model, texts=map(fix_surrogates, [texts] if isinstance(texts, str) else texts))
