"""The models behind this gateway: their names, and how each turns a request's input into tokens."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import ModelSpec, parse_model, split_models
from foretype.protocol.errors import Fault, RequestError, StartupError, invalid
from foretype.protocol.messages import StopConditions
from foretype.startup.settings import GatewaySettings
from foretype.text.anchors import Cut
from foretype.text.chat import ChatTemplate
from foretype.text.chunks import ChunkedEncoder
from foretype.text.families import choose_family
from foretype.text.infill import ContextFile, Infill, InfillLayout
from foretype.text.line_endings import Detokenizer, normalize_newlines, split_as_sent, uses_crlf
from foretype.text.prompt import Prompt, encoded_prompt, usual_stem
from foretype.text.raw_fim import RawFimParser
from foretype.text.tokenizer import Tokenizer
from foretype_gateway.request import MAX_LOGIT_BIASES, Chat, CompletionRequest, Input, Mixed, check_size

log = logging.getLogger("foretype.gateway")

_MAX_PREDICTION_TOKENS, _MAX_PREDICTION_BYTES = 4096, 32_768
_LONGEST_NAME = 1024


@dataclass(frozen=True)
class Prepared:
    """One input, ready for the model."""

    prompt: Prompt
    tail: bytes
    stem: list[int]
    stopping: StopConditions
    draft: list[int]
    crlf: bool
    after_cr: bool  # the cursor is between a CR and its LF
    echo: list[str] = field(default_factory=list)  # the prompt as it was sent; for scoring, cut into its tokens


class ServedModel:
    def __init__(self, spec: ModelSpec, fim: str) -> None:
        checkpoint = Checkpoint(spec.source, spec.revision)
        self.name = spec.name
        self.context = checkpoint.config.context
        self.tokenizer_fingerprint = checkpoint.tokenizer_fingerprint
        self.tokenizer = Tokenizer(checkpoint)
        self.vocabulary = self.tokenizer.vocabulary
        self._control_names = {token: name.encode() for name, token in self.vocabulary.control.items()}
        family = choose_family(fim, f"{spec.name} {spec.source}", self.vocabulary.control)
        self._chunks = ChunkedEncoder(self.tokenizer)
        self._infill = InfillLayout(self.tokenizer, self._chunks, family)
        self._parser = RawFimParser(self.tokenizer, family) if family else None
        self._chat = ChatTemplate(checkpoint, self.tokenizer)
        self.chat_template = self._chat.source
        self._owes_fim_warning = family is None
        self.tokenizer.encode("", markers=False)  # builds the literal tokenizer before a request waits for it

    def take_apart(self, request: CompletionRequest) -> list[Input]:
        """Its inputs, with an Infill for each prompt that the client laid out in this model's format."""
        if self._parser is None or request.echo:
            return request.inputs
        return [(self._parser.parse(given) or given) if isinstance(given, str) else given for given in request.inputs]

    def prepare(
        self, given: Input, request: CompletionRequest, max_tokens: int, context: int, cut: Cut | None = None
    ) -> Prepared:
        """May run on any thread."""
        sent = given.prefix if isinstance(given, Infill) else given if isinstance(given, str) else ""
        after_cr = sent.endswith("\r") and uses_crlf(sent[:-1] if "\n" in sent else sent + "\n")
        crlf = after_cr or uses_crlf(sent, given.suffix if isinstance(given, Infill) else "")
        before = normalize_newlines(sent[:-1] if after_cr else sent)

        def refuse_if_far_too_long(text: str) -> None:
            if self._chunks.overflow(text, context, request.tenant, markers=True).characters:
                raise invalid(f"the prompt has far more tokens than the context of {context}")

        if isinstance(given, Infill):
            budget = context - min(max(max_tokens, 1), max(context // 4, 1))
            prompt = self._infill_prompt(replace(given, prefix=before), request, budget, cut)
        elif isinstance(given, Chat):
            prompt = self._chat.prompt(given.turns, refuse_if_far_too_long)
        elif isinstance(given, Mixed):
            prompt = self._mixed_prompt(given, context, refuse_if_far_too_long)
        elif isinstance(given, str):
            refuse_if_far_too_long(before)
            tokens, last = self._chunks.encode(before, request.tenant)
            heals = request.token_healing and not request.scores_prompt  # each token is scored as it was sent
            prompt = encoded_prompt(self.tokenizer, tokens, last if heals else None)
        else:
            prompt = Prompt(given)

        if not prompt.tokens:
            raise invalid("prompt is empty, and this model has no token to start from")
        if prompt.length >= context:
            raise invalid(f"the prompt has {prompt.length} tokens, which leaves no room in the context of {context}")
        tail = self._spell(prompt)
        draft = self.guess_tokens(tail + normalize_newlines(request.prediction).encode()) if request.prediction else []
        max_tokens = min(max_tokens, context - prompt.length)
        # No more than the answer can use, so that the request may move to weights with a smaller context.
        room = min(len(tail) + max_tokens, context - len(prompt.tokens))
        stopping, stem = self._stopping(request, max_tokens, room, crlf), usual_stem(self.tokenizer, prompt)
        prepared = Prepared(prompt, tail, stem, stopping, draft, crlf, after_cr)
        if request.scores_prompt and isinstance(given, str):
            ends = [end for _, end in self.tokenizer.encode(before, markers=True).offsets]
            return replace(prepared, echo=split_as_sent(sent, [0] * (len(prompt.tokens) - len(ends)) + ends))
        if request.echo:
            return replace(prepared, echo=self.texts_of(given) if isinstance(given, list) else [sent])
        return prepared

    def texts_of(self, tokens: Sequence[int]) -> list[str]:
        """With control tokens by their names. A character belongs to the token that completes it."""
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

    def _mixed_prompt(self, given: Mixed, context: int, check_text: Callable[[str], None]) -> Prompt:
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

    def _spell(self, prompt: Prompt) -> bytes:
        if max(prompt.tokens + prompt.taken_back) >= len(self.vocabulary.pieces):
            raise invalid("the prompt holds a token that the tokenizer has and the model does not")
        return self.vocabulary.spell(prompt.taken_back)

    def _infill_prompt(self, given: Infill, request: CompletionRequest, budget: int, cut: Cut | None) -> Prompt:
        if self._owes_fim_warning:
            self._owes_fim_warning = False
            log.warning("%s has no fill-in-the-middle tokens, so only the text before the cursor is used", self.name)
        files = [ContextFile(file.path, normalize_newlines(file.text)) for file in given.files]
        infill = replace(given, suffix=normalize_newlines(given.suffix), files=files)
        return self._infill.prompt(infill, budget, request.token_healing, request.tenant, cut)

    def _stopping(self, request: CompletionRequest, max_tokens: int, room: int, crlf: bool) -> StopConditions:
        # Stops are matched in the model's text, which has LF only.
        stops = [stop.replace("\r\n", "\n") for stop in request.stop if stop]
        stops = [stop.replace("\r", "\n") for stop in stops] if crlf else stops
        control = self.vocabulary.control
        tokens = [control[stop] for stop in stops if stop in control]
        if not request.ignore_eos:
            tokens += self.tokenizer.end_tokens + self._infill.end_tokens
        encoded = tuple(stop.encode() for stop in dict.fromkeys(stops))
        return StopConditions(max_tokens, room, encoded, tuple(sorted(set(tokens))), request.min_indent)


class Catalog:
    def __init__(self, settings: GatewaySettings) -> None:
        specs = [parse_model(text) for text in split_models(settings.model)]
        # A name has several entries while it moves to weights with another tokenizer.
        self.models: dict[str, list[ServedModel]] = {}
        for spec in specs:
            self.models.setdefault(spec.name, []).append(ServedModel(spec, settings.fim))
        if not specs:
            raise StartupError("--model is empty; give a hub name or a folder")
        self._aliases = {name.lower(): name for name in self.models}
        for entry in filter(str.strip, settings.alias.split(",")):
            alias, _, name = (part.strip() for part in entry.partition("="))
            if name and name not in self.models:
                raise StartupError(f"--alias {entry} names no served model; those are: {', '.join(self.models)}")
            self._aliases[alias.lower()] = name or specs[0].name

    def resolve(self, asked: str, is_a_hint: bool = False) -> str:
        """A name, an alias, or the first words of one name's last part: "qwen2.5-coder" or "qwen2.5-coder:1.5b".

        Where only one model is served, any hint means that one.
        """
        if not asked or (is_a_hint and len(self.models) == 1):
            return next(iter(self.models))
        if asked in self.models:
            return asked
        if asked.lower() in self._aliases:
            return self._aliases[asked.lower()]
        words = _words(asked[:_LONGEST_NAME])
        matches = [name for name in self.models if _words(name) == words]
        matches = matches or [name for name in self.models if _words(name)[: len(words)] == words]
        if len(matches) != 1:
            served = ", ".join(self.models)
            raise RequestError(Fault.UNKNOWN_MODEL, f"model {asked[:100]!r} is not served here; choose from: {served}")
        return matches[0]


def _words(name: str) -> list[str]:
    return re.split(r"[-_:]", name.lower().rpartition("/")[2].removesuffix(":latest"))
