"""Takes the secrets out of a request's context files. Plug-ins send the same files with every keystroke."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from foretype.text.comments import pasted_snippets
from foretype.text.infill import ContextFile, Infill
from foretype.text.preamble import Block, Section
from foretype.text.redaction import REDACTION_COST, with_secrets_blanked, without_secrets
from foretype_gateway.offload import offload_if_large
from foretype_gateway.request import Input

_KEPT_CHARACTERS = 8 << 20
_ENTRY_CHARACTERS = 256  # for the objects that hold an entry

_Key = tuple[str, str | None, str]  # the `cache` of a Scope, a path and a text. Pasted snippets have no path.


class Redactor:
    def __init__(self) -> None:
        # Each value is what is left of the text, and the size of its entry.
        self._known: LRUCache[_Key, tuple[str, int]] = LRUCache(_KEPT_CHARACTERS, lambda value: value[1])

    async def clean(self, inputs: Sequence[Input], scope: str) -> Sequence[Input]:
        return [await self._clean(given, scope) if isinstance(given, Infill) else given for given in inputs]

    async def _clean(self, infill: Infill, scope: str) -> Infill:
        if snippets := pasted_snippets(infill.prefix):
            infill = replace(infill, prefix=await self._text(scope, None, snippets) + infill.prefix[len(snippets) :])
        if infill.preamble and infill.preamble.files:
            blocks = [await self._clean_block(block, scope) for block in infill.preamble.files]
            return replace(infill, preamble=replace(infill.preamble, files=blocks))
        if not infill.files:
            return infill
        files = [ContextFile(file.path, await self._text(scope, file.path, file.text)) for file in infill.files]
        return replace(infill, files=files)

    async def _clean_block(self, block: Block, scope: str) -> Block:
        """Of a prompt that its client has laid out, where a file's first line is its path."""
        sections = []
        for marker, text in block:
            path = text.partition("\n")[0].strip()
            left = await self._text(scope, path, text)
            sections.append(Section(marker, left if left or not text else "\n"))
        return tuple(sections)

    async def _text(self, scope: str, path: str | None, text: str) -> str:
        if known := self._known.get((scope, path, text)):
            return known[0]
        clean = with_secrets_blanked if path is None else partial(without_secrets, path)
        left = await offload_if_large(REDACTION_COST * len(text), clean, text)
        self._known[scope, path, text] = left, len(path or "") + len(text) + len(left) + _ENTRY_CHARACTERS
        return left
