"""Turns a choice's tokens into chunks of text, holding back what may turn out to be part of a stop."""

from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from foretype.text.line_endings import Detokenizer
from foretype.text.transcript import FinishReason
from foretype_gateway.dispatch.choice import Choice, Token


class Chunk(Struct, frozen=True):
    index: int  # of its choice
    text: str
    tokens: list[Token]
    finish: FinishReason | None = None
    probability: float | None = None  # of a ranked list's entry, with its finish
    replaces: str | None = None  # likewise, of a phrase


class ChunkReader:
    def __init__(self, index: int, choice: Choice) -> None:
        self.index = index
        self.choice = choice
        self._detokenizer = self._new_detokenizer()
        self._sent_bytes = 0
        self._shown_bytes = 0  # of those, the ones that have been given to a token as its `shown`

    def take(self) -> list[Chunk]:
        """Everything new. Once the choice has finished, call it only one more time.

        Only the finish may have no text, or clients would measure a false time to first token. It never has any, since
        some clients drop the text of an event that has a finish reason.
        """
        choice = self.choice
        settled = choice.settled()
        if settled == self._sent_bytes and not choice.finish:
            return []
        text = self._detokenizer.feed(bytes(choice.transcript.text[self._sent_bytes : settled]))
        self._sent_bytes = settled
        if not choice.finish:
            return [Chunk(self.index, text, self._take_tokens(settled))] if text else []
        tokens = self._take_tokens(settled)
        last = Chunk(self.index, "", [] if text else tokens, choice.finish, choice.probability, choice.replaces)
        return [Chunk(self.index, text, tokens), last] if text else [last]

    @property
    def taken(self) -> str:
        """As the model wrote it, with LF."""
        return self.choice.transcript.text[: self._sent_bytes].decode(errors="ignore")

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self.choice.input.crlf, "\r" if self.choice.input.after_cr else "")

    @cached_property
    def _token_detokenizer(self) -> Detokenizer:
        """With log-probabilities the text is decoded a second time, token by token."""
        return self._new_detokenizer()

    def _take_tokens(self, settled: int) -> list[Token]:
        choice = self.choice
        tokens = choice.unsent
        choice.unsent = []
        is_trimmed = choice.request.ending.fit is not None or choice.was_ended_early
        if choice.request.logprobs is None and not (is_trimmed or choice.ends_at or choice.input.blocked):
            return tokens
        # A token that may yet be cut off waits, so that the tokens' texts add up to the client's.
        if not choice.finish:
            choice.unsent = [token for token in tokens if token.end > settled]
            tokens = [token for token in tokens if token.end <= settled]
        elif is_trimmed:
            tokens = [token for token in tokens if token.start < settled]
        if choice.request.logprobs is None:
            return tokens
        shown = []
        for token in tokens:
            data = bytes(choice.transcript.text[self._shown_bytes : token.end])
            self._shown_bytes += len(data)
            shown.append(replace(token, shown=self._token_detokenizer.feed(data)))
        return shown
