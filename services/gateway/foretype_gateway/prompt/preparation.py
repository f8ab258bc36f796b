"""Chooses the revision that serves a request, and puts the request into that revision's tokens."""

import time
from functools import partial

from msgspec import Struct

from foretype.protocol.request import SamplingParams
from foretype.startup.settings import GatewaySettings
from foretype.text.infill import Cut, Infill
from foretype.text.prompt import Prompt
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.editors.recognition import EditorState
from foretype_gateway.editors.tracker import RecognizedRequest
from foretype_gateway.models.availability import Availability, Revision
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.prompt.context_files import Redactor
from foretype_gateway.prompt.estimates import Estimates
from foretype_gateway.prompt.excerpt_prompts import ExcerptPrompts
from foretype_gateway.prompt.fitting import Fitting, Timing
from foretype_gateway.prompt.sampling import sampling_params
from foretype_gateway.prompt.tokenizing import TokenizedInput, is_at_a_cursor, normalized, prompt_for, tokenize
from foretype_gateway.request import Chat, CompletionRequest, Input

DEFAULT_RANKED_TOKENS = 4  # longer entries would differ only in their last words
MAX_RANKED_TOKENS = 32
_ANTICIPATED_S = 0.4  # beyond its time to aim for, the excerpt for a cursor that has only arrived may take this long
_UNTIMED = Timing()


class PreparedRequest(Struct, frozen=True, kw_only=True):
    admitted: AdmittedRequest
    editor: EditorState
    revision: Revision  # that it was tokenized for. Until a choice has begun, it may move to another.
    inputs: list[TokenizedInput]
    sampling: SamplingParams  # without the seed, which each choice has for itself
    is_repeat: bool  # its editor has just sent the same window
    tokenize_s: float
    timing: Timing


class Preparation:
    def __init__(self, availability: Availability, estimates: Estimates, settings: GatewaySettings) -> None:
        self._estimates = estimates
        self._availability = availability
        self._redactor = Redactor()
        self._max_output_tokens = settings.max_output_tokens
        self._default_max_tokens = settings.default_max_tokens
        self._default_temperature = settings.default_temperature

    async def prepare(self, recognized: RecognizedRequest, only_anticipates: bool = False) -> PreparedRequest:
        """Some revision of its model must be served. If it `only_anticipates`, only the warm-ups are of use."""
        admitted, editor = recognized.admitted, recognized.editor
        request = admitted.request
        revision = self._availability.choose(admitted.model.name, editor.name, editor.revision)
        editor.revision = revision.id
        model, inputs, cut = revision.model, recognized.inputs, recognized.cut
        if model is not admitted.model:  # its tokenizer may have other markers
            inputs = await offload_if_large(admitted.size, model.parse_raw_fim, request)
            cut = cut if inputs == recognized.inputs else None
        inputs = await self._redactor.clean(inputs, admitted.scope.cache)
        max_tokens = self._max_tokens(request)

        def to_tokens() -> tuple[SamplingParams, list[TokenizedInput]]:
            sampling = sampling_params(request.sampling, model, self._default_temperature)
            return sampling, [tokenize(model, given, admitted, max_tokens, revision.context, cut) for given in inputs]

        began = time.monotonic()
        sampling, tokenized = await run_tokenizer(admitted.size, to_tokens)
        tokenize_s, timing = time.monotonic() - began, _UNTIMED
        if admitted.answer_within_ms:
            usual = tokenized[0]
            tokenized[0], timing = await self._fit(recognized, revision, inputs[0], cut, usual, only_anticipates)
        is_repeat = recognized.was_sent_elsewhere
        if isinstance(inputs[0], Infill) and not only_anticipates:
            # Checked after tokenizing, so that of two equal requests the one submitted second is the repeat.
            is_repeat |= editor.last_submitted == recognized.digest
            editor.last_submitted = recognized.digest
        return PreparedRequest(
            admitted=admitted,
            editor=editor,
            revision=revision,
            inputs=tokenized,
            sampling=SamplingParams() if request.ranked else sampling,
            is_repeat=is_repeat,
            tokenize_s=tokenize_s,
            timing=timing,
        )

    async def _fit(
        self,
        recognized: RecognizedRequest,
        revision: Revision,
        given: Input,
        cut: Cut | None,
        usual: TokenizedInput,
        only_anticipates: bool,
    ) -> tuple[TokenizedInput, Timing]:
        """`usual` is the input as it would be served without a time to aim for."""
        admitted, editor, model, context = recognized.admitted, recognized.editor, revision.model, revision.context
        request, within_s = admitted.request, admitted.answer_within_ms / 1000
        if len(request.inputs) > 1 or request.echo or not is_at_a_cursor(model, given, usual.prompt):
            # It cannot be cut. Its answer is ended on time only if the request itself says so.
            return usual, Timing(within_s) if request.ending.answer_within_ms else _UNTIMED
        max_tokens = self._max_tokens(request)
        normal = normalized(given, request.language)
        assert isinstance(normal, (str, Infill))

        def make_prompt(part: str | Infill) -> Prompt:
            return prompt_for(model, part, admitted, max_tokens, context, None)

        prompts = ExcerptPrompts(normal, cut, usual.prompt, model.has_fim, make_prompt)
        fitting = Fitting(prompts, editor, revision, admitted)
        by = admitted.arrived + within_s + (_ANTICIPATED_S if only_anticipates else 0)
        ask = partial(self._estimates.ask, admitted, editor.name, revision.id, max_tokens, by=by)
        if only_anticipates:
            return usual, await fitting.anticipate(ask)
        prompt, timing = await fitting.fit(ask)
        if prompt is usual.prompt:
            return usual, timing
        remake = partial(tokenize, model, given, admitted, max_tokens, context, prompt=prompt)
        return await run_tokenizer(admitted.size, remake), timing

    def _max_tokens(self, request: CompletionRequest) -> int:
        cap = self._max_output_tokens
        default = cap if isinstance(request.inputs[0], Chat) else self._default_max_tokens
        if request.ranked:
            default, cap = DEFAULT_RANKED_TOKENS, min(cap, MAX_RANKED_TOKENS)
        return min(default if request.ending.max_tokens is None else request.ending.max_tokens, cap)
