"""Sends a plan to a server. Latency counts from when a request was due, so a slow server cannot hide its queue."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from foretype.bench.targets import PromptUsage, ServedBy, Stream, Target, Unanswered
from foretype.bench.workloads import Ask, Plan
from foretype.protocol.errors import StartupError

TIMEOUT_S = 600.0
_BACKGROUND_LEAD_S = 0.5
_WARM_UPS_AT_ONCE = 16
_LATE_BY = 1.05  # so that a request is plainly late when it is given up, whatever the timer's precision

console = Console(stderr=True, markup=False, highlight=False)


@dataclass
class Outcome:
    ask: Ask
    due: float  # these three in seconds from the start
    first: float = 0.0
    ended: float = 0.0
    status: str = "answered"  # or cancelled, refused, failed
    text: str = ""  # the answer, or the reason for none
    usage: PromptUsage | None = None
    served_by: str = ""

    @property
    def seconds(self) -> float:
        return self.ended - self.due


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, refresh_per_second=2)


async def run_plan(target: Target, plan: Plan) -> list[Outcome]:
    async with target.connected() as stream:
        with progress_bar() as progress:
            bar = progress.add_task(
                target.name.replace("[", r"\["), total=len(plan.warm_up) + sum(map(len, plan.clients))
            )
            for asks in ([Ask("import sys\n", 4)], plan.warm_up):
                clients = [asks[first::_WARM_UPS_AT_ONCE] for first in range(_WARM_UPS_AT_ONCE)]
                for outcome in await _run_clients(stream, clients, lambda: progress.advance(bar)):
                    if outcome.status != "answered":
                        raise StartupError(f"{target.url} did not answer a warm-up request: {outcome.text}")
            background = asyncio.create_task(_run_clients(stream, plan.background, lambda: None))
            await asyncio.sleep(_BACKGROUND_LEAD_S if plan.background else 0)
            try:
                outcomes = await _run_clients(stream, plan.clients, lambda: progress.advance(bar), plan.patience_s)
                if plan.background and background.done():
                    raise StartupError(f"the background load ended early: {background.result()[-1].text[:200]!r}")
                return outcomes
            finally:
                background.cancel()
                await asyncio.wait([background])


async def _run_clients(
    stream: Stream, clients: list[list[Ask]], on_done: Callable[[], None], patience_s: float = 0
) -> list[Outcome]:
    start, outcomes = time.perf_counter(), []

    def now() -> float:
        return time.perf_counter() - start

    async def send(ask: Ask, cancel_at: float | None) -> None:
        outcome = Outcome(ask, now() if ask.at is None else ask.at)
        if outcome.due > now():
            await asyncio.sleep(outcome.due - now())
        try:
            async with asyncio.timeout(TIMEOUT_S if cancel_at is None else cancel_at - now()):
                async with aclosing(stream(ask)) as parts:
                    async for part in parts:
                        if isinstance(part, PromptUsage):
                            outcome.usage = part
                        elif isinstance(part, ServedBy):
                            outcome.served_by = str(part)
                        else:
                            outcome.first, outcome.text = outcome.first or now(), outcome.text + part
        except TimeoutError:
            outcome.status = "failed" if cancel_at is None else "cancelled"
            outcome.text = f"no answer within {TIMEOUT_S:g} s"
        except Unanswered as error:
            outcome.status, outcome.text = error.status, str(error)
        outcome.ended = now()
        outcomes.append(outcome)
        on_done()

    async def run_client(asks: list[Ask]) -> None:
        async with asyncio.TaskGroup() as open_requests:
            for ask, following in zip(asks, [*asks[1:], None], strict=False):
                cancel_at = following.at if following else None
                if patience_s and ask.at is not None:
                    await asyncio.sleep(max(ask.at - now(), 0))
                    open_requests.create_task(send(ask, max(cancel_at or 0, ask.at + _LATE_BY * patience_s)))
                else:
                    await send(ask, cancel_at)

    await asyncio.gather(*map(run_client, clients))
    return outcomes
