"""A request in progress, as a front end reads it."""

import asyncio
import time
from dataclasses import dataclass

from foretype.protocol.errors import Fault, RequestError
from foretype.text.transcript import FinishReason
from foretype.text.vocabulary import Vocabulary
from foretype_gateway.choice import Choice, Chunk, Token


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    omitted_tokens: int


@dataclass(frozen=True)
class Timings:
    tokenize_ms: float
    queue_ms: float
    prefill_ms: float
    handoff_ms: float
    decode_ms: float
    total_ms: float


class Completion:
    def __init__(self, request_id: str, traceparent: str, model: str, n: int, deadline_ms: float | None) -> None:
        self.id, self.traceparent = request_id, traceparent
        self.model = model
        self.created = int(time.time())
        self.began = time.monotonic()
        self.context = 0  # of the weights that serve it
        self.tokenize_s = 0.0
        self.choices: list[Choice] = []
        self.changed = asyncio.Event()
        self._n = n
        self._deadline_ms = deadline_ms

    @property
    def vocabulary(self) -> Vocabulary:
        return self.choices[0].model.vocabulary

    @property
    def is_over(self) -> bool:
        """Whether the last chunk has been taken."""
        return all(choice.is_delivered for choice in self.choices)

    def seconds_left(self) -> float | None:
        return None if self._deadline_ms is None else self.began + self._deadline_ms / 1000 - time.monotonic()

    def deadline_error(self) -> RequestError:
        return RequestError(Fault.DEADLINE, f"the deadline of {self._deadline_ms:.0f} ms passed")

    async def next_chunks(self) -> list[Chunk]:
        """Waits for something new. Empty once it is over; raises RequestError if it failed."""
        while not self.is_over:
            self.changed.clear()
            if chunks := [chunk for choice in self.choices if (chunk := choice.take())]:
                return [part for chunk in chunks for part in chunk.apart()]
            if error := next((choice.error for choice in self.choices if choice.error), None):
                raise error
            try:
                async with asyncio.timeout(self.seconds_left()):
                    await self.changed.wait()
            except TimeoutError:
                raise self.deadline_error() from None
        return []

    async def whole(self) -> list[Chunk]:
        """One chunk for each choice."""
        texts: list[list[str]] = [[] for _ in self.choices]
        tokens: list[list[Token]] = [[] for _ in self.choices]
        while chunks := await self.next_chunks():
            for chunk in chunks:
                texts[chunk.index].append(chunk.text)
                tokens[chunk.index] += chunk.tokens
        return [Chunk(i, "".join(texts[i]), tokens[i], choice.finish) for i, choice in enumerate(self.choices)]

    @property
    def was_superseded(self) -> bool:
        return any(choice.finish is FinishReason.CANCELLED for choice in self.choices)

    def usage(self) -> Usage:
        """A prompt that was cancelled before any answer to it began is not counted."""
        served = [choice for choice in self._firsts if choice.stages.first_token]
        return Usage(
            sum(choice.prompt_tokens for choice in served),
            sum(choice.transcript.count for choice in self.choices),
            sum(choice.cached_tokens or 0 for choice in served),
            sum(choice.omitted_tokens for choice in served),
        )

    def record(self) -> dict[str, int]:
        """For the log: the usage, and what became of each token of the prompts."""
        fates = dict.fromkeys(("computed_tokens", "cached_tokens", "typed_through_tokens", "cancelled_tokens"), 0)
        for choice in self._firsts:
            if not choice.stages.first_token:
                fates["cancelled_tokens"] += choice.prompt_tokens
            elif not choice.record.attempts or choice.cached_tokens is None:
                fates["typed_through_tokens"] += choice.prompt_tokens
            else:
                fates["cached_tokens"] += choice.cached_tokens
                fates["computed_tokens"] += choice.prompt_tokens - choice.cached_tokens
        return vars(self.usage()) | fates

    @property
    def _firsts(self) -> list[Choice]:
        """A prompt counts once, however many choices it has."""
        return self.choices[:: self._n]

    def timings(self) -> Timings:
        stages = self.choices[0].stages

        def between(start: float, end: float) -> float:
            return max(end - start, 0) if start else 0

        seconds = (
            self.tokenize_s,
            between(stages.submitted, stages.placed),
            between(stages.placed, stages.first_token),
            stages.handoff_s,
            between(stages.first_token, stages.last_token),
            time.monotonic() - self.began,
        )
        return Timings(*(round(1000 * each, 3) for each in seconds))
