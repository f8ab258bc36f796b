"""One answer as the gateway knows it. It outlives attempts: what it holds is where the next one goes on from."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from foretype.errors import RequestError
from foretype.messages import Logprob, Output, Request
from foretype.text.line_endings import Detokenizer
from foretype.text.transcript import Finish, Transcript
from foretype_gateway.models import Prepared, ServedModel


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: bytes  # without what it spells of the healed tail
    logprob: Logprob | None


@dataclass(frozen=True)
class Chunk:
    index: int
    text: str
    tokens: list[Token]
    finish: Finish | None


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
        self.cached_tokens: int | None = None
        self.transcript = Transcript(model.vocabulary, request.ending, request.tail)
        self.tokens = array("I")
        self.finish: Finish | None = None
        self.error: RequestError | None = None
        self.stages = Stages()
        self.record = Record()
        self._time_limit_s = time_limit_s
        self._notify = notify
        self._detokenizer = Detokenizer(prepared.crlf, previous="\r" if prepared.after_cr else "")
        self._unsent: list[Token] = []
        self._sent_bytes = 0
        self.is_delivered = False

    def extend(self, output: Output) -> None:
        transcript, stages, now = self.transcript, self.stages, time.monotonic()
        if self.cached_tokens is None and output.cached_tokens is not None:
            self.cached_tokens = min(output.cached_tokens, self.prompt_tokens)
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
                self._unsent.append(Token(token, self.model.vocabulary.pieces[token][hidden:], logprob))
        self.finish = transcript.finish or (Finish.LENGTH if self._is_out_of_time() else None)
        self._notify()

    def _is_out_of_time(self) -> bool:
        """Asked for each token, so that an answer ends in the same place whether they come singly or from a draft."""
        return 0 < self._time_limit_s < time.monotonic() - self.stages.first_token and b"\n" in self.transcript.text

    def cancel(self) -> None:
        self.finish = Finish.CANCELLED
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
        tokens, self._unsent = self._unsent, []
        self.is_delivered = self.finish is not None
        return Chunk(self.index, text, tokens, self.finish)
