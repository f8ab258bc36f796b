"""The response to a request, as a front end reads it: chunks as they become ready, then usage and timings."""

import asyncio
import time
from collections import defaultdict

from msgspec import Struct

from foretype.text.transcript import FinishReason
from foretype_gateway.dispatch.choice import Choice, Token
from foretype_gateway.prompt.preparation import PreparedRequest
from foretype_gateway.response.chunks import Chunk, ChunkReader

_LOGPROB_BYTES = 64
_TIMER_PRECISION_S = 0.002  # the event loop rounds to milliseconds, so a timer can fire this much too soon


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    omitted_tokens: int
    cut_for_time_tokens: int  # of the omitted ones


class Timings(Struct, frozen=True):
    tokenize_ms: float
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    decode_ms: float
    total_ms: float


class Wakeup:
    """By which choices wake their completion's one reader. asyncio.Event does the same for several, and costs more."""

    __slots__ = ("_waiter", "loop", "wants_every_token")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.wants_every_token = True  # or else only a choice's end
        self._waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = self.loop.create_future()
        return self._waiter

    def wake(self, has_ended: bool = True) -> None:
        if (has_ended or self.wants_every_token) and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Completion:
    def __init__(self, prepared: PreparedRequest, choices: list[Choice], wakeup: Wakeup) -> None:
        admitted = prepared.admitted
        self.prepared = prepared
        self.request = admitted.request
        self.id = admitted.call.id
        self.model = admitted.model.name
        self.revision = prepared.revision
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.lengths: list[int] = []  # of each choice, the characters that have been taken
        self.revisions: list[str] = []  # and the revision that they came from
        self.is_over = False  # the last chunk has been taken
        self._wakeup = wakeup
        self._unfinished: list[ChunkReader] = []
        for choice in choices:
            self._add(choice)
        self._first_reader = self._unfinished[0]
        self._is_late = False
        self._timers: list[asyncio.TimerHandle] = []
        if admitted.deadline:
            self._timers.append(wakeup.loop.call_later(admitted.deadline.seconds_left, self._on_deadline))
        for choice in choices:
            if choice.ends_at and not choice.finish:
                delay_s = choice.ends_at - time.monotonic() + _TIMER_PRECISION_S
                self._timers.append(wakeup.loop.call_later(delay_s, choice.end_if_due))

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()

    @property
    def revision_id(self) -> str:
        """Of the weights that answered. If its choices were answered by different ones, it has them all."""
        if len(self.choices) == 1:
            return self.choices[0].request.revision
        return ",".join(dict.fromkeys(choice.request.revision for choice in self.choices))

    @property
    def first_text(self) -> str:
        """What has been taken of the first choice."""
        return self._first_reader.taken

    @property
    def has_given_text(self) -> bool:
        """A reply that is not streamed has none of what has been taken until it is over."""
        return (self.is_over or self._wakeup.wants_every_token) and any(self.lengths)

    @property
    def was_superseded(self) -> bool:
        """By a newer request of its session."""
        return FinishReason.CANCELLED in [choice.finish for choice in self.choices]

    @property
    def unfinished_indices(self) -> list[int]:
        return [reader.index for reader in self._unfinished]

    @property
    def first_choices(self) -> list[Choice]:
        """One choice for each input, as a prompt counts once however many choices it has."""
        return self.choices[:: self.request.n]

    async def next_chunks(self) -> list[Chunk]:
        """Waits for something new. Empty once it is over; raises RequestError if it failed."""
        while not self.is_over:
            if chunks := self._take_chunks():
                return chunks
            for choice in self.choices:
                if choice.error:
                    raise choice.error
            if self._is_late and (deadline := self.prepared.admitted.deadline):
                raise deadline.error()
            await self._wakeup.wait()
        return []

    async def whole(self) -> list[Chunk]:
        """Waits for the end, and gives one chunk for each choice."""
        self._wakeup.wants_every_token = False
        texts: defaultdict[int, list[str]] = defaultdict(list)
        tokens: defaultdict[int, list[Token]] = defaultdict(list)
        while not self.is_over:
            for chunk in await self.next_chunks():
                texts[chunk.index].append(chunk.text)
                tokens[chunk.index] += chunk.tokens
        return [
            Chunk(index, "".join(texts[index]), tokens[index], choice.finish, choice.probability, choice.replaces)
            for index, choice in enumerate(self.choices)
        ]

    def logprobs_size(self, chunks: list[Chunk]) -> int:
        """Roughly how many bytes these chunks' log-probabilities take in a reply. Nothing else makes one large."""
        if self.request.logprobs is None:
            return 0
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        if self.request.echo:
            tokens += sum(self.choices[chunk.index].prompt_tokens for chunk in chunks)
        return tokens * (1 + self.request.logprobs) * _LOGPROB_BYTES

    def usage(self) -> Usage:
        prompt = completion = cached = omitted = 0
        for choice in self.choices:
            completion += choice.transcript.count
        for choice in self.first_choices:
            if choice.times.first_token:  # a prompt that was cancelled before any answer to it began is not counted
                prompt += choice.prompt_tokens
                cached += choice.cached_tokens or 0
                omitted += choice.omitted_tokens
        return Usage(prompt, completion, cached, omitted, min(self.prepared.timing.cut_tokens, omitted))

    def timings(self) -> Timings:
        times = self.choices[0].times
        return Timings(
            tokenize_ms=_ms(self.prepared.tokenize_s),
            queue_ms=_ms_between(times.submitted, times.placed),
            prefill_ms=_ms_between(times.placed, times.first_token),
            handoff_ms=_ms(times.handoff_s),
            decode_ms=_ms_between(times.first_token, times.last_token),
            total_ms=_ms(time.monotonic() - self.prepared.admitted.arrived),
        )

    def _add(self, choice: Choice) -> None:
        self._unfinished.append(ChunkReader(len(self.choices), choice))
        self.choices.append(choice)
        self.lengths.append(0)
        self.revisions.append(choice.request.revision)

    def _take_chunks(self) -> list[Chunk]:
        while len(self.choices[-1].ranked) > 1:
            self._add(self.choices[-1].next_in_list())
        chunks: list[Chunk] = []
        for reader in self._unfinished.copy():
            if taken := reader.take():
                chunks += taken
                self.lengths[reader.index] += len(taken[0].text)
                self.revisions[reader.index] = reader.choice.request.revision
                if reader.choice.finish:
                    self._unfinished.remove(reader)
        self.is_over = not self._unfinished
        return chunks

    def _on_deadline(self) -> None:
        self._is_late = True
        self._wakeup.wake()


def _ms(seconds: float) -> float:
    return round(1e6 * seconds) / 1000


def _ms_between(start: float, end: float) -> float:
    """0 unless both stages were reached."""
    return _ms(end - start) if 0 < start < end else 0
