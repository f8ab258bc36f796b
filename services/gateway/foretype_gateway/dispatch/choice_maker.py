"""Makes a request's choices. Each starts from what earlier suggestions say about it, which may be all of its answer."""

import dataclasses
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from foretype.protocol.messages import Request
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from foretype.text.prompt import Prompt
from foretype_gateway.dispatch.choice import Choice, Notify
from foretype_gateway.dispatch.mixed_choice import MixedChoice
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.editors.suggestions import SuggestionMatch, Suggestions, SuggestionScope
from foretype_gateway.prompt.estimates import partition_of_editor
from foretype_gateway.prompt.preparation import PreparedRequest
from foretype_gateway.prompt.runs import run_input
from foretype_gateway.prompt.sampling import with_seed
from foretype_gateway.prompt.tokenizing import TokenizedInput


class _Slot(NamedTuple):
    """What a choice is given beside its input."""

    name: str  # among its request's choices, in the ids of its attempts
    number: int  # among the choices of its input
    origin: Origin
    time_limit_s: float
    within_s: float


class ChoiceMaker:
    def __init__(self, suggestions: Suggestions | None, partitions: int) -> None:
        """Without `suggestions`, there is no type-through."""
        self._suggestions = suggestions
        self._partitions = partitions
        self._warm_up_numbers = count()

    def choices_of(self, prepared: PreparedRequest, notify: Notify) -> list[Choice]:
        """`n` for each input. A ranked list starts as one. At each change, a choice tells `notify` if it ended."""
        request = prepared.admitted.request
        origin = Origin(prepared.admitted.arrived, prepared.admitted.deadline, self._partition_of(prepared))
        choices: list[Choice] = []
        time_limit_s = request.ending.time_limit_ms / 1000
        for tokenized in prepared.inputs:
            make = self._mixed_choice if tokenized.workspace else self._choice
            for number in range(1 if request.ranked else request.n):
                slot = _Slot(str(len(choices)), number, origin, time_limit_s, prepared.timing.within_s)
                choices.append(make(prepared, tokenized, slot, notify))
        return choices

    def warm_up_maker(self, prepared: PreparedRequest, tokens: list[int]) -> Callable[[Notify], Choice]:
        """Makes a choice that only computes `tokens`, for the request's editor, each time that it is called.

        It keeps none of the request's text.
        """
        ending = StopConditions(max_tokens=0, room=1)
        tokenized = TokenizedInput(
            prompt=Prompt(tokens), tail=b"", stem=[], ending=ending, draft=[], crlf=False, after_cr=False, echo=[]
        )
        message = _message(prepared, tokenized, "0", SuggestionMatch(SamplingParams()))
        message = replace(message, priority=Priority.BATCH, background=True, timed=False, repeat=False)
        message = replace(message, logprobs=None, traceparent="")
        request_id, model, partition = prepared.admitted.call.id, prepared.revision.model, self._partition_of(prepared)

        def make(notify: Notify) -> Choice:
            # The cluster remembers the attempts that have ended, so each try needs an id of its own.
            request = replace(message, attempt=f"{request_id}.background{next(self._warm_up_numbers)}")
            return Choice(request, Origin(time.monotonic(), None, partition), model, tokenized, 0, notify)

        return make

    def _partition_of(self, prepared: PreparedRequest) -> int:
        return partition_of_editor(prepared.admitted, prepared.editor.name, self._partitions)

    def _mixed_choice(
        self, prepared: PreparedRequest, tokenized: TokenizedInput, slot: _Slot, notify: Notify
    ) -> MixedChoice:
        model, run_numbers = prepared.revision.model, count()

        def make_run(text: bytes, max_tokens: int, revision: str, notify: Notify) -> Choice | None:
            given, number = run_input(model, tokenized, text, max_tokens), next(run_numbers)
            name = f"{slot.name}-{number}" if number else slot.name
            untimed = slot._replace(name=name, time_limit_s=0, within_s=0)
            # The first run may have moved to another revision.
            moved = replace(prepared, revision=dataclasses.replace(prepared.revision, id=revision))
            return self._choice(moved, given, untimed, notify) if given else None

        message = _message(prepared, tokenized, slot.name, SuggestionMatch(prepared.sampling))
        return MixedChoice(message, slot.origin, model, tokenized, slot.time_limit_s, notify, slot.within_s, make_run)

    def _choice(self, prepared: PreparedRequest, tokenized: TokenizedInput, slot: _Slot, notify: Notify) -> Choice:
        request, editor, model = prepared.admitted.request, prepared.editor, prepared.revision.model
        suggestions = None if request.ranked else self._suggestions
        scope = SuggestionScope(prepared.admitted.scope.cache, prepared.revision.id, slot.number)
        prompt, tail, seed = tokenized.prompt.tokens, tokenized.tail, request.sampling.seed
        sampling = with_seed(prepared.sampling, seed, slot.number)
        if suggestions:
            is_seeded = seed is not None
            match = suggestions.recall(scope, model.vocabulary, prompt, tail, sampling, is_seeded, editor.suggestions)
        else:
            match = SuggestionMatch(sampling)

        message = _message(prepared, tokenized, slot.name, match)
        choice = Choice(message, slot.origin, model, tokenized, slot.time_limit_s, notify, slot.within_s)
        if suggestions:
            logprobs = choice.logprobs if tokenized.ending.min_confidence else None
            choice.suggestion = suggestions.remember(
                scope, prompt, tail, match.sampling, choice.tokens, tokenized.ending.max_tokens, logprobs
            )
            editor.note_suggestion(choice.suggestion.key)
            choice.type_through(match)
        return choice


def _message(prepared: PreparedRequest, tokenized: TokenizedInput, name: str, match: SuggestionMatch) -> Request:
    """For the scheduler and the workers. `Choice.start_attempt` adds what differs between attempts."""
    admitted = prepared.admitted
    request = admitted.request
    return Request(
        attempt=f"{admitted.call.id}.{name}",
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
        ranked=tokenized.ranked,
        traceparent=admitted.traceparent,
        timed=prepared.timing.within_s > 0,
    )


def _draft(prepared: PreparedRequest, tokenized: TokenizedInput, match: SuggestionMatch) -> list[int]:
    request = prepared.admitted.request
    if match.known and not match.answers(request.logprobs, tokenized.ending):
        return match.known  # the model must compute these tokens again, for their log-probabilities
    if match.likely and not request.prediction:
        return prepared.revision.model.guess_tokens(match.likely)
    return tokenized.draft
