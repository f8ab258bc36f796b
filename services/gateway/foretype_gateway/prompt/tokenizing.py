"""Turns one input of a request into tokens, with the conditions that end its answer. It may run on any thread."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import Struct

from foretype.protocol.errors import invalid
from foretype.protocol.request import WORD_TOKENS, Fit, RankedList, StopConditions
from foretype.text.blocked import CONTEXT_CHARACTERS, BlockedWords
from foretype.text.infill import ContextFile, Cut, Infill
from foretype.text.line_endings import is_inside_crlf, normalize_newlines, split_as_sent, uses_crlf
from foretype.text.prompt import Prompt, encoded_prompt, usual_stem
from foretype.text.raw_fim import is_next_edit
from foretype.text.trimmer import fit_at
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.lists import ranked_list, with_phrases
from foretype_gateway.request import Chat, CompletionRequest, Input, MixedPrompt, StopOptions
from foretype_gateway.workspace.counts import REACH, Workspace
from foretype_gateway.workspace.files import as_bytes, unindexed


class TokenizedInput(Struct, frozen=True, kw_only=True):
    """One input of a request, in tokens. Its `n` choices share it."""

    prompt: Prompt
    tail: bytes  # the text that healing took back from the prompt
    stem: list[int]  # how the tokenizer spells the tail, up to its last token
    ending: StopConditions
    draft: list[int]  # from the client's prediction
    crlf: bool  # the answer is to have CRLF line endings
    after_cr: bool  # the cursor is between a CR and its LF
    echo: list[str]  # the prompt as it was sent; for scoring, cut into its tokens
    workspace: Workspace | None = None  # whose counts are mixed with the model
    blocked: tuple[BlockedWords, ...] = ()
    before: str = ""  # with those, or for a ranked list: the end of the text before the cursor
    ranked: RankedList | None = None


def tokenize(
    model: ServedModel,
    given: Input,
    admitted: AdmittedRequest,
    max_tokens: int,
    context: int,
    cut: Cut | None = None,
    prompt: Prompt | None = None,
) -> TokenizedInput:
    """`prompt` is for one that has been made already, from a part of the input."""
    request = admitted.request
    sent, suffix = _text_around_cursor(given)
    after_cr = is_inside_crlf(sent, suffix)
    crlf = after_cr or uses_crlf(sent, suffix)
    normal = normalized(given, request.language)
    before, after = _text_around_cursor(normal)
    prompt = prompt or prompt_for(model, normal, admitted, max_tokens, context, cut)

    length = prompt.length
    if not prompt.tokens:
        raise invalid("prompt is empty, and this model has no token to start from")
    if length >= context:
        raise invalid(f"the prompt has {length} tokens, which leaves no room in the context of {context}")
    tail = model.tail_of(prompt)
    draft = model.guess_tokens(tail + normalize_newlines(request.prediction).encode()) if request.prediction else []
    max_tokens = min(max_tokens, context - length)
    # No more than the answer can use, so that the request may move to weights with a smaller context.
    room = min(len(tail) + max_tokens + (WORD_TOKENS if request.ranked else 0), context - len(prompt.tokens))
    fit = None
    if min_confidence := _min_confidence(model, given, admitted, prompt):
        # A ranked list leaves out its unlikely entries, and does not cut them short.
        cut_below = 0 if request.ranked else min_confidence
        path = (given.path if isinstance(given, Infill) else "") or request.path
        fit = fit_at(before, after, cut_below, request.plugin.replaces_closers, request.language, path)
    is_mixed = admitted.uses_workspace and max_tokens > 0 and is_at_a_cursor(model, given, prompt)
    ending = _stop_conditions(model, request.ending, max_tokens, room, crlf, fit)
    text_before = _text_before(model, normal, prompt) if admitted.blocked or request.ranked else ""
    ranked = ranked_list(admitted, text_before) if request.ranked else None
    if ranked and request.phrases:
        prompt, ending, ranked = with_phrases(model, request.phrases, prompt, ranked, context)
    return TokenizedInput(
        prompt=prompt,
        tail=tail,
        stem=usual_stem(model.tokenizer, prompt),
        ending=ending,
        draft=draft,
        crlf=crlf,
        after_cr=after_cr,
        echo=_echo(model, given, request, prompt, sent, before) if request.echo else [],
        workspace=_workspace(normal, request) if is_mixed else None,
        blocked=admitted.blocked,
        before=text_before,
        ranked=ranked,
    )


def normalized(given: Input, language: str) -> Input:
    """As the model reads it, with LF."""
    if not isinstance(given, Infill):
        return normalize_newlines(given) if isinstance(given, str) else given
    sent = given.prefix[:-1] if is_inside_crlf(given.prefix, given.suffix) else given.prefix
    before, after = normalize_newlines(sent), normalize_newlines(given.suffix)
    if not given.files and (before, after, language) == (given.prefix, given.suffix, given.language):
        return given
    files = [ContextFile(file.path, normalize_newlines(file.text)) for file in given.files]
    return replace(given, prefix=before, suffix=after, files=files, language=language)


def prompt_for(
    model: ServedModel, normal: Input, admitted: AdmittedRequest, max_tokens: int, context: int, cut: Cut | None
) -> Prompt:
    """`normal` is `normalized`. Only an Infill is cut."""
    if not isinstance(normal, Infill):
        return _whole_prompt(model, normal, admitted, context)
    # The answer is given its max_tokens, up to a quarter of the context, and the prompt is trimmed to the rest.
    budget = context - max(min(max_tokens, context // 4), 1)
    return model.infill_prompt(normal, budget, admitted.request.token_healing, admitted.scope.cache, cut)


def is_at_a_cursor(model: ServedModel, given: Input, prompt: Prompt) -> bool:
    """Whether it is a file's text to be continued, unlike a chat or a region to be rewritten."""
    if isinstance(given, str):
        return not (model.has_control_tokens(prompt) or is_next_edit(given))
    return isinstance(given, Infill)


def _text_around_cursor(given: Input) -> tuple[str, str]:
    """Empty for chat and for token ids, which have no cursor."""
    if isinstance(given, Infill):
        return given.prefix, given.suffix
    if isinstance(given, str):
        return given, ""
    return "", ""


def _text_before(model: ServedModel, normal: Input, prompt: Prompt) -> str:
    if isinstance(normal, (str, Infill)):
        return _text_around_cursor(normal)[0][-CONTEXT_CHARACTERS:]
    text = model.spell_with_control_tokens(prompt.tokens[-CONTEXT_CHARACTERS:]).decode(errors="ignore")
    return text[-CONTEXT_CHARACTERS:]


def _workspace(normal: Input, request: CompletionRequest) -> Workspace:
    """An editing stream's own, or else all of the request's text, whatever the model sees of that."""
    before, after = _text_around_cursor(normal)
    workspace = request.stream_workspace or Workspace(as_bytes(before[-REACH:]), as_bytes(after[:REACH]))
    if not isinstance(normal, Infill):
        return workspace
    texts = [file.text for file in normal.files]
    if normal.preamble:
        texts += [section.text for block in normal.preamble.files for section in block]
    return workspace._replace(files=[*unindexed(reversed(texts)), *workspace.files])


def _whole_prompt(
    model: ServedModel, given: str | list[int] | Chat | MixedPrompt, admitted: AdmittedRequest, context: int
) -> Prompt:
    """Unlike an Infill, these are never trimmed to fit."""
    request, scope = admitted.request, admitted.scope.cache
    check_text = partial(_refuse_if_far_too_long, model, scope, context)
    if isinstance(given, str):
        check_text(given)
        tokens, last = model.encoder.encode(given, scope)
        heals = request.token_healing and not request.scores_prompt  # each token is scored as it was sent
        return encoded_prompt(model.tokenizer, tokens, last if heals else None)
    if isinstance(given, Chat):
        return model.chat.prompt(given.turns, check_text)
    if isinstance(given, MixedPrompt):
        return _mixed_prompt(model, given, context, check_text)
    return Prompt(given)


def _refuse_if_far_too_long(model: ServedModel, scope: str, context: int, text: str) -> None:
    if model.encoder.overflow(text, context, scope, markers=True).characters:
        raise invalid(f"the prompt has far more tokens than the context of {context}")


def _mixed_prompt(model: ServedModel, given: MixedPrompt, context: int, check_text: Callable[[str], None]) -> Prompt:
    tokens = list(model.tokenizer.opening) if isinstance(given.parts[0], str) else []
    for part in given.parts:
        if len(tokens) > context:
            raise invalid(f"the prompt has more tokens than the context of {context}")
        if isinstance(part, str):
            check_text(part)
            tokens += model.tokenizer.encode(part, markers=True).ids
        else:
            tokens.append(part)
    return Prompt(tokens)


def _min_confidence(model: ServedModel, given: Input, admitted: AdmittedRequest, prompt: Prompt) -> float:
    """A default is only for suggestions at a cursor. It would ruin a chat's answer, or a rewritten region."""
    request, default = admitted.request, admitted.default_min_confidence
    if request.ending.min_confidence is not None and (request.ranked or not request.ending.min_confidence_is_default):
        return request.ending.min_confidence
    if not default or request.ranked or request.echo:
        return 0
    return default if is_at_a_cursor(model, given, prompt) else 0


def _stop_conditions(
    model: ServedModel, options: StopOptions, max_tokens: int, room: int, crlf: bool, fit: Fit | None
) -> StopConditions:
    tokens = () if options.ignore_eos else model.end_tokens
    if not options.stop:
        return StopConditions(max_tokens, room, (), tokens, options.min_indent, fit)
    # Stops are matched in the model's text, which has LF only.
    stops = [stop.replace("\r\n", "\n") for stop in options.stop if stop]
    if crlf:
        stops = [stop.replace("\r", "\n") for stop in stops]
    control = model.vocabulary.control
    if named := [control[stop] for stop in stops if stop in control]:
        tokens = tuple(sorted({*tokens, *named}))
    encoded = tuple(map(str.encode, dict.fromkeys(stops)))
    return StopConditions(max_tokens, room, encoded, tokens, options.min_indent, fit)


def _echo(
    model: ServedModel, given: Input, request: CompletionRequest, prompt: Prompt, sent: str, normalized: str
) -> list[str]:
    if isinstance(given, list):
        return model.texts_of(given)
    if not (request.scores_prompt and isinstance(given, str)):
        return [sent]
    ends = [end for _, end in model.tokenizer.encode(normalized, markers=True).offsets]
    opening = [0] * (len(prompt.tokens) - len(ends))  # tokens such as BOS, which have no text
    return split_as_sent(sent, opening + ends)
