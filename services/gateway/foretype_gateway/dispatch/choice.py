"""One answer to one input. It outlives its attempts, each of which continues from the tokens that it holds."""

import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from foretype.broker.link import Link
from foretype.broker.queues import QueueEntry
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import Output, Request
from foretype.protocol.open_requests import Stage
from foretype.protocol.request import Logprob, Ranked
from foretype.text.transcript import FinishReason, Transcript
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.dispatch.retries import Retries
from foretype_gateway.editors.suggestions import Suggestion, SuggestionMatch
from foretype_gateway.prompt.served_model import ServedModel, TokenizedInput


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: bytes  # without what it spells of the healed tail
    logprob: Logprob | None
    end: int  # its end in the transcript's text, in bytes
    shown: str = ""  # with log-probabilities: its part of the text that the client gets
    start: int = 0


@dataclass
class StageTimes:
    """When each stage was first reached, on the monotonic clock; 0 until then."""

    submitted: float = 0.0
    placed: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    handoff_s: float = 0.0  # a duration


@dataclass
class Placement:
    """Where a choice's latest attempt is."""

    partition: int = 0
    scheduler: str = ""  # the one that it was submitted to, or a later one that has adopted it
    entry: QueueEntry | None = None  # in its queue, once Redis has taken it
    entry_seen_at: float = 0.0
    workers: tuple[str, ...] = ()  # those that it still needs, the decode worker last; none until it is placed
    placed_at: float = 0.0
    isolated: bool = False  # its worker runs nothing else


class Choice:
    """Tokens wait here until the client takes them, so a slow reader costs at most max_tokens and stalls nothing."""

    def __init__(
        self,
        request: Request,
        origin: Origin,
        model: ServedModel,
        tokenized: TokenizedInput,
        time_limit_s: float,
        notify: Callable[[], None],
    ) -> None:
        self._id = request.attempt  # "<request id>.<choice>"
        self._time_limit_s = time_limit_s
        self._notify = notify
        self.origin = origin
        self.model = model
        self.input = tokenized

        self.request = request  # the latest attempt
        self.attempts = 0  # submitted so far
        self.placement = Placement()
        self.retries = Retries()
        self.times = StageTimes()

        self.transcript = Transcript(model.vocabulary, request.ending, request.tail)
        self.tokens = array("I")
        self.logprobs: list[Logprob] = []  # with `min_confidence`, one for each of `tokens`
        self.ranked: list[Ranked] = []  # the list that this is an entry of, from this entry on
        self.unsent: list[Token] = []  # the response takes them from here
        self.suggestion: Suggestion | None = None  # shares `tokens` and `logprobs`
        self.cached_tokens: int | None = None  # set once a worker has computed the prompt
        self.prompt_logprobs: list[Logprob] | None = None
        self.finish: FinishReason | None = None
        self.error: RequestError | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.input.prompt.length

    @property
    def omitted_tokens(self) -> int:
        return self.input.prompt.omitted

    @property
    def probability(self) -> float | None:
        return self.ranked[0].probability if self.ranked else None

    @property
    def has_begun(self) -> bool:
        """Whether a part of the answer exists, which ties the rest to the same revision."""
        return bool(self.tokens) or self.prompt_logprobs is not None

    @property
    def stage(self) -> Stage:
        if self.finish or self.error:
            return Stage.SENDING
        if self.placement.workers:
            return Stage.DECODE if self.times.last_token > self.placement.placed_at else Stage.PREFILL
        return Stage.QUEUED if self.placement.entry else Stage.WAITING

    def type_through(self, match: SuggestionMatch) -> None:
        """Starts the answer with the tokens that are known from an earlier suggestion."""
        stopping = self.request.ending
        if match.known and match.answers(self.request.logprobs, stopping) and stopping.max_tokens:
            self.extend(Output(self._id, 0, match.known, match.logprobs, forced=match.forced))
        if self.finish:
            self.cached_tokens = self.prompt_tokens

    def next_in_list(self) -> "Choice | None":
        """The following entry of a ranked list, which came along with this one."""
        if len(self.ranked) < 2:
            return None
        choice = Choice(self.request, self.origin, self.model, self.input, 0, self._notify)
        choice.extend(Output(self._id, 0, self.ranked[1].tokens, ranked=self.ranked[1:]))
        return choice

    def move_to(self, revision: str) -> None:
        self.request.revision = revision
        # The suggestion is stored under the old revision, so it must not share the new one's tokens.
        self.suggestion = None
        self.tokens = array("I")
        self.logprobs = []

    def next_attempt(self, link: Link, scheduler: str) -> Request:
        """Replaces `request` with a new attempt, which continues from the tokens that have arrived."""
        self.attempts += 1
        self.placement = Placement(link.partition, scheduler)
        self.times.submitted = self.times.submitted or time.monotonic()
        request = self.request.continued(self.tokens.tolist(), self.transcript.logprobs)
        request.attempt = f"{self._id}.{self.attempts}"
        request.gateway = link.id
        request.created, request.deadline = self.origin.created_in(link), self.origin.deadline_in(link)
        request.epoch = scheduler
        request.resumed = self.attempts > 1
        request.lost_workers = self.retries.lost_workers
        request.suspect = self.retries.is_suspect
        if self.prompt_logprobs is not None:
            request.score_prompt = False
        self.request = request
        return request

    def extend(self, output: Output) -> None:
        if self.cached_tokens is None and output.cached_tokens is not None:
            self.cached_tokens = min(output.cached_tokens, self.prompt_tokens)
        if output.prompt_logprobs is not None:
            self.prompt_logprobs = output.prompt_logprobs
        if output.forced and self.suggestion:
            self.suggestion.forced = True
        times = self.times
        times.handoff_s = output.handoff_s or times.handoff_s
        if self.request.ranked and not (output.done or output.ranked):
            return  # a prefill worker has computed the prompt, and the search is still to come
        times.last_token = time.monotonic()
        times.first_token = times.first_token or times.last_token

        for offset, token in enumerate(output.tokens):
            if self.transcript.finish or self._is_out_of_time():
                break
            self._push(token, output.logprobs[offset] if output.logprobs else None)
        self.finish = self.transcript.finish
        if output.ranked is not None:
            self.ranked = output.ranked
        if output.done or output.ranked is not None:
            # Nothing more will come. A list may be empty, and a worker of another build may cut a suggestion sooner.
            self.finish = self.finish or FinishReason.STOP
        if not self.finish and self._is_out_of_time():
            self.finish = FinishReason.LENGTH
        self._notify()

    def cancel(self) -> None:
        self.finish = FinishReason.CANCELLED
        self._notify()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._notify()

    def _push(self, token: int, logprob: Logprob | None) -> None:
        transcript = self.transcript
        count_before = transcript.count
        tail_bytes = len(transcript.unspelled)
        start = len(transcript.text)
        transcript.push(token, logprob)
        self.tokens.append(token)
        if self.request.ending.min_confidence and logprob:
            self.logprobs.append(Logprob(logprob.value, [], by_prefix=logprob.by_prefix))
        if transcript.count > count_before:  # a token that only spells the healed tail is not shown
            text = self.model.vocabulary.pieces[token][tail_bytes:]
            shown_logprob = None if self.request.logprobs is None else logprob
            self.unsent.append(Token(token, text, shown_logprob, len(transcript.text), start=start))

    def _is_out_of_time(self) -> bool:
        """Checked for each token, so that an answer ends in the same place whether tokens come singly or together."""
        if not self._time_limit_s or self.request.ranked:
            return False
        elapsed_s = time.monotonic() - self.times.first_token
        return elapsed_s > self._time_limit_s and b"\n" in self.transcript.text
