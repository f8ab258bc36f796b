"""Chooses the revision that serves a request, and puts the request into that revision's tokens."""

import time

from msgspec import Struct

from foretype.protocol.request import SamplingParams
from foretype.startup.settings import GatewaySettings
from foretype.text.infill import Infill
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.editors.recognition import EditorState
from foretype_gateway.editors.tracker import RecognizedRequest
from foretype_gateway.models.availability import Availability, Revision
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.prompt.sampling import sampling_params
from foretype_gateway.prompt.tokenizing import TokenizedInput, tokenize
from foretype_gateway.request import Chat, CompletionRequest

DEFAULT_RANKED_TOKENS = 4  # longer entries would differ only in their last words
MAX_RANKED_TOKENS = 32


class PreparedRequest(Struct, frozen=True, kw_only=True):
    admitted: AdmittedRequest
    editor: EditorState
    revision: Revision  # that it was tokenized for. Until a choice has begun, it may move to another.
    inputs: list[TokenizedInput]
    sampling: SamplingParams  # without the seed, which each choice has for itself
    is_repeat: bool  # its editor has just sent the same window
    tokenize_s: float


class Preparation:
    def __init__(self, availability: Availability, settings: GatewaySettings) -> None:
        self._availability = availability
        self._max_output_tokens = settings.max_output_tokens
        self._default_max_tokens = settings.default_max_tokens
        self._default_temperature = settings.default_temperature

    async def prepare(self, recognized: RecognizedRequest) -> PreparedRequest:
        """Some revision of its model must be served."""
        admitted, editor = recognized.admitted, recognized.editor
        request = admitted.request
        revision = self._availability.choose(admitted.model.name, editor.name, editor.revision)
        editor.revision = revision.id
        model, inputs, cut = revision.model, recognized.inputs, recognized.cut
        if model is not admitted.model:  # its tokenizer may have other markers
            inputs = await offload_if_large(admitted.size, model.parse_raw_fim, request)
            cut = cut if inputs == recognized.inputs else None
        max_tokens = self._max_tokens(request)

        def to_tokens() -> tuple[SamplingParams, list[TokenizedInput]]:
            sampling = sampling_params(request.sampling, model, self._default_temperature)
            return sampling, [tokenize(model, given, admitted, max_tokens, revision.context, cut) for given in inputs]

        began = time.monotonic()
        sampling, tokenized = await run_tokenizer(admitted.size, to_tokens)
        is_repeat = recognized.was_sent_elsewhere
        if isinstance(inputs[0], Infill):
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
            tokenize_s=time.monotonic() - began,
        )

    def _max_tokens(self, request: CompletionRequest) -> int:
        cap = self._max_output_tokens
        default = cap if isinstance(request.inputs[0], Chat) else self._default_max_tokens
        if request.ranked:
            default, cap = DEFAULT_RANKED_TOKENS, min(cap, MAX_RANKED_TOKENS)
        return min(default if request.ending.max_tokens is None else request.ending.max_tokens, cap)
