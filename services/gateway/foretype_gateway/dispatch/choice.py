"""One answer to one input. It outlives its attempts, each of which continues from the tokens that it holds."""

import time
from array import array
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from foretype.broker.link import Link
from foretype.protocol.errors import RequestError
from foretype.protocol.messages import Output, Request
from foretype.protocol.request import Logprob
from foretype.text.blocked import WordFilter
from foretype.text.transcript import EndCause, FinishReason, Transcript
from foretype_gateway.dispatch.attempt import Attempt
from foretype_gateway.dispatch.entries import Entry, read_entries
from foretype_gateway.dispatch.origin import Origin
from foretype_gateway.dispatch.retries import Retries
from foretype_gateway.dispatch.stage_clock import StageClock
from foretype_gateway.editors.suggestions import Suggestion, SuggestionMatch
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.tokenizing import TokenizedInput

_SENDING_SHARE = 0.04  # of a time to aim for, that is left for the reply to reach the client

Notify = Callable[[bool], None]  # at each change of a choice, with whether it has ended


class Token(Struct, frozen=True):
    id: int
    text: bytes  # without what it spells of the healed tail
    logprob: Logprob | None
    start: int  # these two are offsets in the transcript's text, in bytes
    end: int
    shown: str = ""  # with log-probabilities: its part of the text that the client gets


class StageTimes(Struct):
    """When each stage was first reached, on the monotonic clock; 0 until then."""

    submitted: float = 0.0
    placed: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    handoff_s: float = 0.0  # a duration


class Choice:
    """Tokens wait here until the client takes them, so a slow reader costs at most max_tokens and stalls nothing."""

    def __init__(
        self,
        request: Request,
        origin: Origin,
        model: ServedModel,
        tokenized: TokenizedInput,
        time_limit_s: float,
        notify: Notify,
        within_s: float = 0,
    ) -> None:
        """`within_s` is the time to aim for. A ranked list comes all at once, so it cannot be ended early."""
        self._within_s = 0 if request.ranked else within_s
        # When the answer is to end, on the monotonic clock; 0 for never.
        self.ends_at = self._within_s and origin.arrived + (1 - _SENDING_SHARE) * self._within_s
        self.was_ended_for_time = False
        is_filtered = tokenized.blocked and not request.ranked  # a list leaves out whole entries instead
        self._filter = WordFilter(tokenized.blocked, tokenized.before) if is_filtered else None
        self._time_limit_s = 0 if request.ranked else time_limit_s
        self._notify = notify
        self.request = request  # what its attempts have in common. Its `attempt` is "<request id>.<choice>".
        self.origin = origin
        self.model = model
        self.input = tokenized
        self.prompt_tokens = tokenized.prompt.length

        self.attempt: Attempt | None = None  # the latest; None if it has never gone to the cluster
        self._attempts_made = 0
        self.retries = Retries()
        self.continues_an_answer = False  # that earlier runs have begun; see MixedChoice
        self.submit_run: Callable[[Choice], None] | None = None  # set once it has been started
        self.times = StageTimes()  # for the client's timings and the metrics
        self.clock = StageClock(origin.arrived)  # for the log; the dispatcher drives it

        self.transcript = Transcript(model.vocabulary, request.ending, request.tail)
        self.tokens = array("I")
        self.logprobs: list[Logprob] = []  # with `min_confidence`, one for each of `tokens`
        self.ranked: list[Entry] = []  # the list that this is an entry of, from this entry on
        self.unsent: list[Token] = []  # the response takes them from here
        self.suggestion: Suggestion | None = None  # shares `tokens` and `logprobs`
        self.cached_tokens: int | None = None  # set once a worker has computed the prompt
        self.prompt_logprobs: list[Logprob] | None = None
        self.finish: FinishReason | None = None
        self.error: RequestError | None = None

    @property
    def run(self) -> "Choice":
        """The choice that the cluster works on for this one."""
        return self

    @property
    def omitted_tokens(self) -> int:
        return self.input.prompt.omitted

    @property
    def probability(self) -> float | None:
        return self.ranked[0].probability if self.ranked else None

    @property
    def replaces(self) -> str | None:
        return self.ranked[0].replaces if self.ranked else None

    @property
    def was_ended_early(self) -> bool:
        """So that some of its tokens may lie beyond its text."""
        return self.was_ended_for_time or (
            self._filter is not None and (self._filter.has_found or self.finish is FinishReason.CANCELLED)
        )

    @property
    def has_begun(self) -> bool:
        """Whether a part of the answer exists, which ties the rest to the same revision."""
        return bool(self.tokens) or self.prompt_logprobs is not None or self.continues_an_answer

    def settled(self) -> int:
        """How many bytes of the text may be shown."""
        return self._filter.cleared if self._filter else self._settled_by_transcript()

    def end_if_due(self) -> None:
        """An answer that has no word yet is late rather than empty."""
        if self.ends_at and not self.finish and time.monotonic() >= self.ends_at and self.settled():
            self.transcript.end_early()
            self.finish, self.was_ended_for_time = FinishReason.LENGTH, True
            if self._filter:
                self._filter_text(self._filter)
            self._notify(True)

    def type_through(self, match: SuggestionMatch) -> None:
        """Starts the answer with the tokens that are known from an earlier suggestion."""
        request = self.request
        if match.known and match.answers(request.logprobs, request.ending) and request.ending.max_tokens:
            self.extend(Output(request.attempt, 0, match.known, match.logprobs, forced=match.forced))
            if self.finish:
                self.cached_tokens = self.prompt_tokens

    def next_in_list(self) -> "Choice":
        """The following entry of a ranked list, which came along with this one."""
        choice = Choice(self.request, self.origin, self.model, self.input, 0, self._notify)
        choice._show(self.ranked[1:])
        return choice

    def move_to(self, revision: str) -> None:
        self.request = replace(self.request, revision=revision)
        # The suggestion is stored under the old revision, so it must not share the new one's tokens.
        self.suggestion = None
        self.tokens = array("I")
        self.logprobs = []

    def start_attempt(self, link: Link, scheduler: str) -> Attempt:
        """It continues from the tokens that have arrived."""
        self._attempts_made += 1
        self.times.submitted = self.times.submitted or time.monotonic()
        request = self.request
        request = replace(
            request.continued(self.tokens.tolist(), self.transcript.logprobs) if self.tokens else request,
            attempt=f"{request.attempt}.{self._attempts_made}",
            gateway=link.id,
            epoch=scheduler,
            created=self.origin.created_in(link),
            deadline=self.origin.deadline_in(link),
            resumed=self._attempts_made > 1,
            lost_workers=self.retries.lost_workers,
            suspect=self.retries.is_suspect,
            score_prompt=request.score_prompt and self.prompt_logprobs is None,
        )
        self.attempt = Attempt(request, link.partition)
        return self.attempt

    def extend(self, output: Output) -> None:
        if output.cached_tokens is not None and self.cached_tokens is None:
            self.cached_tokens = min(output.cached_tokens, self.prompt_tokens)
        if output.prompt_logprobs is not None:
            self.prompt_logprobs = output.prompt_logprobs
        if output.forced and self.suggestion:
            self.suggestion.forced = True
        times, transcript = self.times, self.transcript
        times.handoff_s = output.handoff_s or times.handoff_s
        if self.request.ranked and not (output.done or output.ranked):
            return  # a prefill worker has computed the prompt, and the search is still to come
        times.last_token = time.monotonic()
        if self.ends_at and not times.first_token and times.last_token > self.ends_at:
            self.ends_at = times.last_token + self._within_s  # it is late anyway, and one word would be of little use
        times.first_token = times.first_token or times.last_token
        if output.ranked is not None:
            try:
                self._show(read_entries(output.ranked, self.input, self.model.vocabulary))
            except RequestError as error:
                self.fail(error)
            return

        for offset, token in enumerate(output.tokens):
            if transcript.finish or (self._time_limit_s and self._is_out_of_time()):
                break
            self._push(token, output.logprobs[offset] if output.logprobs else None)
        self.finish = transcript.finish
        if output.done:  # a worker of another build may cut a suggestion sooner
            self.finish = self.finish or FinishReason.STOP
        if self._time_limit_s and not self.finish and self._is_out_of_time():
            self.finish, transcript.cause = FinishReason.LENGTH, EndCause.TIME_UP
        if self.finish and self._filter:
            self._filter_text(self._filter)
        self._notify(self.finish is not None)
        self.end_if_due()

    def cancel(self) -> None:
        self.finish = FinishReason.CANCELLED
        self._notify(True)

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._notify(True)

    def _show(self, entries: list[Entry]) -> None:
        """Becomes the first of them. If there are none, it ends empty."""
        self.ranked = entries
        if entries:
            self.transcript = Transcript(self.model.vocabulary, entries[0].ending, entries[0].tail)
            for token in entries[0].tokens:
                if not self.transcript.finish:
                    self._push(token, None)
        self.finish = self.transcript.finish or FinishReason.STOP
        self._notify(True)

    def _settled_by_transcript(self) -> int:
        """If it may be ended at any moment, that is only whole words."""
        return self.transcript.settled_words() if self.ends_at else self.transcript.settled()

    def _filter_text(self, words: WordFilter) -> None:
        """Run after each token, so that an answer ends in the same place whether tokens come singly or together."""
        transcript = self.transcript
        if not words.has_found:
            words.read(transcript.text[: self._settled_by_transcript()], bool(transcript.finish or self.finish))
        if words.has_found:
            del transcript.text[words.cleared :]
            self.finish = transcript.finish = FinishReason.STOP
            transcript.cause = EndCause.BLOCKED_WORD

    def _push(self, token: int, logprob: Logprob | None) -> None:
        transcript = self.transcript
        left_before, tail_bytes, start = transcript.left, len(transcript.unspelled), len(transcript.text)
        transcript.push(token, logprob)
        self.tokens.append(token)
        if logprob and self.request.ending.min_confidence:
            self.logprobs.append(Logprob(logprob.value, [], by_prefix=logprob.by_prefix))
        if transcript.left < left_before:  # a token that only spells the healed tail is not shown
            text = self.model.vocabulary.pieces[token][tail_bytes:]
            shown_logprob = None if self.request.logprobs is None else logprob
            self.unsent.append(Token(token, text, shown_logprob, start, len(transcript.text)))
        if self._filter:
            self._filter_text(self._filter)

    def _is_out_of_time(self) -> bool:
        """Checked for each token, so that an answer ends in the same place whether tokens come singly or together."""
        return time.monotonic() - self.times.first_token > self._time_limit_s and b"\n" in self.transcript.text
