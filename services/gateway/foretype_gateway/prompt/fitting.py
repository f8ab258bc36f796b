"""Fits a window to its time: which excerpt is served now, and which prompt is worth computing meanwhile.

Most keystrokes only add to the editor's last prompt, which settles it. For the others, the scheduler says how much of
each candidate is cached and how many tokens there is time for, and the best candidate that fits is served.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar, TypeVarTuple

from msgspec import Struct, structs

from foretype.kv import BLOCK_TOKENS, common_length
from foretype.protocol.messages import Estimate
from foretype.text.prompt import Prompt
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.editors.excerpts import Candidate, Excerpt, ExcerptHistory
from foretype_gateway.editors.recognition import EditorState
from foretype_gateway.models.availability import Revision
from foretype_gateway.offload import offload_if_large, run_tokenizer
from foretype_gateway.prompt.excerpt_prompts import ExcerptPrompts, checksums_of, shared_tokens

STAYING_REQUESTS = 4  # near one place, before its whole window is computed. Three visits in ten are shorter.
_STAYING_S = 1.5  # or so long there, for an editor with a session: only then is a pause known from a jump
# A prompt that was served this recently is taken to be cached, or on its way there, without asking the scheduler.
_TRUSTED_S = 2.0
_RECHECK_S = 0.15  # how often an editor that is served an excerpt asks whether its whole window is ready
# No new excerpt is much cheaper than this. It also exceeds the scheduler's rounding to whole blocks, so a window that
# has been computed in the background is always taken up.
_ALWAYS_AFFORDABLE = BLOCK_TOKENS + 8
_KEYSTROKE_TOKENS = 16  # so few, or a quarter of what was last affordable, are computed without asking
_SUFFIX_SPENDS = 0.5  # of what is affordable, where only the suffix is new: lines change often, and its end adds little
_WORTH_CUTTING = 0.75  # where nothing is in time, an excerpt must cost less than this share of the whole window
_CHARACTERS_A_TOKEN = (4.5, 3.5, 2.5, 1.5, 0.7)  # tried in turn, to turn the tokens that are spare into text

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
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


class _Cost(NamedTuple):
    """Of computing what a prompt lacks in the cache."""

    tokens: int
    work: float  # in tokens near the start of a prompt, which have little to attend to


class _Decision(NamedTuple):
    excerpt: Excerpt
    whole_cost: _Cost
    affordable_tokens: int


class Fitting:
    """For one request. It reads and updates its editor's ExcerptHistory."""

    def __init__(
        self, prompts: ExcerptPrompts, editor: EditorState, revision: Revision, admitted: AdmittedRequest
    ) -> None:
        self._prompts = prompts
        self._excerpter = prompts.excerpter
        self._whole = prompts.excerpter.whole
        self._editor = editor
        self._revision = revision
        self._admitted = admitted

    async def fit(self, ask: AskForEstimate) -> tuple[Prompt, Timing]:
        history = self._editor.excerpts
        if excerpt := await self._tokenizing(self._continuation, history):
            return self._serve(excerpt)
        decision = await self._decide(ask, history)
        # Some plug-ins send a keystroke several times at once. All are to get the prompt that the first has chosen.
        latest = self._editor.excerpts
        if latest is not history and (excerpt := await self._tokenizing(self._continuation, latest)):
            return self._serve(excerpt)
        return self._serve(decision.excerpt, decision)

    async def anticipate(self, ask: AskForEstimate) -> Timing:
        """For a cursor that has arrived and asks for nothing yet. The excerpt that it would get becomes a warm-up."""
        excerpt, whole_cost, _ = await self._decide(ask, self._editor.excerpts)
        # Only where to cut is remembered. Whether that got computed is for the first keystroke to ask.
        history = self._editor.excerpts
        self._editor.excerpts = structs.replace(history, served=self._excerpter.remember(excerpt, history.served))
        tokens = self._prompts.of(excerpt).tokens
        first = WarmUp(tokens, min(len(tokens), whole_cost.tokens))
        if excerpt == self._whole:
            return Timing(warm_ups=(first,) if whole_cost.tokens > _ALWAYS_AFFORDABLE else ())
        return Timing(warm_ups=(first, WarmUp(self._prompts.of(self._whole).tokens, whole_cost.tokens, _STAYING_S)))

    async def _tokenizing(self, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        return await run_tokenizer(self._admitted.size, lambda: work(*arguments))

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
            cost = self._cost(tokens, shared_tokens(history.checksums, tokens))
            if cost.tokens <= _KEYSTROKE_TOKENS or cost.work <= history.affordable_tokens / 4:
                return excerpt
        return None

    def _is_trusted(self, history: ExcerptHistory) -> bool:
        is_recent = 0 <= time.time() - history.served_at < _TRUSTED_S
        return is_recent and history.decoders_checksum == self._revision.decoders_checksum

    def _stay(self, history: ExcerptHistory) -> int:
        return history.stay + 1 if self._excerpter.is_near(history.place) else 1

    def _cost(self, tokens: list[int], cached: int) -> _Cost:
        mean_position = (cached + len(tokens)) / 2
        uncached = len(tokens) - cached
        return _Cost(uncached, uncached * (1 + mean_position / self._revision.model.doubling_position))

    async def _decide(self, ask: AskForEstimate, history: ExcerptHistory) -> _Decision:
        candidates = await offload_if_large(self._admitted.size, self._excerpter.candidates, history.served)
        prompts = await self._tokenizing(lambda: [self._prompts.of(each.excerpt).tokens for each in candidates])
        estimate = await ask(prompts)
        if estimate is None:  # nothing speaks against the whole window
            return _Decision(self._whole, _Cost(0, 0), 0)
        costs: dict[Candidate, _Cost] = {}
        is_trusted = self._is_trusted(history)
        for candidate, tokens, cached in zip(candidates, prompts, estimate.cached_tokens, strict=True):
            shared = shared_tokens(history.checksums, tokens)
            if is_trusted or shared < cached + BLOCK_TOKENS:  # the scheduler knows only whole blocks
                cached = max(cached, shared)
            costs[candidate] = self._cost(tokens, cached)
        excerpt = await self._tokenizing(self._choose, costs, estimate.affordable_tokens)
        return _Decision(excerpt, costs[candidates[0]], estimate.affordable_tokens)

    def _choose(self, costs: dict[Candidate, _Cost], affordable: int) -> Excerpt:
        """`costs` has the best candidate first, which is the whole window."""
        for candidate, cost in costs.items():
            if cost.work <= affordable or cost.tokens <= _ALWAYS_AFFORDABLE:
                return self._grown(candidate, cost, affordable * (1 if candidate.has_new_start else _SUFFIX_SPENDS))
        whole, cheapest = next(iter(costs)), min(costs, key=lambda candidate: costs[candidate].work)
        return cheapest.excerpt if costs[cheapest].work < _WORTH_CUTTING * costs[whole].work else whole.excerpt

    def _grown(self, candidate: Candidate, cost: _Cost, most_work: float) -> Excerpt:
        """With its new sides as long as there is time for."""
        if cost.work >= most_work or not candidate.has_new_end:
            return candidate.excerpt
        least = self._prompts.of(candidate.excerpt).tokens
        cached = least[: len(least) - cost.tokens]
        for characters in _CHARACTERS_A_TOKEN:
            excerpt = self._excerpter.grown(candidate, int(characters * (most_work - cost.work)))
            tokens = self._prompts.of(excerpt).tokens
            if self._cost(tokens, common_length(cached, tokens)).work <= most_work:
                return excerpt
        return candidate.excerpt

    def _serve(self, excerpt: Excerpt, decision: _Decision | None = None) -> tuple[Prompt, Timing]:
        history, now, within_s = self._editor.excerpts, time.time(), self._admitted.answer_within_ms / 1000
        prompt, whole, stay = self._prompts.of(excerpt), self._prompts.of(self._whole), self._stay(history)
        recheck_at = now + _RECHECK_S if decision else history.recheck_at
        self._editor.excerpts = ExcerptHistory(
            served=self._excerpter.remember(excerpt, history.served),
            place=self._excerpter.place,
            stay=stay,
            checksums=checksums_of(prompt.tokens),
            served_at=now,
            decoders_checksum=self._revision.decoders_checksum,
            affordable_tokens=decision.affordable_tokens if decision else history.affordable_tokens,
            recheck_at=0 if excerpt == self._whole else recheck_at,
        )
        if excerpt == self._whole:
            return prompt, Timing(within_s, warm_ups=())
        cut_tokens = max(whole.length - prompt.length, 1) if excerpt.lacks_part_of(self._whole) else 0
        warm_ups = self._warm_ups(WarmUp(whole.tokens, decision.whole_cost.tokens), stay) if decision else None
        return replace(prompt, omitted=max(prompt.omitted, cut_tokens)), Timing(within_s, excerpt, cut_tokens, warm_ups)

    def _warm_ups(self, whole: WarmUp, stay: int) -> tuple[WarmUp, ...]:
        if stay >= STAYING_REQUESTS:
            return (whole,)
        return (whole._replace(delay_s=_STAYING_S),) if self._admitted.session else ()
