"""Fits a window to its time: which excerpt is served now, and which prompt is worth computing meanwhile.

Most keystrokes only add to the editor's last prompt, which settles it. For the others, the scheduler says how much of
each candidate is cached and how many tokens there is time for, and the best candidate that fits is served.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import Struct, structs

from foretype.kv import BLOCK_TOKENS, common_length
from foretype.protocol.messages import Estimate
from foretype.text.prompt import Prompt
from foretype_gateway.editors.excerpts import Candidate, Excerpt, ExcerptHistory
from foretype_gateway.editors.recognition import EditorState
from foretype_gateway.offload import run_tokenizer
from foretype_gateway.prompt.excerpt_prompts import ExcerptPrompts, checksums_of, shared_tokens

STAYING_REQUESTS = 4  # near one place, before its whole window is computed. Three visits in ten are shorter.
_STAYING_S = 1.5  # or so long there, for an editor with a session: only then is a pause known from a jump
# A prompt that was served this recently is taken to be cached, or on its way there, without asking the scheduler.
_TRUSTED_S = 2.0
_RECHECK_S = 0.4  # how often an editor that is served an excerpt asks whether its whole window is ready
# No new excerpt is much cheaper than this. It also exceeds the scheduler's rounding to whole blocks, so a window that
# has been computed in the background is always taken up.
_LEAST_AFFORDABLE = BLOCK_TOKENS + 8
_KEYSTROKE_TOKENS = 16  # so few, or a quarter of what was last affordable, are computed without asking
_SPENT_SHARE = (
    0.65  # of what is affordable, that a new excerpt takes. The last lines add little, and delay other editors.
)
_WORTH_CUTTING = 0.75  # where nothing is in time, an excerpt must cost less than this share of the whole window
_CHARACTERS_A_TOKEN = (4.5, 3.5, 2.5, 1.5, 0.7)  # tried in turn, to turn the tokens that are spare into text

AskForEstimate = Callable[[list[list[int]]], Awaitable[Estimate | None]]


class WarmUp(NamedTuple):
    """A prompt to compute in the background."""

    tokens: list[int]
    uncached_tokens: int
    delay_s: float = 0.0  # it is wanted only if the editor is still there by then


class Timing(Struct, frozen=True):
    """What a request's time to aim for has made of it."""

    within_s: float = 0.0  # 0 if it has none
    excerpt: Excerpt | None = None  # None if the whole window is served
    cut_tokens: int = 0  # how many fewer its prompt has for that
    warm_ups: tuple[WarmUp, ...] | None = None  # they replace the editor's earlier ones; None leaves those alone


class Fitting:
    """For one request. It reads and updates its editor's ExcerptHistory."""

    def __init__(
        self, prompts: ExcerptPrompts, editor: EditorState, decoders_checksum: int, size: int, has_session: bool
    ) -> None:
        """`size` is the request's, as for `run_tokenizer`."""
        self._prompts = prompts
        self._excerpter = prompts.excerpter
        self._whole = prompts.excerpter.whole
        self._editor = editor
        self._decoders_checksum = decoders_checksum
        self._size = size
        self._has_session = has_session

    async def fit(self, ask: AskForEstimate, within_s: float) -> tuple[Prompt, Timing]:
        history = self._editor.excerpts
        if excerpt := await run_tokenizer(self._size, partial(self._continuation, history)):
            return self._serve(excerpt, within_s)
        candidates, estimate = await self._estimate(ask, history)
        # Some plug-ins send a keystroke several times at once. All are to get the prompt that the first has chosen.
        latest = self._editor.excerpts
        if latest is not history and (excerpt := await run_tokenizer(self._size, partial(self._continuation, latest))):
            return self._serve(excerpt, within_s)
        costs = self._costs(candidates, estimate, history)
        excerpt = await run_tokenizer(self._size, partial(self._choose, costs, estimate.affordable_tokens))
        return self._serve(excerpt, within_s, estimate, costs[candidates[0]])

    async def anticipate(self, ask: AskForEstimate) -> Timing:
        """For a cursor that has arrived and asks for nothing yet. The excerpt that it would get becomes a warm-up."""
        history = self._editor.excerpts
        candidates, estimate = await self._estimate(ask, history)
        costs = self._costs(candidates, estimate, history)
        excerpt = await run_tokenizer(self._size, partial(self._choose, costs, estimate.affordable_tokens))
        # Only where to cut is remembered. Whether that got computed is for the first keystroke to ask.
        self._editor.excerpts = structs.replace(history, served=self._excerpter.remember(excerpt, history.served))
        tokens, whole_cost = self._prompts.of(excerpt).tokens, costs[candidates[0]]
        if excerpt == self._whole:
            return Timing(warm_ups=(WarmUp(tokens, whole_cost),) if whole_cost > _LEAST_AFFORDABLE else ())
        whole = WarmUp(self._prompts.of(self._whole).tokens, whole_cost, _STAYING_S)
        return Timing(warm_ups=(WarmUp(tokens, min(len(tokens), whole_cost)), whole))

    def _continuation(self, history: ExcerptHistory) -> Excerpt | None:
        """The excerpt to serve, if this request adds so little to the last that there is no need to ask."""
        if not self._is_trusted(history):
            return None
        options: list[Excerpt | None] = [self._whole]
        begins_to_stay = self._stay(history) == STAYING_REQUESTS  # its warm-up needs an estimate
        if time.time() < history.recheck_at and not begins_to_stay:
            options.append(self._excerpter.same_as(history.served[0]))
        for excerpt in filter(None, options):
            tokens = self._prompts.of(excerpt).tokens
            uncached = len(tokens) - shared_tokens(history.checksums, tokens)
            if uncached <= max(history.affordable_tokens // 4, _KEYSTROKE_TOKENS):
                return excerpt
        return None

    def _is_trusted(self, history: ExcerptHistory) -> bool:
        is_recent = 0 <= time.time() - history.served_at < _TRUSTED_S
        return is_recent and history.decoders_checksum == self._decoders_checksum

    def _stay(self, history: ExcerptHistory) -> int:
        return history.stay + 1 if self._excerpter.is_near(history.place) else 1

    async def _estimate(self, ask: AskForEstimate, history: ExcerptHistory) -> tuple[list[Candidate], Estimate]:
        """The whole window is the first candidate. Without an answer, it is all that there is time for."""
        candidates = self._excerpter.candidates(history.served)
        prompts = await run_tokenizer(
            self._size, lambda: [self._prompts.of(each.excerpt).tokens for each in candidates]
        )
        return candidates, await ask(prompts) or Estimate("", [0] * len(prompts), len(prompts[0]))

    def _costs(self, candidates: list[Candidate], estimate: Estimate, history: ExcerptHistory) -> dict[Candidate, int]:
        """The tokens that each would have to compute."""
        is_trusted = self._is_trusted(history)
        costs = {}
        for candidate, cached in zip(candidates, estimate.cached_tokens, strict=True):
            tokens = self._prompts.of(candidate.excerpt).tokens
            shared = shared_tokens(history.checksums, tokens)
            if is_trusted or shared < cached + BLOCK_TOKENS:  # the scheduler knows only whole blocks
                cached = max(cached, shared)
            costs[candidate] = len(tokens) - cached
        return costs

    def _choose(self, costs: dict[Candidate, int], affordable: int) -> Excerpt:
        for candidate, cost in costs.items():
            if cost <= max(affordable, _LEAST_AFFORDABLE):
                return self._grown(candidate, cost, int(_SPENT_SHARE * affordable))
        whole, cheapest = next(iter(costs)), min(costs, key=costs.__getitem__)
        return cheapest.excerpt if costs[cheapest] < _WORTH_CUTTING * costs[whole] else whole.excerpt

    def _grown(self, candidate: Candidate, cost: int, affordable: int) -> Excerpt:
        """Its new sides, as long as there is time for."""
        if cost >= affordable or not candidate.has_new_end:
            return candidate.excerpt
        least = self._prompts.of(candidate.excerpt).tokens
        for characters in _CHARACTERS_A_TOKEN:
            excerpt = self._excerpter.grown(candidate, int(characters * (affordable - cost)))
            tokens = self._prompts.of(excerpt).tokens
            if len(tokens) - common_length(least[: len(least) - cost], tokens) <= affordable:
                return excerpt
        return candidate.excerpt

    def _serve(
        self, excerpt: Excerpt, within_s: float, estimate: Estimate | None = None, whole_cost: int = 0
    ) -> tuple[Prompt, Timing]:
        history, now = self._editor.excerpts, time.time()
        prompt, whole, stay = self._prompts.of(excerpt), self._prompts.of(self._whole), self._stay(history)
        self._editor.excerpts = ExcerptHistory(
            served=self._excerpter.remember(excerpt, history.served),
            place=self._excerpter.place,
            stay=stay,
            checksums=checksums_of(prompt.tokens),
            served_at=now,
            decoders_checksum=self._decoders_checksum,
            affordable_tokens=estimate.affordable_tokens if estimate else history.affordable_tokens,
            recheck_at=0 if excerpt == self._whole else now + _RECHECK_S if estimate else history.recheck_at,
        )
        if excerpt == self._whole:
            return prompt, Timing(within_s, warm_ups=())
        cut_tokens = max(whole.length - prompt.length, 1) if excerpt.lacks_part_of(self._whole) else 0
        warm_ups: tuple[WarmUp, ...] | None = None
        if estimate and stay >= STAYING_REQUESTS:
            warm_ups = (WarmUp(whole.tokens, whole_cost),)
        elif estimate:
            warm_ups = (WarmUp(whole.tokens, whole_cost, _STAYING_S),) if self._has_session else ()
        return replace(prompt, omitted=max(prompt.omitted, cut_tokens)), Timing(within_s, excerpt, cut_tokens, warm_ups)
