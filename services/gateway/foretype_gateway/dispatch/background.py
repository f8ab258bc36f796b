"""Computes editors' whole windows while they are served excerpts.

The work waits here, and not in the cluster's queues, so it is no backlog for admission or for an autoscaler. Keys take
turns by the tokens that they have had computed. Within a key, the editor that has asked last goes first.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache, TTLCache

from foretype.keys.file import ApiKey
from foretype.kv import BLOCK_TOKENS
from foretype.protocol.errors import Fault
from foretype_gateway import metrics
from foretype_gateway.dispatch.choice import Choice, Notify
from foretype_gateway.dispatch.choice_maker import ChoiceMaker
from foretype_gateway.dispatch.dispatcher import Dispatcher
from foretype_gateway.prompt.preparation import PreparedRequest
from foretype_gateway.usage import UsageMetrics

GONE_AFTER_S = 30.0  # of silence, an editor's work is dropped
# An editor without a session is a new one after a jump. So after this silence, its work gives way to others'.
_PROBABLY_GONE_S = 4.0
_MOST_WAITING_TOKENS = 1 << 22
_LEAST_COUNTED_TOKENS = 1 << 12  # of an editor, which limits those that wait to 1,024
_MOST_KEYS = 4096
_WORKERS_A_JOB = 2  # a gateway runs one job for so many of a revision's workers


@dataclass(eq=False)
class _Job:
    editor: str
    key: ApiKey
    has_session: bool
    revision: str
    most_running: int  # of that revision's jobs
    tokens: list[int]
    uncached_tokens: int
    make_choice: Callable[[Notify], Choice]
    wanted_at: float  # these two are on the monotonic clock
    due_at: float

    def is_mostly_in(self, other: "_Job") -> bool:
        half = len(self.tokens) // 2
        return self.revision == other.revision and self.tokens[:half] == other.tokens[:half]

    def adds_much_to(self, other: "_Job") -> bool:
        """More than a few keystrokes do."""
        length = max(len(self.tokens) - BLOCK_TOKENS, 0)
        return self.tokens[:length] != other.tokens[:length]


class BackgroundWork:
    def __init__(self, choice_maker: ChoiceMaker, dispatcher: Dispatcher, usage: UsageMetrics) -> None:
        self._choice_maker = choice_maker
        self._dispatcher = dispatcher
        self._usage = usage
        # Both are by editor. Its jobs run one after the other.
        self._waiting: TTLCache[str, list[_Job]] = TTLCache(_MOST_WAITING_TOKENS, GONE_AFTER_S, getsizeof=_size_of)
        self._running: dict[str, tuple[_Job, Choice]] = {}
        # Start-time fair queueing, in tokens: a key that has been idle starts from the clock.
        self._served: LRUCache[bytes, int] = LRUCache(_MOST_KEYS)
        self._virtual_clock = 0
        self._is_refused = False  # since the last tick

    def want(self, prepared: PreparedRequest) -> None:
        """The request's warm-ups replace those of its editor. One that is running goes on if it is still of use."""
        if prepared.timing.warm_ups is None:
            return
        admitted, editor, revision, now = prepared.admitted, prepared.editor.name, prepared.revision, time.monotonic()
        jobs = [
            _Job(
                editor=editor,
                key=admitted.key,
                has_session=bool(admitted.session),
                revision=revision.id,
                most_running=max(revision.workers // _WORKERS_A_JOB, 1),
                tokens=warm_up.tokens,
                uncached_tokens=warm_up.uncached_tokens,
                make_choice=self._choice_maker.warm_up_maker(prepared, warm_up.tokens),
                wanted_at=now,
                due_at=now + warm_up.delay_s,
            )
            for warm_up in prepared.timing.warm_ups
        ]
        if editor in self._running:
            running, _ = self._running[editor]
            if any(map(running.is_mostly_in, jobs)):
                running.wanted_at = now
                jobs = [job for job in jobs if job.adds_much_to(running)]
            else:
                self._stop(editor)
        if jobs:
            self._waiting[editor] = jobs
            self._start_jobs()
        else:
            self._waiting.pop(editor, None)

    def drop(self, editor: str) -> None:
        """It has left."""
        self._waiting.pop(editor, None)
        if editor in self._running:
            self._stop(editor)

    def on_tick(self) -> None:
        now = time.monotonic()
        others_wait = any(now - jobs[0].wanted_at < _PROBABLY_GONE_S for jobs in self._waiting.values())
        for editor, (job, _) in list(self._running.items()):
            gives_way = others_wait and not job.has_session
            if now - job.wanted_at > (_PROBABLY_GONE_S if gives_way else GONE_AFTER_S):
                self.drop(editor)
        self._is_refused = False
        self._start_jobs()

    def _start_jobs(self) -> None:
        if self._is_refused:
            return
        now = time.monotonic()
        running = Counter(job.revision for job, _ in self._running.values())
        while ready := [
            job
            for job, *_ in self._waiting.values()
            if job.due_at <= now and job.editor not in self._running and running[job.revision] < job.most_running
        ]:
            job = min(ready, key=lambda job: (self._turn_of(job.key), -job.wanted_at))
            if later := self._waiting.pop(job.editor, [])[1:]:
                self._waiting[job.editor] = later
            self._start(job)
            running[job.revision] += 1

    def _turn_of(self, key: ApiKey) -> int:
        return max(self._served.get(key.digest, 0), self._virtual_clock)

    def _start(self, job: _Job) -> None:
        def notify(has_ended: bool) -> None:
            if has_ended:  # later, since the dispatcher is still in the middle of the message that ended it
                asyncio.get_running_loop().call_soon(self._on_ended, job)

        self._virtual_clock = self._turn_of(job.key)
        self._served[job.key.digest] = self._virtual_clock + job.uncached_tokens
        choice = job.make_choice(notify)
        self._running[job.editor] = job, choice
        self._dispatcher.start([choice])

    def _on_ended(self, job: _Job) -> None:
        running, choice = self._running.get(job.editor, (None, None))
        if running is not job or choice is None:
            return  # it has been dropped meanwhile
        self._stop(job.editor)
        if choice.error and choice.error.fault is Fault.OVERLOADED:
            self._is_refused = True
            self._served[job.key.digest] = self._turn_of(job.key) - job.uncached_tokens
            if time.monotonic() - job.wanted_at < GONE_AFTER_S:
                self._waiting.setdefault(job.editor, [job])
        elif choice.cached_tokens is not None:
            computed = choice.prompt_tokens - choice.cached_tokens
            self._usage.of(job.key).count_background(computed)
            metrics.series(metrics.TOKENS, choice.model.name, "background").inc(computed)
        self._start_jobs()

    def _stop(self, editor: str) -> None:
        _, choice = self._running.pop(editor)
        self._dispatcher.withdraw(choice)


def _size_of(jobs: list[_Job]) -> int:
    return min(max(sum(len(job.tokens) for job in jobs), _LEAST_COUNTED_TOKENS), _MOST_WAITING_TOKENS)
