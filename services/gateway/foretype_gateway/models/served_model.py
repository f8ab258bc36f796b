"""A model as the gateway holds it, without weights: its tokenizer, and the ways in which it lays prompts out."""

import logging
from collections.abc import Sequence

from foretype.model.checkpoint import Checkpoint
from foretype.model.details import model_details
from foretype.model.spec import ModelSpec
from foretype.protocol.errors import invalid
from foretype.text.chat import ChatTemplate
from foretype.text.chunks import ChunkedEncoder
from foretype.text.continue_prefix import unpack_files
from foretype.text.detection import detect_family
from foretype.text.infill import Cut, Infill, InfillLayout
from foretype.text.line_endings import Detokenizer, normalize_newlines
from foretype.text.prompt import Prompt
from foretype.text.raw_fim import RawFimParser, is_next_edit
from foretype.text.tokenizer import Tokenizer
from foretype.text.tokenizer_identity import canonical_fingerprint
from foretype_gateway.request import CompletionRequest, Input

log = logging.getLogger("foretype.gateway")

_MAX_PREDICTION_TOKENS = 4096
_MAX_PREDICTION_BYTES = 32_768


class ServedModel:
    def __init__(self, spec: ModelSpec, fim: str) -> None:
        checkpoint = Checkpoint(spec.source, spec.revision, spec.adapter)
        self.name = spec.name
        self.context = checkpoint.config.context
        self.doubling_position = checkpoint.config.doubling_position
        self.details = model_details(checkpoint)
        self.tokenizer_fingerprint = checkpoint.tokenizer_fingerprint
        self.canonical_tokenizer = canonical_fingerprint(checkpoint)
        self.tokenizer = Tokenizer(checkpoint)
        self.vocabulary = self.tokenizer.vocabulary
        control_names = {token: name.encode() for name, token in self.vocabulary.control.items()}
        self._control_tokens = frozenset(control_names)
        self._spellings = [piece or control_names.get(token, b"") for token, piece in enumerate(self.vocabulary.pieces)]
        family = detect_family(fim, spec, checkpoint, self.vocabulary)
        self.encoder = ChunkedEncoder(self.tokenizer)
        self._infill = InfillLayout(self.tokenizer, self.encoder, family)
        self._parser = RawFimParser(self.tokenizer, family) if family else None
        self.chat = ChatTemplate(checkpoint, self.tokenizer)
        self.end_tokens = tuple(sorted({*self.tokenizer.end_tokens, *self._infill.end_tokens}))
        self.has_fim = family is not None
        self._owes_fim_warning = not self.has_fim

    def parse_raw_fim(self, request: CompletionRequest) -> Sequence[Input]:
        """Its inputs, with what a client laid out itself taken apart: a whole prompt, or the files in a prefix."""
        if request.echo:
            return request.inputs
        return [self._take_apart(given) for given in request.inputs]

    def infill_prompt(self, infill: Infill, budget: int, heal: bool, scope: str, cut: Cut | None) -> Prompt:
        if self._owes_fim_warning:
            self._owes_fim_warning = False
            log.warning("%s has no fill-in-the-middle tokens, so only the text before the cursor is used", self.name)
        return self._infill.prompt(infill, budget, heal, scope, cut)

    def tail_of(self, prompt: Prompt) -> bytes:
        """The text that healing took back."""
        if self.tokenizer.exceeds_model and max(prompt.tokens + prompt.taken_back) >= len(self.vocabulary.pieces):
            raise invalid("the prompt holds a token that the tokenizer has and the model does not")
        return self.vocabulary.spell(prompt.taken_back)

    def has_control_tokens(self, prompt: Prompt) -> bool:
        """Other than those that start every document."""
        return not self._control_tokens.isdisjoint(prompt.tokens[len(self.tokenizer.opening) :])

    def count_tokens(self, text: str) -> int:
        """As a plain prompt."""
        return len(self.tokenizer.opening) + len(self.tokenizer.encode(normalize_newlines(text), markers=True).ids)

    def texts_of(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text, or a control token's name. A character belongs to the token that completes it."""
        detokenizer = Detokenizer()
        return [detokenizer.feed(self.piece_of(token)) for token in tokens]

    def piece_of(self, token: int) -> bytes:
        return self._spellings[token]

    def spell_with_control_tokens(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._spellings.__getitem__, tokens))

    def guess_tokens(self, text: bytes) -> list[int]:
        tokens = self.tokenizer.encode(text[:_MAX_PREDICTION_BYTES].decode(errors="ignore"), markers=False).ids
        return [token for token in tokens[:_MAX_PREDICTION_TOKENS] if token < len(self.vocabulary.pieces)]

    def _take_apart(self, given: Input) -> Input:
        if isinstance(given, str) and self._parser:
            return self._parser.parse(given) or given
        if not isinstance(given, Infill):
            return given
        if given.may_be_raw and not given.suffix:
            if self._parser and (parsed := self._parser.parse(given.prefix)):
                return parsed
            # A chat's template, or a next-edit model's, is no file's text either.
            is_laid_out = given.prefix.startswith(tuple(self.vocabulary.control)) or is_next_edit(given.prefix)
            if is_laid_out and unpack_files(given) is given:
                return given.prefix
        return unpack_files(given)
