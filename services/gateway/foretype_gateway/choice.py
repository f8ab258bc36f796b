"""One answer as the gateway knows it. It outlives attempts: what it holds is where the next one goes on from."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from foretype.protocol.errors import RequestError
from foretype.protocol.messages import Logprob, Output, Request
from foretype.text.line_endings import Detokenizer
from foretype.text.transcript import FinishReason, Transcript
from foretype_gateway.models import Prepared, ServedModel
from foretype_gateway.suggestions import Suggestion


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: bytes  # without what it spells of the healed tail
    logprob: Logprob | None
    end: int  # in the bytes of the model's text
    shown: str = ""  # with log-probabilities: its part of the text that the client gets


@dataclass(frozen=True)
class Chunk:
    index: int
    text: str
    tokens: list[Token]
    finish: FinishReason | None

    def apart(self) -> list["Chunk"]:
        """Some clients drop the text of an event that has a finish reason, so the finish comes by itself."""
        if not (self.text and self.finish):
            return [self]
        return [replace(self, finish=None), replace(self, text="", tokens=[])]


@dataclass
class Stages:
    """On the monotonic clock; 0 until reached."""

    submitted: float = 0.0
    placed: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    handoff_s: float = 0.0


@dataclass
class Record:
    """What failover knows of a choice."""

    attempts: int = 0
    fruitless_losses: int = 0  # since its last token
    worker_losses: int = 0  # of those, the ones to a worker's death
    solitary_losses: int = 0  # deaths of a worker that was running nothing else
    lost_workers: list[str] = field(default_factory=list)


class Choice:
    """Tokens wait here until the client takes them, so a slow reader costs at most max_tokens and stalls nothing."""

    def __init__(
        self,
        index: int,
        request: Request,
        model: ServedModel,
        prepared: Prepared,
        time_limit_s: float,
        notify: Callable[[], None],
    ) -> None:
        self.index = index
        self.request = request  # what every attempt is made from
        self.model = model
        self.prompt_tokens = prepared.prompt.length
        self.omitted_tokens = prepared.prompt.omitted
        self.cached_tokens: int | None = None  # once a worker has computed the prompt
        self.echo = prepared.echo
        self.prompt_logprobs: list[Logprob] | None = None
        self.suggestion: Suggestion | None = None  # shares `tokens`
        self.transcript = Transcript(model.vocabulary, request.stopping, request.tail)
        self.tokens = array("I")
        self.finish: FinishReason | None = None
        self.error: RequestError | None = None
        self.stages = Stages()
        self.record = Record()
        self._time_limit_s = time_limit_s
        self._notify = notify
        self._detokenizer = Detokenizer(prepared.crlf, previous="\r" if prepared.after_cr else "")
        self._token_detokenizer = Detokenizer(prepared.crlf, previous="\r" if prepared.after_cr else "")
        self._unsent: list[Token] = []
        self._sent_bytes = self._shown_bytes = 0
        self.is_delivered = False

    @property
    def has_begun(self) -> bool:
        """Whether some weights have given a part of the answer."""
        return bool(self.tokens) or self.prompt_logprobs is not None

    def move_to(self, revision: str) -> None:
        """The suggestion is kept under the old weights, so it must not get the tokens of the new ones."""
        self.request.revision, self.tokens, self.suggestion = revision, array("I"), None

    def extend(self, output: Output) -> None:
        transcript, stages, now = self.transcript, self.stages, time.monotonic()
        if self.cached_tokens is None and output.cached_tokens is not None:
            self.cached_tokens = min(output.cached_tokens, self.prompt_tokens)
        if output.prompt_logprobs is not None:
            self.prompt_logprobs, self.request.score_prompt = output.prompt_logprobs, False
        if output.forced and self.suggestion:
            self.suggestion.forced = True
        stages.handoff_s = output.handoff_s or stages.handoff_s
        stages.first_token, stages.last_token = stages.first_token or now, now
        for offset, token in enumerate(output.tokens):
            if transcript.finish or self._is_out_of_time():
                break
            counted, hidden = transcript.count, len(transcript.unspelled)
            transcript.push(token)
            self.tokens.append(token)
            if transcript.count > counted:
                logprob = output.logprobs[offset] if output.logprobs else None
                text = self.model.vocabulary.pieces[token][hidden:]
                self._unsent.append(Token(token, text, logprob, len(transcript.text)))
        self.finish = transcript.finish or (FinishReason.LENGTH if self._is_out_of_time() else None)
        self._notify()

    def _is_out_of_time(self) -> bool:
        """Asked for each token, so that an answer ends in the same place whether they come singly or from a draft."""
        return 0 < self._time_limit_s < time.monotonic() - self.stages.first_token and b"\n" in self.transcript.text

    def cancel(self) -> None:
        self.finish = FinishReason.CANCELLED
        self._notify()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._notify()

    def take(self) -> Chunk | None:
        """Everything new. Never an empty chunk before the last: that would fake the time to first token."""
        if self.is_delivered:
            return None
        settled = self.transcript.settled()
        text = self._detokenizer.feed(bytes(self.transcript.text[self._sent_bytes : settled]))
        self._sent_bytes = settled
        if not text and not self.finish:
            return None
        tokens = self._take_tokens(settled)
        self.is_delivered = self.finish is not None
        return Chunk(self.index, text, tokens, self.finish)

    def _take_tokens(self, settled: int) -> list[Token]:
        tokens, self._unsent = self._unsent, []
        if self.request.logprobs is None:
            return tokens
        # A token that may yet be cut by a stop waits, so that the tokens' texts add up to the client's.
        if not self.finish:
            self._unsent = [token for token in tokens if token.end > settled]
            tokens = [token for token in tokens if token.end <= settled]
        shown = []
        for token in tokens:
            data = bytes(self.transcript.text[self._shown_bytes : token.end])
            self._shown_bytes += len(data)
            shown.append(replace(token, shown=self._token_detokenizer.feed(data)))
        return shown
