"""Splits the prompt of a request for phrases into its context and what has been typed of a phrase."""

import dataclasses

from msgspec.structs import replace

from foretype.protocol.errors import invalid
from foretype.text.infill import Infill
from foretype.text.words import without_accents_or_case
from foretype_gateway.request import CompletionRequest


def without_typed(request: CompletionRequest) -> CompletionRequest:
    """A ranked list after the context alone. Its `typed` is set, and its `guided_choice` has only what begins so."""
    options, [given] = request.phrases, request.inputs
    assert options
    text = given.prefix if isinstance(given, Infill) else given if isinstance(given, str) else ""
    typed = options.typed
    if typed is None:
        typed = text[text.rfind("\n") + 1 :].removeprefix("\ufeff")
    elif not text.endswith(typed):
        raise invalid("typed must be the end of the prompt, which must be text")
    typed = typed.lstrip()

    choices = options.guided_choice
    if choices and typed:
        folded = without_accents_or_case(typed)
        choices = [each for each in choices if without_accents_or_case(each).startswith(folded)]
        if not choices and options.typed is None and not request.ranked:
            typed, choices = "", options.guided_choice  # as in vLLM, the choice follows the whole prompt
    if typed:
        context = text[: -len(typed)]
        given = dataclasses.replace(given, prefix=context) if isinstance(given, Infill) else context
    options = replace(options, typed=typed, guided_choice=choices)
    return replace(request, inputs=[given], phrases=options, ranked=True, token_healing=False)
