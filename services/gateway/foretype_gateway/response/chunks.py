"""Turns a choice's tokens into chunks of text, holding back what may turn out to be part of a stop."""

from dataclasses import dataclass, replace

from foretype.text.line_endings import Detokenizer
from foretype.text.transcript import FinishReason
from foretype_gateway.dispatch.choice import Choice, Token


@dataclass(frozen=True)
class Chunk:
    index: int  # of its choice
    text: str
    tokens: list[Token]
    finish: FinishReason | None
    probability: float | None = None  # of a ranked list's entry, with its finish

    def with_separate_finish(self) -> list["Chunk"]:
        """Some clients drop the text of an event that has a finish reason, so the finish comes by itself."""
        if not (self.text and self.finish):
            return [self]
        return [replace(self, finish=None, probability=None), replace(self, text="", tokens=[])]


class ChunkReader:
    def __init__(self, index: int, choice: Choice) -> None:
        self.index = index
        self.is_finished = False  # the last chunk has been taken
        self._choice = choice
        previous = "\r" if choice.input.after_cr else ""
        self._detokenizer = Detokenizer(choice.input.crlf, previous)
        self._sent_bytes = 0
        # With log-probabilities the text is decoded a second time, token by token.
        self._token_detokenizer = Detokenizer(choice.input.crlf, previous)
        self._shown_bytes = 0

    def take(self) -> Chunk | None:
        """Everything new. Only the last chunk may be empty, or clients would measure a false time to first token."""
        if self.is_finished:
            return None
        choice = self._choice
        settled = choice.transcript.settled()
        text = self._detokenizer.feed(bytes(choice.transcript.text[self._sent_bytes : settled]))
        self._sent_bytes = settled
        if not text and not choice.finish:
            return None
        tokens = self._take_tokens(settled)
        self.is_finished = choice.finish is not None
        return Chunk(self.index, text, tokens, choice.finish, choice.probability)

    @property
    def taken(self) -> str:
        """As the model wrote it, with LF."""
        return self._choice.transcript.text[: self._sent_bytes].decode(errors="ignore")

    def _take_tokens(self, settled: int) -> list[Token]:
        choice = self._choice
        tokens = choice.unsent
        choice.unsent = []
        is_trimmed = choice.request.ending.fit is not None
        if choice.request.logprobs is None and not is_trimmed:
            return tokens
        # A token that may yet be cut off waits, so that the tokens' texts add up to the client's.
        if not choice.finish:
            choice.unsent = [token for token in tokens if token.end > settled]
            tokens = [token for token in tokens if token.end <= settled]
        elif is_trimmed:
            tokens = [token for token in tokens if token.start < settled]
        shown = []
        for token in tokens:
            data = bytes(choice.transcript.text[self._shown_bytes : token.end])
            self._shown_bytes += len(data)
            shown.append(replace(token, shown=self._token_detokenizer.feed(data)))
        return shown
