"""A model as the gateway holds it, without weights: how it turns a request's inputs into tokens."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from foretype.model.checkpoint import Checkpoint
from foretype.model.details import model_details
from foretype.model.spec import ModelSpec
from foretype.protocol.errors import invalid
from foretype.protocol.request import MAX_LOGIT_BIASES, Fit, StopConditions
from foretype.text.chat import ChatTemplate
from foretype.text.chunks import ChunkedEncoder
from foretype.text.continue_prefix import unpack_files
from foretype.text.detection import detect_family
from foretype.text.infill import ContextFile, Cut, Infill, InfillLayout
from foretype.text.line_endings import Detokenizer, is_inside_crlf, normalize_newlines, split_as_sent, uses_crlf
from foretype.text.prompt import Prompt, encoded_prompt, usual_stem
from foretype.text.raw_fim import RawFimParser, is_next_edit
from foretype.text.tokenizer import Tokenizer
from foretype.text.tokenizer_identity import canonical_fingerprint
from foretype.text.trimmer import fit_at
from foretype_gateway.request import Chat, CompletionRequest, Input, MixedPrompt, check_size

log = logging.getLogger("foretype.gateway")

_MAX_PREDICTION_TOKENS = 4096
_MAX_PREDICTION_BYTES = 32_768


@dataclass(frozen=True)
class TokenizedInput:
    """One input of a request, in tokens. Its `n` choices share it."""

    prompt: Prompt
    tail: bytes  # the text that healing took back from the prompt
    stem: list[int]  # how the tokenizer spells the tail, up to its last token
    ending: StopConditions
    draft: list[int]  # from the client's prediction
    crlf: bool  # the answer is to have CRLF line endings
    after_cr: bool  # the cursor is between a CR and its LF
    echo: list[str]  # the prompt as it was sent; for scoring, cut into its tokens


class ServedModel:
    def __init__(self, spec: ModelSpec, fim: str) -> None:
        checkpoint = Checkpoint(spec.source, spec.revision)
        self.name = spec.name
        self.context = checkpoint.config.context
        self.details = model_details(checkpoint)
        self.tokenizer_fingerprint = checkpoint.tokenizer_fingerprint
        self.canonical_tokenizer = canonical_fingerprint(checkpoint)
        self.tokenizer = Tokenizer(checkpoint)
        self.vocabulary = self.tokenizer.vocabulary
        self._control_names = {token: name.encode() for name, token in self.vocabulary.control.items()}
        family = detect_family(fim, spec, checkpoint, self.vocabulary)
        self._chunks = ChunkedEncoder(self.tokenizer)
        self._infill = InfillLayout(self.tokenizer, self._chunks, family)
        self._parser = RawFimParser(self.tokenizer, family) if family else None
        self._chat = ChatTemplate(checkpoint, self.tokenizer)
        self.chat_template = self._chat.source
        self.has_fim = family is not None
        self._owes_fim_warning = not self.has_fim

    def parse_raw_fim(self, request: CompletionRequest) -> list[Input]:
        """Its inputs, with what a client laid out itself taken apart: a whole prompt, or the files in a prefix."""
        if request.echo:
            return request.inputs
        return [self._take_apart(given) for given in request.inputs]

    def tokenize(
        self, given: Input, request: CompletionRequest, max_tokens: int, context: int, cut: Cut | None = None
    ) -> TokenizedInput:
        """May run on any thread."""
        sent, suffix = _text_around_cursor(given)
        after_cr = is_inside_crlf(sent, suffix)
        crlf = after_cr or uses_crlf(sent, suffix)
        before = normalize_newlines(sent[:-1] if after_cr else sent)

        def refuse_if_far_too_long(text: str) -> None:
            if self._chunks.overflow(text, context, request.scope.cache, markers=True).characters:
                raise invalid(f"the prompt has far more tokens than the context of {context}")

        if isinstance(given, Infill):
            # The answer is given its max_tokens, up to a quarter of the context, and the prompt is trimmed to the rest.
            reserved = max(min(max_tokens, context // 4), 1)
            prompt = self._infill_prompt(replace(given, prefix=before), request, context - reserved, cut)
        elif isinstance(given, Chat):
            prompt = self._chat.prompt(given.turns, refuse_if_far_too_long)
        elif isinstance(given, MixedPrompt):
            prompt = self._mixed_prompt(given, context, refuse_if_far_too_long)
        elif isinstance(given, str):
            refuse_if_far_too_long(before)
            tokens, last = self._chunks.encode(before, request.scope.cache)
            heals = request.token_healing and not request.scores_prompt  # each token is scored as it was sent
            prompt = encoded_prompt(self.tokenizer, tokens, last if heals else None)
        else:
            prompt = Prompt(given)

        if not prompt.tokens:
            raise invalid("prompt is empty, and this model has no token to start from")
        if prompt.length >= context:
            raise invalid(f"the prompt has {prompt.length} tokens, which leaves no room in the context of {context}")
        tail = self._tail_of(prompt)
        draft = self.guess_tokens(tail + normalize_newlines(request.prediction).encode()) if request.prediction else []
        max_tokens = min(max_tokens, context - prompt.length)
        # No more than the answer can use, so that the request may move to weights with a smaller context.
        room = min(len(tail) + max_tokens, context - len(prompt.tokens))
        fit = None
        if min_confidence := self._min_confidence(given, request, prompt):
            # A ranked list leaves out its unlikely entries, and does not cut them short.
            cut_below = 0 if request.ranked else min_confidence
            path = (given.path if isinstance(given, Infill) else "") or request.path
            after = normalize_newlines(suffix)
            fit = fit_at(before, after, cut_below, request.replaces_closers, request.language, path)
        return TokenizedInput(
            prompt=prompt,
            tail=tail,
            stem=usual_stem(self.tokenizer, prompt),
            ending=self._stopping(request, max_tokens, room, crlf, fit),
            draft=draft,
            crlf=crlf,
            after_cr=after_cr,
            echo=self._echo(given, request, prompt, sent, before) if request.echo else [],
        )

    def count_tokens(self, text: str) -> int:
        """As a plain prompt."""
        return len(self.tokenizer.opening) + len(self.tokenizer.encode(normalize_newlines(text), markers=True).ids)

    def texts_of(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text, or a control token's name. A character belongs to the token that completes it."""
        detokenizer = Detokenizer()
        return [detokenizer.feed(self.piece_of(token)) for token in tokens]

    def piece_of(self, token: int) -> bytes:
        return self.vocabulary.pieces[token] or self._control_names.get(token, b"")

    def biases(self, request: CompletionRequest) -> dict[int, float]:
        """Its `logit_bias`, with the tokens of its `text_bias`."""
        biases = dict(request.logit_bias)
        for text, bias in request.text_bias.items():
            biases |= dict.fromkeys(self.guess_tokens(text.encode()), bias)
        check_size("the number of tokens in logit_bias", len(biases), MAX_LOGIT_BIASES)
        return biases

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

    def _min_confidence(self, given: Input, request: CompletionRequest, prompt: Prompt) -> float:
        """A default is only for suggestions at a cursor. It would ruin a chat's answer, or a rewritten region."""
        if request.min_confidence is not None:
            return request.min_confidence
        if not request.default_min_confidence or request.ranked or request.echo:
            return 0
        if isinstance(given, str):
            has_markers = not self._control_names.keys().isdisjoint(prompt.tokens[len(self.tokenizer.opening) :])
            return 0 if has_markers or is_next_edit(given) else request.default_min_confidence
        return request.default_min_confidence if isinstance(given, Infill) else 0

    def _mixed_prompt(self, given: MixedPrompt, context: int, check_text: Callable[[str], None]) -> Prompt:
        tokens = list(self.tokenizer.opening) if isinstance(given.parts[0], str) else []
        for part in given.parts:
            if len(tokens) > context:
                raise invalid(f"the prompt has more tokens than the context of {context}")
            if isinstance(part, str):
                check_text(part)
                tokens += self.tokenizer.encode(part, markers=True).ids
            else:
                tokens.append(part)
        return Prompt(tokens)

    def _echo(self, given: Input, request: CompletionRequest, prompt: Prompt, sent: str, normalized: str) -> list[str]:
        if isinstance(given, list):
            return self.texts_of(given)
        if not (request.scores_prompt and isinstance(given, str)):
            return [sent]
        ends = [end for _, end in self.tokenizer.encode(normalized, markers=True).offsets]
        opening = [0] * (len(prompt.tokens) - len(ends))  # tokens such as BOS, which have no text
        return split_as_sent(sent, opening + ends)

    def _tail_of(self, prompt: Prompt) -> bytes:
        if max(prompt.tokens + prompt.taken_back) >= len(self.vocabulary.pieces):
            raise invalid("the prompt holds a token that the tokenizer has and the model does not")
        return self.vocabulary.spell(prompt.taken_back)

    def _infill_prompt(self, given: Infill, request: CompletionRequest, budget: int, cut: Cut | None) -> Prompt:
        if self._owes_fim_warning:
            self._owes_fim_warning = False
            log.warning("%s has no fill-in-the-middle tokens, so only the text before the cursor is used", self.name)
        files = [ContextFile(file.path, normalize_newlines(file.text)) for file in given.files]
        infill = replace(given, suffix=normalize_newlines(given.suffix), files=files, language=request.language)
        return self._infill.prompt(infill, budget, request.token_healing, request.scope.cache, cut)

    def _stopping(
        self, request: CompletionRequest, max_tokens: int, room: int, crlf: bool, fit: Fit | None
    ) -> StopConditions:
        # Stops are matched in the model's text, which has LF only.
        stops = [stop.replace("\r\n", "\n") for stop in request.stop if stop]
        if crlf:
            stops = [stop.replace("\r", "\n") for stop in stops]
        control = self.vocabulary.control
        tokens = [control[stop] for stop in stops if stop in control]
        if not request.ignore_eos:
            tokens += self.tokenizer.end_tokens + self._infill.end_tokens
        encoded = tuple(stop.encode() for stop in dict.fromkeys(stops))
        return StopConditions(max_tokens, room, encoded, tuple(sorted(set(tokens))), request.min_indent, fit)


def _text_around_cursor(given: Input) -> tuple[str, str]:
    """Empty for chat and for token ids, which have no cursor."""
    if isinstance(given, Infill):
        return given.prefix, given.suffix
    if isinstance(given, str):
        return given, ""
    return "", ""
