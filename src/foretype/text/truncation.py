"""Cuts the parts of an infill request that cannot fit before they are tokenized, and counts what is left out."""

from collections.abc import Sequence

from foretype.text.chunks import ChunkedEncoder
from foretype.text.preamble import Block, Section

_NEAR_CUT = 64  # characters on either side of a cut, beyond which it changes no token


class Truncator:
    """Each part keeps more than the whole budget, so the exact trimming that follows can still choose what to drop."""

    def __init__(self, chunks: ChunkedEncoder, scope: str, budget: int) -> None:
        self._chunks = chunks
        self._scope = scope
        self._budget = budget
        self._counted: dict[str, tuple[int, ...]] = {}
        self.omitted = 0  # tokens; estimated for text that was never tokenized

    def start_of(self, text: str) -> str:
        overflow = self._chunks.overflow(text, self._budget, self._scope, markers=False)
        self.omitted += overflow.tokens
        return text[: len(text) - overflow.characters]

    def end_of(self, text: str) -> str:
        overflow = self._chunks.overflow(text, self._budget, self._scope, markers=False, keep_end=True)
        self.omitted += overflow.tokens
        return text[overflow.characters :]

    def last_blocks(self, blocks: Sequence[Block]) -> list[Block]:
        """The last blocks, back to the one that overfills the budget."""
        kept: list[Block] = []
        tokens = 0
        characters = 1  # never 0, as it divides
        for block in reversed(blocks):
            sections = []
            for marker, text in block:
                if tokens > self._budget:
                    self.omitted += len(text) * tokens // characters
                else:
                    sections.append(Section(marker, text := self.start_of(text)))
                    tokens += bool(marker) + self._count(text)
                    characters += len(text)
            if sections:
                kept.append(tuple(sections))
        return kept[::-1]

    def start_of_block(self, block: Block) -> Block:
        return self.last_blocks([block])[0] if block else ()

    def leave_out(self, text: str, start: int, end: int) -> None:
        """Counts how many fewer tokens the text has without text[start:end]."""
        if start == end:
            return
        before = text[max(start - _NEAR_CUT, 0) : start]
        after = text[end : end + _NEAR_CUT]
        left_out = self.start_of(text[start:end])
        self.omitted += max(self._count(before + left_out + after) - self._count(before + after), 1)

    def tokens_of(self, text: str) -> tuple[int, ...]:
        """A text that has been counted is not looked up again."""
        if text not in self._counted:
            self._counted[text] = self._chunks.encode_settled(text, self._scope, markers=False)
        return self._counted[text]

    def _count(self, text: str) -> int:
        return len(self.tokens_of(text))
