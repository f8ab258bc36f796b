"""Makes a request's choices. Each starts from what earlier suggestions say about it, which may be all of its answer."""

from collections.abc import Callable

from foretype.protocol.messages import Request
from foretype.protocol.names import partition_for
from foretype.protocol.request import RankedList
from foretype_gateway.dispatch.choice import Choice
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.editors.suggestions import SuggestionMatch, Suggestions, SuggestionScope
from foretype_gateway.prompt.preparation import PreparedRequest
from foretype_gateway.prompt.sampling import with_seed
from foretype_gateway.prompt.tokenizing import TokenizedInput


class ChoiceMaker:
    def __init__(self, suggestions: Suggestions | None, partitions: int) -> None:
        """Without `suggestions`, there is no type-through."""
        self._suggestions = suggestions
        self._partitions = partitions

    def choices_of(self, prepared: PreparedRequest, notify: Callable[[bool], None]) -> list[Choice]:
        """`n` for each input. A ranked list starts as one. At each change, a choice tells `notify` if it ended."""
        request = prepared.admitted.request
        origin = Origin(prepared.admitted, self._partition_of(prepared))
        choices: list[Choice] = []
        for tokenized in prepared.inputs:
            for number in range(1 if request.ranked else request.n):
                choices.append(self._choice(prepared, tokenized, len(choices), number, origin, notify))
        return choices

    def _partition_of(self, prepared: PreparedRequest) -> int:
        """A session's requests all meet one scheduler, whatever their model, so that each can cancel the last."""
        if self._partitions == 1:
            return 0
        return partition_for((prepared.admitted.session or prepared.editor.name).encode(), self._partitions)

    def _choice(
        self,
        prepared: PreparedRequest,
        tokenized: TokenizedInput,
        index: int,
        number: int,
        origin: Origin,
        notify: Callable[[bool], None],
    ) -> Choice:
        """`index` counts all of the request's choices, and `number` those of this input."""
        request, editor, model = prepared.admitted.request, prepared.editor, prepared.revision.model
        suggestions = None if request.ranked else self._suggestions
        scope = SuggestionScope(prepared.admitted.scope.cache, prepared.revision.id, number)
        prompt, tail, seed = tokenized.prompt.tokens, tokenized.tail, request.sampling.seed
        sampling = with_seed(prepared.sampling, seed, number)
        if suggestions:
            is_seeded = seed is not None
            match = suggestions.recall(scope, model.vocabulary, prompt, tail, sampling, is_seeded, editor.suggestions)
        else:
            match = SuggestionMatch(sampling)

        message = _message(prepared, tokenized, index, match)
        choice = Choice(message, origin, model, tokenized, request.ending.time_limit_ms / 1000, notify)
        if suggestions:
            logprobs = choice.logprobs if tokenized.ending.min_confidence else None
            choice.suggestion = suggestions.remember(
                scope, prompt, tail, match.sampling, choice.tokens, tokenized.ending.max_tokens, logprobs
            )
            editor.note_suggestion(choice.suggestion.key)
            choice.type_through(match)
        return choice


def _message(prepared: PreparedRequest, tokenized: TokenizedInput, index: int, match: SuggestionMatch) -> Request:
    """For the scheduler and the workers. `Choice.start_attempt` adds what differs between attempts."""
    admitted = prepared.admitted
    request = admitted.request
    return Request(
        attempt=f"{admitted.call.id}.{index}",
        gateway="",
        epoch="",
        model=admitted.model.name,
        revision=prepared.revision.id,
        tenant=admitted.key.tenant,
        key_name=admitted.key.name,
        peer=admitted.call.peer,
        cache_salt=admitted.scope.cache,
        priority=admitted.priority,
        created=0.0,
        session=admitted.session,
        editor=prepared.editor.name,
        repeat=prepared.is_repeat,
        prompt=tokenized.prompt.tokens,
        tail=tokenized.tail,
        stem=tokenized.stem,
        draft=_draft(prepared, tokenized, match),
        sampling=match.sampling,
        ending=tokenized.ending,
        logprobs=request.logprobs,
        score_prompt=request.scores_prompt,
        ranked=RankedList(request.n, request.ending.min_confidence or 0) if request.ranked else None,
        traceparent=admitted.traceparent,
    )


def _draft(prepared: PreparedRequest, tokenized: TokenizedInput, match: SuggestionMatch) -> list[int]:
    request = prepared.admitted.request
    if match.known and not match.answers(request.logprobs, tokenized.ending):
        return match.known  # the model must compute these tokens again, for their log-probabilities
    if match.likely and not request.prediction:
        return prepared.revision.model.guess_tokens(match.likely)
    return tokenized.draft
