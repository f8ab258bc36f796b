"""Chat turns to a prompt, through the model's own template."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.errors import StartupError, invalid
from foretype.text.alternatives import any_of
from foretype.text.prompt import Prompt
from foretype.text.tokenizer import Tokenizer

# A Unicode noncharacter. It is put inside each marker that a user typed, so that the marker is tokenized as text.
_BREAKER = "\ufdd0"


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = _find_template(checkpoint)
        self._template = _compile(self.source, checkpoint) if self.source else None
        markers = tokenizer.vocabulary.control
        self._marker = re.compile(f"({any_of(markers).pattern})")
        # A user's " <EOT>" is the marker "▁<EOT>" to a SentencePiece tokenizer.
        self._typed_marker = any_of(marker.lstrip("▁") or marker for marker in markers)

    def prompt(self, turns: Sequence[tuple[str, str]], check_size: Callable[[str], None] = lambda _: None) -> Prompt:
        """`turns` are (role, content). `check_size` sees the whole text before it is tokenized."""
        if self._template is None:
            raise invalid("this model has no chat template; use /v1/completions, or serve an instruct model")
        messages = [{"role": self._escape(role), "content": self._escape(content)} for role, content in turns]
        names = {f"{name}_token": self._tokenizer.named_token(name) for name in ("bos", "eos", "unk", "pad")}
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True, **names)
        except (TemplateError, TypeError, ValueError) as error:
            raise invalid(f"the model's chat template refused these messages: {error}") from None
        check_size(text.replace(_BREAKER, ""))
        if _BREAKER not in text:
            return Prompt(self._tokenizer.encode(text, markers=True).ids)
        tokens = []
        for index, part in enumerate(self._marker.split(text)):
            if index % 2:  # split() puts the markers at the odd indices
                tokens.append(self._tokenizer.vocabulary.control[part])
            else:
                tokens += self._tokenizer.encode(part.replace(_BREAKER, ""), markers=False).ids
        return Prompt(tokens)

    def _escape(self, text: str) -> str:
        return self._typed_marker.sub(lambda marker: _BREAKER.join(marker[0]), text)


def _find_template(checkpoint: Checkpoint) -> str:
    source = checkpoint.chat_template()
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source or ""


def _compile(source: str, checkpoint: Checkpoint) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    try:
        # {% generation %} only marks text for training.
        return environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
    except TemplateError as error:
        raise StartupError(f"the chat template of {checkpoint.model} does not parse: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
