"""What a model is asked for an input, by the gateway's own steps."""

from foretype.keys.file import ApiKey
from foretype.keys.scope import Scope
from foretype.model.spec import ModelSpec
from foretype.protocol.request import Priority
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.access.call import Call
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.tokenizing import tokenize
from foretype_gateway.request import CompletionRequest
from support import tokenizing


def served(folder, tokenizer, name="model"):
    return ServedModel(ModelSpec(name, str(tokenizing.save_tokenizer_only(folder, tokenizer)), None), "auto")


def admitted(model, request, scope=None, default_min_confidence=0):
    return AdmittedRequest(
        request=request,
        call=Call("id", "grpc", "", {}),
        key=ApiKey("tenant", "key"),
        scope=scope or Scope(),
        session=request.session,
        model=model,
        priority=Priority.INTERACTIVE,
        default_min_confidence=default_min_confidence,
        answer_within_ms=0,
        uses_workspace=False,
        blocked=(),
        size=request.size,
        arrived=0,
        deadline=None,
        traceparent="",
    )


def tokenized(model, given, max_tokens=8, context=512, scope=None, default_min_confidence=0, **options):
    request = CompletionRequest([given], **options)
    [parsed] = model.parse_raw_fim(request)
    return tokenize(model, parsed, admitted(model, request, scope, default_min_confidence), max_tokens, context)


def tokens_of(model, given, **options):
    prompt = tokenized(model, given, **options).prompt
    return prompt.tokens + prompt.taken_back


def shown(model, given, **options):
    """The prompt as text, with ⟦⟧ around each control token."""
    pieces = []
    for token in tokens_of(model, given, **options):
        piece = model.piece_of(token)
        pieces.append(piece if model.vocabulary.pieces[token] else "⟦".encode() + piece + "⟧".encode())
    return b"".join(pieces).decode()
