"""Builds the message that the scheduler and the workers get for a choice."""

from foretype.protocol.messages import Request
from foretype.protocol.request import RankedList
from foretype_gateway.editors.suggestions import SuggestionMatch
from foretype_gateway.prompt.availability import Revision
from foretype_gateway.prompt.served_model import ServedModel, TokenizedInput
from foretype_gateway.request import CompletionRequest


def first_attempt(
    request: CompletionRequest,
    index: int,
    tokenized: TokenizedInput,
    match: SuggestionMatch,
    revision: Revision,
    editor: str,
) -> Request:
    """`Choice.next_attempt` adds the attempt's number, the gateway, the scheduler and the times."""
    assert request.priority is not None
    return Request(
        attempt=f"{request.id}.{index}",
        gateway="",
        epoch="",
        model=revision.model.name,
        revision=revision.id,
        tenant=request.tenant,
        key_name=request.key_name,
        peer=request.peer,
        cache_salt=request.scope.cache,
        priority=request.priority,
        created=0.0,
        session=request.scoped_session,
        editor=editor,
        repeat=request.is_repeat,
        prompt=tokenized.prompt.tokens,
        tail=tokenized.tail,
        stem=tokenized.stem,
        draft=_draft(request, tokenized, match, revision.model),
        sampling=match.sampling,
        ending=tokenized.ending,
        logprobs=request.logprobs,
        score_prompt=request.scores_prompt,
        ranked=RankedList(request.n, request.min_confidence or 0) if request.ranked else None,
        traceparent=request.traceparent,
    )


def _draft(
    request: CompletionRequest, tokenized: TokenizedInput, match: SuggestionMatch, model: ServedModel
) -> list[int]:
    if match.known and not match.answers(request.logprobs, tokenized.ending):
        return match.known  # the model must compute these tokens again, for their log-probabilities
    if match.likely and not request.prediction:
        return model.guess_tokens(match.likely)
    return tokenized.draft
